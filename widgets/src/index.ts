/** The entry points of anywidget, of the JupyterLab extension and of exported pages. */
import type { RenderProps } from "@anywidget/types";
import type { OpenModelParams } from "./dialogs/source-loader.ts";
import { Explorer } from "./explorer/explorer.ts";
import { publishSnapshots } from "./explorer/snapshot-publisher.ts";
import { StartScreen } from "./explorer/start-screen.ts";
import type { PackedSnapshot } from "./protocol.ts";
import { SnapshotTransport, unpackSnapshot } from "./snapshot.ts";
import { CommTransport, type WidgetModel } from "./transport.ts";
import "./styles/index.css";

type Unmount = () => void;

/** Shows a live widget. Without a model it opens `sources`, or else asks for one. */
export function mountWidget(
  model: WidgetModel,
  parent: HTMLElement,
  sources?: OpenModelParams,
): Unmount {
  const transport = new CommTransport(model);
  publishSnapshots(transport, parent);
  const hasModel = transport.getTrait("_capabilities").summary !== undefined;
  let view = hasModel
    ? new Explorer(transport, parent)
    : new StartScreen(transport, parent, sources);
  transport.observeTrait("_capabilities", () => {
    if (view instanceof Explorer) return;
    const hadFocus = view.element.contains(document.activeElement);
    view.dispose();
    view = new Explorer(transport, parent);
    if (hadFocus) view.element.focus({ preventScroll: true });
  });
  return () => {
    view.dispose();
    transport.dispose();
  };
}

/** Rejects, with a message for the user, if `snapshot` cannot be read. */
export async function mountSnapshot(
  snapshot: PackedSnapshot,
  parent: HTMLElement,
): Promise<Unmount> {
  const explorer = new Explorer(new SnapshotTransport(await unpackSnapshot(snapshot)), parent);
  return () => explorer.dispose();
}

export default {
  render: ({ model, el }: RenderProps) => mountWidget(model, el),
};
