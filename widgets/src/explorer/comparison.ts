import type { DiffSummary } from "../panels/diff.ts";
import type { Explorer } from "./explorer.ts";

/** Caches the diff against the reference model, and navigates between its faults. */
export class ComparisonController {
  private readonly explorer: Explorer;
  private cachedDiff?: DiffSummary;
  private nextFaultIndex = 0;

  constructor(explorer: Explorer) {
    this.explorer = explorer;
  }

  clearResult(): void {
    this.cachedDiff = undefined;
    this.nextFaultIndex = 0;
  }

  /** Resolves to undefined if the request fails. */
  async fetchDiff(): Promise<DiffSummary | undefined> {
    if (this.cachedDiff) return this.cachedDiff;
    const { explorer } = this;
    this.cachedDiff = await explorer.statusBar.runRequest<DiffSummary>("Comparing", "get_diff");
    const hasDefaultOverlay =
      !explorer.hasRequestedOverlay && explorer.transport.getTrait("overlay") === "op";
    if (this.cachedDiff && hasDefaultOverlay) await explorer.requestOverlay("error");
    return this.cachedDiff;
  }

  showNextFault(): Promise<void> {
    return this.showFault(this.nextFaultIndex);
  }

  /** Runs to a fault, and shows its tensor beside the reference's. `index` wraps around. */
  async showFault(index: number): Promise<void> {
    const { statusBar, selection, execution, sidebar } = this.explorer;
    const diff = await this.fetchDiff();
    if (!diff) return;
    const { faults } = diff;
    if (faults.length === 0) {
      statusBar.showMessage("No faulty op was found.");
      return;
    }

    const faultIndex = index % faults.length;
    this.nextFaultIndex = faultIndex + 1;
    const { ops, tensor, cause, variation, iteration } = faults[faultIndex];
    const lastOpName = ops.at(-1);
    if (lastOpName !== undefined && variation) {
      // The stepper uses the first inputs, on which an input variant's fault does not occur.
      await selection.selectOpByName(lastOpName);
    } else if (lastOpName !== undefined) {
      await execution.runToOp(
        this.explorer.mainGraph.findProducerName(tensor) ?? lastOpName,
        iteration,
      );
      await selection.selectOpByName(lastOpName);
      sidebar.showTensor(tensor);
    }
    statusBar.showMessage(`Fault ${faultIndex + 1} of ${faults.length}: ${cause}`);
  }
}
