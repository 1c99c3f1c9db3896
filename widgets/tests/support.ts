/** Builders for the graphs that the tests use. */
import { Graph, ItemType } from "../src/graph/graph.ts";
import type { GraphView } from "../src/protocol.ts";

interface ItemSpec {
  name: string;
  type?: number;
  label?: string;
  shape?: string;
  parent?: string;
  /** The names of the items whose results it consumes. */
  inputs?: string[];
}

/** List the ops first. The root is appended, and each item's result has the item's index. */
export function buildGraph(specs: ItemSpec[]): Graph {
  const items: ItemSpec[] = [...specs, { name: "root", type: ItemType.group }];
  const names = items.map((item) => item.name);
  const types = items.map((item) => item.type ?? ItemType.op);
  const opItemTypes = types.filter((type) => type === ItemType.op || type === ItemType.folded);
  const view: GraphView = {
    title: "test",
    op_count: opItemTypes.length,
    category: opItemTypes.map(() => "other"),
    item_type: types,
    name: names,
    label: items.map((item) => item.label ?? item.name),
    caption: items.map(() => ""),
    parent: [...specs.map((item) => names.indexOf(item.parent ?? "root")), -1],
    source: [],
    target: [],
    tensor: [],
    tensor_name: names.map((name) => `${name}_result`),
    tensor_shape: items.map((item) => item.shape ?? ""),
    tensor_item: [...names.keys()],
    weight_count: 0,
    tensor_quantization: {},
    dim_definitions: {},
    subgraphs: {},
  };
  for (const [target, item] of items.entries()) {
    for (const inputName of item.inputs ?? []) {
      view.source.push(names.indexOf(inputName));
      view.tensor.push(names.indexOf(inputName));
      view.target.push(target);
    }
  }
  return new Graph(view);
}

/** The indices of the items in `buildSampleGraph`. */
export const SAMPLE = { weight: 0, conv: 1, relu: 2, gemm: 3, x: 4, y: 5, block: 6, root: 7 };

/** x → block[conv (with a folded weight) → relu] → gemm → y */
export function buildSampleGraph(): Graph {
  return buildGraph([
    { name: "weight", label: "Constant", type: ItemType.folded, parent: "conv" },
    { name: "conv", label: "Conv", shape: "1×64×8", parent: "block", inputs: ["x"] },
    { name: "act", label: "Relu", shape: "1×64×8", parent: "block", inputs: ["conv"] },
    { name: "after_relu", label: "Gemm", shape: "1×6", inputs: ["act"] },
    { name: "x", type: ItemType.input, shape: "max_len×3" },
    { name: "y", type: ItemType.output, inputs: ["after_relu"] },
    { name: "block", type: ItemType.group },
  ]);
}

/** Returns a seeded generator of integers from 0 to `limit` - 1 (Park and Miller's). */
export function createRandomGenerator(seed: number): (limit: number) => number {
  let state = seed;
  return (limit) => {
    state = (state * 48271) % 2147483647;
    return state % limit;
  };
}

/** An acyclic graph with 30 ops in 6 randomly nested groups, none of which is empty. */
export function buildRandomGraph(seed: number): Graph {
  const getRandomInteger = createRandomGenerator(seed);
  const groupCount = 6;
  const groups: ItemSpec[] = [];
  for (let index = 0; index < groupCount; index++) {
    const parent = groups[getRandomInteger(index + 1)]?.name;
    groups.push({ name: `group${index}`, type: ItemType.group, parent });
  }
  const ops: ItemSpec[] = [];
  for (let index = 0; index < 30; index++) {
    const groupIndex = index < groupCount ? index : getRandomInteger(groupCount + 1);
    const inputs = index === 0 ? [] : [`op${getRandomInteger(index)}`];
    ops.push({ name: `op${index}`, parent: groups[groupIndex]?.name, inputs });
  }
  return buildGraph([...ops, ...groups]);
}
