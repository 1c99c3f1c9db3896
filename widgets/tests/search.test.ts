import assert from "node:assert/strict";
import { test } from "node:test";
import type { Graph } from "../src/graph/graph.ts";
import { searchViews } from "../src/graph/search.ts";
import { buildSampleGraph, SAMPLE } from "./support.ts";

const { weight, conv, relu, gemm, x, y } = SAMPLE;
const graph = buildSampleGraph();

function searchItems({ view }: Graph, query: string): number[] {
  return searchViews([view], query).map((match) => match.item);
}

test("exact matches precede partial matches, ignoring case", () => {
  assert.deepEqual(searchItems(graph, "RELU"), [relu, gemm]);
  assert.deepEqual(searchItems(graph, "con"), [weight, conv]);
  assert.equal(searchItems(graph, "y")[0], y);
});

test("a shape matches in any notation", () => {
  for (const query of ["1x64", "1×64", "[1, 64, 8]", "(64,8)"]) {
    assert.deepEqual(searchItems(graph, query), [conv, relu], query);
  }
});

test("a shape matches entire dimensions only", () => {
  assert.deepEqual(searchItems(graph, "1x6"), [gemm, y]);
  assert.deepEqual(searchItems(graph, "max_len,3"), [x]);
});

test("only a query between slashes is a regular expression", () => {
  assert.deepEqual(searchItems(graph, "/^(conv|gemm)$/"), [conv, gemm]);
  assert.deepEqual(searchItems(graph, "c.nv"), []);
  assert.throws(() => searchItems(graph, "/(/"), SyntaxError);
});

test("a tensor is found by name, but is not listed beside its op", () => {
  assert.deepEqual(searchViews([graph.view], "act_result"), [
    { viewIndex: 0, item: relu, tensor: relu },
  ]);
  assert.deepEqual(searchViews([graph.view], "act"), [{ viewIndex: 0, item: relu }]);
});

test("every view is searched, starting with the one that is shown", () => {
  const matches = searchViews([graph.view, graph.view], "gemm", { firstViewIndex: 1 });
  assert.deepEqual(
    matches.map((match) => match.viewIndex),
    [1, 0],
  );
});
