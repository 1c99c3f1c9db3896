import type { Explorer } from "./explorer.ts";
import { isHostShortcut } from "./root.ts";

const PAN_PIXELS = 80;
const ZOOM_FACTOR = 1.25;

/** The help text in the overview. */
export const SHORTCUT_DESCRIPTIONS = [
  ["double-click, Enter", "open or close a group"],
  ["drag, wheel", "pan"],
  ["Ctrl + wheel, + − 0", "zoom, fit"],
  ["→ ←", "step, step back"],
  ["r, Home, End", "run to selection, start, end"],
  ["i, o", "step into or out of a body"],
  ["↑ ↓", "select a neighbour"],
  ["Shift + click", "select several"],
  ["/", "search"],
  ["f", "next fault"],
  ["Esc", "exit the current mode"],
];

type Keymap = Record<string, (explorer: Explorer) => unknown>;

const KEYMAP: Keymap = {
  ArrowRight: ({ execution }) => execution.stepBy(1),
  ArrowLeft: ({ execution }) => execution.stepBy(-1),
  ArrowDown: ({ selection }) => selection.selectNeighbour(1),
  ArrowUp: ({ selection }) => selection.selectNeighbour(-1),
  Home: ({ execution }) => execution.moveToPosition(0),
  End: ({ execution }) => execution.runToEnd(),
  Enter: toggleSelectedItem,
  Escape: exitInnermostMode,
  r: ({ execution }) => execution.runToSelection(),
  i: ({ execution }) => execution.stepInto(),
  o: ({ execution }) => execution.stepOut(),
  f: ({ comparison }) => comparison.showNextFault(),
  "/": ({ searchBox }) => searchBox.input.select(),
  "+": ({ activePane }) => activePane.zoomBy(ZOOM_FACTOR),
  "=": ({ activePane }) => activePane.zoomBy(ZOOM_FACTOR),
  "-": ({ activePane }) => activePane.zoomBy(1 / ZOOM_FACTOR),
  "0": ({ activePane }) => activePane.fitGraph(),
};

const SHIFT_KEYMAP: Keymap = {
  ...KEYMAP,
  ArrowLeft: ({ activePane }) => activePane.panBy(-PAN_PIXELS, 0),
  ArrowRight: ({ activePane }) => activePane.panBy(PAN_PIXELS, 0),
  ArrowUp: ({ activePane }) => activePane.panBy(0, -PAN_PIXELS),
  ArrowDown: ({ activePane }) => activePane.panBy(0, PAN_PIXELS),
};

/** A form control handles its own keys, except for the one that leaves it. */
const FORM_CONTROL_KEYMAP: Keymap = {
  Escape: ({ element }) => element.focus(),
};

const DIALOG_KEYMAP: Keymap = {
  Escape: ({ dialogs }) => dialogs.closeDialog(),
};

export function handleKeyDown(event: KeyboardEvent, explorer: Explorer): void {
  if (isHostShortcut(event)) return;
  const keymap = explorer.dialogs.isOpen ? DIALOG_KEYMAP : chooseKeymap(event);
  const action = keymap[event.key];
  if (!action) return;
  event.preventDefault();
  action(explorer);
}

function chooseKeymap(event: KeyboardEvent): Keymap {
  const target = event.target as HTMLElement;
  const isEditingValue = target.matches("input:not([type=checkbox]), select");
  const isActivatingButton = target.matches("button, summary") && event.key === "Enter";
  if (isEditingValue || isActivatingButton) return FORM_CONTROL_KEYMAP;
  return event.shiftKey ? SHIFT_KEYMAP : KEYMAP;
}

function toggleSelectedItem({ activePane }: Explorer): void {
  const [item] = activePane.renderState.selectedItems;
  if (item !== undefined) activePane.toggleItem(item);
}

/** Each call leaves one of: a history step, a highlight, a subgraph, and the Explorer itself. */
function exitInnermostMode({ historyViewer, activePane, searchBox, element }: Explorer): void {
  if (historyViewer.stepIndex !== null) {
    historyViewer.closePreview();
  } else if (activePane.renderState.highlightedItems) {
    searchBox.clearQuery();
  } else if (!activePane.showsMainGraph) {
    activePane.returnToOwner();
  } else {
    const notebookCell = element.closest<HTMLElement>(".jp-Cell");
    (notebookCell ?? document.body).focus();
  }
}
