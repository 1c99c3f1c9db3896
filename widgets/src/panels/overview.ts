/** The Op tab while nothing is selected: a summary of the entire model. */
import type { Explorer } from "../explorer/explorer.ts";
import { SHORTCUT_DESCRIPTIONS } from "../explorer/keyboard.ts";
import type { Overview } from "../protocol.ts";
import {
  createActionRow,
  createButton,
  createDisclosure,
  createHint,
  createLink,
  createPagedList,
  createResultMessage,
  createSectionHeading,
  createTable,
} from "../utils/components.ts";
import { type Child, createElement } from "../utils/dom.ts";
import { formatCount, formatQuantity } from "../utils/formatting.ts";
import { renderBackgroundResult } from "./background-result.ts";
import type { CheckReport, Finding } from "./doctor.ts";

const PAGE_SIZE = 6;

/** Caches the overview of one model. */
export class OverviewPanel {
  private readonly explorer: Explorer;
  private content?: Child[];

  constructor(explorer: Explorer) {
    this.explorer = explorer;
  }

  async renderContent(): Promise<Child[]> {
    if (!this.content) {
      const [overview] = await this.explorer.transport.sendRequest<Overview>("get_overview");
      this.content = renderOverview(this.explorer, overview);
    }
    return this.content;
  }
}

function renderOverview(explorer: Explorer, overview: Overview): Child[] {
  const { hasKernel } = explorer.transport;
  const shortcuts = createElement("div.shortcuts", {}, createTable(SHORTCUT_DESCRIPTIONS));
  return [
    createElement("h3", {}, explorer.mainGraph.view.title),
    renderProperties(overview),
    hasKernel ? renderActions(explorer) : createHint("A saved view, without a kernel."),
    createSectionHeading("Inputs"),
    createPagedList(overview.inputs, renderTensorType, PAGE_SIZE),
    ...(overview.input_notes ?? []).map((note) => createHint(note)),
    createSectionHeading("Outputs"),
    createPagedList(overview.outputs, renderTensorType, PAGE_SIZE),
    ...(hasKernel ? renderFindings(explorer, overview) : []),
    ...renderHeaviestBlocks(explorer, overview),
    createSectionHeading("Ops by type"),
    renderOpTypeCounts(overview.op_types),
    createDisclosure("Keyboard and mouse", shortcuts),
  ];
}

function renderProperties(overview: Overview): HTMLElement {
  const parameters = `${formatQuantity(overview.parameters)} parameters`;
  const rows = [
    ["format", overview.format],
    ["opset", overview.opsets.join(", ")],
    ["producer", overview.producer],
    ["size", `${formatQuantity(overview.weight_bytes, "B")}, ${parameters}`],
    ["compute", overview.flops ? formatQuantity(overview.flops, "FLOP") : ""],
  ];
  return createTable(rows.filter(([, value]) => value));
}

function renderActions({ dialogs }: Explorer): HTMLElement {
  return createActionRow(
    createButton("Compare…", "Choose a reference", () => dialogs.chooseSource("reference")),
    createButton("Inputs…", "Choose the inputs", () => dialogs.chooseSource("inputs")),
    createButton("Save…", "Save as a file", () => dialogs.saveModel()),
  );
}

function renderTensorType([name, type]: [string, string]): HTMLElement {
  return createElement("div.pair", {}, createElement("span", {}, name), renderCode(type));
}

function renderCode(text: string): HTMLElement {
  return createElement("code", {}, text);
}

function renderFindings(explorer: Explorer, overview: Overview): Child[] {
  function renderFinding({ code, message, is_failure: isFailure }: Finding): HTMLElement {
    const link = createLink(code, () => explorer.sidebar.showTab("Doctor"));
    return createElement(isFailure ? "p.error" : "p.hint", {}, link, ` ${message}`);
  }

  const result = renderBackgroundResult<CheckReport>(explorer, {
    method: "summarize_findings",
    activity: "Checking",
    buttonText: "Check the model",
    startsAtOnce: Boolean(overview.is_check_quick),
    renderResult: ({ ok, title, findings }) => [
      createResultMessage(ok, title),
      createPagedList(findings, renderFinding, PAGE_SIZE),
    ],
  });
  return [createSectionHeading("Findings"), result];
}

function renderHeaviestBlocks(explorer: Explorer, { blocks, flops }: Overview): Child[] {
  if (blocks.length === 0) return [];
  const { view, root } = explorer.mainGraph;

  function renderBlock([item, share]: [number, number]): HTMLElement {
    const parent = view.parent[item];
    const prefix = parent === root ? "" : `${view.label[parent]} › `;
    const link = createLink(`${prefix}${view.label[item]}`, async () => {
      await explorer.selection.selectOpByName(view.name[explorer.mainGraph.collectOps([item])[0]]);
      await explorer.selection.selectAndReveal(item, explorer.modelPane);
    });
    return renderBar(link, share, `${Math.round(100 * share)}%`);
  }

  const heading = `Heaviest blocks, by ${flops ? "compute" : "parameters"}`;
  return [createSectionHeading(heading), ...blocks.map(renderBlock)];
}

/** `counts` has each op type with its count, the largest first. */
export function renderOpTypeCounts(counts: [string, number][]): HTMLElement {
  const renderCount = ([opType, count]: [string, number]) =>
    renderBar(opType, count / counts[0][1], formatCount(count));
  return createPagedList(counts, renderCount, 2 * PAGE_SIZE);
}

/** A row whose background is filled up to `fraction`. */
export function renderBar(label: Child, fraction: number, valueText: string): HTMLElement {
  const row = createElement("div.pair.bar", {}, createElement("span", {}, label));
  row.append(createElement("small", {}, valueText));
  row.style.setProperty("--fraction", `${100 * Math.max(fraction, 0)}%`);
  return row;
}
