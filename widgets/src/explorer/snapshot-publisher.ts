import { type PackedSnapshot, SNAPSHOT_EVENT, SNAPSHOT_HOST_CLASS } from "../protocol.ts";
import type { Transport } from "../transport.ts";
import { coalesceCalls } from "../utils/scheduling.ts";

const STORED_TRAITS = ["_analysis_count", "_overlay_data", "overlay"] as const;

/** In a notebook, keeps the snapshot in the cell's output as new as the model and its overlays. */
export function publishSnapshots(transport: Transport, parent: HTMLElement): void {
  const publishSnapshot = coalesceCalls(async () => {
    const host = parent.closest(`.${SNAPSHOT_HOST_CLASS}`);
    if (!host) return;
    const [snapshot] = await transport.sendRequest<PackedSnapshot>("get_snapshot");
    host.dispatchEvent(new CustomEvent(SNAPSHOT_EVENT, { detail: snapshot }));
  });
  for (const name of STORED_TRAITS) transport.observeTrait(name, publishSnapshot);
}
