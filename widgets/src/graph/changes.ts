import type { OpMatching } from "../protocol.ts";
import type { Graph } from "./graph.ts";

export type ChangeType = "added" | "removed" | "changed";
export type OpsByChangeType = Partial<Record<ChangeType, number[]>>;

/**
 * Propagates the change types of ops to their ancestors. An ancestor has the same type only if all
 * of its drawn ops have it, and is otherwise "changed".
 */
export function propagateChanges(
  graph: Graph,
  opsByChangeType: OpsByChangeType,
): Map<number, ChangeType> {
  const changes = new Map<number, ChangeType>();
  for (const [changeType, ops] of Object.entries(opsByChangeType) as [ChangeType, number[]][]) {
    const listedOps = new Set(ops);
    const isFullyListed = (item: number): boolean =>
      graph.isGroup(item) ? graph.children[item].every(isFullyListed) : listedOps.has(item);
    for (const item of graph.includeAncestors(ops)) {
      changes.set(item, !changes.has(item) && isFullyListed(item) ? changeType : "changed");
    }
  }
  return changes;
}

/** A changed op is marked on both sides, so that they look alike everywhere else. */
export function listReferenceChanges(matching: OpMatching): OpsByChangeType {
  const changedOps = new Set(matching.changed);
  const changedPairs = matching.op_pairs.filter(([modelOp]) => changedOps.has(modelOp));
  return { removed: matching.removed, changed: changedPairs.map(([, referenceOp]) => referenceOp) };
}
