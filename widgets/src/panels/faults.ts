/** The findings of the Diff tab, and the result of fixing them. */
import type { Explorer } from "../explorer/explorer.ts";
import {
  createActionRow,
  createBoldText,
  createButton,
  createHint,
  createLink,
  createPagedList,
  createSectionHeading,
  createTable,
} from "../utils/components.ts";
import { type Child, createElement } from "../utils/dom.ts";

const SHORT_PAGE_SIZE = 4;
const LOCATION_PAGE_SIZE = 3;

export interface Fault {
  ops: string[];
  cause: string;
  tensor: string;
  error: string | null;
  /** The output error that this fault causes by itself. */
  effect: string | null;
  source: string | null;
  /** The input variant that exposes the fault, or null for the current inputs. */
  variation: string | null;
  /** The decode step, if there are any, and then the iteration of each enclosing loop. */
  iteration: number[];
  /** Text such as "in 'loop', iteration 3", which is empty in one run of the main graph. */
  frame: string;
}

/** One mistake, with a fault for each of its locations. */
export interface Finding {
  /** The position in `diff.findings` in Python. */
  index: number;
  faultIndices: number[];
  remedy: string | null;
  ruledOut: string[];
  canFix: boolean;
}

export interface FixSummary {
  stepCount: number;
  /** The headline of the diff before the fixes. */
  before: string;
}

export function renderFindings(explorer: Explorer, findings: Finding[], faults: Fault[]): Child[] {
  if (findings.length === 0) return [];
  const isRanked = findings.length > 1 && faults.some((fault) => fault.effect);
  const fixableCount = findings.filter((finding) => finding.canFix).length;
  return [
    createSectionHeading(isRanked ? "Faults, by their effect on the outputs" : "Faults"),
    fixableCount > 1 &&
      createElement(
        "div.remedy",
        {},
        createHint(`${fixableCount} of these ${findings.length} have a fix.`),
        createFixButton(explorer, "Fix all", null),
      ),
    createPagedList(findings, (finding, position) =>
      renderFinding(explorer, finding, position, faults, fixableCount),
    ),
  ];
}

/** Shows the result before and after the fixes that led to the current model. */
export function renderFixSummary(explorer: Explorer, fix: FixSummary, after: string): HTMLElement {
  const { statusBar, sidebar, transport } = explorer;
  const showEdits = () => {
    sidebar.showTab("Passes");
    transport.setTrait("history_step", 0);
  };
  const undoFixes = () => statusBar.runRequest("Undoing", "undo_change");
  return createElement(
    "div.card",
    {},
    createBoldText(fix.stepCount === 1 ? "1 fix applied" : `${fix.stepCount} fixes applied`),
    createTable([
      ["Before", fix.before],
      ["After", after],
    ]),
    createActionRow(
      createButton("Show the edits", "Show the graph before and after each fix", showEdits),
      createButton("Undo", "Undo the fixes", undoFixes),
    ),
    createHint("The file is unchanged. Save the fixed model in the Passes tab."),
  );
}

export function createOpLink({ selection }: Explorer, opName: string): HTMLElement {
  return createLink(opName, () => selection.selectOpByName(opName));
}

function createFixButton({ statusBar }: Explorer, text: string, index: number | null): HTMLElement {
  const title = "Edit the model, and compare it with the reference again";
  const button = createButton(text, title, async () => {
    button.disabled = true; // a second click would apply to the fixed model's findings
    await statusBar.runRequest("Fixing", "fix_faults", { finding_index: index });
    button.disabled = false;
  });
  button.classList.add("gl-primary");
  return button;
}

function renderFinding(
  explorer: Explorer,
  finding: Finding,
  position: number,
  faults: Fault[],
  fixableCount: number,
): HTMLElement {
  const { faultIndices, remedy, ruledOut } = finding;
  const { cause, source } = faults[faultIndices[0]];
  const renderIndex = (index: number) => renderLocation(explorer, faults[index], index);
  // Fixing everything also fixes the faults that the first ones hide.
  const fixIndex = fixableCount === 1 ? null : finding.index;
  return createElement(
    "div.card",
    {},
    createBoldText(`${position + 1}. ${cause}`),
    source && createElement("div", {}, createElement("code", {}, source)),
    ruledOut.length > 0 && createHint(`Ruled out: ${ruledOut.join(", ")}.`),
    createElement(
      "div.remedy",
      {},
      createElement("span", {}, remedy && `To fix it, ${remedy}.`),
      finding.canFix && createFixButton(explorer, "Fix", fixIndex),
    ),
    faultIndices.length > 1 && createHint(`The same mistake in ${faultIndices.length} locations:`),
    createPagedList(faultIndices, renderIndex, LOCATION_PAGE_SIZE),
  );
}

function renderLocation(explorer: Explorer, fault: Fault, index: number): HTMLElement {
  const renderOpLink = (opName: string) => createElement("div", {}, createOpLink(explorer, opName));
  const details: Child[] = [];
  if (fault.effect) details.push(`output error ${fault.effect} · `);
  if (fault.error) details.push(`at the op ${fault.error} · `);
  // The Tensor tab shows the first inputs, on which the fault of a variant is not visible.
  if (fault.variation) {
    details.push(`seen with ${fault.variation}`);
  } else if (fault.ops.length > 0) {
    details.push(createLink("see the values", () => explorer.comparison.showFault(index)));
  }
  return createElement(
    "div",
    {},
    createPagedList(fault.ops, renderOpLink, SHORT_PAGE_SIZE),
    fault.frame && createHint(fault.frame),
    createHint(...details),
  );
}
