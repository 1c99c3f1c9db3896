import { NO_ITEM } from "../graph/graph.ts";
import { coalesceCalls } from "../utils/scheduling.ts";
import type { Explorer } from "./explorer.ts";

/** Moves Python's stepper through the model. A position is a number of executed ops. */
export class ExecutionController {
  private readonly explorer: Explorer;
  private pendingStepCount = 0;

  constructor(explorer: Explorer) {
    this.explorer = explorer;
  }

  /** Moves to `position`, and then by `stepCount` steps, which may be negative. */
  moveToPosition(position: number, stepCount = 0): Promise<void> {
    const params = { position, step_count: stepCount };
    return this.requestMove("move_stepper", params, position + stepCount > 0 || stepCount > 0);
  }

  /** Enters the selected op, or else the next one that has a body. */
  stepInto(): Promise<void> {
    return this.requestMove("step_into", {});
  }

  stepOut(): Promise<void> {
    return this.requestMove("step_out", {});
  }

  /** `depth` is the index of one of the frame's counters. */
  seekIteration(depth: number, index: number): Promise<void> {
    return this.requestMove("seek_iteration", { depth, index });
  }

  private async requestMove(
    method: string,
    params: Record<string, unknown>,
    showsTensor = true,
  ): Promise<void> {
    const { statusBar, sidebar } = this.explorer;
    const move = statusBar.runRequest<string | null>("Running", method, params);
    if (showsTensor) sidebar.tensorPanel.prefetchResult(move);
    const breakpoint = await move;
    const hasFailed = breakpoint === undefined;
    if (hasFailed) return;
    if (breakpoint) statusBar.showMessage(`Stopped by a breakpoint: ${breakpoint}`);
    if (sidebar.activeTab !== "Tensor" && showsTensor) sidebar.showTab("Tensor");
  }

  runToEnd(): Promise<void> {
    return this.moveToPosition(this.explorer.mainGraph.view.op_count);
  }

  /** Steps that are requested while a request is pending are summed into the next request. */
  stepBy(stepCount: number): void {
    this.pendingStepCount += stepCount;
    this.flushSteps();
  }

  private readonly flushSteps = coalesceCalls(async () => {
    const stepCount = this.pendingStepCount;
    this.pendingStepCount = 0;
    if (stepCount === 0) return;
    await this.moveToPosition(this.explorer.transport.getTrait("position"), stepCount);
  });

  async runToSelection(): Promise<void> {
    const { graph, renderState } = this.explorer.modelPane;
    const [item] = renderState.selectedItems;
    const op = item === undefined ? NO_ITEM : graph.lastOps[item];
    if (op === NO_ITEM) this.explorer.statusBar.showMessage("Select an op first.");
    else await this.runToOp(graph.view.name[op]);
  }

  /** The default `iteration` is the current one, or else the next in which the op runs. */
  runToOp(opName: string, iteration: number[] = []): Promise<void> {
    return this.requestMove("run_to_op", { op_name: opName, iteration });
  }
}
