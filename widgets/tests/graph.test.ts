import assert from "node:assert/strict";
import { test } from "node:test";
import { propagateChanges } from "../src/graph/changes.ts";
import { chooseExpandedGroups, listVisibleItems } from "../src/graph/expansion.ts";
import { EXTERNAL, ItemType } from "../src/graph/graph.ts";
import { findSubgraphOwner } from "../src/graph/subgraphs.ts";
import { buildGraph, buildRandomGraph, buildSampleGraph, SAMPLE } from "./support.ts";

const { weight, conv, relu, gemm, x, y, block, root } = SAMPLE;
const graph = buildSampleGraph();

test("children are in execution order, between the inputs and the outputs", () => {
  assert.deepEqual(graph.children[root], [x, block, gemm, y]);
  assert.deepEqual(listVisibleItems(graph, new Set([block])), [x, block, conv, relu, gemm, y]);
});

test("a folded op is counted in its group and drawn as its parent", () => {
  assert.equal(graph.opCounts[block], 3);
  assert.deepEqual(graph.collectOps([block]), [weight, conv, relu]);
  assert.equal(graph.getDrawnItem(weight), conv);
});

test("a constant at the start of the file does not reorder its consumer", () => {
  const constantFirst = buildGraph([
    { name: "constant", type: ItemType.folded, parent: "second" },
    { name: "first" },
    { name: "second" },
  ]);
  assert.deepEqual(constantFirst.children[constantFirst.root], [1, 2]);
});

test("an edge is split at each group boundary", () => {
  assert.deepEqual(graph.getLinks(block), [
    { source: EXTERNAL, target: conv, tensor: x },
    { source: conv, target: relu, tensor: conv },
    { source: relu, target: EXTERNAL, tensor: relu },
  ]);
  assert.deepEqual(graph.getLinks(root)[0], { source: x, target: block, tensor: x });
});

test("the edge into a shape group is omitted, and the edge to its consumer is drawn", () => {
  const reshaping = buildGraph([
    { name: "conv" },
    { name: "shape", parent: "shapes", inputs: ["conv"] },
    { name: "reshape", inputs: ["shape"] },
    { name: "shapes", type: ItemType.shapeGroup },
  ]);
  assert.deepEqual(reshaping.getLinks(reshaping.root), [{ source: 3, target: 2, tensor: 1 }]);
});

test("reachability follows edges in one direction", () => {
  assert.deepEqual(graph.findReachableItems([relu], "upstream"), new Set([relu, conv, x]));
  assert.deepEqual(graph.findReachableItems([relu], "downstream"), new Set([relu, gemm, y]));
});

test("results and producers are found by name", () => {
  assert.equal(graph.getResultName(block), "act_result");
  assert.equal(graph.getResultName(y), "y");
  assert.equal(graph.findProducerName("conv_result"), "conv");
  assert.equal(graph.findProducerName("unknown"), undefined);
});

test("the largest group that fits the box budget is expanded, but never a repeat group", () => {
  const groupSizes = { oversized: 20, large: 8, small: 6, repeat: 2 };
  const ops = Object.entries(groupSizes).flatMap(([parent, length]) =>
    Array.from({ length }, (_, index) => ({ name: `${parent}${index}`, parent })),
  );
  const groups = ["oversized", "small", "large"].map((name) => ({ name, type: ItemType.group }));
  const grouped = buildGraph([...ops, ...groups, { name: "repeat", type: ItemType.repeatGroup }]);
  const names = [...chooseExpandedGroups(grouped)].map((group) => grouped.view.name[group]);
  assert.deepEqual(names, ["root", "large"]);
});

test("a group has the change type of its ops only if they agree", () => {
  assert.equal(propagateChanges(graph, { added: [conv, relu] }).get(block), "added");
  assert.equal(propagateChanges(graph, { added: [conv], removed: [relu] }).get(block), "changed");
  assert.equal(propagateChanges(graph, { added: [weight] }).get(conv), "changed");
});

test("a nested subgraph is owned by an op of its enclosing view", () => {
  const views = [
    { ...graph.view, subgraphs: { 3: [1] } },
    { ...graph.view, subgraphs: { 2: [2] } },
    graph.view,
  ];
  assert.deepEqual(findSubgraphOwner(views, 2), { viewIndex: 1, op: 2 });
  assert.equal(findSubgraphOwner(views, 0), undefined);
});

test("in random graphs, a tensor enters a group exactly if its parent has a link to it", () => {
  for (let seed = 1; seed <= 50; seed++) {
    const randomGraph = buildRandomGraph(seed);
    const { view, root: rootGroup } = randomGraph;
    for (let group = view.op_count; group < rootGroup; group++) {
      const innerLinks = randomGraph.getLinks(group).filter((link) => link.source === EXTERNAL);
      const outerLinks = randomGraph
        .getLinks(view.parent[group])
        .filter((link) => link.target === group);
      const actualTensors = innerLinks.map((link) => link.tensor);
      const expectedTensors = outerLinks.map((link) => link.tensor);
      assert.deepEqual(actualTensors, expectedTensors, `seed=${seed}, group=${group}`);
    }
  }
});
