/** Shows an Explorer in a cell's output: the widget while its kernel has it, else the snapshot. */
import type { JupyterFrontEnd, JupyterFrontEndPlugin } from "@jupyterlab/application";
import { PathExt } from "@jupyterlab/coreutils";
import type { NotebookPanel } from "@jupyterlab/notebook";
import type { IRenderMime } from "@jupyterlab/rendermime";
import type { Kernel } from "@jupyterlab/services";
import { Panel, Widget } from "@lumino/widgets";
import { type PackedSnapshot, SNAPSHOT_EVENT, SNAPSHOT_HOST_CLASS } from "../protocol.ts";
import { WIDGET_COMM_TARGET } from "./comm-model.ts";

const SNAPSHOT_MIME_TYPE = "application/vnd.graphlab.explorer+json";
const WIDGET_MIME_TYPE = "application/vnd.jupyter.widget-view+json";
/** Below the rank of ipywidgets' renderer, which is -10, so that this one is preferred. */
const RENDERER_RANK = -20;
const MAX_RENDER_ATTEMPTS = 30;
const RETRY_DELAY_MS = 1000;
const STOPPED_STATUSES: Kernel.Status[] = ["restarting", "autorestarting", "dead"];

export const notebookOutputPlugin: JupyterFrontEndPlugin<void> = {
  id: "jupyter-graphlab:notebook-output",
  description: "Shows the Explorers of a saved notebook without a kernel.",
  autoStart: true,
  activate({ docRegistry }: JupyterFrontEnd) {
    docRegistry.addWidgetExtension("Notebook", {
      createNew(notebook: NotebookPanel) {
        const factory = {
          // A snapshot is data, so it also shows in a notebook that is not trusted.
          safe: true,
          mimeTypes: [SNAPSHOT_MIME_TYPE],
          createRenderer: () => new ExplorerOutput(notebook),
        };
        notebook.content.rendermime.addFactory(factory, RENDERER_RANK);
      },
    });
  },
};

class ExplorerOutput extends Panel implements IRenderMime.IRenderer {
  private readonly notebook: NotebookPanel;
  private output?: IRenderMime.IMimeModel;
  /** Of the widget that is shown, or about to be. */
  private liveCommId?: string;
  private shownSnapshot?: PackedSnapshot;

  constructor(notebook: NotebookPanel) {
    super();
    this.notebook = notebook;
    this.addClass(SNAPSHOT_HOST_CLASS);
    this.node.dataset.graphlabDirectory = PathExt.dirname(notebook.context.path);
    this.node.addEventListener(SNAPSHOT_EVENT, (event) =>
      this.storeSnapshot((event as CustomEvent).detail),
    );
    notebook.sessionContext.kernelChanged.connect(this.updateContent, this);
    notebook.sessionContext.statusChanged.connect(this.handleStatusChange, this);
  }

  async renderModel(output: IRenderMime.IMimeModel): Promise<void> {
    this.output = output;
    if (this.liveCommId !== this.commId) this.updateContent();
  }

  /** Empty in a notebook that is not trusted, where no widget may run. */
  private get commId(): string {
    const view = this.output?.data[WIDGET_MIME_TYPE] as { model_id?: string } | undefined;
    return this.output?.trusted ? (view?.model_id ?? "") : "";
  }

  private handleStatusChange(_session: unknown, status: Kernel.Status): void {
    if (STOPPED_STATUSES.includes(status)) this.showSnapshot();
  }

  private async updateContent(): Promise<void> {
    const kernel = this.notebook.sessionContext.session?.kernel;
    const { commId } = this;
    if (kernel?.hasComm(commId)) {
      this.showWidget();
      return;
    }
    this.showSnapshot();
    // After a page reload, only the kernel knows whether the widget still exists.
    if (!kernel || !commId) return;
    const { content } = await kernel.requestCommInfo({ target_name: WIDGET_COMM_TARGET });
    if (content.status === "ok" && commId in content.comms) this.showWidget();
  }

  /** After a page reload, ipywidgets may not have the model yet. The snapshot stays until it has. */
  private async showWidget(): Promise<void> {
    const { commId } = this;
    if (this.liveCommId === commId) return;
    this.liveCommId = commId;
    for (let attempt = 0; attempt < MAX_RENDER_ATTEMPTS; attempt++) {
      const renderer = await this.renderWidget();
      const isObsolete = this.isDisposed || this.liveCommId !== commId;
      // The renderer reports a missing model as text, in place of the view.
      if (renderer.widgets.length > 0 && !isObsolete) {
        this.replaceContent(renderer);
        return;
      }
      renderer.dispose();
      if (isObsolete) return;
      await new Promise((resolve) => setTimeout(resolve, RETRY_DELAY_MS));
    }
    this.showSnapshot();
  }

  private async renderWidget(): Promise<Panel> {
    const { rendermime } = this.notebook.content;
    const renderer = rendermime.createRenderer(WIDGET_MIME_TYPE);
    // That renderer changes its data when the view is removed, so it gets a copy.
    const data = { [WIDGET_MIME_TYPE]: structuredClone(this.output?.data[WIDGET_MIME_TYPE]) };
    await renderer.renderModel(rendermime.createModel({ data, trusted: true }));
    return renderer as IRenderMime.IRenderer & Panel;
  }

  private async showSnapshot(): Promise<void> {
    this.liveCommId = undefined;
    const snapshot = this.output?.data[SNAPSHOT_MIME_TYPE] as PackedSnapshot | undefined;
    if (!snapshot || this.isShown(snapshot)) return;
    const container = new Widget();
    this.replaceContent(container, snapshot);
    try {
      const { mountSnapshot } = await import("../index.ts");
      const unmount = await mountSnapshot(snapshot, container.node);
      if (container.isDisposed) unmount();
      else container.disposed.connect(unmount);
    } catch (error) {
      container.addClass("graphlab-message");
      container.node.textContent = (error as Error).message;
    }
  }

  private isShown({ content }: PackedSnapshot): boolean {
    return this.shownSnapshot !== undefined && this.shownSnapshot.content === content;
  }

  private replaceContent(widget: Widget, snapshot?: PackedSnapshot): void {
    this.widgets[0]?.dispose();
    this.shownSnapshot = snapshot;
    this.addWidget(widget);
  }

  private storeSnapshot(snapshot: PackedSnapshot): void {
    const { output } = this;
    output?.setData({ data: { ...output.data, [SNAPSHOT_MIME_TYPE]: { ...snapshot } } });
  }
}
