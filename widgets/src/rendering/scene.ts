/** Draws the boxes and edges within a viewport, at a level of detail that depends on the zoom. */
import type { ChangeType } from "../graph/changes.ts";
import { EXTERNAL, type Graph, ItemType, type Link, NO_ITEM } from "../graph/graph.ts";
import type { Overlay } from "../graph/overlay.ts";
import { type Box, EDGE_LABEL_OFFSET, type EdgePath, GROUP_HEADER_HEIGHT } from "../layout/box.ts";
import { MAX_LABEL_LENGTH } from "../layout/layout.ts";
import { formatCount, truncateText } from "../utils/formatting.ts";
import { clampValue, expandRectangle, type Point, type Rectangle } from "../utils/geometry.ts";
import { FONTS, type Font, measureTextWidth } from "./fonts.ts";
import type { Renderer, ShapeStyle } from "./renderers.ts";
import { getCategoryColour, type Theme } from "./theme.ts";

/** Everything but the layout that affects how items are drawn. */
export interface RenderState {
  selectedItems: Set<number>;
  /** The op that executed last, or `NO_ITEM`. */
  currentOp: number;
  overlay?: Overlay;
  /** If set, all other items are dimmed. */
  highlightedItems?: Set<number>;
  changes?: Map<number, ChangeType>;
}

export interface SceneOptions {
  graph: Graph;
  state: RenderState;
  theme: Theme;
  renderer: Renderer;
  viewport: Rectangle;
  zoom: number;
}

/** At or below this zoom, text is illegible, so labels and other details are omitted. */
const DETAIL_ZOOM_THRESHOLD = 0.3;
/** An expanded group that is smaller on screen is drawn without its children. */
const MIN_DETAILED_GROUP_PIXELS = { width: 24, height: 12 };
/** Anything thinner on screen is invisible. */
const MIN_VISIBLE_PIXELS = 0.5;
/** Stubs and overlay values extend this far above a box, which culling must allow for. */
const ANNOTATION_HEIGHT = 20;
const DIMMED_OPACITY = 0.22;
const BOX_CORNER_RADIUS = 6;
const GROUP_CORNER_RADIUS = 8;
/** A repeat group is drawn as a stack, with copies at these offsets behind it. */
const STACK_OFFSETS = [5, 2.5];
const BADGE_SIZE = 15;
const ARROWHEAD = { halfWidth: 3.5, length: 6 };
/** A longer label would overlap those of neighbouring boxes. */
const MAX_STUB_LABEL_LENGTH = 14;
const CHANGE_SYMBOLS = { added: "+", removed: "−", changed: "Δ" };

export function drawScene(rootBox: Box, options: SceneOptions): void {
  options.renderer.drawRectangle(options.viewport, 0, { fill: options.theme.background });
  new Scene(options).drawGroupContents(rootBox, { x: 0, y: 0 });
}

class Scene {
  private readonly graph: Graph;
  private readonly state: RenderState;
  private readonly theme: Theme;
  private readonly renderer: Renderer;
  private readonly viewport: Rectangle;
  private readonly zoom: number;
  private readonly showsDetails: boolean;
  /** The current op and its ancestors. */
  private readonly currentItems: Set<number>;
  private readonly selectedTensors: Set<number>;

  constructor({ graph, state, theme, renderer, viewport, zoom }: SceneOptions) {
    this.graph = graph;
    this.state = state;
    this.theme = theme;
    this.renderer = renderer;
    this.viewport = viewport;
    this.zoom = zoom;
    this.showsDetails = zoom > DETAIL_ZOOM_THRESHOLD;
    this.currentItems = new Set(
      state.currentOp === NO_ITEM ? [] : graph.getPathFromRoot(state.currentOp),
    );
    this.selectedTensors = findSelectedTensors(graph, state.selectedItems);
  }

  /** Draws back to front: expanded groups, then edges, then leaf boxes. */
  drawGroupContents({ children = [], edgePaths = [] }: Box, origin: Point): void {
    const visibleChildren = [];
    for (const box of children) {
      const bounds = {
        x: origin.x + box.x,
        y: origin.y + box.y,
        width: box.width,
        height: box.height,
      };
      if (this.isBoxVisible(bounds)) visibleChildren.push({ box, bounds });
    }
    for (const { box, bounds } of visibleChildren) {
      if (box.children) this.drawExpandedGroup(box, bounds);
    }
    for (const edgePath of edgePaths) this.drawEdge(edgePath, origin);
    for (const { box, bounds } of visibleChildren) {
      if (!box.children) this.drawLeafBox(box.item, bounds);
      if (box.stubTensors.length > 0 && this.showsDetails) this.drawStub(box, bounds);
    }
  }

  private isBoxVisible({ x, y, width, height }: Rectangle): boolean {
    const { viewport } = this;
    if (x + width < viewport.x || x > viewport.x + viewport.width) return false;
    return this.isVerticalRangeVisible(y - ANNOTATION_HEIGHT, y + height);
  }

  private isVerticalRangeVisible(top: number, bottom: number): boolean {
    return bottom >= this.viewport.y && top <= this.viewport.y + this.viewport.height;
  }

  private getOpacity(item: number): number {
    const { highlightedItems } = this.state;
    if (!highlightedItems || item === EXTERNAL || highlightedItems.has(item)) return 1;
    return DIMMED_OPACITY;
  }

  private getOverlayColour(item: number): string | undefined {
    return this.state.overlay?.getColour(item, this.theme.overlayColours);
  }

  private drawExpandedGroup(box: Box, bounds: Rectangle): void {
    const { renderer, theme } = this;
    const screenWidth = bounds.width * this.zoom;
    const screenHeight = bounds.height * this.zoom;
    if (screenHeight < MIN_VISIBLE_PIXELS) return;
    const showsChildren =
      screenWidth >= MIN_DETAILED_GROUP_PIXELS.width &&
      screenHeight >= MIN_DETAILED_GROUP_PIXELS.height;

    let fill = theme.expandedGroupFills[(this.graph.depths[box.item] - 1) % 2];
    if (!showsChildren) fill = this.getOverlayColour(box.item) ?? theme.groupFill;
    const isSelected = this.state.selectedItems.has(box.item);
    const stroke = isSelected ? theme.accent : theme.border;
    const strokeWidth = isSelected ? 2 : 1;
    renderer.opacity = this.getOpacity(box.item);
    renderer.drawRectangle(bounds, GROUP_CORNER_RADIUS, { fill, stroke, strokeWidth });

    if (!showsChildren) return;
    this.drawGroupContents(box, bounds);
    if (this.showsDetails) this.drawGroupHeader(box.item, bounds);
  }

  private drawGroupHeader(group: number, bounds: Rectangle): void {
    const { renderer, theme } = this;
    const label = `▾ ${truncateLabel(this.graph.view.label[group])}`;
    const width = measureTextWidth(label, FONTS.groupHeader) + 10;
    // The label slides along the header to stay within the viewport.
    const maxX = bounds.x + bounds.width - width - 8;
    const x = clampValue(this.viewport.x, bounds.x, maxX) + 4;
    const labelBounds = { x, y: bounds.y + 3, width, height: GROUP_HEADER_HEIGHT - 6 };
    renderer.opacity = this.getOpacity(group);
    renderer.drawRectangle(labelBounds, 5, { fill: theme.groupFill });
    renderer.drawText(label, x + 5, bounds.y + 16, { font: FONTS.groupHeader, colour: theme.text });
  }

  private drawLeafBox(item: number, bounds: Rectangle): void {
    const { renderer, theme, graph } = this;
    const itemType = graph.view.item_type[item];
    const isShapeGroup = graph.isShapeGroup(item);
    const isCapsule = isShapeGroup || graph.isInputOrOutput(item);
    const cornerRadius = isCapsule ? bounds.height / 2 : BOX_CORNER_RADIUS;
    const fill = this.getLeafFill(item);
    renderer.opacity = this.getOpacity(item);

    if (itemType === ItemType.repeatGroup) {
      for (const offset of STACK_OFFSETS) {
        const copyBounds = { ...bounds, x: bounds.x + offset, y: bounds.y + offset };
        renderer.drawRectangle(copyBounds, cornerRadius, { fill, stroke: theme.border });
      }
    }
    renderer.drawRectangle(bounds, cornerRadius, {
      fill,
      ...this.getOutlineStyle(item),
      isDashed: isShapeGroup,
    });
    if (this.currentItems.has(item)) {
      const ringStyle = { stroke: theme.currentOp, strokeWidth: 2.5 };
      renderer.drawRectangle(expandRectangle(bounds, 4), cornerRadius + 3, ringStyle);
    }

    if (!this.showsDetails) return;
    if (itemType === ItemType.op) {
      const stripe = { x: bounds.x + 4, y: bounds.y + 5, width: 3, height: bounds.height - 10 };
      renderer.drawRectangle(stripe, 1.5, { fill: getCategoryColour(graph.view.category[item]) });
    }
    this.drawLabels(item, bounds);
    if (!isShapeGroup) this.drawBadge(item, bounds);
  }

  private getLeafFill(item: number): string {
    const { graph, theme } = this;
    if (graph.isInputOrOutput(item)) return theme.background;
    const overlayColour = this.getOverlayColour(item);
    if (overlayColour) return overlayColour;
    if (graph.isShapeGroup(item)) return theme.background;
    return graph.isGroup(item) ? theme.groupFill : theme.opFill;
  }

  private getOutlineStyle(item: number): ShapeStyle {
    const { theme, state } = this;
    if (state.selectedItems.has(item)) return { stroke: theme.accent, strokeWidth: 2.5 };
    if (state.overlay?.faultyItems.has(item)) return { stroke: theme.fault, strokeWidth: 2.5 };
    const changeType = state.changes?.get(item);
    if (changeType) return { stroke: this.getChangeColour(changeType), strokeWidth: 1.5 };
    return { stroke: theme.border };
  }

  private getChangeColour(changeType: ChangeType): string {
    if (changeType === "added") return this.theme.currentOp;
    if (changeType === "removed") return this.theme.fault;
    return this.theme.changed;
  }

  private drawLabels(item: number, bounds: Rectangle): void {
    const { theme, state, graph } = this;
    const centreX = bounds.x + bounds.width / 2;
    const centreY = bounds.y + bounds.height / 2;
    const label = graph.view.label[item];
    if (graph.isShapeGroup(item)) {
      this.drawCentredText(label, centreX, centreY + 3.5, FONTS.caption, theme.mutedText);
      return;
    }

    const isGroup = graph.isGroup(item);
    const isExpandable = isGroup || item in graph.view.subgraphs;
    const title = isExpandable ? `▸ ${truncateLabel(label)}` : truncateLabel(label);
    const metric = state.overlay?.formatValue(item) ?? "";
    const caption = this.formatCaption(item, metric);
    const titleY = caption ? centreY - 2.5 : centreY + 4.5;
    // Muted text has too little contrast with the overlay's colours.
    const captionColour = state.overlay ? theme.text : theme.mutedText;
    this.drawCentredText(title, centreX + 1, titleY, FONTS.title, theme.text);
    this.drawCentredText(caption, centreX + 1, centreY + 12, FONTS.caption, captionColour);
    if (metric && !isGroup) {
      this.renderer.drawText(metric, centreX - 6, bounds.y - 4, {
        font: FONTS.metric,
        colour: theme.text,
        align: "end",
      });
    }
  }

  private formatCaption(item: number, metric: string): string {
    if (!this.graph.isGroup(item)) return truncateLabel(this.graph.view.caption[item]);
    const opCount = `${formatCount(this.graph.opCounts[item])} ops`;
    return metric ? `${opCount} · ${metric}` : opCount;
  }

  private drawCentredText(text: string, x: number, y: number, font: Font, colour: string): void {
    this.renderer.drawText(text, x, y, { font, colour, align: "middle" });
  }

  /** Marks a fault or a change with a symbol, so that colour is not the only indicator. */
  private drawBadge(item: number, bounds: Rectangle): void {
    const badge = this.getBadge(item);
    if (!badge) return;
    const right = bounds.x + bounds.width;
    const badgeBounds = { x: right - 9, y: bounds.y - 7, width: BADGE_SIZE, height: BADGE_SIZE };
    this.renderer.drawRectangle(badgeBounds, BADGE_SIZE / 2, { fill: badge.fill });
    const textColour = this.theme.background;
    this.drawCentredText(badge.symbol, right - 1.5, bounds.y + 4.5, FONTS.badge, textColour);
  }

  private getBadge(item: number): { symbol: string; fill: string } | undefined {
    if (this.state.overlay?.faultyItems.has(item)) return { symbol: "!", fill: this.theme.fault };
    const changeType = this.state.changes?.get(item);
    if (!changeType) return undefined;
    return { symbol: CHANGE_SYMBOLS[changeType], fill: this.getChangeColour(changeType) };
  }

  private drawEdge(edgePath: EdgePath, origin: Point): void {
    const { renderer, theme } = this;
    const { link, points: localPoints } = edgePath;
    const startY = origin.y + localPoints[0].y;
    const endY = origin.y + localPoints[localPoints.length - 1].y;
    if (!this.isVerticalRangeVisible(Math.min(startY, endY), Math.max(startY, endY))) return;

    const points = localPoints.map(({ x, y }) => ({ x: x + origin.x, y: y + origin.y }));
    const isSelected = this.selectedTensors.has(link.tensor);
    const stroke = isSelected ? theme.accent : theme.edge;
    const strokeWidth = Math.max(isSelected ? 2 : 1.2, MIN_VISIBLE_PIXELS / this.zoom);
    renderer.opacity = Math.min(this.getOpacity(link.source), this.getOpacity(link.target));
    renderer.drawPath(points, { stroke, strokeWidth });

    if (!this.showsDetails) return;
    if (edgePath.endsAtLeaf) this.drawArrowhead(points[points.length - 1], stroke);
    if (!edgePath.hasLabel || this.graph.isShapeGroup(link.source)) return;
    this.drawEdgeLabel(link, points[0]);
  }

  private drawArrowhead(tip: Point, fill: string): void {
    const leftCorner = { x: tip.x - ARROWHEAD.halfWidth, y: tip.y - ARROWHEAD.length };
    const rightCorner = { x: tip.x + ARROWHEAD.halfWidth, y: tip.y - ARROWHEAD.length };
    this.renderer.drawPath([tip, leftCorner, rightCorner], { fill });
  }

  private drawEdgeLabel({ source, tensor }: Link, start: Point): void {
    const { renderer, theme, graph } = this;
    const shape = graph.getTensorShape(tensor);
    const qparams = graph.view.tensor_quantization[tensor];
    const x = start.x + EDGE_LABEL_OFFSET;
    let y = start.y + 13;
    if (graph.view.item_type[source] === ItemType.repeatGroup) y += STACK_OFFSETS[1];
    const shapeLabel = truncateLabel(shape);
    renderer.drawText(shapeLabel, x, y, { font: FONTS.caption, colour: theme.mutedText });
    if (qparams)
      renderer.drawText(qparams, x, y + 12, { font: FONTS.quantization, colour: theme.accent });
  }

  private drawStub(box: Box, bounds: Rectangle): void {
    const { renderer, theme } = this;
    const [tensor] = box.stubTensors;
    const label = formatStubLabel(this.graph.view.tensor_name[tensor], box.stubTensors.length);
    // On a leaf box, the stub is to the right of the edge that arrives at the centre.
    const offset = box.inputOffsets?.get(tensor) ?? bounds.width / 2 + 14;
    const end = { x: bounds.x + offset, y: bounds.y };
    const start = { x: end.x, y: end.y - 9 };
    const circle = { x: end.x - 2.5, y: end.y - 13, width: 5, height: 5 };
    renderer.opacity = this.getOpacity(box.item);
    renderer.drawPath([start, end], { stroke: theme.edge });
    renderer.drawRectangle(circle, 2.5, { stroke: theme.edge });
    renderer.drawText(label, end.x + 6, end.y - 7, { font: FONTS.stub, colour: theme.mutedText });
  }
}

/** Returns the inputs and outputs of the selected item, if exactly one is selected. */
function findSelectedTensors(graph: Graph, selectedItems: Set<number>): Set<number> {
  if (selectedItems.size !== 1) return new Set();
  const [item] = selectedItems;
  const edges = [...graph.incomingEdges[item], ...graph.outgoingEdges[item]];
  return new Set(edges.map((edge) => graph.view.tensor[edge]));
}

function formatStubLabel(tensorName: string, stubCount: number): string {
  // PyTorch's exporter appends this suffix. Before it, the end of a name is the most specific part.
  let label = tensorName.replace(/_output_\d+$/, "");
  if (label.length > MAX_STUB_LABEL_LENGTH) label = `…${label.slice(1 - MAX_STUB_LABEL_LENGTH)}`;
  if (stubCount > 1) label += ` +${stubCount - 1}`;
  return label;
}

function truncateLabel(text: string): string {
  return truncateText(text, MAX_LABEL_LENGTH);
}
