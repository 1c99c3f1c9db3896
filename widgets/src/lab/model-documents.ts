/** Makes model files documents that JupyterLab opens in an Explorer tab, and never reads or writes. */
import type { JupyterFrontEnd } from "@jupyterlab/application";
import { PathExt } from "@jupyterlab/coreutils";
import {
  ABCWidgetFactory,
  DocumentModel,
  type DocumentRegistry,
  DocumentWidget,
  TextModelFactory,
} from "@jupyterlab/docregistry";
import type { Contents } from "@jupyterlab/services";
import { LabIcon } from "@jupyterlab/ui-components";
import { ExplorerTab } from "./explorer-tab.ts";

export const FACTORY_NAME = "Model Explorer";
export const FILE_TYPE = "graphlab-model";
/** The kernel of the server's own environment, where graphlab is installed. */
export const KERNEL_NAME = "python3";
const MODEL_EXTENSIONS = [".onnx", ".pt2", ".pt", ".param", ".pdmodel", ".pdiparams", ".tflite"];
/** Paddle's graph has the suffix of any other JSON file. */
const PADDLE_GRAPH_PATTERN = "^inference\\.json$";

export const modelIcon = new LabIcon({
  name: "graphlab:model",
  svgstr: `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 16 16" width="16">
    <path d="M8 4L4 9l4 4 4-4z" fill="none" stroke="#3d8fe0" stroke-width="1.2"
      class="jp-icon-selectable"/>
    <path d="M5 1h6v4H5zM1 7h6v3H1zM9 7h6v3H9zM5 12h6v3H5z" fill="#3d8fe0"
      class="jp-icon-selectable"/></svg>`,
});

export type ModelDocument = DocumentWidget<ExplorerTab>;

class UnreadModel extends DocumentModel {
  override get defaultKernelName(): string {
    return KERNEL_NAME;
  }
}

/** Without a file format, JupyterLab does not download the file. */
class UnreadModelFactory extends TextModelFactory {
  override get name(): string {
    return FILE_TYPE;
  }

  override get fileFormat(): Contents.FileFormat {
    return null;
  }

  override createNew(): DocumentModel {
    return new UnreadModel({ languagePreference: "python" });
  }
}

export class ModelDocumentFactory extends ABCWidgetFactory<ModelDocument> {
  protected createNewWidget(context: DocumentRegistry.Context): ModelDocument {
    const session = context.sessionContext;
    session.kernelPreference = { ...session.kernelPreference, shutdownOnDispose: true };
    const content = new ExplorerTab(session, { path: PathExt.basename(context.path) });
    context.pathChanged.connect((_, path) =>
      content.updateSources({ path: PathExt.basename(path) }),
    );
    const document = new DocumentWidget({ content, context });
    document.title.icon = modelIcon;
    // It would hold only the label "read-only".
    document.revealed.then(() => document.toolbar.hide());
    return document;
  }
}

export function registerModelDocuments(
  { docRegistry, serviceManager }: JupyterFrontEnd,
  drive: Contents.IDrive,
): ModelDocumentFactory {
  // JupyterLab copies a writable document to a checkpoint, and overwrites it on Ctrl+S.
  drive.contentProviderRegistry?.register(FILE_TYPE, {
    async get(path) {
      return { ...(await serviceManager.contents.get(path, { content: false })), writable: false };
    },
    save: () => Promise.reject(new Error("Save a model from the Explorer's Export menu.")),
  });
  docRegistry.addFileType({
    name: FILE_TYPE,
    displayName: "Model",
    extensions: MODEL_EXTENSIONS,
    icon: modelIcon,
    fileFormat: "base64",
  });
  docRegistry.addFileType({
    name: `${FILE_TYPE}-paddle`,
    pattern: PADDLE_GRAPH_PATTERN,
    icon: modelIcon,
  });
  docRegistry.addModelFactory(new UnreadModelFactory());
  const fileTypes = [FILE_TYPE, `${FILE_TYPE}-paddle`];
  const factory = new ModelDocumentFactory({
    name: FACTORY_NAME,
    modelName: FILE_TYPE,
    contentProviderId: FILE_TYPE,
    fileTypes,
    defaultFor: fileTypes,
    readOnly: true,
    canStartKernel: true,
    preferKernel: true,
  });
  docRegistry.addWidgetFactory(factory);
  return factory;
}
