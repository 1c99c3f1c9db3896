/** The file browser's commands for model files. */
import type { JupyterFrontEnd } from "@jupyterlab/application";
import { PathExt } from "@jupyterlab/coreutils";
import { FileDialog, type IFileBrowserFactory } from "@jupyterlab/filebrowser";
import { NotebookActions, type NotebookPanel } from "@jupyterlab/notebook";
import { getRelativePath } from "../utils/paths.ts";
import {
  FACTORY_NAME,
  FILE_TYPE,
  KERNEL_NAME,
  type ModelDocument,
  modelIcon,
} from "./model-documents.ts";

const COMPARE_COMMAND = "graphlab:compare-with";
const NOTEBOOK_COMMAND = "graphlab:open-in-notebook";
const MODEL_ITEM_SELECTOR = `.jp-DirListing-item[data-file-type^="${FILE_TYPE}"]`;
/** Directly below JupyterLab's own "Open" items. */
const MENU_RANK = 3;

export function addContextMenuItems(
  app: JupyterFrontEnd,
  browsers: IFileBrowserFactory["tracker"],
): void {
  /** Of several selected files, returns the one that was clicked. */
  function getClickedPath(): string | undefined {
    const row = app.contextMenuHitTest((node) => node.matches(MODEL_ITEM_SELECTOR));
    const name = row?.querySelector(".jp-DirListing-itemText")?.textContent;
    const items = [...(browsers.currentWidget?.selectedItems() ?? [])];
    return (items.find((item) => item.name === name) ?? items[0])?.path;
  }

  app.commands.addCommand(COMPARE_COMMAND, {
    label: "Compare with…",
    icon: modelIcon,
    async execute() {
      const modelPath = getClickedPath();
      const manager = browsers.currentWidget?.model.manager;
      if (!modelPath || !manager) return;
      const { value } = await FileDialog.getOpenFiles({
        manager,
        title: `Compare ${PathExt.basename(modelPath)} with…`,
        label: "Choose the reference: a model, or tensors dumped from one.",
        defaultPath: PathExt.dirname(modelPath),
      });
      if (value?.[0]) await openComparison(app, modelPath, value[0].path);
    },
  });
  app.commands.addCommand(NOTEBOOK_COMMAND, {
    label: "Open in notebook",
    icon: modelIcon,
    async execute() {
      const modelPath = getClickedPath();
      if (modelPath) await openInNotebook(app, modelPath);
    },
  });
  for (const command of [COMPARE_COMMAND, NOTEBOOK_COMMAND])
    app.contextMenu.addItem({ command, selector: MODEL_ITEM_SELECTOR, rank: MENU_RANK });
}

async function openComparison(
  { commands }: JupyterFrontEnd,
  modelPath: string,
  referencePath: string,
): Promise<void> {
  const options = { path: modelPath, factory: FACTORY_NAME };
  const document: ModelDocument = await commands.execute("docmanager:open", options);
  document.content.setReference(getRelativePath(PathExt.dirname(modelPath), referencePath));
}

async function openInNotebook({ commands }: JupyterFrontEnd, modelPath: string): Promise<void> {
  const options = { cwd: PathExt.dirname(modelPath) || "/", kernelName: KERNEL_NAME };
  const notebook: NotebookPanel = await commands.execute("notebook:create-new", options);
  await notebook.revealed;
  // A JSON string is also a Python string.
  const pathLiteral = JSON.stringify(PathExt.basename(modelPath));
  const source = `import graphlab as gl\n\nexplorer = gl.explore(${pathLiteral})\nexplorer`;
  notebook.content.widgets[0].model.sharedModel.setSource(source);
  await notebook.sessionContext.ready;
  await NotebookActions.runAll(notebook.content, notebook.sessionContext);
}
