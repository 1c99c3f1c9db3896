import type { OverlayData } from "../protocol.ts";
import { interpolateColour, type ValueRange } from "../rendering/colour-scale.ts";
import { formatQuantity } from "../utils/formatting.ts";
import { clampValue } from "../utils/geometry.ts";
import { type Graph, NO_ITEM } from "./graph.ts";

/** Relative errors run from float32 rounding, which has no colour, to an entirely wrong result. */
const ERROR_RANGE: ValueRange = { min: 1e-5, max: 1 };

/** A metric for each op, aggregated for each group and mapped to colours. */
export class Overlay {
  readonly data: OverlayData;
  /** Indexed by item. Null where no op in the item has a value. */
  readonly aggregates: (number | null)[];
  /** The faulty ops and their ancestors. */
  readonly faultyItems: Set<number>;
  /** The range of the colour scale, which `fitRange` adapts to the visible boxes. */
  range: ValueRange = { min: 0, max: 1 };

  constructor(graph: Graph, data: OverlayData) {
    this.data = data;
    this.aggregates = graph.view.item_type.map(() => null);
    this.faultyItems = graph.includeAncestors(data.faults);
    for (const [op, value] of data.values.entries()) {
      if (value === null) continue;
      for (let item = op; item !== NO_ITEM; item = graph.view.parent[item]) {
        this.aggregates[item] = this.combineValues(this.aggregates[item], value);
      }
    }
  }

  /** Returns the same metric for the ops of a subgraph, if it covers any such ops. */
  projectOntoSubgraph(subgraph: Graph): Overlay | undefined {
    const valuesByName = new Map(Object.entries(this.data.nested_values ?? {}));
    const faults = subgraph.findOps(this.data.nested_faults ?? []);
    if (valuesByName.size === 0 && faults.length === 0) return undefined;
    const opNames = subgraph.view.name.slice(0, subgraph.view.op_count);
    const values = opNames.map((name) => valuesByName.get(name) ?? null);
    return new Overlay(subgraph, { ...this.data, values, faults });
  }

  /** Errors span many orders of magnitude, so they have a fixed logarithmic scale. */
  private get isLogarithmic(): boolean {
    return this.data.name === "error";
  }

  private combineValues(aggregate: number | null, value: number): number {
    if (aggregate === null) return value;
    if (this.data.aggregation === "sum") return aggregate + value;
    return Math.max(aggregate, value);
  }

  fitRange(items: number[]): void {
    this.range = this.computeRange(items.map((item) => this.aggregates[item]));
  }

  /** A linear range always includes zero. */
  computeRange(values: (number | null)[]): ValueRange {
    if (this.isLogarithmic) return ERROR_RANGE;
    let min = 0;
    let max = 0;
    for (const value of values) {
      min = Math.min(min, value ?? 0);
      max = Math.max(max, value ?? 0);
    }
    return { min, max };
  }

  /** Maps `value` to its position in the range, from 0 to 1. */
  normalizeValue(value: number, { min, max } = this.range): number {
    if (this.isLogarithmic) return clampValue(Math.log(value / min) / Math.log(max / min), 0, 1);
    const span = max - min || 1;
    return clampValue((value - min) / span, 0, 1);
  }

  getColour(item: number, colours: string[]): string | undefined {
    const value = this.aggregates[item];
    if (value === null) return undefined;
    let fraction = this.normalizeValue(value);
    // The square root keeps single ops distinguishable when a collapsed group sets the maximum.
    if (!this.isLogarithmic) fraction = Math.sqrt(fraction);
    return `rgb(${interpolateColour(colours, fraction)})`;
  }

  /** Returns "" if the item's value is zero or missing. */
  formatValue(item: number): string {
    const value = this.aggregates[item];
    return value ? formatQuantity(value, this.data.unit) : "";
  }
}
