import type { Explorer } from "../explorer/explorer.ts";
import { renderSaveForm } from "../panels/save-form.ts";
import { createActionRow, createButton, createHint } from "../utils/components.ts";
import { type Child, createElement, replaceChildren } from "../utils/dom.ts";
import { renderDimensionsForm, renderSourceForm } from "./source-form.ts";
import type { SourceRole } from "./source-loader.ts";

const TITLES: Record<SourceRole, string> = {
  model: "Open a model",
  reference: "Compare with a reference",
  inputs: "Choose the inputs",
};

/** Shows one dialog at a time over an Explorer. */
export class Dialogs {
  readonly element = createElement("div.backdrop", { hidden: true });
  private readonly explorer: Explorer;
  /** The status bar moves into an open dialog, whose errors it shows, and then back here. */
  private statusBarParent?: HTMLElement | null;

  constructor(explorer: Explorer) {
    this.explorer = explorer;
    this.element.onclick = (event) => {
      if (event.target === this.element) this.closeDialog();
    };
  }

  get isOpen(): boolean {
    return !this.element.hidden;
  }

  chooseSource(role: SourceRole): void {
    const { sourceLoader, capabilities } = this.explorer;
    const content: Child[] = renderSourceForm(sourceLoader, role);
    if (role === "inputs") content.push(renderDimensionsForm(sourceLoader));
    if (role === "reference" && capabilities.hasReference) {
      const label = "Remove the current reference";
      const button = createButton(label, label, () => sourceLoader.setReference(null));
      content.push(createActionRow(button));
    }
    this.openDialog(TITLES[role], content);
  }

  saveModel(): void {
    this.openDialog("Save the model", [
      createHint("A changed model is read back and verified. No existing file is replaced."),
      renderSaveForm(this.explorer, "rewritten"),
    ]);
  }

  closeDialog(): void {
    if (!this.isOpen) return;
    this.statusBarParent?.append(this.explorer.statusBar.element);
    this.element.hidden = true;
    this.explorer.replaceContent(this.element, []);
  }

  private openDialog(title: string, content: Child[]): void {
    const { statusBar } = this.explorer;
    this.closeDialog();
    statusBar.dismissMessage();
    this.statusBarParent = statusBar.element.parentElement;
    const closeButton = createButton("×", "Close (Esc)", () => this.closeDialog());
    const header = createActionRow(createElement("h3", {}, title), closeButton);
    const properties = { role: "dialog", ariaLabel: title };
    const dialog = createElement("div.dialog", properties, header, statusBar.element, ...content);
    replaceChildren(this.element, dialog);
    this.element.hidden = false;
    dialog.querySelector("input")?.focus({ preventScroll: true });
  }
}
