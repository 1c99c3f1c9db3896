/** The result of a layout, a tree of boxes, and geometric queries on it. */
import type { Link } from "../graph/graph.ts";
import { containsPoint, type Point, type Rectangle, type Size } from "../utils/geometry.ts";

export const GROUP_HEADER_HEIGHT = 24;
const STUB_HEIGHT = 16;

/** An edge's label starts this far to its right. */
export const EDGE_LABEL_OFFSET = 5;
const EDGE_LABEL_HEIGHT = 17;

/** What is drawn for a link: vertical lines, and curves between points that differ in x. */
export interface EdgePath {
  points: Point[];
  link: Link;
  /** The first edge from each port of a leaf box is labelled with the tensor's shape. */
  hasLabel: boolean;
  /** Whether it ends at a leaf box, where it has an arrowhead. */
  endsAtLeaf: boolean;
}

/** An item's bounds, relative to its parent. Only an expanded group has children. */
export interface Box extends Rectangle {
  item: number;
  /** Input tensors that are drawn as a short labelled stub instead of an edge. */
  stubTensors: number[];
  /** How far the label of its edge extends beyond its right side. */
  labelOverhang: number;
  children?: Box[];
  edgePaths?: EdgePath[];
  /** For each tensor, the x coordinate at which it crosses the top border. */
  inputOffsets?: Map<number, number>;
  /** The same for the bottom border. */
  outputOffsets?: Map<number, number>;
}

export function createBox(item: number, { width, height }: Size): Box {
  return { item, x: 0, y: 0, width, height, stubTensors: [], labelOverhang: 0 };
}

/** Returns the space that the box's stubs need above it. */
export function getStubMargin(box: Box): number {
  return box.stubTensors.length > 0 ? STUB_HEIGHT : 0;
}

/** Lists the items that are drawn as a single box: all visible items but expanded groups. */
export function listLeafItems(box: Box): number[] {
  if (!box.children) return [box.item];
  return box.children.flatMap(listLeafItems);
}

/** Returns the absolute bounds of the last item of `pathFromRoot`, if it is visible. */
export function findBounds(rootBox: Box, pathFromRoot: number[]): Rectangle | undefined {
  let box = rootBox;
  let x = 0;
  let y = 0;
  for (const item of pathFromRoot.slice(1)) {
    const child = box.children?.find((candidate) => candidate.item === item);
    if (!child) return undefined;
    box = child;
    x += child.x;
    y += child.y;
  }
  return { x, y, width: box.width, height: box.height };
}

export interface Hit {
  item: number;
  /** False in the interior of an expanded group, which is selected by its header only. */
  isSelectable: boolean;
}

/** Finds the innermost box at `point`, which is relative to `parent`. */
export function findBoxAt(parent: Box, point: Point): Hit | undefined {
  const box = parent.children?.find((child) => containsPoint(child, point));
  if (!box) return undefined;
  const localPoint = { x: point.x - box.x, y: point.y - box.y };
  const innerHit = findBoxAt(box, localPoint);
  if (innerHit) return innerHit;
  return { item: box.item, isSelectable: !box.children || localPoint.y < GROUP_HEADER_HEIGHT };
}

/** Returns the tensor whose edge label is at `point`, which is relative to `parent`. */
export function findLabelAt(
  parent: Box,
  point: Point,
  measureLabel: (tensor: number) => number,
): number | undefined {
  const box = parent.children?.find((child) => containsPoint(child, point));
  if (box) return findLabelAt(box, { x: point.x - box.x, y: point.y - box.y }, measureLabel);
  const edgePath = parent.edgePaths?.find(({ hasLabel, points: [start], link }) => {
    if (!hasLabel || point.y < start.y || point.y > start.y + EDGE_LABEL_HEIGHT) return false;
    const labelStart = start.x + EDGE_LABEL_OFFSET;
    return point.x >= start.x && point.x <= labelStart + measureLabel(link.tensor);
  });
  return edgePath?.link.tensor;
}
