/** The Passes tab's form for quantising to an accuracy budget, and the result of that search. */
import type { Explorer } from "../explorer/explorer.ts";
import {
  createActionRow,
  createBanner,
  createBoldText,
  createDisclosure,
  createForm,
  createHint,
  createSectionHeading,
  createSubmitButton,
  createTable,
} from "../utils/components.ts";
import { type Child, createElement, createSvgElement } from "../utils/dom.ts";
import { formatNumber } from "../utils/formatting.ts";

const DEFAULT_MAX_DROP = "0.01";
const SCORE_DIGITS = 4;
/** The plot's area within its viewBox, which leaves space for the labels of the axes. */
const PLOT = { left: 44, right: 290, top: 12, bottom: 104, width: 300, height: 122 };
const POINT_RADIUS = 4;

interface Measurements {
  score: number;
  size_mb: number;
  median_ms: number;
}

interface Trial {
  recipe: string;
  status: string;
  /** Why it failed, in which case it has no measurements. */
  reason: string;
  measurements?: Measurements;
}

export interface TuningSummary {
  ok: boolean;
  headline: string;
  subtitle: string;
  lines: string[];
  metric: string;
  minScore: number;
  /** The float model is first. */
  trials: Trial[];
}

/** Selecting an op renders the tab again, which must not clear what the user has typed. */
const formsByExplorer = new WeakMap<Explorer, HTMLElement>();

export function renderTuningForm(explorer: Explorer): HTMLElement {
  const form = formsByExplorer.get(explorer) ?? createTuningForm(explorer);
  formsByExplorer.set(explorer, form);
  return form;
}

function createTuningForm({ statusBar }: Explorer): HTMLElement {
  const samplesInput = createElement("input", { placeholder: "sentences.csv", required: true });
  const dropInput = createElement("input", { type: "number", min: "0", step: "any" });
  dropInput.required = true;
  dropInput.value = DEFAULT_MAX_DROP;
  const labelsInput = createElement("input", { placeholder: "if not among the samples" });
  const metricInput = createElement("input", { placeholder: "metrics.py:function" });
  const keepInput = createElement("input", { placeholder: "*/ffn/lin2, Softmax" });
  const exhaustiveCheckbox = createElement("input", { type: "checkbox" });

  function tuneModel(): Promise<unknown> {
    return statusBar.runRequest("Quantising", "tune_quantization", {
      samples_path: samplesInput.value.trim(),
      max_drop: dropInput.valueAsNumber,
      labels_path: labelsInput.value.trim(),
      metric_reference: metricInput.value.trim(),
      keep: keepInput.value.split(/[\s,]+/).filter(Boolean),
      exhaustive: exhaustiveCheckbox.checked,
    });
  }

  const form = createForm(
    tuneModel,
    createHint(
      "Find the smallest 8-bit model that keeps its score; a drop of 0.01 is one point. " +
        "The samples are a directory of input files, or a .csv or .txt file of texts.",
    ),
    renderField("Samples", samplesInput),
    renderField("Max drop", dropInput),
    createDisclosure(
      "More options",
      renderField("Labels", labelsInput),
      renderField("Metric", metricInput),
      renderField("Keep in float", keepInput),
      createElement("label", {}, exhaustiveCheckbox, "Score every recipe in full"),
    ),
    createActionRow(createSubmitButton("Search"), createHint("Stop keeps the best model so far.")),
  );
  return createElement("div.card.tuning-form", {}, form);
}

function renderField(label: string, input: HTMLInputElement): HTMLElement {
  return createElement("label.field", {}, createElement("span", {}, label), input);
}

export function renderTuningResult(summary: TuningSummary): Child[] {
  const header = ["Recipe", "Score", "MB", "ms"];
  const table = createTable([header, ...summary.trials.map(renderTrialRow)]);
  table.classList.add("gl-statuses", "gl-trials");
  return [
    createBanner(summary.ok, summary.headline, createHint(summary.subtitle)),
    ...summary.lines.map((line) => createHint(line)),
    createSectionHeading(`Trials: ${summary.metric} against size`),
    renderParetoPlot(summary),
    table,
    createSectionHeading("History"),
  ];
}

function renderTrialRow({ recipe, status, reason, measurements }: Trial): Child[] {
  const name = status === "selected" ? createBoldText(recipe) : recipe;
  const statusText = createElement(`small.${getStatusClass(status)}`, {}, reason || status);
  const description = createElement("div", {}, name, " ", statusText);
  if (!measurements) return [description, "", "", ""];
  const { score, size_mb, median_ms } = measurements;
  return [description, formatScore(score), formatNumber(size_mb), formatNumber(median_ms)];
}

function getStatusClass(status: string): string {
  if (status === "reference") return "name";
  return status === "selected" || status === "within budget" ? "success" : "error";
}

function formatScore(score: number): string {
  return score.toPrecision(SCORE_DIGITS);
}

/** A point for each trial, a line along the Pareto front, and a dashed line at the budget. */
function renderParetoPlot({ trials, minScore }: TuningSummary): SVGElement {
  const points = trials.flatMap((trial) =>
    trial.measurements ? [{ ...trial, ...trial.measurements }] : [],
  );
  points.sort((first, second) => first.size_mb - second.size_mb || second.score - first.score);
  const maxSize = Math.max(...points.map((point) => point.size_mb));
  const highScore = Math.max(...points.map((point) => point.score));
  const lowScore = Math.min(minScore, ...points.map((point) => point.score));
  const toX = (size: number) => PLOT.left + ((PLOT.right - PLOT.left) * size) / maxSize;
  const toY = (score: number) =>
    PLOT.top + ((PLOT.bottom - 2 * PLOT.top) * (highScore - score)) / (highScore - lowScore || 1);

  const plot = createSvgElement("svg");
  plot.classList.add("gl-pareto");
  plot.setAttribute("viewBox", `0 0 ${PLOT.width} ${PLOT.height}`);
  plot.role = "img";
  plot.ariaLabel = "The score of each trial against its size";

  function addShape(tag: string, attributes: Record<string, unknown>, text = ""): SVGElement {
    const shape = createSvgElement(tag);
    for (const [name, value] of Object.entries(attributes)) shape.setAttribute(name, `${value}`);
    shape.textContent = text;
    return plot.appendChild(shape);
  }

  addShape("path", { d: `M${PLOT.left} 0V${PLOT.bottom}H${PLOT.width}`, class: "gl-axis" });
  for (const score of new Set([highScore, lowScore]))
    addShape("text", { x: PLOT.left - 4, y: toY(score) + 3 }, formatScore(score));
  addShape("text", { x: PLOT.left + 3, y: PLOT.bottom + 13 }, "0");
  addShape("text", { x: PLOT.width, y: PLOT.bottom + 13 }, `${formatNumber(maxSize)} MB`);
  addShape("path", { d: `M${PLOT.left} ${toY(minScore)}H${PLOT.width}`, class: "gl-budget" });
  addShape("text", { x: PLOT.right - 2 * POINT_RADIUS, y: toY(minScore) + 10 }, "budget");

  const front = points.filter((point, index) =>
    points.slice(0, index).every((smaller) => smaller.score < point.score),
  );
  const corners = front.map((point, index) =>
    index === 0
      ? `M${toX(point.size_mb)} ${toY(point.score)}`
      : `H${toX(point.size_mb)}V${toY(point.score)}`,
  );
  addShape("path", { d: corners.join(""), class: "gl-front" });
  for (const { recipe, status, score, size_mb } of points) {
    const r = status === "selected" ? 1.5 * POINT_RADIUS : POINT_RADIUS;
    const attributes = { cx: toX(size_mb), cy: toY(score), r };
    const circle = addShape("circle", { ...attributes, class: `gl-${getStatusClass(status)}` });
    circle.appendChild(createSvgElement("title")).textContent = `${recipe}: ${status}`;
  }
  return plot;
}
