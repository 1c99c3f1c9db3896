import { type ColourScale, NON_FINITE_RGB, writePixels } from "../rendering/colour-scale.ts";
import { getCurrentTheme } from "../rendering/theme.ts";
import { createElement, getHiDpiContext } from "../utils/dom.ts";
import type { Size } from "../utils/geometry.ts";

/** A slice whose sides differ by more than this factor would be less than 4 pixels thick. */
const MAX_TRUE_ELONGATION = 64;
const STRETCHED_ELONGATION = 16;
const MAX_HEAT_MAP_HEIGHT = 256;
/** The size of the bitmap. The style sheet stretches it to the panel's width. */
const HISTOGRAM_SIZE = { width: 272, height: 44 };

/** Returns the width over the height at which a slice is drawn: its own, if that is visible. */
export function chooseAspectRatio(rowCount: number, columnCount: number): number {
  const ratio = columnCount / rowCount;
  if (ratio > MAX_TRUE_ELONGATION) return STRETCHED_ELONGATION;
  if (ratio < 1 / MAX_TRUE_ELONGATION) return 1 / STRETCHED_ELONGATION;
  return ratio;
}

export function renderHeatMap(
  values: Float64Array,
  { width, height }: Size,
  aspectRatio: number,
  scale: ColourScale,
): HTMLCanvasElement {
  const canvas = createElement("canvas.heat", { width, height });
  const image = new ImageData(width, height);
  writePixels(image.data, values, scale);
  canvas.getContext("2d")?.putImageData(image, 0, 0);
  canvas.style.aspectRatio = `${aspectRatio}`;
  canvas.style.maxWidth = `${MAX_HEAT_MAP_HEIGHT * aspectRatio}px`;
  return canvas;
}

/** Explains the colour of NaN and infinity, if `arrays` have any. */
export function renderNonFiniteLegend(arrays: Float64Array[]): HTMLElement | undefined {
  const names = [];
  if (arrays.some((array) => array.includes(Number.NaN))) names.push("NaN");
  if (arrays.some((array) => array.includes(Infinity) || array.includes(-Infinity))) {
    names.push("Inf");
  }
  if (names.length === 0) return undefined;
  const swatch = createElement("i");
  swatch.style.background = `rgb(${NON_FINITE_RGB})`;
  return createElement("div.scale.non-finite", {}, swatch, names.join(" or "));
}

export function renderHistogram(counts: number[]): HTMLCanvasElement {
  const { width, height } = HISTOGRAM_SIZE;
  const canvas = createElement("canvas.histogram", { title: "Histogram, on a square-root scale" });
  const context = getHiDpiContext(canvas, width, height);
  const maxCount = Math.max(...counts);
  const stride = width / counts.length;
  context.fillStyle = getCurrentTheme().accent;
  for (const [binIndex, count] of counts.entries()) {
    if (count === 0) continue;
    // The square root and the minimum height keep rare values visible.
    const barHeight = Math.max(1, height * Math.sqrt(count / maxCount));
    context.fillRect(binIndex * stride, height - barHeight, stride - 1, barHeight);
  }
  return canvas;
}
