/** Lays out the boxes of one group in layers, and routes its edges between them. */
import { EXTERNAL, type Link } from "../graph/graph.ts";
import type { Point } from "../utils/geometry.ts";
import { type Box, createBox, type EdgePath, GROUP_HEADER_HEIGHT, getStubMargin } from "./box.ts";
import { assignLayers, type NodePair } from "./layers.ts";
import type { Vertex } from "./placement.ts";

const BOX_SPACING = 24;
const EDGE_SPACING = 14;
/** This many edges between two boxes, such as those of a KV cache, are bundled. */
const MIN_BUNDLE_SIZE = 3;
const SIDE_PADDING = 6;
/** Below each layer, an edge runs straight beside its label, may bend, and has an arrowhead. */
const LABEL_HEIGHTS = { oneLine: 17, twoLines: 29 };
const ARROW_HEIGHT = 9;
/** A bend gets more height the further it moves sideways, so that it is never horizontal. */
const BEND_HEIGHT = { min: 12, max: 48, perPixel: 0.1 };
const TOP_PADDING = GROUP_HEADER_HEIGHT + 6;
const BOTTOM_PADDING = 12;

export type PlaceVertices = (vertices: Vertex[], segments: NodePair[]) => number[];

export interface GroupLayoutOptions {
  minWidth?: number;
  hasTwoLineLabels?: boolean;
}

/** A link, and the vertices that it passes from its source to its target. */
interface Route {
  link: Link;
  vertices: number[];
  /** Equal for the routes that leave their source at the same point. */
  portKey: string;
}

/** The vertical extent of a layer, and of the bends below it. */
interface Band {
  top: number;
  bendTop: number;
  bendBottom: number;
}

/** The first vertices are the boxes. The others are points on the edges. */
export class GroupLayout {
  private readonly boxes: Box[];
  private readonly vertexByItem: Map<number, number>;
  private readonly vertices: Vertex[];
  private readonly routes: Route[] = [];
  private readonly segments = new Map<string, NodePair>();
  /** Routes from one port share their points, so a tensor with many consumers is one trunk. */
  private readonly pointsByKey = new Map<string, number>();
  private readonly lastLayer: number;
  private readonly hasInputs: boolean;
  private readonly hasOutputs: boolean;

  /** The layout takes ownership of `boxes`, and sets their positions. */
  constructor(boxes: Box[], links: Link[]) {
    this.boxes = boxes;
    this.vertexByItem = new Map(boxes.map((box, index) => [box.item, index]));
    this.hasInputs = links.some((link) => link.source === EXTERNAL);
    this.hasOutputs = links.some((link) => link.target === EXTERNAL);

    const drawnLinks = links.filter((link) => link.source !== link.target);
    const innerEdges = drawnLinks
      .filter((link) => link.source !== EXTERNAL && link.target !== EXTERNAL)
      .map((link): NodePair => [this.getVertex(link.source), this.getVertex(link.target)]);
    // The points at which tensors enter and leave the group have the first and the last layer.
    const layers = assignLayers(boxes.length, innerEdges).map((layer) => layer + 1);
    this.lastLayer = layers.reduce((a, b) => Math.max(a, b), 0) + 1;
    this.vertices = boxes.map((box, index) => ({
      layer: layers[index],
      left: getAnchorOffset(box) + BOX_SPACING / 2,
      right: box.width - getAnchorOffset(box) + Math.max(box.labelOverhang, BOX_SPACING / 2),
    }));
    const linksByEnds = Map.groupBy(drawnLinks, ({ source, target }) => `${source} to ${target}`);
    for (const [ends, parallelLinks] of linksByEnds) {
      const bundleKey = parallelLinks.length >= MIN_BUNDLE_SIZE ? ends : undefined;
      for (const link of parallelLinks) this.addRoute(link, bundleKey);
    }
  }

  private getVertex(item: number): number {
    return this.vertexByItem.get(item) as number;
  }

  /** Routes with the same `bundleKey` run as one line between their ends. */
  private addRoute(link: Link, bundleKey?: string): void {
    const { source, target, tensor } = link;
    const sourceBox = source === EXTERNAL ? undefined : this.boxes[this.getVertex(source)];
    const portKey = `${source}:${sourceBox?.outputOffsets?.get(tensor) ?? `tensor ${tensor}`}`;
    const first = sourceBox ? this.getVertex(source) : this.addPoint(portKey, 0);
    const last =
      target === EXTERNAL
        ? this.addPoint(`output ${tensor}`, this.lastLayer)
        : this.getVertex(target);

    const vertices = [first];
    for (let layer = this.vertices[first].layer + 1; layer < this.vertices[last].layer; layer++) {
      vertices.push(this.addPoint(bundleKey ?? portKey, layer));
    }
    vertices.push(last);
    this.routes.push({ link, vertices, portKey });
    if (this.vertices[last].layer <= this.vertices[first].layer) return; // It closes a cycle.
    for (let index = 1; index < vertices.length; index++) {
      const segment: NodePair = [vertices[index - 1], vertices[index]];
      this.segments.set(segment.join(), segment);
    }
  }

  /** Adds a vertex for a point on an edge unless it exists, and returns its index. */
  private addPoint(portKey: string, layer: number): number {
    const key = `${portKey}@${layer}`;
    if (!this.pointsByKey.has(key)) {
      this.pointsByKey.set(key, this.vertices.length);
      this.vertices.push({ layer, left: EDGE_SPACING / 2, right: EDGE_SPACING / 2 });
    }
    return this.pointsByKey.get(key) as number;
  }

  buildGroupBox(group: number, placeVertices: PlaceVertices, options: GroupLayoutOptions): Box {
    const { minWidth = 0, hasTwoLineLabels = false } = options;
    const rawAnchors = placeVertices(this.vertices, [...this.segments.values()]);
    const { anchors, width } = this.fitHorizontally(rawAnchors, minWidth);
    for (const [index, box] of this.boxes.entries()) box.x = anchors[index] - getAnchorOffset(box);
    this.uncrossLeafPorts(anchors);

    const routeXs = this.routes.map((route) => this.listRouteXs(route, anchors));
    const labelHeight = hasTwoLineLabels ? LABEL_HEIGHTS.twoLines : LABEL_HEIGHTS.oneLine;
    const bands = this.computeBands(routeXs, labelHeight);
    for (const [index, box] of this.boxes.entries()) {
      box.y = bands[this.vertices[index].layer].top + getStubMargin(box);
    }

    const contentBottom = this.boxes.reduce((y, box) => Math.max(y, box.y + box.height), 0);
    const height = this.hasOutputs ? bands[this.lastLayer].top : contentBottom + BOTTOM_PADDING;
    const groupBox = createBox(group, { width, height });
    groupBox.children = this.boxes;
    groupBox.edgePaths = [];
    groupBox.inputOffsets = new Map();
    groupBox.outputOffsets = new Map();
    const labelledPorts = new Set<string>();
    for (const [index, route] of this.routes.entries()) {
      const { source, target, tensor } = route.link;
      const edgePath = this.buildEdgePath(route, routeXs[index], bands);
      edgePath.hasLabel &&= !labelledPorts.has(route.portKey);
      labelledPorts.add(route.portKey);
      groupBox.edgePaths.push(edgePath);
      if (source === EXTERNAL) groupBox.inputOffsets.set(tensor, routeXs[index][0]);
      if (target === EXTERNAL) groupBox.outputOffsets.set(tensor, routeXs[index].at(-1) as number);
    }
    return groupBox;
  }

  /** Shifts the vertices into a box that starts at zero and is at least `minWidth` wide. */
  private fitHorizontally(anchors: number[], minWidth: number) {
    let left = Infinity;
    let right = -Infinity;
    for (const [index, vertex] of this.vertices.entries()) {
      left = Math.min(left, anchors[index] - vertex.left);
      right = Math.max(right, anchors[index] + vertex.right);
    }
    const contentWidth = Math.max(0, right - left);
    const width = Math.max(minWidth, contentWidth + 2 * SIDE_PADDING);
    const shift = (width - contentWidth) / 2 - left;
    return { anchors: anchors.map((anchor) => anchor + shift), width };
  }

  /** The ports of a leaf box are interchangeable, so they take the order of their edges. */
  private uncrossLeafPorts(anchors: number[]): void {
    const routesBySource = Map.groupBy(this.routes, (route) => route.link.source);
    for (const box of this.boxes) {
      const offsets = box.outputOffsets;
      if (box.children || !offsets || offsets.size < 2) continue;
      const routes = routesBySource.get(box.item) ?? [];
      routes.sort((a, b) => anchors[a.vertices[1]] - anchors[b.vertices[1]]);
      const oldOffsets = [...new Set(routes.map(({ link }) => offsets.get(link.tensor) as number))];
      const newOffsets = oldOffsets.toSorted((a, b) => a - b);
      for (const [tensor, offset] of offsets) {
        offsets.set(tensor, newOffsets[oldOffsets.indexOf(offset)] ?? offset);
      }
    }
  }

  /** Returns the x coordinate at which the route passes each of its vertices. */
  private listRouteXs({ link, vertices }: Route, anchors: number[]): number[] {
    return vertices.map((vertex, index) => {
      const box: Box | undefined = this.boxes[vertex];
      if (!box) return anchors[vertex];
      const offsets = index === 0 ? box.outputOffsets : box.inputOffsets;
      return box.x + (offsets?.get(link.tensor) ?? box.width / 2);
    });
  }

  private computeBands(routeXs: number[][], labelHeight: number): Band[] {
    const heights = new Array<number>(this.lastLayer + 1).fill(0);
    for (const [index, box] of this.boxes.entries()) {
      const { layer } = this.vertices[index];
      // An expanded group's labels are inside it.
      const height = getStubMargin(box) + box.height + (box.children ? 0 : labelHeight);
      heights[layer] = Math.max(heights[layer], height);
    }
    const maxShifts = heights.map(() => 0);
    for (const [routeIndex, xs] of routeXs.entries()) {
      for (let index = 1; index < xs.length; index++) {
        const { layer } = this.vertices[this.routes[routeIndex].vertices[index - 1]];
        maxShifts[layer] = Math.max(maxShifts[layer], Math.abs(xs[index] - xs[index - 1]));
      }
    }

    heights[0] = this.hasInputs ? GROUP_HEADER_HEIGHT : TOP_PADDING - ARROW_HEIGHT;
    const bands: Band[] = [];
    let top = 0;
    for (const [layer, height] of heights.entries()) {
      const bendTop = top + height;
      const bendBottom = bendTop + computeBendHeight(maxShifts[layer]);
      bands.push({ top, bendTop, bendBottom });
      top = bendBottom + ARROW_HEIGHT;
    }
    return bands;
  }

  private buildEdgePath({ link, vertices }: Route, xs: number[], bands: Band[]): EdgePath {
    const sourceBox: Box | undefined = this.boxes[vertices[0]];
    const targetBox: Box | undefined = this.boxes[vertices.at(-1) as number];
    const points: Point[] = [{ x: xs[0], y: sourceBox ? sourceBox.y + sourceBox.height : 0 }];
    for (let index = 1; index < vertices.length; index++) {
      if (xs[index] === xs[index - 1]) continue;
      const { bendTop, bendBottom } = bands[this.vertices[vertices[index - 1]].layer];
      points.push({ x: xs[index - 1], y: bendTop }, { x: xs[index], y: bendBottom });
    }
    points.push({ x: xs.at(-1) as number, y: targetBox?.y ?? bands[this.lastLayer].top });
    return { points, link, hasLabel: isLeafBox(sourceBox), endsAtLeaf: isLeafBox(targetBox) };
  }
}

/** An expanded group is aligned by the edges that enter it, or else by those that leave it. */
function getAnchorOffset(box: Box): number {
  const portOffsets = box.inputOffsets?.size ? box.inputOffsets : box.outputOffsets;
  if (!box.children || !portOffsets?.size) return box.width / 2;
  const offsets = [...portOffsets.values()].sort((a, b) => a - b);
  return offsets[Math.floor((offsets.length - 1) / 2)];
}

function computeBendHeight(shift: number): number {
  if (shift < 1) return 0;
  return Math.min(BEND_HEIGHT.max, BEND_HEIGHT.min + BEND_HEIGHT.perPixel * shift);
}

function isLeafBox(box: Box | undefined): boolean {
  return box !== undefined && !box.children;
}
