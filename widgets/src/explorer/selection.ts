import { listVisibleItems } from "../graph/expansion.ts";
import { NO_ITEM } from "../graph/graph.ts";
import type { Pane } from "../pane/pane.ts";
import type { Explorer } from "./explorer.ts";

/** Selects and highlights items, and synchronises the selection with the other pane and Python. */
export class SelectionController {
  private readonly explorer: Explorer;

  constructor(explorer: Explorer) {
    this.explorer = explorer;
  }

  /** `NO_ITEM` clears the highlight. With `isAdditive`, `item` is toggled in the selection. */
  selectItem(item: number, pane: Pane, isAdditive = false): void {
    const { explorer } = this;
    const { selectedItems } = pane.renderState;
    if (!isAdditive) selectedItems.clear();
    if (item === NO_ITEM) pane.renderState.highlightedItems = undefined;
    else if (selectedItems.has(item)) selectedItems.delete(item);
    else selectedItems.add(item);

    explorer.activePane = pane;
    explorer.sidebar.pinnedTensorName = undefined;
    this.mirrorSelection(pane);
    this.syncToTraits(pane);
    explorer.refreshDisplay();
    explorer.sidebar.refreshForSelection();
  }

  async selectAndReveal(item: number, pane = this.explorer.activePane): Promise<void> {
    this.selectItem(item, pane);
    await pane.revealItem(item);
  }

  async selectOpByName(name: string, pane = this.explorer.modelPane): Promise<void> {
    const op = await pane.navigateToOp(name);
    if (op !== undefined) await this.selectAndReveal(op, pane);
  }

  /** Moves the selection by `offset` in the list of visible items. */
  selectNeighbour(offset: number): void {
    const { graph, expandedGroups, renderState } = this.explorer.activePane;
    const visibleItems = listVisibleItems(graph, expandedGroups);
    const [selectedItem] = renderState.selectedItems;
    let index = 0;
    if (selectedItem !== undefined)
      index = visibleItems.indexOf(graph.getDrawnItem(selectedItem)) + offset;
    const neighbour = visibleItems[index];
    if (neighbour !== undefined) this.selectAndReveal(neighbour);
  }

  /** Dims all other items. `undefined` removes the highlight. */
  highlightItems(items: Iterable<number> | undefined, pane = this.explorer.activePane): void {
    pane.renderState.highlightedItems = items && pane.graph.includeAncestors(items);
    pane.refreshDisplay();
  }

  /** Selects the first op, and highlights all of them if there are several. */
  async showOps(names: string[]): Promise<void> {
    await this.selectOpByName(names[0]);
    const { modelPane } = this.explorer;
    if (names.length > 1) this.highlightItems(modelPane.graph.findOps(names), modelPane);
  }

  /** In the side-by-side view, selects the ops that match those selected in `sourcePane`. */
  mirrorSelection(sourcePane: Pane): void {
    const { modelPane, reference } = this.explorer;
    if (!reference) return;
    const isFromModel = sourcePane === modelPane;
    const targetPane = isFromModel ? reference.pane : modelPane;
    if (!sourcePane.showsMainGraph || !targetPane.showsMainGraph) return;

    const { selectedItems } = sourcePane.renderState;
    const matchedOps = [];
    for (const [modelOp, referenceOp] of reference.matching.op_pairs) {
      if (isFromModel && selectedItems.has(modelOp)) matchedOps.push(referenceOp);
      if (!isFromModel && selectedItems.has(referenceOp)) matchedOps.push(modelOp);
    }
    targetPane.renderState.selectedItems = new Set(matchedOps);
    if (matchedOps.length > 0) targetPane.revealItem(matchedOps[0]);
  }

  syncFromTrait(): void {
    const { transport, element, modelPane } = this.explorer;
    const opName = transport.getTrait("selection") ?? "";
    const isUnchanged = opName === (element.dataset.selection ?? "");
    if (!opName) {
      if (!isUnchanged) this.selectItem(NO_ITEM, modelPane);
      return;
    }
    // A new pane has no selection, even if the name is unchanged.
    const isApplied = isUnchanged && modelPane.renderState.selectedItems.size > 0;
    if (!isApplied) this.selectOpByName(opName);
  }

  /** Selects a region of several ops that Python has set. A single op comes as "selection". */
  syncFromRegion(): void {
    const { transport, modelPane } = this.explorer;
    const { graph, renderState } = modelPane;
    const ops = new Set(graph.findOps(transport.getTrait("region")));
    const selectedOps = graph.collectOps(renderState.selectedItems);
    const isApplied = selectedOps.length === ops.size && selectedOps.every((op) => ops.has(op));
    if (ops.size <= 1 || isApplied) return;
    const [firstOp, ...otherOps] = ops;
    renderState.selectedItems = new Set(otherOps);
    this.selectItem(firstOp, modelPane, true);
    modelPane.revealItem(firstOp);
  }

  /** A single op is sent as the "selection" trait, and anything else as the "region" trait. */
  private syncToTraits(sourcePane: Pane): void {
    const { transport, element, modelPane } = this.explorer;
    const { graph } = modelPane;
    const { selectedItems } = modelPane.renderState;
    const [firstItem] = selectedItems;
    const isSingleOp = selectedItems.size === 1 && graph.isOp(firstItem);
    const opName = isSingleOp ? graph.view.name[firstItem] : null;

    element.dataset.selection = opName ?? "";
    if (opName !== transport.getTrait("selection")) transport.setTrait("selection", opName);
    if (sourcePane === modelPane && !opName) {
      const opNames = graph.collectOps(selectedItems).map((op) => graph.view.name[op]);
      transport.setTrait("region", opNames);
    }
  }
}
