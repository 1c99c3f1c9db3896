/** The Diff tab: where the model's results differ from the reference's. */
import type { Explorer } from "../explorer/explorer.ts";
import {
  createActionRow,
  createBoldText,
  createButton,
  createHint,
  createLink,
  createPagedList,
  createSectionHeading,
} from "../utils/components.ts";
import { type Child, createElement } from "../utils/dom.ts";
import { renderBackgroundResult } from "./background-result.ts";
import {
  createOpLink,
  type Fault,
  type Finding,
  type FixSummary,
  renderFindings,
  renderFixSummary,
} from "./faults.ts";
import { renderBar } from "./overview.ts";

const PAGE_SIZE = 10;
const SHORT_PAGE_SIZE = 4;

interface TestCase {
  name: string;
  status: string;
  error: string | null;
  reason: string | null;
}

interface Output extends TestCase {
  max_abs: string | null;
  cosine: string | null;
}

interface DecodeStep extends TestCase {
  kl_divergence: string | null;
  token: string | null;
  /** Null if it is the same as `token`. */
  reference_token: string | null;
}

/** The response to the "get_diff" request. */
export interface DiffSummary {
  ok: boolean;
  status: string;
  /** The status, and the worst output error. */
  headline: string;
  subtitle: string;
  lines: string[];
  /** In the order of `findings`. */
  faults: Fault[];
  /** By decreasing effect. */
  findings: Finding[];
  /** Null unless the Fix button led to this model. */
  fix: FixSummary | null;
  outputs: Output[];
  /** The worst status first. */
  testCases: TestCase[];
  decodeSteps: DecodeStep[];
  coverage: string[];
  isLossy: boolean;
}

/** The response to the "rank_layers" request. */
interface LayerRanking {
  measure: "output" | "own";
  layers: [opName: string, opType: string, error: number][];
}

const MEASURE_DESCRIPTIONS = {
  output: "How far the output error falls if that layer alone stays in float32.",
  own: "The relative error that each op adds to its own result.",
};

/** Caches the content for one model. */
export class DiffPanel {
  private readonly explorer: Explorer;
  private content?: Child[];

  constructor(explorer: Explorer) {
    this.explorer = explorer;
  }

  async renderContent(): Promise<Child[]> {
    const { explorer } = this;
    if (this.content) return this.content;
    if (!explorer.capabilities.canCompare) {
      const hint = "Compare this model with its original, or with tensors dumped from that.";
      return [createHint(hint), renderActions(explorer)];
    }
    const diff = await explorer.comparison.fetchDiff();
    if (!diff) {
      const retryButton = createButton("Compare", "Compare", () => explorer.sidebar.refreshTab());
      return [createHint("The comparison did not finish."), renderActions(explorer, retryButton)];
    }
    this.content = renderDiff(explorer, diff);
    return this.content;
  }
}

function renderActions({ dialogs }: Explorer, firstButton?: HTMLElement): HTMLElement {
  return createActionRow(
    firstButton,
    createButton("Reference…", "Choose a reference", () => dialogs.chooseSource("reference")),
    createButton("Inputs…", "Choose the inputs", () => dialogs.chooseSource("inputs")),
  );
}

function renderDiff(explorer: Explorer, diff: DiffSummary): Child[] {
  const banner = createElement(
    diff.ok ? "div.banner.success" : "div.banner.error",
    {},
    createElement("p", {}, createBoldText(diff.headline)),
    createHint(diff.subtitle),
  );
  return [
    banner,
    diff.fix && renderFixSummary(explorer, diff.fix, diff.headline),
    ...diff.lines.map((line) => createElement("p", {}, line)),
    ...renderDecodeSteps(explorer, diff.decodeSteps),
    ...renderFindings(explorer, diff.findings, diff.faults),
    createSectionHeading("Outputs"),
    createPagedList(diff.outputs, renderOutput, SHORT_PAGE_SIZE),
    createSectionHeading("Test cases"),
    createPagedList(
      diff.testCases,
      renderTestCase,
      SHORT_PAGE_SIZE,
      createElement("table.statuses"),
    ),
    ...(diff.isLossy ? renderLayerRanking(explorer) : []),
    createSectionHeading("Coverage"),
    ...diff.coverage.map((line) => createHint(line)),
    renderActions(explorer),
  ];
}

function renderStatus(status: string): HTMLElement {
  if (status === "match") return createElement("span.success", {}, status);
  return createElement(status === "mismatch" ? "span.error" : "span", {}, status);
}

function renderOutput(output: Output): HTMLElement {
  const metrics = [
    output.error && `relative L2 ${output.error}`,
    output.max_abs && `max abs ${output.max_abs}`,
    output.cosine && `cosine ${output.cosine}`,
  ];
  const name = createElement("span", {}, output.name);
  return createElement(
    "div",
    { title: output.reason ?? "" },
    createElement("div.pair", {}, name, renderStatus(output.status)),
    createHint(metrics.filter(Boolean).join(" · ") || output.reason),
  );
}

function renderTestCase({ name, status, error, reason }: TestCase): HTMLElement {
  const cells = [name, renderStatus(status), error].map((text) => createElement("td", {}, text));
  return createElement("tr", { title: reason ?? "" }, ...cells);
}

function renderDecodeSteps({ execution }: Explorer, steps: DecodeStep[]): Child[] {
  if (steps.length === 0) return [];
  const renderStep = (step: DecodeStep, index: number) => {
    const { name, status, error, kl_divergence: divergence, token, reference_token } = step;
    const link = createLink(name, () => execution.seekIteration(0, index));
    const tokens = reference_token === null ? token : `${token} ≠ ${reference_token}`;
    const metric = divergence === null ? error : `KL ${divergence}`;
    const cells = [link, tokens, renderStatus(status), metric];
    const title = `Relative L2 error ${error}`;
    return createElement("tr", { title }, ...cells.map((cell) => createElement("td", {}, cell)));
  };
  const table = createElement("table.decode-steps");
  return [
    createSectionHeading("Decode steps"),
    createPagedList(steps, renderStep, PAGE_SIZE, table),
  ];
}

function renderLayerRanking(explorer: Explorer): Child[] {
  function renderRanking({ measure, layers }: LayerRanking): Child[] {
    const renderLayer = ([opName, opType, error]: LayerRanking["layers"][number]) => {
      const link = createOpLink(explorer, opName);
      link.title = opType;
      return renderBar(link, error / layers[0][2], error.toExponential(1));
    };
    const list = createPagedList(layers, renderLayer, PAGE_SIZE);
    return [createHint(MEASURE_DESCRIPTIONS[measure]), list];
  }

  const ranking = renderBackgroundResult<LayerRanking>(explorer, {
    method: "rank_layers",
    activity: "Trying layers",
    buttonText: "Rank the layers",
    startsAtOnce: true,
    renderResult: renderRanking,
  });
  return [createSectionHeading("Layers, by the error that they cause"), ranking];
}
