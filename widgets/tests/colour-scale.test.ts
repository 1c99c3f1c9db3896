import assert from "node:assert/strict";
import { test } from "node:test";
import { Overlay } from "../src/graph/overlay.ts";
import {
  chooseColourScale,
  computeFiniteRange,
  interpolateColour,
  writePixels,
} from "../src/rendering/colour-scale.ts";
import { buildSampleGraph, SAMPLE } from "./support.ts";

const GREYS = ["#000000", "#ffffff"];
const PALETTES = { sequential: GREYS, diverging: ["#0000ff", "#ffffff", "#ff0000"] };

function computePixels(values: number[], min: number, max: number): number[] {
  const pixels = new Uint8ClampedArray(4 * values.length);
  writePixels(pixels, Float64Array.from(values), { colours: GREYS, min, max });
  return [...pixels];
}

function createOverlay(
  name: string,
  aggregation: "sum" | "max",
  values: (number | null)[],
): Overlay {
  return new Overlay(buildSampleGraph(), {
    name,
    aggregation,
    values,
    unit: "",
    caption: "",
    faults: [],
  });
}

test("colours are interpolated between adjacent stops, and clamped", () => {
  assert.deepEqual(interpolateColour(PALETTES.diverging, 0.75), [255, 128, 128]);
  assert.deepEqual(interpolateColour(PALETTES.diverging, -1), [0, 0, 255]);
  assert.deepEqual(interpolateColour(PALETTES.diverging, 2), [255, 0, 0]);
});

test("the range ignores NaN and infinity", () => {
  assert.deepEqual(computeFiniteRange([Float64Array.of(NaN, 2), Float64Array.of(Infinity, 5)]), {
    min: 2,
    max: 5,
  });
  assert.deepEqual(computeFiniteRange([Float64Array.of(NaN)]), { min: 0, max: 0 });
});

test("only a range with both signs has a symmetric diverging scale", () => {
  assert.deepEqual(chooseColourScale({ min: -1, max: 3 }, PALETTES), {
    colours: PALETTES.diverging,
    min: -3,
    max: 3,
  });
  assert.deepEqual(chooseColourScale({ min: 0, max: 3 }, PALETTES), {
    colours: GREYS,
    min: 0,
    max: 3,
  });
});

test("pixels are defined for NaN, a constant tensor and very large values", () => {
  assert.deepEqual(computePixels([NaN], 0, 1), [255, 0, 255, 255]);
  assert.deepEqual(computePixels([7], 7, 7), [128, 128, 128, 255]);
  const limit = 1e305;
  assert.deepEqual(
    computePixels([-limit, limit], -limit, limit),
    [0, 0, 0, 255, 255, 255, 255, 255],
  );
});

test("a linear overlay sums over groups, and is coloured by its square root", () => {
  const overlay = createOverlay("flops", "sum", [null, 3000, 1000, null]);
  overlay.fitRange([SAMPLE.block, SAMPLE.gemm]);
  assert.deepEqual(overlay.range, { min: 0, max: 4000 });
  assert.equal(overlay.formatValue(SAMPLE.block), "4 k");
  assert.equal(overlay.getColour(SAMPLE.relu, GREYS), "rgb(128,128,128)");
  assert.equal(overlay.getColour(SAMPLE.gemm, GREYS), undefined);
});

test("the error overlay takes the maximum, on a fixed logarithmic scale", () => {
  const overlay = createOverlay("error", "max", [null, 1e-3, 1e-5, 0]);
  overlay.fitRange([SAMPLE.block]);
  assert.equal(overlay.aggregates[SAMPLE.block], 1e-3);
  assert.ok(Math.abs(overlay.normalizeValue(1e-3) - 2 / 5) < 1e-12);
  assert.equal(overlay.normalizeValue(0), 0);
  assert.equal(overlay.normalizeValue(50), 1);
});
