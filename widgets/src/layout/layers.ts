/** Assigns the nodes of a directed graph to layers, so that its edges point downwards. */

export type NodePair = [source: number, target: number];

/**
 * Returns each node's layer. A node is as high as its predecessors allow, unless moving it down
 * to its successors shortens its edges. In a cycle, one edge points upwards.
 */
export function assignLayers(nodeCount: number, edges: NodePair[]): number[] {
  const predecessors = Array.from({ length: nodeCount }, () => new Set<number>());
  const successors = Array.from({ length: nodeCount }, () => new Set<number>());
  for (const [source, target] of edges) {
    successors[source].add(target);
    predecessors[target].add(source);
  }

  const order = sortTopologically(predecessors, successors);
  const layers = new Array<number>(nodeCount).fill(-1);
  for (const node of order) {
    let layer = 0;
    for (const source of predecessors[node]) layer = Math.max(layer, layers[source] + 1);
    layers[node] = layer;
  }
  for (const node of order.reverse()) {
    if (successors[node].size === 0 || successors[node].size < predecessors[node].size) continue;
    let lowestLayer = Infinity;
    for (const target of successors[node]) lowestLayer = Math.min(lowestLayer, layers[target] - 1);
    layers[node] = Math.max(layers[node], lowestLayer);
  }
  return layers;
}

/** Kahn's algorithm. Where only cycles remain, it continues at the lowest remaining node. */
function sortTopologically(predecessors: Set<number>[], successors: Set<number>[]): number[] {
  const inDegrees = predecessors.map((sources) => sources.size);
  const order = new Set([...inDegrees.keys()].filter((node) => inDegrees[node] === 0));
  let lowestRemainingNode = 0;
  let visitedCount = 0;
  if (order.size === 0 && inDegrees.length > 0) order.add(0);
  // Iterating over a Set also visits the elements that are added during the loop.
  for (const node of order) {
    for (const target of successors[node]) {
      inDegrees[target]--;
      if (inDegrees[target] === 0) order.add(target);
    }
    visitedCount++;
    if (visitedCount === order.size && order.size < inDegrees.length) {
      while (order.has(lowestRemainingNode)) lowestRemainingNode++;
      order.add(lowestRemainingNode);
    }
  }
  return [...order];
}
