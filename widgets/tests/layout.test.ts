import assert from "node:assert/strict";
import { test } from "node:test";
import { EXTERNAL, Graph } from "../src/graph/graph.ts";
import { type Box, findBounds, findBoxAt } from "../src/layout/box.ts";
import { assignLayers } from "../src/layout/layers.ts";
import { Layout } from "../src/layout/layout.ts";
import { partitionLinks } from "../src/layout/links.ts";
import type { Rectangle } from "../src/utils/geometry.ts";
import { buildGraph, buildRandomGraph, buildSampleGraph, SAMPLE } from "./support.ts";

function measureText(text: string): number {
  return 7 * text.length;
}

function computeExpandedLayout(graph: Graph): Promise<Box> {
  const groups = [...graph.view.item_type.keys()].filter((item) => graph.isGroup(item));
  return new Layout(graph, new Set(groups), measureText).computeBox(graph.root);
}

function createFanOutLinks(targets: number[]) {
  return targets.map((target) => ({ source: 0, target, tensor: 0 }));
}

function hasOverlap(a: Rectangle, b: Rectangle): boolean {
  const overlapsInX = a.x < b.x + b.width && b.x < a.x + a.width;
  const overlapsInY = a.y < b.y + b.height && b.y < a.y + a.height;
  return overlapsInX && overlapsInY;
}

function assertChildrenAreDisjointAndContained(parent: Box, message: string): void {
  const { children = [] } = parent;
  for (const [index, child] of children.entries()) {
    assert.ok(child.x >= 0 && child.x + child.width <= parent.width, message);
    assert.ok(child.y >= 0 && child.y + child.height <= parent.height, message);
    for (const sibling of children.slice(0, index)) assert.ok(!hasOverlap(child, sibling), message);
    assertChildrenAreDisjointAndContained(child, message);
  }
}

test("a tensor with five distinct consumers keeps its edges", () => {
  assert.deepEqual(partitionLinks(createFanOutLinks([1, 2, 2, 3, 4, 5])), {
    edgeLinks: createFanOutLinks([1, 2, 3, 4, 5]),
    stubLinks: [],
  });
});

test("with six consumers, only the first edge and the external edge remain", () => {
  assert.deepEqual(partitionLinks(createFanOutLinks([1, 2, 3, 4, 5, EXTERNAL])), {
    edgeLinks: createFanOutLinks([1, EXTERNAL]),
    stubLinks: createFanOutLinks([2, 3, 4, 5]),
  });
});

test("a late input moves down to its consumer, and a cycle gets layers too", () => {
  // biome-ignore format: one edge list
  assert.deepEqual(assignLayers(4, [[0, 1], [1, 2], [3, 2]]), [0, 1, 2, 1]);
  // biome-ignore format: one edge list
  assert.deepEqual(assignLayers(3, [[0, 1], [1, 2], [2, 0]]), [0, 1, 2]);
});

test("each result of an op leaves through a labelled port of its own", async () => {
  const { view } = buildGraph([{ name: "split" }, { name: "concat", inputs: ["split", "split"] }]);
  view.tensor[1] = 1;
  const { edgePaths = [] } = await computeExpandedLayout(new Graph(view));
  const [first, second] = edgePaths;
  assert.ok(first.hasLabel && second.hasLabel);
  assert.ok(Math.abs(first.points[0].x - second.points[0].x) >= 80);
});

test("an empty graph and a cyclic one have a layout", async () => {
  assert.deepEqual((await computeExpandedLayout(buildGraph([]))).children, []);
  const cycle = buildGraph([
    { name: "a", inputs: ["b"] },
    { name: "b", inputs: ["a"] },
    { name: "c", inputs: ["a"] },
  ]);
  assert.equal((await computeExpandedLayout(cycle)).edgePaths?.length, 3);
});

test("in random graphs, each edge descends and passes through no box", async () => {
  for (let seed = 1; seed <= 10; seed++) {
    const { view } = buildRandomGraph(seed);
    const root = view.parent.length - 1;
    view.parent = view.parent.map((parent, item) => (item < view.op_count ? root : parent));
    const { children = [], edgePaths = [] } = await computeExpandedLayout(new Graph(view));
    for (const { points } of edgePaths) {
      for (const [index, end] of points.slice(1).entries()) {
        const { x, y } = points[index];
        const width = Math.abs(end.x - x);
        const bounds = { x: Math.min(x, end.x), y: y + 0.01, width, height: end.y - y - 0.02 };
        assert.ok(end.y >= y && !children.some((box) => hasOverlap(box, bounds)), `seed=${seed}`);
      }
    }
  }
});

test("expanding a group makes its ops available to hit testing", async () => {
  const graph = buildSampleGraph();
  const layout = new Layout(graph, new Set([graph.root]), measureText);
  const path = graph.getPathFromRoot(SAMPLE.relu);
  assert.equal(findBounds(await layout.computeBox(graph.root), path), undefined);

  layout.setExpanded(SAMPLE.block, true);
  const rootBox = await layout.computeBox(graph.root);
  const bounds = findBounds(rootBox, path);
  assert.ok(bounds);
  assert.deepEqual([bounds.width, bounds.height], [72, 26]);
  assert.deepEqual(findBoxAt(rootBox, { x: bounds.x + 1, y: bounds.y + 1 }), {
    item: SAMPLE.relu,
    isSelectable: true,
  });
  assert.deepEqual(findBoxAt(rootBox, { x: bounds.x - 1, y: bounds.y }), {
    item: SAMPLE.block,
    isSelectable: false,
  });
});

test("in random graphs, boxes are inside their parent and do not overlap", async () => {
  for (let seed = 1; seed <= 3; seed++) {
    const rootBox = await computeExpandedLayout(buildRandomGraph(seed));
    assertChildrenAreDisjointAndContained(rootBox, `seed=${seed}`);
  }
});
