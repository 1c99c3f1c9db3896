/** The controls that enter and leave bodies, and choose an iteration or a decode step. */
import type { FrameCounter } from "../protocol.ts";
import { createButton } from "../utils/components.ts";
import { type Child, createElement } from "../utils/dom.ts";
import type { Explorer } from "./explorer.ts";

export function renderFrameControls(explorer: Explorer): Child[] {
  const { execution, transport, capabilities, modelPane } = explorer;
  if (!transport.hasKernel) return [];
  const frame = transport.getTrait("_frame");
  const hasBodies = modelPane.views.length > 1;
  const { canDecode, decodeSteps } = capabilities;
  // Before the first move there is no frame, and the first decode step is implied.
  const initialCounters = decodeSteps ? [{ loop: null, index: 0 }] : [];
  const counters = frame?.counters ?? initialCounters;
  return [
    hasBodies && createButton("Step into", "Step into (i)", () => execution.stepInto()),
    Boolean(frame?.call_stack.length) &&
      createButton("Step out", "Step out (o)", () => execution.stepOut()),
    ...counters.map((counter, depth) => renderCounter(explorer, counter, depth)),
    canDecode && renderDecodeStepCount(explorer),
  ];
}

function renderCounter(explorer: Explorer, counter: FrameCounter, depth: number): HTMLElement {
  const { loop, index } = counter;
  const title = loop === null ? "Decode step" : `Iteration of ${loop}`;
  const input = createNumberInput(title, index, (value) =>
    explorer.execution.seekIteration(depth, value),
  );
  if (loop === null) input.max = `${(explorer.capabilities.decodeSteps ?? 1) - 1}`;
  return createElement("label", { title }, loop === null ? "step" : "iteration", input);
}

function renderDecodeStepCount({ capabilities, statusBar }: Explorer): HTMLElement {
  const title = "Number of decode steps";
  const input = createNumberInput(title, capabilities.decodeSteps ?? 0, (count) =>
    statusBar.runRequest("Loading", "set_decode_steps", { count: count || null }),
  );
  return createElement("label", { title }, "decode steps", input);
}

function createNumberInput(
  label: string,
  value: number,
  onChange: (value: number) => unknown,
): HTMLInputElement {
  const properties = { type: "number", ariaLabel: label, min: "0", value: `${value}` };
  const input = createElement("input.index", properties);
  input.onchange = () => {
    if (input.value !== "" && input.reportValidity()) onChange(input.valueAsNumber);
  };
  return input;
}
