/** Opens Explorer tabs: from the file browser, from the Launcher, and for the `graphlab` command. */
import {
  ILayoutRestorer,
  type JupyterFrontEnd,
  type JupyterFrontEndPlugin,
} from "@jupyterlab/application";
import { MainAreaWidget, SessionContext, WidgetTracker } from "@jupyterlab/apputils";
import { PageConfig, PathExt } from "@jupyterlab/coreutils";
import { IFileBrowserFactory } from "@jupyterlab/filebrowser";
import { ILauncher } from "@jupyterlab/launcher";
import { type Contents, IDefaultDrive } from "@jupyterlab/services";
import type { OpenModelParams } from "../dialogs/source-loader.ts";
import { addContextMenuItems } from "./context-menu.ts";
import { ExplorerTab } from "./explorer-tab.ts";
import {
  FACTORY_NAME,
  KERNEL_NAME,
  type ModelDocument,
  modelIcon,
  registerModelDocuments,
} from "./model-documents.ts";

const NEW_TAB_COMMAND = "graphlab:new-explorer";
/** graphlab/launcher.py sets this option of the page. */
const LAUNCH_OPTION = "graphlabLaunch";

interface TabOptions {
  title: string;
  /** Identifies the kernel's session, and sets its directory. No such file need exist. */
  sessionPath: string;
  sources?: OpenModelParams;
}

export const tabsPlugin: JupyterFrontEndPlugin<void> = {
  id: "jupyter-graphlab:tabs",
  description: "Opens model files in graphlab's Explorer.",
  autoStart: true,
  requires: [IDefaultDrive],
  optional: [ILayoutRestorer, IFileBrowserFactory, ILauncher],
  activate(
    app: JupyterFrontEnd,
    drive: Contents.IDrive,
    restorer: ILayoutRestorer | null,
    browserFactory: IFileBrowserFactory | null,
    launcher: ILauncher | null,
  ) {
    const tracker = new WidgetTracker<ModelDocument>({ namespace: "graphlab" });
    registerModelDocuments(app, drive).widgetCreated.connect((_, document) => {
      tracker.add(document);
      document.context.pathChanged.connect(() => tracker.save(document));
    });
    restorer?.restore(tracker, {
      command: "docmanager:open",
      args: ({ context }) => ({ path: context.path, factory: FACTORY_NAME }),
      name: ({ context }) => context.path,
    });
    if (browserFactory) addContextMenuItems(app, browserFactory.tracker);
    if (launcher) addLauncherItem(app, launcher);
    const launchOptions = PageConfig.getOption(LAUNCH_OPTION);
    if (launchOptions) app.restored.then(() => openTab(app, JSON.parse(launchOptions)));
  },
};

function addLauncherItem(app: JupyterFrontEnd, launcher: ILauncher): void {
  app.commands.addCommand(NEW_TAB_COMMAND, {
    label: FACTORY_NAME,
    caption: "Explore, compare and convert a neural network",
    icon: modelIcon,
    execute({ cwd }) {
      const sessionName = `graphlab-${Math.random().toString(36).slice(2)}`;
      const sessionPath = PathExt.join(typeof cwd === "string" ? cwd : "", sessionName);
      return openTab(app, { title: FACTORY_NAME, sessionPath });
    },
  });
  launcher.add({ command: NEW_TAB_COMMAND, category: "Other" });
}

/** Opens a tab that belongs to no file under the server's root. */
function openTab(app: JupyterFrontEnd, options: TabOptions): MainAreaWidget {
  const { kernels, kernelspecs, sessions } = app.serviceManager;
  const session = new SessionContext({
    kernelManager: kernels,
    sessionManager: sessions,
    specsManager: kernelspecs,
    path: options.sessionPath,
    name: options.title,
    type: "file",
    kernelPreference: { name: KERNEL_NAME, autoStartDefault: true, shutdownOnDispose: true },
  });
  const tab = new MainAreaWidget({ content: new ExplorerTab(session, options.sources) });
  tab.title.label = options.title;
  tab.title.icon = modelIcon;
  tab.disposed.connect(() => session.dispose());
  app.shell.add(tab, "main");
  session.initialize();
  return tab;
}
