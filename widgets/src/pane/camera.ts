/** Maps between screen coordinates and graph coordinates. */
import type { Box } from "../layout/box.ts";
import { clampValue, type Point, type Rectangle, type Size } from "../utils/geometry.ts";

/** `x` and `y` are the graph coordinates of the canvas's top-left corner. */
export interface Camera extends Point {
  zoom: number;
}

export interface FitOptions {
  /** If the entire graph would need a lower zoom, only its top is shown. */
  minZoom?: number;
  /** Horizontal space for the labels that extend beyond the layout, such as those of stubs. */
  labelMargin?: number;
}

/** The breadcrumbs cover this much of the top of the canvas. */
export const TOP_MARGIN = 28;
const DEFAULT_LABEL_MARGIN = 24;
/** Fitting does not magnify a small graph beyond this. */
const MAX_FIT_ZOOM = 1.1;
const MAX_ZOOM = 4;
const MIN_ZOOM = 0.1;
/** A very deep graph may go below `MIN_ZOOM`, until it is this high on screen. */
const MIN_GRAPH_HEIGHT_PIXELS = 300;
/** Panning leaves this much of the graph in the viewport, so the user cannot lose it. */
const MIN_OVERLAP = { horizontal: 40, top: 80, bottom: 60 };

export function getViewport({ x, y, zoom }: Camera, canvasSize: Size): Rectangle {
  return { x, y, width: canvasSize.width / zoom, height: canvasSize.height / zoom };
}

export function toGraphPoint(camera: Camera, screenPoint: Point): Point {
  return { x: camera.x + screenPoint.x / camera.zoom, y: camera.y + screenPoint.y / camera.zoom };
}

/** If the graph is wider than the canvas, the camera shows its child with the largest weight. */
export function fitCamera(
  rootBox: Box,
  canvasSize: Size,
  { minZoom = 0, labelMargin = DEFAULT_LABEL_MARGIN }: FitOptions = {},
  weightsByItem: number[] = [],
): Camera {
  const zoomForWidth = canvasSize.width / (rootBox.width + labelMargin);
  const zoomForHeight = (canvasSize.height - TOP_MARGIN) / rootBox.height;
  const zoom = Math.max(minZoom, Math.min(MAX_FIT_ZOOM, zoomForWidth, zoomForHeight));

  let centreX = rootBox.width / 2;
  const mainBox = rootBox.children?.toSorted(
    (a, b) => weightsByItem[b.item] - weightsByItem[a.item],
  )[0];
  const overflowsCanvas = rootBox.width * zoom > canvasSize.width;
  if (overflowsCanvas && mainBox) {
    const halfWidth = canvasSize.width / zoom / 2;
    centreX = clampValue(mainBox.x + mainBox.width / 2, halfWidth, rootBox.width - halfWidth);
  }

  const unusedHeight = canvasSize.height / zoom - rootBox.height;
  const topPadding = Math.max(unusedHeight / 2, 8);
  return { x: centreX - canvasSize.width / zoom / 2, y: -topPadding, zoom };
}

export function clampZoom(zoom: number, graphHeight: number): number {
  const minZoom = Math.min(MIN_ZOOM, MIN_GRAPH_HEIGHT_PIXELS / graphHeight);
  return clampValue(zoom, minZoom, MAX_ZOOM);
}

export function clampPosition({ x, y }: Point, viewportSize: Size, graphSize: Size): Point {
  const { horizontal, top, bottom } = MIN_OVERLAP;
  return {
    x: clampValue(x, horizontal - viewportSize.width, graphSize.width - horizontal),
    y: clampValue(y, top - viewportSize.height, graphSize.height - bottom),
  };
}

/** Of a box that is higher than half the viewport, only that much needs to be shown. */
function getRevealedHeight(bounds: Rectangle, viewportSize: Size): number {
  return Math.min(bounds.height, viewportSize.height / 2);
}

export function isInViewport(bounds: Rectangle, viewport: Rectangle): boolean {
  const right = bounds.x + bounds.width;
  const bottom = bounds.y + getRevealedHeight(bounds, viewport);
  const fitsHorizontally = bounds.x >= viewport.x && right <= viewport.x + viewport.width;
  const fitsVertically =
    bounds.y >= viewport.y + TOP_MARGIN && bottom <= viewport.y + viewport.height;
  return fitsHorizontally && fitsVertically;
}

/** Returns the camera position that puts `bounds` in the centre of the viewport. */
export function computeCentredPosition(bounds: Rectangle, viewportSize: Size): Point {
  return {
    x: bounds.x + (bounds.width - viewportSize.width) / 2,
    y: bounds.y + (getRevealedHeight(bounds, viewportSize) - viewportSize.height) / 2,
  };
}
