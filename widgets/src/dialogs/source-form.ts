/** The form that chooses a model, a reference or inputs. */
import {
  createActionRow,
  createButton,
  createForm,
  createHint,
  createSectionHeading,
  createSubmitButton,
} from "../utils/components.ts";
import { createElement } from "../utils/dom.ts";
import { renderFileChooser } from "./file-chooser.ts";
import type { SourceLoader, SourceRole } from "./source-loader.ts";

const DESCRIPTIONS: Record<SourceRole, string> = {
  model: "An ONNX, PyTorch, Paddle, ncnn or TFLite file, a directory, or hf://org/name.",
  reference: "The model that gives the right answers, or tensors dumped from it.",
  inputs: "A .npy or .npz file, an image, a WAV file, or the text for a language model.",
};
const TRUST_LABEL = "I trust this file: allow formats whose loading can run code";

export function renderSourceForm(
  loader: SourceLoader,
  role: SourceRole,
  initialPath = "",
): HTMLElement[] {
  const label = role === "inputs" ? "Path or text" : "Path";
  const pathInput = createElement("input", {
    value: initialPath,
    ariaLabel: label,
    placeholder: label,
    required: true,
  });
  const trustCheckbox = createElement("input", { type: "checkbox" });
  const loadPath = () => loader.loadPath(role, pathInput.value.trim(), trustCheckbox.checked);

  const fileInput = createElement("input", { type: "file", multiple: true, hidden: true });
  fileInput.onchange = () => {
    loader.loadFiles(role, [...(fileInput.files ?? [])], trustCheckbox.checked);
    fileInput.value = "";
  };
  const uploadButton = createButton("Upload…", "Upload from this computer", () =>
    fileInput.click(),
  );
  const chooser = renderFileChooser(loader.transport, {
    onChooseFile(path) {
      pathInput.value = path;
      loadPath();
    },
    onEnterDirectory(path) {
      pathInput.value = path;
    },
  });

  const trustOption = createElement("label", {}, trustCheckbox, TRUST_LABEL);
  trustOption.hidden = role === "inputs";
  return [
    createHint(`${DESCRIPTIONS[role]} Choose it here, or drop it on the Explorer.`),
    createForm(loadPath, createActionRow(pathInput, createSubmitButton("Open"), uploadButton)),
    fileInput,
    chooser,
    trustOption,
  ];
}

/** Has a field for each dynamic dimension, and stays empty if the model has none. */
export function renderDimensionsForm(loader: SourceLoader): HTMLElement {
  const inputsByName = new Map<string, HTMLInputElement>();
  const form = createForm(() => {
    const sizes = [...inputsByName].map(([name, input]) => [name, input.valueAsNumber]);
    loader.generateInputs(Object.fromEntries(sizes));
  });

  function addFields([dims]: [Record<string, number>, ...DataView[]]): void {
    const fields = Object.entries(dims).map(([name, size]) => {
      const input = createElement("input", { type: "number", min: "0", required: true });
      input.valueAsNumber = size;
      inputsByName.set(name, input);
      return createElement("label", {}, name, input);
    });
    if (fields.length === 0) return;
    const row = createActionRow(...fields, createSubmitButton("Generate"));
    form.append(createSectionHeading("Or generate inputs of these sizes"), row);
  }

  loader.transport
    .sendRequest<Record<string, number>>("get_dynamic_dims")
    .then(addFields, (error) => loader.statusBar.showError(error));
  return form;
}
