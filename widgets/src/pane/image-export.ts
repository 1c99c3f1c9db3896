/** Exports a graph as it is expanded, with every label, whatever the zoom. */
import type { Box } from "../layout/box.ts";
import { CanvasRenderer, type Renderer, SvgRenderer } from "../rendering/renderers.ts";
import { drawScene, type SceneOptions } from "../rendering/scene.ts";
import { getCurrentTheme } from "../rendering/theme.ts";
import { createElement } from "../utils/dom.ts";
import { expandRectangle, type Rectangle } from "../utils/geometry.ts";

export interface ExportedScene extends Pick<SceneOptions, "graph" | "state" | "viewport"> {
  rootBox: Box;
}

const MARGIN = 16;
/** Pixels per unit of the graph, in order of preference. Text is legible at both. */
const PNG_SCALES = [2, 1];
// Every browser can allocate a canvas within these limits.
const MAX_PNG_SIDE = 16_384;
const MAX_PNG_PIXELS = 100_000_000;

export function exportSvg(scene: ExportedScene): Blob {
  const region = chooseRegion(scene);
  const renderer = new SvgRenderer(region);
  drawRegion(scene, region, renderer);
  return new Blob([renderer.serializeDocument()], { type: "image/svg+xml" });
}

/** A graph that is higher than an image can be continues in further columns. */
export async function exportPng(scene: ExportedScene): Promise<Blob | null> {
  const region = chooseRegion(scene);
  const fitsOneColumn = (scale: number) => region.height * scale <= MAX_PNG_SIDE;
  for (const scale of PNG_SCALES) {
    if (scale > 1 && !fitsOneColumn(scale)) continue;
    const columnCount = Math.ceil((region.height * scale) / MAX_PNG_SIDE);
    const width = region.width * columnCount * scale;
    const height = Math.ceil(region.height / columnCount) * scale;
    if (width > MAX_PNG_SIDE || width * height > MAX_PNG_PIXELS) continue;
    const canvas = createElement("canvas", { width, height });
    drawColumns(scene, region, canvas, scale);
    return new Promise((resolve) => canvas.toBlob(resolve));
  }
  throw new Error("This view is too large for a legible PNG. Export it as SVG, or zoom in.");
}

function drawColumns(
  scene: ExportedScene,
  region: Rectangle,
  canvas: HTMLCanvasElement,
  scale: number,
): void {
  const context = canvas.getContext("2d") as CanvasRenderingContext2D;
  const columnWidth = region.width * scale;
  const height = canvas.height / scale;
  for (let column = 0; column * columnWidth < canvas.width; column++) {
    const columnRegion = { ...region, y: region.y + column * height, height };
    context.save();
    context.translate(column * columnWidth, 0);
    drawRegion(scene, columnRegion, new CanvasRenderer(context, columnRegion, scale));
    context.restore();
  }
}

function drawRegion(scene: ExportedScene, viewport: Rectangle, renderer: Renderer): void {
  const { rootBox, graph, state } = scene;
  drawScene(rootBox, { graph, state, theme: getCurrentTheme(), renderer, viewport, zoom: 1 });
}

/** The entire graph or, if that is too large for an image, its part in the viewport. */
function chooseRegion({ rootBox, viewport: visibleRegion }: ExportedScene): Rectangle {
  const bounds = expandRectangle(rootBox, MARGIN);
  const fitsImage = bounds.width <= MAX_PNG_SIDE && bounds.width * bounds.height <= MAX_PNG_PIXELS;
  const viewport = fitsImage ? bounds : visibleRegion;
  const x = Math.floor(Math.max(viewport.x, bounds.x));
  const y = Math.floor(Math.max(viewport.y, bounds.y));
  const right = Math.min(viewport.x + viewport.width, bounds.x + bounds.width);
  const bottom = Math.min(viewport.y + viewport.height, bounds.y + bounds.height);
  return {
    x,
    y,
    width: Math.max(1, Math.ceil(right - x)),
    height: Math.max(1, Math.ceil(bottom - y)),
  };
}
