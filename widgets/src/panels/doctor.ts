/** The Doctor tab: the findings of `gl.check` for a deployment target, and their fixes. */
import type { Explorer } from "../explorer/explorer.ts";
import {
  createActionRow,
  createBoldText,
  createButton,
  createDropdown,
  createLink,
  createPagedList,
  createResultMessage,
} from "../utils/components.ts";
import { type Child, createElement } from "../utils/dom.ts";

export interface Finding {
  code: string;
  severity: string;
  is_failure: boolean;
  message: string;
  ops: string[];
  fix: string | null;
}

/** The response to the "check_model" request. */
export interface CheckReport {
  ok: boolean;
  title: string;
  findings: Finding[];
}

export class DoctorPanel {
  private readonly explorer: Explorer;
  /** The index in the dropdown, whose first option is "any". */
  private optionIndex = 0;

  constructor(explorer: Explorer) {
    this.explorer = explorer;
  }

  async renderContent(): Promise<Child[]> {
    const { statusBar, sidebar } = this.explorer;
    const { targets } = this.explorer.capabilities;
    const target = targets[this.optionIndex - 1] ?? null;
    const dropdown = createDropdown("target", ["any", ...targets], this.optionIndex, (index) => {
      this.optionIndex = index;
      sidebar.refreshTab();
    });
    const report = await statusBar.runRequest<CheckReport>("Checking", "check_model", { target });
    if (!report) return [dropdown];
    const cards = createPagedList(report.findings, (finding, index) =>
      this.renderFinding(finding, index, target),
    );
    return [createActionRow(dropdown), createResultMessage(report.ok, report.title), cards];
  }

  private renderFinding(finding: Finding, index: number, target: string | null): HTMLElement {
    const { statusBar, selection } = this.explorer;
    const { code, ops, fix } = finding;
    const severity = createElement(
      finding.is_failure ? "span.error" : "span.hint",
      {},
      finding.severity,
    );
    const header = createActionRow(createBoldText(`${index + 1}. ${code}`), severity);
    const card = createElement("div.card", {}, header, createElement("p", {}, finding.message));
    if (ops.length > 0) {
      const linkText = ops.length > 1 ? `Show the ${ops.length} ops` : "Show the op";
      card.append(createLink(linkText, () => selection.showOps(ops)));
    }
    if (fix) {
      const applyFix = () =>
        statusBar.runRequest("Rewriting", "apply_fix", { target, finding_index: index });
      const fixButton = createButton("Fix", `Fix ${code}`, applyFix);
      card.append(createActionRow(createElement("code", {}, fix), fixButton));
    }
    return card;
  }
}
