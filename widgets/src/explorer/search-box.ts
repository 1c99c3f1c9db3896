import { type SearchMatch, searchViews } from "../graph/search.ts";
import { MAIN_VIEW_INDEX } from "../graph/subgraphs.ts";
import { createBoldText, createHint, createPagedList } from "../utils/components.ts";
import { createElement, replaceChildren } from "../utils/dom.ts";
import { formatCount } from "../utils/formatting.ts";
import type { Explorer } from "./explorer.ts";

/** Rendering only this many rows at first keeps typing responsive. */
const PAGE_SIZE = 50;

export class SearchBox {
  readonly input = createElement("input", {
    type: "search",
    placeholder: "Search: op, tensor, 1×64, /regex/",
    ariaLabel: "Search",
  });
  private readonly resultList = createElement("div.results", { hidden: true });
  readonly element = createElement("div.search", {}, this.input, this.resultList);
  private readonly explorer: Explorer;
  private matches: SearchMatch[] = [];
  /** An index into `matches`, or -1 until one is selected. */
  private selectedIndex = -1;

  constructor(explorer: Explorer) {
    this.explorer = explorer;
    this.input.oninput = () => this.updateResults();
    this.input.onfocus = () => this.updateResults();
    this.input.onkeydown = (event) => this.handleKeyDown(event);
    this.input.onblur = () => {
      this.resultList.hidden = true;
    };
    // The input keeps the focus during a click in the list, which would otherwise be hidden.
    this.resultList.onmousedown = (event) => event.preventDefault();
  }

  clearQuery(): void {
    this.input.value = "";
    this.updateResults();
  }

  /** Repeats the search if its results are shown, because the labels have changed. */
  refreshResults(): void {
    if (!this.resultList.hidden && this.selectedIndex < 0) this.updateResults();
  }

  private handleKeyDown(event: KeyboardEvent): void {
    if (!["Enter", "ArrowDown", "ArrowUp"].includes(event.key) || this.matches.length === 0) return;
    event.preventDefault();
    const isBackward = event.key === "ArrowUp" || (event.key === "Enter" && event.shiftKey);
    const lastIndex = this.matches.length - 1;
    if (isBackward) this.selectMatch(this.selectedIndex > 0 ? this.selectedIndex - 1 : lastIndex);
    else this.selectMatch(this.selectedIndex < lastIndex ? this.selectedIndex + 1 : 0);
  }

  private updateResults(): void {
    const { views, viewIndex, mainGraph } = this.explorer.activePane;
    const options = { firstViewIndex: viewIndex, measuredShapes: mainGraph.measuredShapes };
    const query = this.input.value.trim();
    let summary: string;
    try {
      this.matches = query ? searchViews(views, query, options) : [];
      summary = `${formatCount(this.matches.length)} found`;
    } catch {
      this.matches = [];
      summary = "Invalid regular expression";
    }
    this.selectedIndex = -1;

    const renderRow = (match: SearchMatch, index: number) => this.renderRow(match, index);
    const rows = createPagedList(this.matches, renderRow, PAGE_SIZE);
    replaceChildren(this.resultList, createHint(summary), rows);
    this.resultList.hidden = !query;
    this.highlightMatches();
  }

  private highlightMatches(): void {
    const { activePane, selection } = this.explorer;
    const shownMatches = this.matches.filter((match) => match.viewIndex === activePane.viewIndex);
    const items = shownMatches.map((match) => match.item);
    selection.highlightItems(items.length > 0 ? items : undefined);
  }

  private renderRow({ viewIndex, item, tensor }: SearchMatch, index: number): HTMLElement {
    const graph = this.explorer.activePane.getGraph(viewIndex);
    const { view } = graph;
    let label = view.label[item];
    let name = view.name[item];
    if (tensor !== undefined) {
      label = graph.isWeight(tensor) ? "weight" : "tensor";
      name = view.tensor_name[tensor];
    }
    const shape = tensor === undefined ? graph.getShape(item) : graph.getTensorShape(tensor);
    const location = viewIndex === MAIN_VIEW_INDEX ? "" : `in ${view.title}`;
    const onclick = () => {
      this.explorer.element.focus({ preventScroll: true });
      this.selectMatch(index);
    };
    return createElement(
      "div.row",
      { onclick, title: name },
      createBoldText(label),
      createElement("span", {}, name),
      createElement("small", {}, [shape, location].filter(Boolean).join(" · ")),
    );
  }

  private async selectMatch(index: number): Promise<void> {
    this.selectedIndex = index;
    this.markSelectedRow();
    const { activePane: pane, selection, sidebar, modelPane } = this.explorer;
    const { viewIndex, item, tensor } = this.matches[index];
    if (viewIndex !== pane.viewIndex) {
      await pane.enterView(viewIndex);
      this.highlightMatches();
    }
    const revealed = selection.selectAndReveal(item, pane);
    // The Tensor tab then shows the match, and not the first result of its op.
    if (tensor !== undefined && pane === modelPane) {
      sidebar.pinnedTensorName = pane.graph.view.tensor_name[tensor];
    }
    await revealed;
  }

  private markSelectedRow(): void {
    const rows = this.resultList.getElementsByClassName("gl-row");
    const moreButton = this.resultList.querySelector<HTMLElement>(".gl-more");
    while (moreButton && rows.length <= this.selectedIndex) moreButton.click();
    this.resultList.querySelector(".gl-selected")?.classList.remove("gl-selected");
    rows[this.selectedIndex].classList.add("gl-selected");
    rows[this.selectedIndex].scrollIntoView({ block: "nearest" });
  }
}
