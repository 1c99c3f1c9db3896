/** Queries on a model's list of views: the main graph, followed by its subgraphs. */
import type { GraphView } from "../protocol.ts";

export const MAIN_VIEW_INDEX = 0;

/** The op that contains or calls a subgraph, and the view that has this op. */
export interface SubgraphOwner {
  viewIndex: number;
  op: number;
}

/** Returns the first owner of the view at `subgraphIndex`. The main graph has none. */
export function findSubgraphOwner(
  views: GraphView[],
  subgraphIndex: number,
): SubgraphOwner | undefined {
  if (subgraphIndex === MAIN_VIEW_INDEX) return undefined;
  for (const [viewIndex, view] of views.entries()) {
    for (const [op, subgraphIndices] of Object.entries(view.subgraphs)) {
      if (subgraphIndices.includes(subgraphIndex)) return { viewIndex, op: Number(op) };
    }
  }
  return undefined;
}

/** Returns the index of the first view with an op named `opName`, or -1. */
export function findViewWithOp(views: GraphView[], opName: string): number {
  return views.findIndex((view) => view.name.slice(0, view.op_count).includes(opName));
}
