import assert from "node:assert/strict";
import { test } from "node:test";
import { interpolateColour } from "../src/rendering/colour-scale.ts";
import { DARK_THEME, getCategoryColour, LIGHT_THEME } from "../src/rendering/theme.ts";

test("related categories share a colour, and an unknown one has the default", () => {
  assert.equal(getCategoryColour("convolution"), getCategoryColour("matrix_product"));
  assert.notEqual(getCategoryColour("convolution"), getCategoryColour("activation"));
  assert.equal(getCategoryColour("unknown"), getCategoryColour("other"));
});

/** The relative luminance that WCAG 2 defines. */
function computeLuminance(rgb: number[]): number {
  const [red, green, blue] = rgb.map((channel) => {
    const value = channel / 255;
    return value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4;
  });
  return 0.2126 * red + 0.7152 * green + 0.0722 * blue;
}

function assertContrast(colour: string, backgrounds: number[][], minRatio: number): void {
  for (const background of backgrounds) {
    const luminances = [parseColour(colour), background].map(computeLuminance);
    const ratio = (Math.max(...luminances) + 0.05) / (Math.min(...luminances) + 0.05);
    assert.ok(ratio >= minRatio, `${colour} on rgb(${background}) has the contrast ${ratio}`);
  }
}

function parseColour(colour: string): number[] {
  return interpolateColour([colour], 0);
}

for (const [name, theme] of Object.entries({ light: LIGHT_THEME, dark: DARK_THEME })) {
  test(`the ${name} theme meets WCAG AA`, () => {
    const surfaces = [theme.background, ...theme.expandedGroupFills].map(parseColour);
    const fills = [theme.opFill, theme.groupFill].map(parseColour);
    assertContrast(
      theme.text,
      [...surfaces, ...fills, ...theme.overlayColours.map(parseColour)],
      4.5,
    );
    assertContrast(theme.mutedText, [...surfaces, ...fills], 4.5);
    assertContrast(theme.accent, surfaces, 4.5);
    for (const line of [theme.edge, theme.border]) assertContrast(line, surfaces, 3);
    const badgeFills = [theme.fault, theme.changed, theme.currentOp].map(parseColour);
    assertContrast(theme.background, badgeFills, 4.5);
  });
}
