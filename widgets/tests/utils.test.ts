import assert from "node:assert/strict";
import { test } from "node:test";
import { formatQuantity, truncateText } from "../src/utils/formatting.ts";
import { coalesceCalls, waitForNextTask } from "../src/utils/scheduling.ts";
import { createRandomGenerator } from "./support.ts";

const QUANTITY_CASES: [value: number, unit: string, expected: string][] = [
  [0, "", "0"],
  [480, "FLOP", "480 FLOP"],
  [1536, "B", "1.54 kB"],
  [-2.5e6, "", "-2.5 M"],
  [3e15, "B", "3000 TB"],
  [0.01, "", "0.01"],
  [0.00123, "", "1.2e-3"],
  [0.25, "ms", "250 µs"],
  [1234, "ms", "1230 ms"],
  [1e30, "", "∞"],
];

for (const [value, unit, expected] of QUANTITY_CASES) {
  test(`formatQuantity(${value}, "${unit}") is "${expected}"`, () => {
    assert.equal(formatQuantity(value, unit), expected);
  });
}

test("a formatted random quantity is accurate to three significant digits", () => {
  const getRandomInteger = createRandomGenerator(1);
  const multipliers: Record<string, number> = { B: 1, kB: 1e3, MB: 1e6, GB: 1e9, TB: 1e12 };
  for (let trial = 0; trial < 1000; trial++) {
    const value = (1 + getRandomInteger(99_999)) * 10 ** getRandomInteger(10);
    const [mantissa, unit] = formatQuantity(value, "B").split(" ");
    const relativeError = Math.abs(Number(mantissa) * multipliers[unit] - value) / value;
    assert.ok(relativeError <= 0.005, `value=${value}`);
  }
});

test("truncation keeps surrogate pairs intact", () => {
  assert.equal(truncateText("abcd", 4), "abcd");
  assert.equal(truncateText("ab😀def", 4), "ab😀…");
});

test("calls during a run are merged into one further run", async (context) => {
  const task = context.mock.fn(waitForNextTask);
  const runTask = coalesceCalls(task);
  runTask();
  await Promise.resolve();
  assert.equal(task.mock.callCount(), 1);
  await Promise.all([runTask(), runTask(), runTask()]);
  assert.equal(task.mock.callCount(), 2);
});
