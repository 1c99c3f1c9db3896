import assert from "node:assert/strict";
import { test } from "node:test";
import {
  listIndexableAxes,
  type SliceSelection,
  selectCell,
  setDisplayAxis,
  toggleGridAxis,
} from "../src/panels/slice-selection.ts";
import { createRandomGenerator } from "./support.ts";

function createSelection(overrides: Partial<SliceSelection> = {}): SliceSelection {
  return {
    rows: 2,
    columns: 3,
    index: [0, 4, 0, 0],
    grid_axis: null,
    corner: [5, 5],
    ...overrides,
  };
}

test("displayed axes and axes of size 1 have no index slider", () => {
  assert.deepEqual(listIndexableAxes([1, 8, 16, 16], createSelection()), [1]);
  assert.deepEqual(listIndexableAxes([8], createSelection()), []);
});

test("choosing the column axis for the rows transposes the slice", () => {
  const selection = createSelection();
  setDisplayAxis(selection, "rows", 3);
  assert.deepEqual(selection, createSelection({ rows: 3, columns: 2, corner: [0, 0] }));
});

test("a click in a grid selects that slice, and a cell of the original tensor", () => {
  const selection = createSelection({ grid_axis: 1 });
  selectCell(selection, { size: [6, 10, 20], strides: [2, 3], values: [] }, 2, { x: 1, y: 0.55 });
  assert.deepEqual(selection, createSelection({ index: [0, 6, 0, 0], corner: [10, 57] }));
});

test("random edits keep the row, column and grid axes distinct", () => {
  const getRandomInteger = createRandomGenerator(1);
  const selection = createSelection();
  for (let trial = 0; trial < 500; trial++) {
    const indexableAxes = listIndexableAxes([2, 3, 4, 5], selection);
    toggleGridAxis(selection, indexableAxes[getRandomInteger(2)]);
    setDisplayAxis(selection, getRandomInteger(2) ? "rows" : "columns", getRandomInteger(4));
    const axes = new Set([selection.rows, selection.columns, selection.grid_axis]);
    assert.equal(axes.size, 3, `trial=${trial}`);
  }
});
