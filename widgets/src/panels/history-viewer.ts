/** A slider through the steps of a rewrite, with a preview of the graph before and after each. */
import type { Explorer } from "../explorer/explorer.ts";
import { propagateChanges } from "../graph/changes.ts";
import { Pane } from "../pane/pane.ts";
import type { GraphView } from "../protocol.ts";
import {
  createButton,
  createDisclosure,
  createHint,
  createIconButton,
  createSectionHeading,
  createTable,
} from "../utils/components.ts";
import { createElement, replaceChildren } from "../utils/dom.ts";
import { formatQuantity } from "../utils/formatting.ts";
import { coalesceCalls } from "../utils/scheduling.ts";
import { renderDocstring } from "./docstring.ts";

/** Measuring runs the model, so it waits until the slider has been idle for this long. */
const MEASUREMENT_DEBOUNCE_MS = 350;
/** The preview's panes are narrow, so they leave less space for edge labels. */
const PREVIEW_FIT = { labelMargin: 50 };

/** The response to the "describe_step" request. */
interface Step {
  rule: string;
  explanation: string;
  source: string;
  removed: string[];
  added: string[];
  /** The affected part of the graph before and after the step. Null if it has no ops. */
  before: GraphView[] | null;
  after: GraphView[] | null;
}

/** The response to the "measure_step" request: each metric before and after. */
type StepMetrics = Record<"ops" | "traffic_bytes" | "latency_ms", (number | null)[]>;

export class HistoryViewer {
  /** Covers the model's graph while a step is selected. */
  readonly previewElement = createElement("div.panes.step-preview", { hidden: true });
  private readonly slider = createElement("input", {
    type: "range",
    min: "0",
    ariaLabel: "Rewrite step",
  });
  private readonly counter = createElement("output");
  private readonly description = createElement("div");
  private readonly metricsContainer = createElement("div");
  private readonly controls = createElement(
    "div.slider",
    {},
    createIconButton("previous", "Previous rewrite step", () => this.moveSelection(-1)),
    this.slider,
    createIconButton("next", "Next rewrite step", () => this.moveSelection(1)),
    this.counter,
  );
  readonly element = createElement(
    "div",
    {},
    createSectionHeading("Steps"),
    this.controls,
    this.description,
  );
  private readonly explorer: Explorer;
  private panes: Pane[] = [];
  private measurementTimerId?: ReturnType<typeof setTimeout>;

  constructor(explorer: Explorer) {
    this.explorer = explorer;
    this.slider.oninput = () => this.selectStep(Number(this.slider.value));
  }

  /** Null if no step is selected. */
  get stepIndex(): number | null {
    return this.explorer.transport.getTrait("history_step");
  }

  private get stepCount(): number {
    return this.explorer.capabilities.history.step_count;
  }

  closePreview(): void {
    this.explorer.transport.setTrait("history_step", null);
  }

  private moveSelection(offset: number): void {
    this.selectStep(this.stepIndex === null ? 0 : this.stepIndex + offset);
  }

  private selectStep(index: number): void {
    const validIndex = Math.max(0, Math.min(index, this.stepCount - 1));
    this.explorer.transport.setTrait("history_step", validIndex);
  }

  syncFromTrait(): void {
    const { stepIndex, stepCount } = this;
    this.slider.max = `${stepCount - 1}`;
    this.slider.value = `${stepIndex ?? 0}`;
    this.counter.value = stepIndex === null ? `${stepCount}` : `${stepIndex + 1}/${stepCount}`;
    clearTimeout(this.measurementTimerId);
    this.loadStep();
  }

  private readonly loadStep = coalesceCalls(async () => {
    const { stepIndex } = this;
    let step: Step | undefined;
    if (stepIndex !== null) {
      const params = { step_index: stepIndex };
      step = await this.explorer.statusBar.runRequest<Step>("Replaying", "describe_step", params);
    }
    await this.showPreview(step);
    if (!step) {
      this.showOverview();
      return;
    }
    this.showDescription(step);
    this.measurementTimerId = setTimeout(() => {
      if (stepIndex === this.stepIndex) this.measureStep(stepIndex);
    }, MEASUREMENT_DEBOUNCE_MS);
  });

  private showOverview(): void {
    const label = "Measure the entire rewrite";
    const measureButton = createButton(label, label, () => this.measureStep(null));
    replaceChildren(this.metricsContainer, measureButton);
    replaceChildren(
      this.description,
      createHint("Move the slider to see each step."),
      this.metricsContainer,
    );
  }

  private showDescription({ rule, explanation, source }: Step): void {
    replaceChildren(this.metricsContainer, createHint("Measuring…"));
    replaceChildren(
      this.description,
      createElement("h3", {}, rule),
      ...renderDocstring(explanation),
      this.metricsContainer,
      source && createDisclosure("Source", createElement("pre.code.source", {}, source)),
    );
    this.controls.closest(".gl-panel")?.scrollTo(0, 0);
  }

  /** A `stepIndex` of null measures the entire rewrite. */
  private async measureStep(stepIndex: number | null): Promise<void> {
    const { statusBar } = this.explorer;
    const params = { step_index: stepIndex };
    const metrics = await statusBar.runRequest<StepMetrics>("Measuring", "measure_step", params);
    if (stepIndex !== this.stepIndex) return;
    const scope = stepIndex === null ? "full model" : "these ops";
    replaceChildren(this.metricsContainer, metrics && renderMetrics(metrics, scope));
  }

  private async showPreview(step?: Step): Promise<void> {
    this.disposePanes();
    this.previewElement.hidden = !step?.before && !step?.after;
    const paneElements = step ? this.renderPreviewPanes(step) : [];
    const closeButton = createButton("Back to the model", "Back to the model (Esc)", () =>
      this.closePreview(),
    );
    replaceChildren(this.previewElement, ...paneElements, closeButton);
    const layouts = this.panes.map(async (pane) => {
      await pane.updateLayout();
      pane.fitGraph(PREVIEW_FIT);
    });
    await Promise.all(layouts);
  }

  private renderPreviewPanes(step: Step): HTMLElement[] {
    const { before: viewsBefore, after: viewsAfter } = step;
    return [
      viewsBefore
        ? this.addPane(viewsBefore, step, "removed")
        : renderEmptyPane("No ops before this step."),
      viewsAfter
        ? this.addPane(viewsAfter, step, "added")
        : renderEmptyPane("No ops after this step."),
    ];
  }

  private addPane(views: GraphView[], step: Step, changeType: "added" | "removed"): HTMLElement {
    const pane = new Pane(views, { onError: (error) => this.explorer.statusBar.showError(error) });
    // An op that is removed and then added under the same name counts as changed.
    const changedNames = new Set(step.added).intersection(new Set(step.removed));
    const otherNames = step[changeType].filter((name) => !changedNames.has(name));
    pane.renderState.changes = propagateChanges(pane.graph, {
      [changeType]: pane.graph.findOps(otherNames),
      changed: pane.graph.findOps([...changedNames]),
    });
    this.panes.push(pane);
    return pane.element;
  }

  refreshPanes(): void {
    for (const pane of this.panes) pane.refreshDisplay();
  }

  disposePanes(): void {
    for (const pane of this.panes) pane.dispose();
    this.panes = [];
  }
}

function renderEmptyPane(message: string): HTMLElement {
  return createElement("div.pane", {}, createHint(message));
}

function formatMetric(value: number | null, unit?: string): string {
  if (value === null) return "unknown";
  return unit ? formatQuantity(value, unit) : `${value}`;
}

function renderMetrics(metrics: StepMetrics, scope: string): HTMLElement {
  const table = createTable([
    [scope, "before", "after"],
    ["ops", ...metrics.ops.map((value) => formatMetric(value))],
    ["memory traffic", ...metrics.traffic_bytes.map((value) => formatMetric(value, "B"))],
    ["latency", ...metrics.latency_ms.map((value) => formatMetric(value, "ms"))],
  ]);
  table.classList.add("gl-effect");
  return createElement("div.card", {}, table);
}
