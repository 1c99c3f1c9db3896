import type { ISessionContext } from "@jupyterlab/apputils";
import { PathExt } from "@jupyterlab/coreutils";
import { CommsOverSubshells, type Kernel } from "@jupyterlab/services";
import { Widget } from "@lumino/widgets";
import type { OpenModelParams } from "../dialogs/source-loader.ts";
import { REFERENCE_EVENT } from "../protocol.ts";
import { createElement } from "../utils/dom.ts";
import { CommModel, WIDGET_COMM_TARGET } from "./comm-model.ts";

const CREATE_EXPLORER_CODE = `from graphlab.ui.tab import create_tab_explorer
explorer = create_tab_explorer(globals().get("explorer"))`;

/** The content of a tab: an Explorer on the kernel of `session`. */
export class ExplorerTab extends Widget {
  /** What a new kernel opens, relative to its directory. */
  private sources?: OpenModelParams;
  private readonly session: ISessionContext;
  // It loads while the kernel starts.
  private readonly frontEnd = import("../index.ts");
  private model?: CommModel;
  private unmount?: () => void;

  constructor(session: ISessionContext, sources?: OpenModelParams) {
    super();
    this.session = session;
    this.sources = sources;
    this.addClass("graphlab-full-size");
    this.node.dataset.graphlabDirectory = PathExt.dirname(session.path);
    this.showMessage("Starting Python…");
    session.kernelChanged.connect(this.connectKernel, this);
    session.statusChanged.connect(this.handleStatusChange, this);
    if (session.session) this.connectKernel();
  }

  /** Changes what a later kernel opens. */
  updateSources(changes: Partial<OpenModelParams>): void {
    if (this.sources) this.sources = { ...this.sources, ...changes };
  }

  /** Compares the model with `reference`, a path relative to the kernel's directory. */
  setReference(reference: string): void {
    this.updateSources({ reference });
    this.node.firstChild?.dispatchEvent(new CustomEvent(REFERENCE_EVENT, { detail: reference }));
  }

  override dispose(): void {
    this.unmount?.();
    super.dispose();
  }

  protected override onActivateRequest(): void {
    this.node.querySelector<HTMLElement>(".graphlab-explorer")?.focus({ preventScroll: true });
  }

  private handleStatusChange(_session: ISessionContext, status: Kernel.Status): void {
    if (["restarting", "autorestarting", "dead"].includes(status)) this.showStoppedMessage();
  }

  private async connectKernel(): Promise<void> {
    const kernel = this.session.session?.kernel;
    if (!kernel) {
      this.showStoppedMessage();
      return;
    }
    this.showMessage("Starting Python…");
    // Python serves requests on a thread of its own, so a subshell would only add a delay.
    kernel.commsOverSubshells = CommsOverSubshells.Disabled;
    kernel.registerCommTarget(WIDGET_COMM_TARGET, (comm, message) => {
      const model = new CommModel(comm, message);
      // The Explorer's layout is a widget too.
      if (model.get("_graph_views")) this.model = model;
    });
    const request = { code: CREATE_EXPLORER_CODE, silent: true };
    const { content } = await kernel.requestExecute(request).done;
    if (content.status === "error") {
      const remedy = `Install graphlab in the environment of the kernel "${kernel.name}".`;
      this.showMessage(`${content.ename}: ${content.evalue}. ${remedy}`);
    } else {
      await this.showExplorer();
    }
  }

  private async showExplorer(): Promise<void> {
    const { mountWidget } = await this.frontEnd;
    if (!this.model || this.isDisposed) return;
    this.clearContent();
    this.unmount = mountWidget(this.model, this.node, this.sources);
    if (!document.activeElement?.matches("input, textarea")) this.activate();
  }

  /** A model may have caused the stop, so it is not opened again unasked. */
  private showStoppedMessage(): void {
    const onclick = async () => {
      if (this.session.session?.kernel) await this.connectKernel();
      else await this.session.startKernel();
    };
    const button = createElement("button", { onclick }, "Open again");
    button.className = "jp-mod-styled jp-mod-accept";
    this.showMessage("The kernel has stopped. ", button);
  }

  private showMessage(...content: (string | Node)[]): void {
    this.clearContent();
    this.node.append(createElement("p", { className: "graphlab-message" }, ...content));
  }

  private clearContent(): void {
    this.unmount?.();
    this.unmount = undefined;
    this.node.replaceChildren();
  }
}
