import type { Pane } from "../pane/pane.ts";
import { createButton, createHint, createLink } from "../utils/components.ts";
import { createElement } from "../utils/dom.ts";

/** To bound the size of the DOM, later groups list their children only if they are selected. */
const MAX_EXPANDED_ROWS = 400;
const INDENT_PIXELS = 10;

/** Lists the groups as a tree, which is expanded wherever the graph is. */
export function renderOutline(pane: Pane, onSelect: (item: number) => void): HTMLElement[] {
  const { graph, expandedGroups } = pane;
  const [selectedItem] = pane.renderState.selectedItems;
  const selectedPath = new Set(
    selectedItem === undefined ? [] : graph.getPathFromRoot(selectedItem),
  );
  const rows: HTMLElement[] = [];
  let isTruncated = false;

  function appendRows(parent: number, depth: number): void {
    for (const item of graph.children[parent]) {
      if (!graph.isModuleGroup(item)) continue;
      const row = renderRow(pane, item, onSelect);
      row.style.paddingLeft = `${depth * INDENT_PIXELS}px`;
      row.classList.toggle("gl-selected", selectedPath.has(item));
      rows.push(row);
      const canListChildren = rows.length < MAX_EXPANDED_ROWS || selectedPath.has(item);
      if (!expandedGroups.has(item)) continue;
      if (canListChildren) appendRows(item, depth + 1);
      else isTruncated = true;
    }
  }

  appendRows(graph.root, 0);
  if (isTruncated) rows.push(createHint("Select one of the last groups to list its parts."));
  return rows.length > 0 ? rows : [createHint("No groups.")];
}

function renderRow(pane: Pane, group: number, onSelect: (item: number) => void): HTMLElement {
  const { overlay } = pane.renderState;
  const label = pane.graph.view.label[group];
  const icon = pane.expandedGroups.has(group) ? "▾" : "▸";
  const toggleButton = createButton(icon, `Open or close ${label}`, () => pane.toggleItem(group));
  const link = createLink(label, () => onSelect(group));
  const metric = overlay ? overlay.formatValue(group) : `${pane.graph.opCounts[group]}`;
  return createElement(
    "div.row",
    { title: label },
    toggleButton,
    link,
    createElement("small", {}, metric),
  );
}
