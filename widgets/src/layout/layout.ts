/** Lays out one group at a time, innermost first, and caches the results. */
import type { Graph, Link } from "../graph/graph.ts";
import { FONTS, type Font } from "../rendering/fonts.ts";
import { truncateText } from "../utils/formatting.ts";
import { waitForNextTask } from "../utils/scheduling.ts";
import { type Box, createBox, EDGE_LABEL_OFFSET } from "./box.ts";
import { GroupLayout, type PlaceVertices } from "./group-layout.ts";
import { partitionLinks } from "./links.ts";
import { placeVertices } from "./placement.ts";

/** Longer labels would make their boxes too wide, or overlap those of neighbouring boxes. */
export const MAX_LABEL_LENGTH = 48;

const BOX_HEIGHTS = { group: 42, shapeGroup: 20, twoLines: 38, oneLine: 26 };
const MIN_OP_WIDTH = 72;
/** A collapsed group also shows its op count and its overlay value. */
const MIN_GROUP_WIDTH = 136;
const LABEL_PADDING = 28;
const HEADER_PADDING = 44;
const EXPAND_ICON_WIDTH = 14;
/** Rounding gives "layer.1" and "layer.11" the same width, so their parents share a layout. */
const WIDTH_INCREMENT = 16;

/** The space for a shape that is not inferred yet. A shorter label does not move the boxes. */
const MIN_EDGE_LABEL_WIDTH = 80;
/** With more results than this, those of equal shapes leave a box through one port. */
const MAX_SEPARATE_PORTS = 4;
const PORT_SPACING = 16;
/** A long layout lets the page handle events at least this often. */
const MAX_BLOCKING_MS = 50;

export type MeasureText = (text: string, font: Font) => number;

export class Layout {
  readonly expandedGroups: Set<number>;
  private readonly graph: Graph;
  private readonly measureText: MeasureText;
  /** Keyed by the vertices and their segments, so groups of one structure are placed once. */
  private readonly placementCache = new Map<string, number[]>();
  private readonly groupBoxCache = new Map<number, Promise<Box>>();
  private blockedMs = 0;

  constructor(graph: Graph, expandedGroups: Set<number>, measureText: MeasureText) {
    this.graph = graph;
    this.expandedGroups = expandedGroups;
    this.measureText = measureText;
  }

  /** Call this after a change to the labels, which determine the sizes of the boxes. */
  invalidateBoxes(): void {
    this.groupBoxCache.clear();
  }

  setExpanded(group: number, isExpanded: boolean): void {
    if (isExpanded === this.expandedGroups.has(group)) return;
    if (isExpanded) this.expandedGroups.add(group);
    else this.expandedGroups.delete(group);
    // The group's size changes, which invalidates the layout of each ancestor.
    for (const item of this.graph.getPathFromRoot(group)) this.groupBoxCache.delete(item);
  }

  async computeBox(item: number): Promise<Box> {
    if (!this.expandedGroups.has(item)) return this.computeLeafBox(item);
    const pendingBox = this.groupBoxCache.get(item) ?? this.computeGroupBox(item);
    this.groupBoxCache.set(item, pendingBox);
    // The parent positions the box and adds stubs to it, so it needs a copy.
    return { ...(await pendingBox), stubTensors: [] };
  }

  private computeLeafBox(item: number): Box {
    return createBox(item, {
      width: this.computeLeafWidth(item),
      height: this.getLeafHeight(item),
    });
  }

  private computeLeafWidth(item: number): number {
    const isGroup = this.graph.isModuleGroup(item);
    let titleWidth = this.measureLabel(this.graph.view.label[item], FONTS.title);
    if (isGroup) titleWidth += EXPAND_ICON_WIDTH;
    const captionWidth = this.measureLabel(this.graph.view.caption[item], FONTS.caption);
    const paddedWidth = Math.max(titleWidth, captionWidth) + LABEL_PADDING;
    return Math.max(roundWidth(paddedWidth), isGroup ? MIN_GROUP_WIDTH : MIN_OP_WIDTH);
  }

  private getLeafHeight(item: number): number {
    if (this.graph.isShapeGroup(item)) return BOX_HEIGHTS.shapeGroup;
    if (this.graph.isGroup(item)) return BOX_HEIGHTS.group;
    if (this.graph.view.caption[item]) return BOX_HEIGHTS.twoLines;
    return BOX_HEIGHTS.oneLine;
  }

  private async computeGroupBox(group: number): Promise<Box> {
    const { graph } = this;
    const boxes: Box[] = [];
    for (const child of graph.children[group]) boxes.push(await this.computeBox(child));
    if (this.blockedMs > MAX_BLOCKING_MS) {
      this.blockedMs = 0;
      await waitForNextTask();
    }

    const startTime = performance.now();
    const { edgeLinks, stubLinks } = partitionLinks(graph.getLinks(group));
    const boxesByItem = new Map(boxes.map((box) => [box.item, box]));
    for (const { target, tensor } of stubLinks) boxesByItem.get(target)?.stubTensors.push(tensor);
    for (const [source, links] of Map.groupBy(edgeLinks, (link) => link.source)) {
      const box = boxesByItem.get(source);
      if (box && !box.children) this.addOutputPorts(box, new Set(links.map((link) => link.tensor)));
    }

    const groupBox = new GroupLayout(boxes, edgeLinks).buildGroupBox(group, this.placeVertices, {
      minWidth: this.computeHeaderWidth(group),
      // The label of a quantised tensor has its parameters on a second line.
      hasTwoLineLabels: edgeLinks.some((link) => this.isLinkQuantized(link)),
    });
    this.blockedMs += performance.now() - startTime;
    return groupBox;
  }

  /** Gives the results of a leaf box ports that are far enough apart for their labels. */
  private addOutputPorts(box: Box, tensors: Set<number>): void {
    if (this.graph.isShapeGroup(box.item)) {
      // Its edges have no labels.
      box.outputOffsets = new Map([...tensors].map((tensor) => [tensor, box.width / 2]));
      return;
    }
    const sharesPorts = tensors.size > MAX_SEPARATE_PORTS;
    const tensorsByPort = Map.groupBy(tensors, (tensor) =>
      sharesPorts ? this.getPortKey(tensor) : tensor,
    );
    const ports = [...tensorsByPort.values()];
    const labelWidth = ports.reduce(
      (width, [tensor]) => Math.max(width, this.measureEdgeLabel(tensor)),
      0,
    );
    const pitch = labelWidth + PORT_SPACING;
    const portSpan = pitch * (ports.length - 1);
    if (ports.length > 1) box.width = Math.max(box.width, portSpan + 2 * PORT_SPACING);
    const firstOffset = (box.width - portSpan) / 2;
    box.labelOverhang = Math.max(0, labelWidth - firstOffset);
    box.outputOffsets = new Map();
    for (const [index, portTensors] of ports.entries()) {
      for (const tensor of portTensors) box.outputOffsets.set(tensor, firstOffset + index * pitch);
    }
  }

  /** Equal for the tensors whose labels are equal, whatever dimensions a run measures. */
  private getPortKey(tensor: number): string | number {
    const { tensor_shape: shapes, tensor_quantization: quantization } = this.graph.view;
    return shapes[tensor].includes("?") ? tensor : `${shapes[tensor]} ${quantization[tensor]}`;
  }

  private measureEdgeLabel(tensor: number): number {
    const { tensor_shape: shapes, tensor_quantization: quantization } = this.graph.view;
    const shapeWidth = this.measureLabel(shapes[tensor], FONTS.caption);
    const qparamsWidth = this.measureLabel(quantization[tensor] ?? "", FONTS.quantization);
    const width = EDGE_LABEL_OFFSET + Math.max(shapeWidth, qparamsWidth);
    return Math.max(MIN_EDGE_LABEL_WIDTH, roundWidth(width));
  }

  private readonly placeVertices: PlaceVertices = (vertices, segments) => {
    const cacheKey = JSON.stringify([vertices, segments]);
    const anchors = this.placementCache.get(cacheKey) ?? placeVertices(vertices, segments);
    this.placementCache.set(cacheKey, anchors);
    return anchors;
  };

  private isLinkQuantized({ tensor }: Link): boolean {
    return tensor in this.graph.view.tensor_quantization;
  }

  private computeHeaderWidth(group: number): number {
    if (group === this.graph.root) return 0;
    return this.measureLabel(this.graph.view.label[group], FONTS.groupHeader) + HEADER_PADDING;
  }

  private measureLabel(text: string, font: Font): number {
    return this.measureText(truncateText(text, MAX_LABEL_LENGTH), font);
  }
}

function roundWidth(width: number): number {
  return Math.ceil(width / WIDTH_INCREMENT) * WIDTH_INCREMENT;
}
