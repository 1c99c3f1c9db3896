/** The traits that graphlab/ui synchronises with the front end. Python defines the key names. */

import type { SampleList } from "./panels/samples.ts";
import type { TuningSummary } from "./panels/tuning.ts";

/** The text of a `GraphView` that depends on shape inference. */
export interface ViewLabels {
  /** Indexed by item. */
  caption: string[];
  /** Indexed by tensor. */
  tensor_shape: string[];
  /** For each quantised tensor on an edge, its integer type, scale and zero point. */
  tensor_quantization: Record<number, string>;
  /** For each short name in `tensor_shape`, the name or the expression that it abbreviates. */
  dim_definitions: Record<string, string>;
}

/**
 * A graph as parallel arrays. An item is an op, an input, an output or a group, and is identified
 * by its index. The ops come first, in execution order, and the root group is last.
 */
export interface GraphView extends ViewLabels {
  title: string;
  op_count: number;

  // Indexed by op.
  /** A `Category` of graphlab/model/traits.py, which means the same in every dialect. */
  category: string[];

  // Indexed by item.
  /** An `ItemType`. */
  item_type: number[];
  name: string[];
  label: string[];
  parent: number[];

  // Indexed by edge.
  source: number[];
  target: number[];
  tensor: number[];

  // Indexed by tensor. Each op's outputs are consecutive, and the weights are last.
  tensor_name: string[];
  /** The op or the input that produces the tensor. For a weight, the first op that reads it. */
  tensor_item: number[];
  weight_count: number;

  /** For a control-flow op or a function call, the indices of its subgraphs' views. */
  subgraphs: Record<number, number[]>;
}

export interface HistorySummary {
  title: string;
  verification: string;
  is_verified: boolean;
}

/** The operations that Python offers for the current model. */
export interface Capabilities {
  summary: string;
  warnings: string[];
  overlays: string[];
  history: {
    step_count: number;
    /** Null if there are no steps. */
    summary: HistorySummary | null;
    /** The display name of each target format, by its key. */
    conversions: Record<string, string>;
    presets: Record<string, string>;
    rules: Record<string, string>;
    can_tune?: boolean;
    /** The search that led to the current model, if one did. */
    tuning?: TuningSummary | null;
  };
  targets: string[];
  suffix: string;
  hasReference: boolean;
  canCompare: boolean;
  /** Whether the model has a cache or a state. A snapshot lacks this and `decodeSteps`. */
  canDecode?: boolean;
  decodeSteps?: number | null;
  /** Those of the diff that was opened with `gl.explore(diff)`. */
  samples?: SampleList | null;
  /** Only a snapshot has this. */
  savedDiff?: SavedDiff;
  canUndo: boolean;
  canRedo: boolean;
}

/** How the model's ops correspond to those of the reference beside it. */
export interface OpMatching {
  /** Pairs of a model op and a reference op. */
  op_pairs: [number, number][];
  added: number[];
  removed: number[];
  changed: number[];
  /** The status of the diff, if the outputs have been compared. */
  status: string | null;
}

/** One metric, such as latency, with a value for each op. */
export interface OverlayData {
  name: string;
  values: (number | null)[];
  unit: string;
  aggregation: "sum" | "max";
  caption: string;
  faults: number[];
  /** The values of the ops in subgraphs and functions, by name. */
  nested_values?: Record<string, number | null>;
  nested_faults?: string[];
}

/** The current iteration of one loop, or with a null `loop` the decode step. */
export interface FrameCounter {
  loop: string | null;
  index: number;
}

/** The execution of a graph in which the stepper is. */
export interface Frame {
  /** The names of the ops whose bodies are running, the outermost first. */
  call_stack: string[];
  counters: FrameCounter[];
  /** The op that ran last in this frame. */
  op: string | null;
  position: number;
  op_count: number;
}

export interface Traits {
  selection: string | null;
  region: string[];
  /** The number of ops that have been executed. */
  position: number;
  overlay: string;
  side_by_side: boolean;
  history_step: number | null;
  stop_at_nan: boolean;
  height: number;
  _graph_views: GraphView[];
  /** Null while the views lack their shapes, and empty if they were sent with them. */
  _graph_labels: ViewLabels[] | null;
  _side_by_side: { views: GraphView[]; matching: OpMatching } | null;
  _overlay_data: OverlayData | null;
  _capabilities: Capabilities;
  _script: string;
  /** Null until the stepper moves. */
  _frame: Frame | null;
  /** Rises with each new model, inputs or reference. `_graph_views` may stay the same. */
  _analysis_count: number;
  _revision: number;
}

export interface Operand {
  role: string;
  name: string;
  type: string;
  is_weight: boolean;
  values: string | null;
  producer: string | null;
  consumers: string[];
}

/** The response to the "get_op_details" request. */
export interface OpDetails {
  name: string;
  op: string;
  scope: string;
  source: string | null;
  attributes: [string, string][];
  inputs: Operand[];
  outputs: Operand[];
  parameters: number;
  flops: number | null;
  doc: string;
}

/** The response to the "get_overview" request. */
export interface Overview {
  format: string;
  producer: string;
  opsets: string[];
  op_count: number;
  parameters: number;
  weight_bytes: number;
  /** Null if an input has a dynamic dimension. */
  flops: number | null;
  inputs: [name: string, type: string][];
  outputs: [name: string, type: string][];
  op_types: [opType: string, count: number][];
  /** Items of the main graph, each with its share of the FLOPs, or else of the parameters. */
  blocks: [item: number, share: number][];
  // A snapshot lacks these.
  is_check_quick?: boolean;
  /** How text, an image or audio became the inputs. */
  input_notes?: string[];
}

/** A diff as text. It is a part of the snapshot format. */
export interface SavedDiff {
  ok: boolean;
  headline: string;
  subtitle: string;
  lines: string[];
  faults: { ops: string[]; cause: string; details: string }[];
  tables: { title: string; columns: string[]; rows: string[][] }[];
  coverage: string[];
}

/** An Explorer without a kernel. It is a stored format: see docs/snapshot-format.md. */
export interface Snapshot {
  graph_views: GraphView[];
  overview: Overview;
  ops: Omit<OpDetails, "doc">[];
  /** The documentation of each op type. */
  docs: Record<string, string>;
  overlays: OverlayData[];
  overlay: string;
  selection: string | null;
  height: number;
  /** The real dimensions of the main graph's dynamic tensors that have run, by tensor index. */
  measured_shapes: Record<number, string>;
  diff?: SavedDiff;
}

export interface PackedSnapshot {
  version: number;
  /** A `Snapshot` as JSON, compressed with gzip and encoded in base64. */
  content?: string;
}

/** A live Explorer sends this event, with a `PackedSnapshot`, to an ancestor of this class. */
export const SNAPSHOT_EVENT = "graphlab-snapshot";
export const SNAPSHOT_HOST_CLASS = "graphlab-output";
/** A tab sends this event, with the path of a reference, to its Explorer. */
export const REFERENCE_EVENT = "graphlab-reference";
