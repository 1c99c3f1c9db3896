import { DiffPanel } from "../panels/diff.ts";
import { DoctorPanel } from "../panels/doctor.ts";
import { renderOpPanel } from "../panels/op.ts";
import { OverviewPanel } from "../panels/overview.ts";
import { renderPassesPanel } from "../panels/passes.ts";
import { renderSamples } from "../panels/samples.ts";
import { renderSavedDiff } from "../panels/saved-diff.ts";
import { TensorPanel } from "../panels/tensor.ts";
import { createHint, createResultMessage } from "../utils/components.ts";
import { type Child, createElement, replaceChildren } from "../utils/dom.ts";
import { coalesceCalls, waitForNextTask } from "../utils/scheduling.ts";
import type { Explorer } from "./explorer.ts";

const TABS = ["Op", "Tensor", "Diff", "Passes", "Doctor"] as const;
export type Tab = (typeof TABS)[number];
const SELECTION_DEPENDENT_TABS: Tab[] = ["Op", "Tensor", "Passes"];
const SNAPSHOT_TABS = ["Op", "Diff"];
/** After this long, the old content would be mistaken for the new. Sooner, it would flicker. */
const WAITING_MESSAGE_DELAY_MS = 200;

/** The tabs, and the panel of the active one. */
export class Sidebar {
  activeTab: Tab = "Op";
  /** If set, the Tensor tab shows this tensor instead of the selected item's result. */
  pinnedTensorName?: string;
  readonly tabList = createElement("div.tabs", { role: "tablist" });
  private readonly panel = createElement("div.panel");
  readonly element = createElement("div.sidebar", {}, this.tabList, this.panel);
  private readonly explorer: Explorer;
  readonly tensorPanel: TensorPanel;
  private readonly doctorPanel: DoctorPanel;
  // `resetState` assigns these two, which cache results for one model.
  private overviewPanel!: OverviewPanel;
  private diffPanel!: DiffPanel;
  /** Each tab has its own, so that a slow tab does not hold up the others. */
  private readonly updatersByTab = new Map<Tab, () => void>();

  constructor(explorer: Explorer) {
    this.explorer = explorer;
    this.tensorPanel = new TensorPanel(explorer);
    this.doctorPanel = new DoctorPanel(explorer);
    for (const tab of TABS) {
      const onclick = () => this.showTab(tab);
      this.tabList.append(createElement("button", { role: "tab", onclick }, tab));
      // One step changes several traits. Waiting for the next task merges them into one request.
      const updater = coalesceCalls(() => this.updatePanel(tab), waitForNextTask);
      this.updatersByTab.set(tab, updater);
    }
  }

  resetState(): void {
    this.overviewPanel = new OverviewPanel(this.explorer);
    this.diffPanel = new DiffPanel(this.explorer);
    this.pinnedTensorName = undefined;
    this.panel.scrollTop = 0;
  }

  /** Without a kernel, only the Op tab and a saved diff have content. */
  hideKernelTabs(): void {
    const { savedDiff } = this.explorer.capabilities;
    this.tabList.hidden = !savedDiff;
    for (const button of this.tabList.querySelectorAll("button"))
      button.hidden = !SNAPSHOT_TABS.includes(button.textContent);
  }

  showTab(tab: Tab): void {
    const { historyViewer } = this.explorer;
    if (tab !== this.activeTab) replaceChildren(this.panel);
    this.activeTab = tab;
    if (tab !== "Passes" && historyViewer.stepIndex !== null) historyViewer.closePreview();
    this.refreshTab();
  }

  showTensor(name: string): void {
    this.pinnedTensorName = name;
    this.showTab("Tensor");
  }

  refreshTab(): void {
    for (const button of this.tabList.children)
      button.ariaSelected = `${button.textContent === this.activeTab}`;
    this.updatersByTab.get(this.activeTab)?.();
  }

  refreshTabIfActive(tab: Tab): void {
    if (tab === this.activeTab) this.refreshTab();
  }

  refreshForSelection(): void {
    if (SELECTION_DEPENDENT_TABS.includes(this.activeTab)) this.refreshTab();
  }

  private async updatePanel(tab: Tab): Promise<void> {
    if (tab !== this.activeTab) return;
    const showContent = (content: Child[]) => {
      // The user may have changed tabs during the request.
      if (tab === this.activeTab) this.explorer.replaceContent(this.panel, content);
    };
    const showWaitingMessage = () => showContent([createHint("Waiting for the kernel…")]);
    const timerId = setTimeout(showWaitingMessage, WAITING_MESSAGE_DELAY_MS);
    const content = await this.renderPanel(tab).catch((error: Error) => [
      createResultMessage(false, error.message),
    ]);
    clearTimeout(timerId);
    showContent(content);
  }

  private renderPanel(tab: Tab): Promise<Child[]> {
    switch (tab) {
      case "Op": {
        const hasSelection = this.explorer.activePane.renderState.selectedItems.size > 0;
        return hasSelection ? renderOpPanel(this.explorer) : this.overviewPanel.renderContent();
      }
      case "Tensor":
        return this.tensorPanel.renderContent(this.getTensorName());
      case "Diff":
        return this.renderDiffPanel();
      case "Passes":
        return renderPassesPanel(this.explorer);
      case "Doctor":
        return this.doctorPanel.renderContent();
    }
  }

  private async renderDiffPanel(): Promise<Child[]> {
    const { savedDiff } = this.explorer.capabilities;
    if (savedDiff) return renderSavedDiff(this.explorer, savedDiff);
    return [...renderSamples(this.explorer), ...(await this.diffPanel.renderContent())];
  }

  private getTensorName(): string | undefined {
    if (this.pinnedTensorName !== undefined) return this.pinnedTensorName;
    const { graph, renderState } = this.explorer.modelPane;
    const [item] = renderState.selectedItems;
    return item === undefined ? undefined : graph.getResultName(item);
  }
}
