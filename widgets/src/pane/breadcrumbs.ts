import { createLink } from "../utils/components.ts";
import { truncateText } from "../utils/formatting.ts";
import type { Pane } from "./pane.ts";

const AVERAGE_BREADCRUMB_WIDTH = 130;
/** Even a narrow pane shows the selected item and its parent. */
const MIN_ITEM_BREADCRUMBS = 2;
const MAX_LABEL_LENGTH = 24;

/** Links to the enclosing graphs, then to the root, the selection's ancestors and the selection. */
export function renderBreadcrumbs(pane: Pane, paneWidth: number): HTMLElement[] {
  const ownerLinks = pane.listOwners().map((owner) => {
    const title = truncateText(pane.views[owner.viewIndex].title);
    return createLink(title, () => pane.returnToOwner(owner));
  });

  const { graph } = pane;
  const [selectedItem = graph.root] = pane.renderState.selectedItems;
  const [root, ...descendants] = graph.getPathFromRoot(selectedItem);
  const availableCount = Math.floor(paneWidth / AVERAGE_BREADCRUMB_WIDTH) - 1;
  const shownDescendants = descendants.slice(-Math.max(MIN_ITEM_BREADCRUMBS, availableCount));
  const itemLinks = [root, ...shownDescendants].map((item) => {
    const label = truncateText(graph.view.label[item], MAX_LABEL_LENGTH);
    return createLink(label, () => navigateToItem(pane, item));
  });
  return [...ownerLinks, ...itemLinks];
}

async function navigateToItem(pane: Pane, item: number): Promise<void> {
  if (item === pane.graph.root) {
    pane.fitGraph();
    return;
  }
  await pane.revealItem(item);
  pane.listeners.onSelect?.(item, false);
}
