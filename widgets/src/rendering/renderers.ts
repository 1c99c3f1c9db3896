/** Drawing primitives, with a canvas backend for the screen and an SVG backend for export. */
import { createSvgElement } from "../utils/dom.ts";
import type { Point, Rectangle } from "../utils/geometry.ts";
import { FONT_FAMILY, type Font, formatCssFont } from "./fonts.ts";

export interface ShapeStyle {
  fill?: string;
  stroke?: string;
  strokeWidth?: number;
  isDashed?: boolean;
}

export interface TextStyle {
  font: Font;
  colour: string;
  align?: "start" | "middle" | "end";
}

export interface Renderer {
  opacity: number;
  drawRectangle(bounds: Rectangle, cornerRadius: number, style: ShapeStyle): void;
  /** Draws smooth vertical curves through the points, or a polygon if `style.fill` is set. */
  drawPath(points: Point[], style: ShapeStyle): void;
  drawText(text: string, x: number, baselineY: number, style: TextStyle): void;
}

const DASH_PATTERN = [4, 3];
/** Control characters, lone surrogates and noncharacters, which would make the XML invalid. */
const INVALID_XML_CHARACTERS = /[\p{Cc}\p{Cs}\ufffe\uffff]/gu;

/** Formats points as SVG path data, which `Path2D` also accepts. */
function formatPathData(points: Point[], isCurved: boolean): string {
  let pathData = `M${points[0].x},${points[0].y}`;
  for (let index = 1; index < points.length; index++) {
    const start = points[index - 1];
    const { x, y } = points[index];
    const middleY = (start.y + y) / 2;
    if (isCurved && x !== start.x) pathData += `C${start.x},${middleY} ${x},${middleY} ${x},${y}`;
    else pathData += `L${x},${y}`;
  }
  return pathData;
}

export class CanvasRenderer implements Renderer {
  opacity = 1;
  private readonly context: CanvasRenderingContext2D;
  private currentFont?: Font;

  /** Transforms `context` so that `origin` is at its current origin, magnified by `zoom`. */
  constructor(context: CanvasRenderingContext2D, origin: Point, zoom: number) {
    context.scale(zoom, zoom);
    context.translate(-origin.x, -origin.y);
    this.context = context;
  }

  drawRectangle({ x, y, width, height }: Rectangle, cornerRadius: number, style: ShapeStyle): void {
    const path = new Path2D();
    path.roundRect(x, y, width, height, cornerRadius);
    this.paintPath(path, style);
  }

  drawPath(points: Point[], style: ShapeStyle): void {
    this.paintPath(new Path2D(formatPathData(points, !style.fill)), style);
  }

  drawText(text: string, x: number, baselineY: number, style: TextStyle): void {
    const { context } = this;
    const { font, colour, align = "start" } = style;
    // Assigning `context.font` is slow, because the browser parses it each time.
    if (font !== this.currentFont) {
      context.font = formatCssFont(font);
      this.currentFont = font;
    }
    context.globalAlpha = this.opacity;
    context.fillStyle = colour;
    context.textAlign = align === "middle" ? "center" : align;
    context.fillText(text, x, baselineY);
  }

  private paintPath(path: Path2D, { fill, stroke, strokeWidth = 1, isDashed }: ShapeStyle): void {
    const { context } = this;
    context.globalAlpha = this.opacity;
    if (fill) {
      context.fillStyle = fill;
      context.fill(path);
    }
    if (stroke) {
      context.strokeStyle = stroke;
      context.lineWidth = strokeWidth;
      context.setLineDash(isDashed ? DASH_PATTERN : []);
      context.stroke(path);
    }
  }
}

type SvgAttributes = Record<string, string | number | undefined>;

function setAttributes(element: Element, attributes: SvgAttributes): void {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== undefined) element.setAttribute(name, `${value}`);
  }
}

export class SvgRenderer implements Renderer {
  opacity = 1;
  private readonly svg = createSvgElement("svg");

  constructor({ x, y, width, height }: Rectangle) {
    const viewBox = `${x} ${y} ${width} ${height}`;
    setAttributes(this.svg, { viewBox, width, height, "font-family": FONT_FAMILY });
  }

  drawRectangle({ x, y, width, height }: Rectangle, cornerRadius: number, style: ShapeStyle): void {
    this.appendElement("rect", { x, y, width, height, rx: cornerRadius }, style);
  }

  drawPath(points: Point[], style: ShapeStyle): void {
    this.appendElement("path", { d: formatPathData(points, !style.fill) }, style);
  }

  drawText(text: string, x: number, baselineY: number, { font, colour, align }: TextStyle): void {
    const attributes = {
      x,
      y: baselineY,
      "font-size": font.size,
      "font-weight": font.weight,
      "text-anchor": align,
    };
    const element = this.appendElement("text", attributes, { fill: colour });
    element.textContent = text.replace(INVALID_XML_CHARACTERS, " ");
  }

  serializeDocument(): string {
    return new XMLSerializer().serializeToString(this.svg);
  }

  private appendElement(tag: string, attributes: SvgAttributes, style: ShapeStyle): Element {
    const element = createSvgElement(tag);
    setAttributes(element, {
      ...attributes,
      fill: style.fill ?? "none",
      stroke: style.stroke,
      "stroke-width": style.strokeWidth,
      "stroke-dasharray": style.isDashed ? DASH_PATTERN.join(" ") : undefined,
      opacity: this.opacity,
    });
    this.svg.append(element);
    return element;
  }
}
