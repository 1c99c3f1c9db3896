/** Orders and positions the vertices within their layers, with dagre. */
import { Graph, layout } from "@dagrejs/dagre";
import type { NodePair } from "./layers.ts";

/** A vertex is aligned by its anchor, at which its edges arrive. */
export interface Vertex {
  layer: number;
  /** The space that it needs to the left of its anchor. */
  left: number;
  right: number;
}

/** Reducing the crossings of more vertices than this would block the page for seconds. */
const MAX_REORDERED_VERTICES = 1000;
/** dagre recurses twice for each layer, so a deeper graph would overflow the stack. */
const MAX_DAGRE_LAYERS = 1000;

/** Returns the x coordinate of each vertex's anchor. Each segment joins two adjacent layers. */
export function placeVertices(vertices: Vertex[], segments: NodePair[]): number[] {
  const layerCount = new Set(vertices.map((vertex) => vertex.layer)).size;
  const isChain = layerCount === vertices.length;
  const skipsDagre = isChain || layerCount > MAX_DAGRE_LAYERS;
  const centres = skipsDagre ? vertices.map(() => 0) : runDagre(vertices, segments);
  return separateVertices(vertices, centres);
}

function runDagre(vertices: Vertex[], segments: NodePair[]): number[] {
  const graph = new Graph();
  graph.setGraph({ ranker: "none", nodesep: 0, edgesep: 0 });
  for (const [index, { layer, left, right }] of vertices.entries()) {
    // dagre reserves the odd ranks for the midpoints of the edges.
    graph.setNode(`${index}`, { rank: 2 * layer, width: left + right, height: 1 });
  }
  for (const [source, target] of segments) graph.setEdge(`${source}`, `${target}`, {});
  layout(graph, { disableOptimalOrderHeuristic: vertices.length > MAX_REORDERED_VERTICES });
  const centres = vertices.map((_, index) => Math.round(graph.node(`${index}`).x));
  return isMostlyReversed(vertices, centres) ? centres.map((centre) => -centre) : centres;
}

/** A mirror image has the same crossings, so the one in execution order is preferred. */
function isMostlyReversed(vertices: Vertex[], centres: number[]): boolean {
  const previousCentresByLayer = new Map<number, number>();
  let orderBalance = 0;
  for (const [index, { layer }] of vertices.entries()) {
    orderBalance += Math.sign(
      centres[index] - (previousCentresByLayer.get(layer) ?? centres[index]),
    );
    previousCentresByLayer.set(layer, centres[index]);
  }
  return orderBalance < 0;
}

/**
 * dagre aligns centres, and an anchor need not be one. This moves each column of vertices to the
 * right until none overlaps its neighbour, so that straight edges stay straight.
 */
function separateVertices(vertices: Vertex[], centres: number[]): number[] {
  const columns = Map.groupBy(vertices.keys(), (index) => centres[index]);
  const rightEdgesByLayer = new Map<number, number>();
  const anchors = [...centres];

  function getMinAnchor(index: number): number {
    const { layer, left } = vertices[index];
    return (rightEdgesByLayer.get(layer) ?? -Infinity) + left;
  }

  for (const [centre, column] of [...columns].sort(([a], [b]) => a - b)) {
    const columnAnchor = column.reduce((x, index) => Math.max(x, getMinAnchor(index)), centre);
    for (const index of column) {
      anchors[index] = Math.max(columnAnchor, getMinAnchor(index));
      rightEdgesByLayer.set(vertices[index].layer, anchors[index] + vertices[index].right);
    }
  }
  return anchors;
}
