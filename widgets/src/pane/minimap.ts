import type { Box } from "../layout/box.ts";
import { GROUP_HEADER_HEIGHT } from "../layout/box.ts";
import { getCurrentTheme, type Theme } from "../rendering/theme.ts";
import { createElement, getHiDpiContext } from "../utils/dom.ts";
import type { Point, Rectangle } from "../utils/geometry.ts";

// These match the size of .gl-minimap in the style sheet.
const WIDTH = 64;
const HEIGHT = 130;
/** A group that is no higher on the minimap is drawn without its children. */
const MAX_SOLID_GROUP_PIXELS = 4;
const MIN_VIEWPORT_PIXELS = 3;
/** The root's empty bottom padding need not be in the viewport. */
const ROOT_BOTTOM_PADDING = 12;
const VIEWPORT_ALPHA_HEX = "44";

/** An overview of the graph. It is stretched, as a deep model is far higher than it is wide. */
export class Minimap {
  readonly element = createElement("canvas.minimap", { title: "Click or drag to move" });
  private cachedThumbnail?: HTMLCanvasElement;

  /** `onNavigate` receives the pointer's position as fractions of the graph's size. */
  constructor(onNavigate: (relativePosition: Point) => void) {
    const handlePointer = ({ buttons, offsetX, offsetY }: PointerEvent) => {
      if (buttons) onNavigate({ x: offsetX / WIDTH, y: offsetY / HEIGHT });
    };
    this.element.onpointerdown = handlePointer;
    this.element.onpointermove = handlePointer;
  }

  invalidateThumbnail(): void {
    this.cachedThumbnail = undefined;
  }

  drawOverview(rootBox: Box, viewport: Rectangle, faultyItems?: Set<number>): void {
    this.element.hidden = isEntireGraphVisible(rootBox, viewport);
    if (this.element.hidden) return;
    const theme = getCurrentTheme();
    this.cachedThumbnail ??= renderThumbnail(rootBox, theme, faultyItems);
    const context = getHiDpiContext(this.element, WIDTH, HEIGHT);
    context.drawImage(this.cachedThumbnail, 0, 0, WIDTH, HEIGHT);

    const { x, y, width, height } = scaleToMinimap(viewport, rootBox);
    context.fillStyle = `${theme.accent}${VIEWPORT_ALPHA_HEX}`;
    context.fillRect(
      x,
      y,
      Math.max(MIN_VIEWPORT_PIXELS, width),
      Math.max(MIN_VIEWPORT_PIXELS, height),
    );
  }
}

function isEntireGraphVisible(rootBox: Box, { x, y, width, height }: Rectangle): boolean {
  const coversWidth = x <= 0 && x + width >= rootBox.width;
  const coversHeight =
    y <= GROUP_HEADER_HEIGHT && y + height >= rootBox.height - ROOT_BOTTOM_PADDING;
  return coversWidth && coversHeight;
}

function scaleToMinimap({ x, y, width, height }: Rectangle, rootBox: Box): Rectangle {
  const scaleX = WIDTH / rootBox.width;
  const scaleY = HEIGHT / rootBox.height;
  return { x: x * scaleX, y: y * scaleY, width: width * scaleX, height: height * scaleY };
}

function renderThumbnail(rootBox: Box, theme: Theme, faultyItems?: Set<number>): HTMLCanvasElement {
  const canvas = createElement("canvas");
  const context = getHiDpiContext(canvas, WIDTH, HEIGHT);

  function drawBox(box: Box, left: number, top: number): void {
    const bounds = { x: left, y: top, width: box.width, height: box.height };
    const { x, y, width, height } = scaleToMinimap(bounds, rootBox);
    if (box.children && height > MAX_SOLID_GROUP_PIXELS) {
      for (const child of box.children) drawBox(child, left + child.x, top + child.y);
      return;
    }
    context.fillStyle = faultyItems?.has(box.item) ? theme.fault : theme.border;
    // Half a pixel separates consecutive boxes.
    context.fillRect(x, y, Math.max(1, width), Math.max(1, height - 0.5));
  }

  drawBox(rootBox, 0, 0);
  return canvas;
}
