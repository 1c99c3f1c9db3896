/** The JupyterLab extension. The Explorer itself is loaded on first use. */
import { notebookOutputPlugin } from "./notebook-output.ts";
import { tabsPlugin } from "./tabs.ts";

export default [notebookOutputPlugin, tabsPlugin];
