import type { Explorer } from "../explorer/explorer.ts";
import { createActionRow, createForm, createSubmitButton } from "../utils/components.ts";
import { createElement } from "../utils/dom.ts";

/** A form that saves the model, or only the ops in `opNames`. */
export function renderSaveForm(
  explorer: Explorer,
  defaultStem: string,
  opNames?: string[],
): HTMLElement {
  const { statusBar } = explorer;
  const defaultPath = `${defaultStem}${explorer.capabilities.suffix}`;
  const pathInput = createElement("input", { value: defaultPath, ariaLabel: "File name" });

  async function saveModel(): Promise<void> {
    const params = { path: pathInput.value, op_names: opNames };
    const savedPath = await statusBar.runRequest<string>("Saving", "save_model", params);
    if (savedPath) statusBar.showMessage(`Saved ${savedPath}`);
  }

  const saveButton = createSubmitButton("Save");
  saveButton.ariaLabel = "Save the model";
  return createForm(saveModel, createActionRow(pathInput, saveButton));
}
