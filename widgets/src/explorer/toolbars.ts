/** The controls above, on and below the graph. */
import {
  createBoldText,
  createButton,
  createDropdown,
  createIconButton,
  createMenu,
} from "../utils/components.ts";
import { type Child, createElement, downloadBlob } from "../utils/dom.ts";
import type { Explorer } from "./explorer.ts";

export function renderTopToolbar(explorer: Explorer): Child[] {
  const { element, transport } = explorer;
  const { summary, overlays, canCompare } = explorer.capabilities;
  const { title } = explorer.mainGraph.view;
  const overlayIndex = overlays.indexOf(transport.getTrait("overlay"));
  return [
    createIconButton("tree", "Show or hide the outline", () =>
      element.classList.toggle("gl-tree-toggled"),
    ),
    createElement(
      "div.title",
      { title: `${title} · ${summary}` },
      createBoldText(title),
      ` ${summary}`,
    ),
    explorer.searchBox.element,
    createDropdown("colour", overlays, overlayIndex, (index) =>
      explorer.requestOverlay(overlays[index]),
    ),
    canCompare && renderSideBySideButton(explorer),
    transport.hasKernel && renderOpenMenu(explorer),
    renderExportMenu(explorer),
    createIconButton("fullScreen", "Full screen", () => toggleFullScreen(element)),
  ];
}

function toggleFullScreen(element: HTMLElement): Promise<void> {
  return document.fullscreenElement ? document.exitFullscreen() : element.requestFullscreen();
}

function renderSideBySideButton({ transport, statusBar }: Explorer): HTMLElement {
  const button = createButton("Side by side", "Show the other model beside this one", () => {
    const value = !transport.getTrait("side_by_side");
    statusBar.runRequest("Matching", "set_trait", { trait: "side_by_side", value });
  });
  button.ariaPressed = `${transport.getTrait("side_by_side")}`;
  return button;
}

function renderOpenMenu({ dialogs }: Explorer): HTMLElement {
  return createMenu("Open", {
    "Model…": () => dialogs.chooseSource("model"),
    "Reference…": () => dialogs.chooseSource("reference"),
    "Inputs…": () => dialogs.chooseSource("inputs"),
  });
}

function renderExportMenu(explorer: Explorer): HTMLElement {
  const actions: Record<string, () => unknown> = {
    PNG: () => downloadView(explorer, "png"),
    SVG: () => downloadView(explorer, "svg"),
  };
  if (explorer.transport.hasKernel) {
    actions.HTML = () => downloadView(explorer, "html");
    actions["Model file…"] = () => explorer.dialogs.saveModel();
  }
  return createMenu("Export", actions);
}

async function downloadView(explorer: Explorer, extension: string): Promise<void> {
  const blob = await exportView(explorer, extension);
  if (blob) downloadBlob(`${explorer.mainGraph.view.title}.${extension}`, blob);
}

async function exportView(explorer: Explorer, extension: string): Promise<Blob | null> {
  if (extension === "png") return explorer.activePane.exportPng();
  if (extension === "svg") return explorer.activePane.exportSvg();
  const html = await explorer.statusBar.runRequest<string>("Exporting", "export_html");
  return html ? new Blob([html]) : null;
}

export function renderViewControls(explorer: Explorer): HTMLElement {
  return createElement(
    "div.view-controls",
    {},
    createIconButton("expand", "Open all groups", () => explorer.activePane.setAllExpanded(true)),
    createIconButton("collapse", "Close all groups", () =>
      explorer.activePane.setAllExpanded(false),
    ),
    createIconButton("fit", "Fit to view (0)", () => explorer.activePane.fitGraph()),
  );
}

export function renderStepControls({ execution, transport }: Explorer): HTMLElement[] {
  const checked = transport.getTrait("stop_at_nan");
  const nanCheckbox = createElement("input", { type: "checkbox", checked });
  nanCheckbox.onchange = () => transport.setTrait("stop_at_nan", nanCheckbox.checked);
  transport.observeTrait("stop_at_nan", () => {
    nanCheckbox.checked = transport.getTrait("stop_at_nan");
  });
  const nanTooltip = "Stop at the first op that produces NaN or Inf";
  return [
    createIconButton("start", "Back to the start (Home)", () => execution.moveToPosition(0)),
    createIconButton("previous", "Step back (←)", () => execution.stepBy(-1)),
    createIconButton("next", "Step (→)", () => execution.stepBy(1)),
    createIconButton("end", "Run to the end (End)", () => execution.runToEnd()),
    createButton("Run to selection", "Run to selection (r)", () => execution.runToSelection()),
    createElement("label", { title: nanTooltip }, nanCheckbox, "stop at NaN"),
  ];
}
