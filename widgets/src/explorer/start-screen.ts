import { addDropZones } from "../dialogs/drop-zones.ts";
import { renderSourceForm } from "../dialogs/source-form.ts";
import { type OpenModelParams, SourceLoader } from "../dialogs/source-loader.ts";
import type { Transport } from "../transport.ts";
import { createElement } from "../utils/dom.ts";
import { createRootElement, observeTheme } from "./root.ts";
import { StatusBar } from "./status-bar.ts";

/** Asks for a model. It is shown until one is open. */
export class StartScreen {
  readonly element = createRootElement();
  private readonly stopObservingTheme = observeTheme(this.element);
  private readonly card = createElement("div.dialog");
  private readonly loader: SourceLoader;

  /** With `sources`, it asks only if those fail to open. */
  constructor(transport: Transport, parent: HTMLElement, sources?: OpenModelParams) {
    const statusBar = new StatusBar(transport);
    this.loader = new SourceLoader(transport, statusBar);
    this.card.append(statusBar.element);
    this.element.style.height = `${transport.getTrait("height")}px`;
    this.element.append(createElement("div.backdrop.start", {}, this.card));
    addDropZones(this.element, this.loader, ["model"]);
    parent.append(this.element);
    this.openOrAsk(sources);
  }

  private async openOrAsk(sources?: OpenModelParams): Promise<void> {
    if (sources && (await this.loader.openModel(sources))) return;
    this.card.prepend(createElement("h3", {}, "Open a model"));
    this.card.append(...renderSourceForm(this.loader, "model", sources?.path));
  }

  dispose(): void {
    this.stopObservingTheme();
    this.element.remove();
  }
}
