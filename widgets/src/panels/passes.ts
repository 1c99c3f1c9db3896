/** The Passes tab: the rewrite history, and the passes and rules that can be applied. */
import type { Explorer } from "../explorer/explorer.ts";
import type { HistorySummary } from "../protocol.ts";
import {
  createActionRow,
  createBoldText,
  createButton,
  createDisclosure,
  createHint,
  createLink,
  createPagedList,
  createResultMessage,
  createSectionHeading,
} from "../utils/components.ts";
import { type Child, createElement, replaceChildren } from "../utils/dom.ts";
import { renderDocstring } from "./docstring.ts";
import { renderSaveForm } from "./save-form.ts";
import { renderTuningForm, renderTuningResult } from "./tuning.ts";

/** For each rule, why it does not match an op, or null if it matches. */
type MatchFailures = Record<string, string | null>;

export async function renderPassesPanel(explorer: Explorer): Promise<Child[]> {
  const { history, canUndo, canRedo } = explorer.capabilities;
  const hasSteps = history.step_count > 0;
  const content: Child[] = [];
  if (history.tuning) content.push(...renderTuningResult(history.tuning));
  // A search has scored its model, so "unverified" would contradict the result above.
  else if (history.summary) content.push(renderHistorySummary(history.summary));
  if (canUndo || canRedo) content.push(renderUndoControls(explorer));
  if (hasSteps) {
    content.push(explorer.historyViewer.element);
    content.push(createSectionHeading("Save"), renderSaveForm(explorer, "rewritten"));
    explorer.historyViewer.syncFromTrait();
  }
  const conversions = Object.entries(history.conversions);
  if (conversions.length > 0) {
    const buttons = conversions.map(([key, name]) => renderConvertButton(explorer, key, name));
    content.push(createSectionHeading("Convert to"), createActionRow(...buttons));
  }

  const rules = Object.entries(history.rules);
  if (rules.length === 0) return [...content, createHint("No passes apply to this format.")];
  const presets = Object.entries(history.presets);
  return [
    ...content,
    ...(await renderSelectedOpMatches(explorer)),
    createSectionHeading("Passes"),
    ...presets.map(([name, description]) => renderPreset(explorer, name, description)),
    ...(history.can_tune
      ? [createSectionHeading("Quantise to an accuracy budget"), renderTuningForm(explorer)]
      : []),
    createSectionHeading("Rules"),
    ...rules.map(([name, docstring]) => renderRule(explorer, name, docstring)),
  ];
}

function renderHistorySummary(summary: HistorySummary): HTMLElement {
  const result = createResultMessage(summary.is_verified, summary.verification);
  return createElement("div", {}, createBoldText(summary.title), result);
}

function renderUndoControls({ statusBar, capabilities }: Explorer): HTMLElement {
  const undoButton = createButton("Undo", "Undo the last change", () =>
    statusBar.runRequest("Undoing", "undo_change"),
  );
  const redoButton = createButton("Redo", "Redo the change", () =>
    statusBar.runRequest("Redoing", "redo_change"),
  );
  undoButton.disabled = !capabilities.canUndo;
  redoButton.disabled = !capabilities.canRedo;
  return createActionRow(undoButton, redoButton);
}

function renderConvertButton(
  { statusBar }: Explorer,
  formatKey: string,
  formatName: string,
): HTMLElement {
  const convertModel = () =>
    statusBar.runRequest("Converting", "convert_model", { format_key: formatKey });
  return createButton(formatName, `Convert to ${formatName}`, convertModel);
}

/** Applies a pass or a rule to the op `opName`, or by default to the entire model. */
function renderApplyButton(
  { statusBar }: Explorer,
  passName: string,
  opName?: string,
  text = "Apply",
): HTMLElement {
  const title = opName ? `Apply ${passName} to ${opName}` : `Apply ${passName}`;
  return createButton(text, title, async () => {
    const params = { pass_name: passName, op_name: opName };
    const hasChanged = await statusBar.runRequest<boolean>("Rewriting", "apply_pass", params);
    // Undefined means that the request failed, and the status bar shows its error.
    if (hasChanged === false) statusBar.showMessage(`${passName} found nothing to change.`);
  });
}

function renderPreset(explorer: Explorer, name: string, description: string): HTMLElement {
  const header = createActionRow(createBoldText(name), renderApplyButton(explorer, name));
  return createElement("div.card", {}, header, createHint(description));
}

/** Lists the rules that match the selected op, and why each other rule does not. */
async function renderSelectedOpMatches(explorer: Explorer): Promise<Child[]> {
  const { transport } = explorer;
  const opName = transport.getTrait("selection");
  if (!opName) return [];
  const params = { op_name: opName };
  const [failures] = await transport.sendRequest<MatchFailures>("get_match_failures", params);

  const matchCards = [];
  const failureRows = [];
  for (const [ruleName, reason] of Object.entries(failures)) {
    if (reason) {
      failureRows.unshift(createHint(createBoldText(ruleName), `: ${reason}`));
    } else {
      const applyButton = renderApplyButton(explorer, ruleName, opName);
      matchCards.push(createElement("div.card.actions", {}, createBoldText(ruleName), applyButton));
    }
  }
  const failureList = createDisclosure("Why other rules do not match", ...failureRows);
  failureList.open = matchCards.length === 0;
  return [
    createSectionHeading("The selected op"),
    createElement("p.name", {}, opName),
    ...matchCards,
    failureList,
  ];
}

function renderRule(explorer: Explorer, ruleName: string, docstring: string): HTMLElement {
  const matchList = createElement("div");
  const card = createElement("div.card", {}, ...renderDocstring(docstring), matchList);
  const disclosure = createDisclosure(ruleName, card);
  disclosure.classList.add("gl-rule");
  // Matching visits every op, so it runs only when the user expands the rule.
  disclosure.ontoggle = async () => {
    if (!disclosure.open) return;
    const params = { rule_name: ruleName };
    const opNames = await explorer.statusBar.runRequest<string[]>(
      "Matching",
      "find_matches",
      params,
    );
    if (opNames) replaceChildren(matchList, ...renderRuleMatches(explorer, ruleName, opNames));
  };
  return disclosure;
}

function renderRuleMatches(explorer: Explorer, ruleName: string, opNames: string[]): Child[] {
  if (opNames.length === 0) return [createActionRow(createBoldText("No matches"))];
  const summary = opNames.length === 1 ? "1 match" : `${opNames.length} matches`;
  const applyAllButton = renderApplyButton(explorer, ruleName, undefined, "Apply all");
  const rows = createPagedList(opNames, (opName) => {
    const link = createLink(opName, () => explorer.selection.selectOpByName(opName));
    return createActionRow(link, renderApplyButton(explorer, ruleName, opName));
  });
  return [createActionRow(createBoldText(summary), applyAllButton), rows];
}
