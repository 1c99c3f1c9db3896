import type { Overlay } from "../graph/overlay.ts";
import type { GraphView } from "../protocol.ts";
import { getCategoryColour, getCurrentTheme } from "../rendering/theme.ts";
import { createElement, getHiDpiContext } from "../utils/dom.ts";
import { formatQuantity } from "../utils/formatting.ts";
import { clampValue, type Size } from "../utils/geometry.ts";

/** A bar can be one pixel wide, so the pointer may miss it by this much. */
const POINTER_RADIUS = 2;
const DEFAULT_BAR_HEIGHT = 8;
/** Narrower bars have no gap between them. */
const MAX_GAPLESS_BAR_WIDTH = 3;
const UNEXECUTED_OPACITY = 0.4;
const MIN_FAULT_MARKER_WIDTH = 3;
const POSITION_MARKER_WIDTH = 2;

/** A bar chart of the overlay's values, with the ops in execution order. */
export class Timeline {
  readonly element = createElement("canvas.timeline", {
    ariaLabel: "Timeline: click to run to an op",
  });
  private view?: GraphView;
  private overlay?: Overlay;
  private position = 0;
  /** As last drawn. Reading the element's width forces a layout of the page. */
  private width = 0;
  private animationFrameId = 0;

  constructor(onClick: (op: number) => void) {
    this.element.onclick = ({ offsetX }) => onClick(this.findOpNear(offsetX, POINTER_RADIUS));
    this.element.onpointermove = ({ offsetX }) => {
      this.element.title = this.formatTooltip(this.findOpNear(offsetX, POINTER_RADIUS));
    };
  }

  updateData(view: GraphView, overlay: Overlay | undefined, position: number): void {
    this.view = view;
    this.overlay = overlay;
    this.position = position;
    // One step updates the data several times.
    this.animationFrameId ||= requestAnimationFrame(() => {
      this.animationFrameId = 0;
      this.drawChart();
    });
  }

  drawChart(): void {
    const { view } = this;
    const size = { width: this.element.clientWidth, height: this.element.clientHeight };
    if (!view?.op_count || !size.width) return;
    this.width = size.width;
    const context = getHiDpiContext(this.element);
    const barCount = Math.min(view.op_count, size.width);
    this.drawBars(context, view, size, barCount);
    this.drawMarkers(context, view.op_count, size, barCount);
  }

  private drawBars(
    context: CanvasRenderingContext2D,
    view: GraphView,
    { width, height }: Size,
    barCount: number,
  ): void {
    const { overlay, position } = this;
    const { accent } = getCurrentTheme();
    const stride = width / barCount;
    const barWidth = stride > MAX_GAPLESS_BAR_WIDTH ? stride - 1 : stride;
    const range = overlay?.computeRange(overlay.data.values);
    for (let barIndex = 0; barIndex < barCount; barIndex++) {
      // With more ops than pixels, each bar shows the largest value within its pixel.
      const op = barCount === view.op_count ? barIndex : this.findOpNear(barIndex + 0.5, 0.5);
      const x = barIndex * stride;
      const isDimmed = position > 0 && op >= position;
      context.globalAlpha = isDimmed ? UNEXECUTED_OPACITY : 1;
      if (overlay) {
        const fraction = overlay.normalizeValue(overlay.data.values[op] ?? 0, range);
        const barHeight = 1 + (height - 3) * fraction;
        context.fillStyle = accent;
        context.fillRect(x, height - barHeight, barWidth, barHeight);
      } else {
        context.fillStyle = getCategoryColour(view.category[op]);
        context.fillRect(x, (height - DEFAULT_BAR_HEIGHT) / 2, barWidth, DEFAULT_BAR_HEIGHT);
      }
    }
    context.globalAlpha = 1;
  }

  private drawMarkers(
    context: CanvasRenderingContext2D,
    opCount: number,
    { width, height }: Size,
    barCount: number,
  ): void {
    const theme = getCurrentTheme();
    const faultMarkerWidth = Math.max(MIN_FAULT_MARKER_WIDTH, width / barCount - 1);
    context.fillStyle = theme.fault;
    for (const op of this.overlay?.data.faults ?? []) {
      context.fillRect((op / opCount) * width, 0, faultMarkerWidth, height);
    }
    const positionX = Math.min((this.position / opCount) * width, width - POSITION_MARKER_WIDTH);
    context.fillStyle = theme.currentOp;
    context.fillRect(positionX, 0, POSITION_MARKER_WIDTH, height);
  }

  private formatTooltip(op: number): string {
    const name = this.view?.name[op];
    const value = this.overlay?.data.values[op];
    return value ? `${name}: ${formatQuantity(value, this.overlay?.data.unit)}` : `${name}`;
  }

  /** Returns the op with the largest value within `radius` pixels of `x`. */
  private findOpNear(x: number, radius: number): number {
    const values = this.overlay?.data.values ?? [];
    const lastOp = this.getOpAt(x + radius);
    let bestOp = this.getOpAt(x);
    for (let op = this.getOpAt(x - radius); op <= lastOp; op++) {
      if ((values[op] ?? 0) > (values[bestOp] ?? 0)) bestOp = op;
    }
    return bestOp;
  }

  private getOpAt(x: number): number {
    const opCount = this.view?.op_count ?? 0;
    const op = Math.floor((x / this.width) * opCount);
    return clampValue(op, 0, opCount - 1);
  }
}
