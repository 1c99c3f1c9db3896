/** Translates pointer and wheel events on a pane's canvas to operations on the pane. */
import { type Graph, NO_ITEM } from "../graph/graph.ts";
import { clampValue, type Point } from "../utils/geometry.ts";
import type { Pane } from "./pane.ts";

/** A press that moves at least this far is a drag, not a click. */
const MIN_DRAG_PIXELS = 5;
/** Some browsers report the wheel's movement in lines. */
const PIXELS_PER_WHEEL_LINE = 20;
/** A mouse wheel reports much larger deltas than a touchpad, and would zoom too far. */
const MAX_ZOOM_DELTA = 30;
/** The wheel delta that changes the zoom by a factor of e. */
const ZOOM_DELTA_SCALE = 130;

export function addPointerListeners(canvas: HTMLCanvasElement, pane: Pane): void {
  let dragDistance = 0;
  canvas.onpointerdown = (event) => {
    dragDistance = 0;
    canvas.setPointerCapture(event.pointerId);
  };
  canvas.onpointermove = (event) => {
    if (canvas.hasPointerCapture(event.pointerId)) {
      dragDistance += Math.abs(event.movementX) + Math.abs(event.movementY);
      pane.panBy(-event.movementX, -event.movementY);
      return;
    }
    const hit = pane.findItemAt(getEventPoint(event));
    canvas.title = hit?.isSelectable
      ? formatTooltip(pane, hit.item)
      : formatEdgeTooltip(pane, event);
    canvas.style.cursor = hit?.isSelectable ? "pointer" : "";
  };
  canvas.onclick = (event) => {
    if (dragDistance >= MIN_DRAG_PIXELS) return;
    const hit = pane.findItemAt(getEventPoint(event));
    pane.listeners.onSelect?.(hit?.isSelectable ? hit.item : NO_ITEM, event.shiftKey);
  };
  canvas.ondblclick = (event) => {
    const hit = pane.findItemAt(getEventPoint(event));
    if (hit) pane.toggleItem(hit.item);
  };
  canvas.addEventListener("wheel", (event) => handleWheel(event, pane), { passive: false });
}

function getEventPoint(event: MouseEvent): Point {
  return { x: event.offsetX, y: event.offsetY };
}

function formatTooltip(pane: Pane, item: number): string {
  const { graph } = pane;
  const title = graph.view.name[item] || graph.view.label[item];
  const isExpandable = graph.isGroup(item) || pane.getSubgraphs(item).length > 0;
  if (isExpandable) return `${title}\nDouble-click to open or close`;
  const [result] = graph.listResults(item);
  return result === undefined ? title : formatShapeTooltip(graph, title, result);
}

function formatEdgeTooltip(pane: Pane, event: MouseEvent): string {
  const tensor = pane.findTensorAt(getEventPoint(event));
  if (tensor === undefined) return "";
  return formatShapeTooltip(pane.graph, pane.graph.view.tensor_name[tensor], tensor);
}

function formatShapeTooltip(graph: Graph, title: string, tensor: number): string {
  return [title, graph.getTensorShape(tensor), ...graph.explainShape(tensor)].join("\n");
}

function handleWheel(event: WheelEvent, pane: Pane): void {
  const isZoomGesture = event.ctrlKey || event.metaKey;
  // Until the Explorer has the focus, the wheel scrolls the notebook.
  const explorerElement = pane.element.closest(".graphlab-explorer");
  const capturesWheel = explorerElement?.matches(":focus-within, .graphlab-full-size > *");
  if (!isZoomGesture && !capturesWheel) return;
  event.preventDefault();

  const pixelsPerUnit = event.deltaMode === WheelEvent.DOM_DELTA_PIXEL ? 1 : PIXELS_PER_WHEEL_LINE;
  const deltaX = event.deltaX * pixelsPerUnit;
  const deltaY = event.deltaY * pixelsPerUnit;
  if (isZoomGesture) {
    const zoomDelta = clampValue(deltaY, -MAX_ZOOM_DELTA, MAX_ZOOM_DELTA);
    pane.zoomBy(Math.exp(-zoomDelta / ZOOM_DELTA_SCALE), getEventPoint(event));
  } else {
    pane.panBy(deltaX, deltaY);
  }
}
