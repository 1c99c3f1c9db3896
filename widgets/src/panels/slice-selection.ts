/** Which two-dimensional slices of a tensor are shown, and the user's edits to that choice. */
import type { Point } from "../utils/geometry.ts";

export interface SliceSelection {
  /** The axis that runs down the heat map. */
  rows: number;
  /** The axis that runs across it. */
  columns: number;
  /** The index along each axis. Those of the row and column axes are unused. */
  index: number[];
  /** If set, a grid shows consecutive slices along this axis. */
  grid_axis: number | null;
  /** The row and column at which the table of exact values starts. */
  corner: number[];
}

/** The response to the "get_slice" request. The heat maps' values follow it as binary buffers. */
export interface Slice {
  /** The number of heat maps, and the height and width of each in pixels. */
  size: number[];
  /** The number of rows and of columns that are downsampled to one pixel. */
  strides: number[];
  /** The table of exact values. */
  values: string[][];
}

export type DisplayDimension = "rows" | "columns";

/** Returns the axes whose index the user can choose. */
export function listIndexableAxes(shape: number[], selection: SliceSelection): number[] {
  if (shape.length <= 2) return [];
  const displayedAxes = [selection.rows, selection.columns];
  return [...shape.keys()].filter((axis) => shape[axis] > 1 && !displayedAxes.includes(axis));
}

/** If `axis` is already the other display dimension, the two are swapped. */
export function setDisplayAxis(
  selection: SliceSelection,
  dimension: DisplayDimension,
  axis: number,
): void {
  const otherDimension = dimension === "rows" ? "columns" : "rows";
  if (selection[otherDimension] === axis) selection[otherDimension] = selection[dimension];
  selection[dimension] = axis;
  if (selection.grid_axis === axis) selection.grid_axis = null;
  selection.corner = [0, 0];
}

export function toggleGridAxis(selection: SliceSelection, axis: number): void {
  selection.grid_axis = selection.grid_axis === axis ? null : axis;
  selection.corner = [0, 0];
}

/**
 * Moves the table of exact values to a point on a heat map, given as fractions of the map's size.
 * In a grid, this also leaves the grid for the slice of the heat map at `mapIndex`.
 */
export function selectCell(
  selection: SliceSelection,
  slice: Slice,
  mapIndex: number,
  relativePoint: Point,
): void {
  const [, height, width] = slice.size;
  const [rowStride, columnStride] = slice.strides;
  const row = getPixelIndex(relativePoint.y, height) * rowStride;
  const column = getPixelIndex(relativePoint.x, width) * columnStride;
  selection.corner = [row, column];
  if (selection.grid_axis !== null) {
    selection.index[selection.grid_axis] += mapIndex;
    selection.grid_axis = null;
  }
}

function getPixelIndex(fraction: number, pixelCount: number): number {
  return Math.max(0, Math.min(Math.floor(fraction * pixelCount), pixelCount - 1));
}
