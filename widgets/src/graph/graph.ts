/** Indexes a `GraphView` for queries on its hierarchy of groups and on its edges. */
import type { GraphView } from "../protocol.ts";

/** The values of `GraphView.item_type`. */
export const ItemType = {
  op: 0,
  input: 1,
  output: 2,
  /** A constant or a quantisation op, which is drawn as part of its parent op. */
  folded: 3,
  group: 4,
  /** A group of structurally identical blocks. */
  repeatGroup: 5,
  /** The shape arithmetic that one op consumes. */
  shapeGroup: 6,
} as const;

/** The parent of the root, or the absence of an item. */
export const NO_ITEM = -1;
/** The endpoint of a link that crosses its group's boundary. */
export const EXTERNAL = -1;

/** An edge projected onto one group. Each endpoint is a child of that group, or `EXTERNAL`. */
export interface Link {
  source: number;
  target: number;
  tensor: number;
}

export type Direction = "upstream" | "downstream";

function appendValue(valuesByKey: Map<number, number[]>, key: number, value: number): void {
  const values = valuesByKey.get(key);
  if (values) values.push(value);
  else valuesByKey.set(key, [value]);
}

export class Graph {
  readonly view: GraphView;
  readonly root: number;
  /** By tensor, the real dimensions of each dynamic shape that a run has measured. */
  measuredShapes: Record<number, string> = {};

  // These arrays are indexed by item.
  /** In execution order, without folded ops. */
  readonly children: number[][];
  readonly opCounts: number[];
  /** The number of enclosing groups. */
  readonly depths: number[];
  /** The op within the item that executes last, or `NO_ITEM`. */
  readonly lastOps: number[];
  private readonly foldedOps = new Map<number, number[]>();
  /** For each group, the edges that connect its children or cross its boundary. */
  private readonly edgesByGroup = new Map<number, number[]>();
  // The first paint needs none of these, so they are built on first use.
  private cachedOpsByName?: Map<string, number>;
  private cachedIncomingEdges?: number[][];
  private cachedOutgoingEdges?: number[][];

  constructor(view: GraphView) {
    this.view = view;
    this.root = view.item_type.length - 1;
    this.children = view.item_type.map(() => []);
    this.opCounts = view.item_type.map(() => 0);
    this.lastOps = view.item_type.map(() => NO_ITEM);
    this.depths = view.item_type.map(() => 0);
    this.indexChildren();
    this.indexOps();
    this.indexEdges();
  }

  get opsByName(): Map<string, number> {
    const { name: names, op_count: opCount } = this.view;
    this.cachedOpsByName ??= new Map(names.slice(0, opCount).map((name, op) => [name, op]));
    return this.cachedOpsByName;
  }

  /** Indexed by item. */
  get incomingEdges(): number[][] {
    this.cachedIncomingEdges ??= this.indexEdgesByItem(this.view.target);
    return this.cachedIncomingEdges;
  }

  /** Indexed by item. */
  get outgoingEdges(): number[][] {
    this.cachedOutgoingEdges ??= this.indexEdgesByItem(this.view.source);
    return this.cachedOutgoingEdges;
  }

  private indexEdgesByItem(endpoints: number[]): number[][] {
    const edgesByItem: number[][] = this.view.item_type.map(() => []);
    for (const [edge, item] of endpoints.entries()) edgesByItem[item].push(edge);
    return edgesByItem;
  }

  private indexChildren(): void {
    const { item_type: itemTypes, parent: parents } = this.view;
    for (let item = 0; item < this.root; item++) {
      if (itemTypes[item] === ItemType.folded) appendValue(this.foldedOps, parents[item], item);
      else this.children[parents[item]].push(item);
    }
    const items = [this.root];
    // Iterating over an array also visits the elements that are appended during the loop.
    for (const item of items) {
      for (const child of this.children[item]) {
        this.depths[child] = this.depths[item] + 1;
        items.push(child);
      }
    }
  }

  /** Counts the ops in each item, and sorts each group's children by their first op. */
  private indexOps(): void {
    const { item_type: itemTypes, parent: parents, op_count: opCount } = this.view;
    // Inputs sort before all ops, and outputs after them.
    const sortKeys = itemTypes.map((itemType) => (itemType === ItemType.input ? -1 : opCount));
    for (let op = 0; op < opCount; op++) {
      for (let item = op; item !== NO_ITEM; item = parents[item]) {
        this.opCounts[item]++;
        // Files often list all constants first, so a folded op must not reorder its ancestors.
        if (itemTypes[op] === ItemType.folded && item !== op) continue;
        sortKeys[item] = Math.min(sortKeys[item], op);
        this.lastOps[item] = op;
      }
    }
    for (const siblings of this.children) {
      if (siblings.length > 1) siblings.sort((a, b) => sortKeys[a] - sortKeys[b]);
    }
  }

  /** Lists each edge in the groups from both of its ends up to their common ancestor. */
  private indexEdges(): void {
    const { source: sources, target: targets, parent: parents } = this.view;
    for (let edge = 0; edge < sources.length; edge++) {
      if (!this.isEdgeDrawn(sources[edge], targets[edge])) continue;
      let sourceGroup = parents[this.getDrawnItem(sources[edge])];
      let targetGroup = parents[this.getDrawnItem(targets[edge])];
      while (sourceGroup !== targetGroup) {
        if (this.depths[sourceGroup] >= this.depths[targetGroup]) {
          appendValue(this.edgesByGroup, sourceGroup, edge);
          sourceGroup = parents[sourceGroup];
        } else {
          appendValue(this.edgesByGroup, targetGroup, edge);
          targetGroup = parents[targetGroup];
        }
      }
      appendValue(this.edgesByGroup, sourceGroup, edge);
    }
  }

  /** Shape arithmetic consumes tensors from the entire graph, so only its local edges are drawn. */
  private isEdgeDrawn(source: number, target: number): boolean {
    const { item_type: itemTypes, parent: parents } = this.view;
    const sourceGroup = parents[source];
    const targetGroup = parents[target];
    if (itemTypes[targetGroup] === ItemType.shapeGroup) return targetGroup === sourceGroup;
    if (itemTypes[sourceGroup] === ItemType.shapeGroup) return targetGroup === parents[sourceGroup];
    return true;
  }

  /** Projects each edge that passes through `group` onto its children. */
  getLinks(group: number): Link[] {
    const { source: sources, target: targets, tensor: tensors } = this.view;
    return (this.edgesByGroup.get(group) ?? []).map((edge) => ({
      source: this.findEnclosingChild(group, sources[edge]),
      target: this.findEnclosingChild(group, targets[edge]),
      tensor: tensors[edge],
    }));
  }

  /** Returns the child of `group` that is or contains `item`, or else `EXTERNAL`. */
  private findEnclosingChild(group: number, item: number): number {
    const { parent: parents } = this.view;
    let child = item;
    while (child !== NO_ITEM && parents[child] !== group) child = parents[child];
    return child === NO_ITEM ? EXTERNAL : child;
  }

  isOp(item: number): boolean {
    return item < this.view.op_count;
  }

  isGroup(item: number): boolean {
    return this.view.item_type[item] >= ItemType.group;
  }

  isShapeGroup(item: number): boolean {
    return this.view.item_type[item] === ItemType.shapeGroup;
  }

  /** Whether the item is a part of the network's structure: any group but a shape group. */
  isModuleGroup(item: number): boolean {
    return this.isGroup(item) && !this.isShapeGroup(item);
  }

  isInputOrOutput(item: number): boolean {
    const itemType = this.view.item_type[item];
    return itemType === ItemType.input || itemType === ItemType.output;
  }

  /** Returns the root, each enclosing group in turn, and finally `item`. */
  getPathFromRoot(item: number): number[] {
    const path = [];
    for (let current = item; current >= 0; current = this.view.parent[current]) path.push(current);
    return path.reverse();
  }

  /** Returns the item whose box represents `item`, which for a folded op is its parent. */
  getDrawnItem(item: number): number {
    return this.view.item_type[item] === ItemType.folded ? this.view.parent[item] : item;
  }

  /** Looks up ops by name, and omits unknown names. */
  findOps(names: string[]): number[] {
    return names.map((name) => this.opsByName.get(name)).filter((op) => op !== undefined);
  }

  /** Returns the ops in `items` and their descendants, in execution order. */
  collectOps(items: Iterable<number>): number[] {
    const descendants = new Set(items);
    // Iterating over a Set also visits the elements that are added during the loop.
    for (const item of descendants) {
      for (const child of this.children[item]) descendants.add(child);
      for (const op of this.foldedOps.get(item) ?? []) descendants.add(op);
    }
    const ops = [...descendants].filter((item) => this.isOp(item));
    return ops.sort((a, b) => a - b);
  }

  /** Returns `items` and all their ancestors. */
  includeAncestors(items: Iterable<number>): Set<number> {
    const visited = new Set<number>();
    for (const item of items) {
      let current = item;
      while (current >= 0 && !visited.has(current)) {
        visited.add(current);
        current = this.view.parent[current];
      }
    }
    return visited;
  }

  /** Returns `items` and their transitive producers (upstream) or consumers (downstream). */
  findReachableItems(items: number[], direction: Direction): Set<number> {
    const edgesByItem = direction === "upstream" ? this.incomingEdges : this.outgoingEdges;
    const endpoints = direction === "upstream" ? this.view.source : this.view.target;
    const visited = new Set(items);
    for (const item of visited) {
      for (const edge of edgesByItem[item]) visited.add(endpoints[edge]);
    }
    return visited;
  }

  isWeight(tensor: number): boolean {
    return tensor >= this.view.tensor_name.length - this.view.weight_count;
  }

  /** Returns the name of the op or the input that produces a tensor. */
  findProducerName(tensorName: string): string | undefined {
    const tensor = this.view.tensor_name.indexOf(tensorName);
    if (tensor < 0 || this.isWeight(tensor)) return undefined;
    return this.view.name[this.view.tensor_item[tensor]];
  }

  /** Lists the tensors that an op or an input produces, or the one that an output receives. */
  listResults(item: number): number[] {
    const { view } = this;
    if (view.item_type[item] === ItemType.output) {
      return this.incomingEdges[item].map((edge) => view.tensor[edge]);
    }
    const tensors = [];
    let tensor = view.tensor_item.indexOf(item);
    while (view.tensor_item[tensor] === item && !this.isWeight(tensor)) tensors.push(tensor++);
    return tensors;
  }

  /** Returns the shape of the item's first result, or "" for a group. */
  getShape(item: number): string {
    const [tensor] = this.listResults(item);
    return tensor === undefined ? "" : this.getTensorShape(tensor);
  }

  /** Returns the measured shape if the tensor has been computed, and else the inferred one. */
  getTensorShape(tensor: number): string {
    return this.measuredShapes[tensor] ?? this.view.tensor_shape[tensor];
  }

  /** Returns the inferred shape where a measured one hides it, and what its short names mean. */
  explainShape(tensor: number): string[] {
    const { tensor_shape: shapes, dim_definitions: definitions } = this.view;
    const lines = tensor in this.measuredShapes ? [`for any input: ${shapes[tensor]}`] : [];
    const texts = new Set(shapes[tensor].split("×"));
    // A definition may use further short names, which the loop then visits too.
    for (const text of texts) {
      if (Object.hasOwn(definitions, text)) {
        lines.push(`${text} stands for ${definitions[text]}`);
        texts.add(definitions[text]);
      }
      for (const [name] of text.matchAll(/[\p{L}\p{N}_]+/gu)) texts.add(name);
    }
    return lines;
  }

  /**
   * Returns the name of the tensor that the item itself computes. A group's is its last op's.
   * The tensor on its edge may be that of a folded quantise op, which runs later.
   */
  getResultName(item: number): string | undefined {
    const { view } = this;
    const producer = this.isGroup(item) ? this.lastOps[item] : item;
    if (!this.isOp(producer)) return view.name[producer];
    const results = this.listResults(producer);
    const usedTensors = new Set(this.outgoingEdges[producer].map((edge) => view.tensor[edge]));
    const result = results.find((tensor) => usedTensors.has(tensor)) ?? results[0];
    return view.tensor_name[result] ?? view.name[producer];
  }
}
