import assert from "node:assert/strict";
import { test } from "node:test";
import { createBox } from "../src/layout/box.ts";
import { clampPosition, clampZoom, fitCamera } from "../src/pane/camera.ts";

const CANVAS_SIZE = { width: 800, height: 528 };
const ROOT_BOX = createBox(0, { width: 200, height: 2000 });

test("fitting shows the entire graph, or its top at minZoom", () => {
  assert.deepEqual(fitCamera(ROOT_BOX, CANVAS_SIZE), { x: -1500, y: -56, zoom: 0.25 });
  assert.deepEqual(fitCamera(ROOT_BOX, CANVAS_SIZE, { minZoom: 0.5 }), {
    x: -700,
    y: -8,
    zoom: 0.5,
  });
});

test("only a very deep graph can be zoomed out below 0.1", () => {
  assert.equal(clampZoom(0.001, 2000), 0.1);
  assert.equal(clampZoom(0.001, 30_000), 0.01);
});

test("panning keeps part of the graph in the viewport", () => {
  assert.deepEqual(clampPosition({ x: -1e6, y: 1e6 }, CANVAS_SIZE, ROOT_BOX), { x: -760, y: 1940 });
});
