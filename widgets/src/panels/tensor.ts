/** The Tensor tab: a tensor's values and statistics, and its comparison with the reference. */
import type { Explorer } from "../explorer/explorer.ts";
import {
  createActionRow,
  createBoldText,
  createButton,
  createHint,
  createResultMessage,
  createSectionHeading,
  createTable,
} from "../utils/components.ts";
import { type Child, createElement, replaceChildren } from "../utils/dom.ts";
import { formatNumber } from "../utils/formatting.ts";
import { coalesceCalls } from "../utils/scheduling.ts";
import { renderHistogram } from "./charts.ts";
import type { Slice, SliceSelection } from "./slice-selection.ts";
import { SliceViewer } from "./slice-viewer.ts";
import type { TokenAxes } from "./token-labels.ts";

/** The tensor's row in the diff's table. Python formats each value, also "None" and "nan". */
type TensorComparison = Record<string, string>;

/** The response to the "get_tensor_summary" request. */
interface TensorSummary {
  name: string;
  /** If the tensor is not computed yet, its producer's name. The other fields are then absent. */
  pending_producer?: string;
  type: string;
  shape: number[];
  statistics: Record<string, string>;
  histogram: number[];
  range: number[];
  snippet: string;
  /** A description of the quantisation parameters. */
  qparams: string | null;
  slice_selection: SliceSelection;
  slice: Slice | null;
  comparison: TensorComparison | null;
  token_axes?: TokenAxes | null;
}

type SummaryResponse = [TensorSummary, ...DataView[]];

export class TensorPanel {
  private readonly explorer: Explorer;
  // Python reuses the previous selection if the next tensor has the same shape.
  private shape: number[] | null = null;
  private sliceSelection: SliceSelection | null = null;
  private showsIntegers = false;
  private prefetchedResponse?: Promise<SummaryResponse | undefined>;

  constructor(explorer: Explorer) {
    this.explorer = explorer;
  }

  /**
   * Requests the result of the op at which the pending `move` ends, which saves a round trip.
   * `move` resolves to undefined if it fails.
   */
  async prefetchResult(move: Promise<unknown>): Promise<void> {
    // If the request fails, `renderContent` repeats it and shows the error.
    this.prefetchedResponse = this.requestSummary(null).catch(() => undefined);
    if ((await move) === undefined) this.prefetchedResponse = undefined;
  }

  private requestSummary(name: string | null): Promise<SummaryResponse> {
    return this.explorer.transport.sendRequest<TensorSummary>("get_tensor_summary", {
      name,
      shape: this.shape,
      slice_selection: this.sliceSelection,
      as_integers: this.showsIntegers,
    });
  }

  async renderContent(name: string | undefined): Promise<Child[]> {
    const { prefetchedResponse } = this;
    this.prefetchedResponse = undefined;
    if (!name) return [createHint("Select an op or an input, or step, to see its values.")];
    const { execution } = this.explorer;
    const response = await prefetchedResponse;
    const [summary, ...buffers] =
      response?.[0].name === name ? response : await this.requestSummary(name);
    const { pending_producer: producerName, comparison, qparams } = summary;
    const nameElement = createElement("p.name", {}, name);
    if (producerName) {
      const runButton = createButton("Run to here", "Run to the tensor's producer", () =>
        execution.runToOp(producerName),
      );
      return [nameElement, createHint("Not computed yet."), createActionRow(runButton)];
    }

    this.shape = summary.shape;
    this.sliceSelection = summary.slice_selection;
    const sliceViewer = this.createSliceViewer(name, summary, buffers);
    return [
      createElement("h3", {}, summary.type),
      nameElement,
      qparams && this.renderQuantizationToggle(name, qparams),
      comparison && renderComparison(comparison),
      comparison && renderQuantizationMetrics(comparison),
      sliceViewer.controlsElement,
      sliceViewer.chartsElement,
      createSectionHeading("Statistics"),
      summary.histogram.length > 0 && renderDistribution(summary),
      createTable(Object.entries(summary.statistics)),
      createSectionHeading("In Python"),
      renderSnippet(summary.snippet),
    ];
  }

  private createSliceViewer(
    name: string,
    summary: TensorSummary,
    buffers: DataView[],
  ): SliceViewer {
    const reloadSlice = coalesceCalls(() => this.loadSlice(name, viewer));
    const viewer: SliceViewer = new SliceViewer(
      summary.shape,
      summary.slice_selection,
      reloadSlice,
      summary.token_axes,
    );
    if (summary.slice) {
      viewer.showControls();
      viewer.showSlice(summary.slice, buffers);
    }
    return viewer;
  }

  private async loadSlice(name: string, viewer: SliceViewer): Promise<void> {
    const { transport, statusBar } = this.explorer;
    const params = { name, slice_selection: this.sliceSelection, as_integers: this.showsIntegers };
    try {
      const [slice, ...buffers] = await transport.sendRequest<Slice | null>("get_slice", params);
      if (slice) viewer.showSlice(slice, buffers);
    } catch (error) {
      statusBar.showError(error);
    }
  }

  /** Switches a quantised tensor between its dequantised values and its integers. */
  private renderQuantizationToggle(name: string, qparams: string): HTMLElement {
    const container = createElement("div");
    const renderOption = (label: string, showsIntegers: boolean) => {
      const button = createButton(label, `Show the ${label}`, async () => {
        this.showsIntegers = showsIntegers;
        const panel = container.parentElement;
        if (panel) replaceChildren(panel, ...(await this.renderContent(name)));
      });
      button.ariaPressed = `${this.showsIntegers === showsIntegers}`;
      return button;
    };
    const options = createActionRow(
      renderOption("real values", false),
      renderOption("integers", true),
    );
    container.append(createHint(qparams), options);
    return container;
  }
}

function renderComparison(comparison: TensorComparison): HTMLElement {
  const { status, reference, evidence, rel_l2: localError, total_rel_l2: totalError } = comparison;
  const message = createResultMessage(status !== "fault", createBoldText(status));
  if (reference !== "None") {
    const errors = `error ${localError} local, ${totalError} accumulated`;
    message.append(` against ${reference}: ${errors}; ${evidence}`);
  }
  return message;
}

function formatPercentage(fraction: string): string {
  return `${formatNumber(100 * Number(fraction))}%`;
}

function renderQuantizationMetrics(comparison: TensorComparison): Child {
  const isQuantized = comparison.range_used !== "nan";
  if (!isQuantized) return null;
  const rows = [
    ["SQNR, local", `${comparison.sqnr_db} dB`],
    ["SQNR of the weights", `${comparison.weight_sqnr_db} dB`],
    ["clipped", formatPercentage(comparison.clipped)],
    ["range used", formatPercentage(comparison.range_used)],
  ];
  return createTable(rows.filter(([, text]) => !/^nan/i.test(text)));
}

function renderDistribution({ histogram, range }: TensorSummary): HTMLElement {
  const [minLabel, maxLabel] = range.map(formatNumber);
  const axis = createElement("div.scale", {}, minLabel, createElement("i"), maxLabel);
  return createElement("div", {}, renderHistogram(histogram), axis);
}

function renderSnippet(snippet: string): HTMLElement {
  // The clipboard API is absent on pages that are served over plain HTTP.
  const copySnippet = () => navigator.clipboard?.writeText(snippet);
  return createActionRow(
    createElement("code", {}, snippet),
    createButton("Copy", "Copy the snippet", copySnippet),
  );
}
