/** Accepts files that are dragged from the desktop, or from JupyterLab's file browser. */
import { createElement } from "../utils/dom.ts";
import { clampValue } from "../utils/geometry.ts";
import { getRelativePath } from "../utils/paths.ts";
import type { SourceLoader, SourceRole } from "./source-loader.ts";

const JUPYTER_PATHS_TYPE = "application/x-jupyter-icontents";
const ZONE_LABELS: Record<SourceRole, string> = {
  model: "Open as the model",
  reference: "Compare with it",
  inputs: "Use as the inputs",
};

/** JupyterLab's own drag events, whose types start with "lm-". */
interface JupyterDragEvent extends DragEvent {
  mimeData?: { getData(type: string): string[] | undefined };
  dropAction?: string;
  proposedAction?: string;
}

/** While a file is over `root`, it is divided into one column for each of `roles`. */
export function addDropZones(root: HTMLElement, loader: SourceLoader, roles: SourceRole[]): void {
  const zones = roles.map((role) => createElement("div", {}, ZONE_LABELS[role]));
  const overlay = createElement("div.drop-zones", { hidden: true }, ...zones);
  root.append(overlay);

  function findZoneIndex({ clientX }: DragEvent): number {
    const { left, width } = root.getBoundingClientRect();
    const index = Math.floor(((clientX - left) / width) * roles.length);
    return clampValue(index, 0, roles.length - 1);
  }

  function handleDragOver(event: JupyterDragEvent): void {
    if (!acceptEvent(event, root)) return;
    overlay.hidden = false;
    const activeZone = zones[findZoneIndex(event)];
    for (const zone of zones) zone.classList.toggle("gl-active", zone === activeZone);
  }

  function handleDrop(event: JupyterDragEvent): void {
    if (!acceptEvent(event, root)) return;
    overlay.hidden = true;
    const role = roles[findZoneIndex(event)];
    const path = getDraggedPath(event, root);
    if (path === undefined) loader.loadFiles(role, [...(event.dataTransfer?.files ?? [])]);
    else loader.loadPath(role, path);
  }

  for (const prefix of ["", "lm-"]) {
    root.addEventListener(`${prefix}dragenter`, handleDragOver as EventListener);
    root.addEventListener(`${prefix}dragover`, handleDragOver as EventListener);
    root.addEventListener(`${prefix}drop`, handleDrop as EventListener);
    root.addEventListener(`${prefix}dragleave`, () => {
      overlay.hidden = true;
    });
  }
}

/** If the event carries a file, takes it from the browser and from JupyterLab, and returns true. */
function acceptEvent(event: JupyterDragEvent, root: HTMLElement): boolean {
  const hasFiles = event.dataTransfer?.types.includes("Files");
  if (!hasFiles && getDraggedPath(event, root) === undefined) return false;
  event.preventDefault();
  event.stopPropagation();
  event.dropAction = event.proposedAction;
  return true;
}

/** The path of a file from JupyterLab's browser, relative to the kernel's directory. */
function getDraggedPath(event: JupyterDragEvent, root: HTMLElement): string | undefined {
  const [serverPath] = event.mimeData?.getData(JUPYTER_PATHS_TYPE) ?? [];
  const host = root.closest<HTMLElement>("[data-graphlab-directory]");
  if (serverPath === undefined || !host) return undefined;
  return getRelativePath(host.dataset.graphlabDirectory ?? "", serverPath);
}
