/** Which groups are expanded, and which items are visible as a result. */
import { type Graph, ItemType } from "./graph.ts";

/** A graph with at most this many drawn ops is legible with most of its groups expanded. */
const SMALL_GRAPH_OP_COUNT = 24;
/** The number of boxes in the initial view of a small graph. */
const SMALL_GRAPH_BOX_BUDGET = 40;
/** The same for any other graph, where an overview should fit on one screen. */
const LARGE_GRAPH_BOX_BUDGET = 14;
/** In an overview, the parts of a smaller group are only clutter. */
const MIN_OP_FRACTION = 0.02;

/** Expands groups greedily, largest first, while the number of boxes stays within a budget. */
export function chooseExpandedGroups(graph: Graph): Set<number> {
  const itemTypes = graph.view.item_type;
  const drawnOpCount = itemTypes.filter((itemType) => itemType === ItemType.op).length;
  const isSmallGraph = drawnOpCount <= SMALL_GRAPH_OP_COUNT;
  const boxBudget = isSmallGraph ? SMALL_GRAPH_BOX_BUDGET : LARGE_GRAPH_BOX_BUDGET;
  const expandedGroups = new Set([graph.root]);
  const visibleItems = [...graph.children[graph.root]];

  function canExpandItem(item: number): boolean {
    if (itemTypes[item] !== ItemType.group || expandedGroups.has(item)) return false;
    if (!isSmallGraph && graph.opCounts[item] < MIN_OP_FRACTION * graph.view.op_count) return false;
    // The children replace the group's own box.
    const addedBoxCount = graph.children[item].length - 1;
    return visibleItems.length + addedBoxCount <= boxBudget;
  }

  while (true) {
    const candidates = visibleItems.filter(canExpandItem);
    if (candidates.length === 0) return expandedGroups;
    let largestGroup = candidates[0];
    for (const group of candidates) {
      if (graph.opCounts[group] > graph.opCounts[largestGroup]) largestGroup = group;
    }
    expandedGroups.add(largestGroup);
    visibleItems.push(...graph.children[largestGroup]);
  }
}

/** Lists the visible items in depth-first order, with each expanded group before its children. */
export function listVisibleItems(graph: Graph, expandedGroups: Set<number>): number[] {
  const visibleItems: number[] = [];
  function visitChildren(group: number): void {
    for (const child of graph.children[group]) {
      visibleItems.push(child);
      if (expandedGroups.has(child)) visitChildren(child);
    }
  }
  visitChildren(graph.root);
  return visibleItems;
}
