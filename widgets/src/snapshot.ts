/** Reads the format of docs/snapshot-format.md, and serves it in place of a kernel. */
import type {
  Capabilities,
  OpDetails,
  OverlayData,
  PackedSnapshot,
  Snapshot,
  Traits,
} from "./protocol.ts";
import type { Transport } from "./transport.ts";
import { formatCount, formatQuantity } from "./utils/formatting.ts";

const LATEST_VERSION = 1;
/** A small stream can inflate to more than a page can hold. */
const MAX_CONTENT_BYTES = 500_000_000;
const DEFAULT_OVERLAY = "op";
const REMEDY = "Run the cell again to see the Explorer.";

export async function unpackSnapshot({ version, content }: PackedSnapshot): Promise<Snapshot> {
  if (version > LATEST_VERSION) {
    throw new Error(
      `This Explorer was saved in format version ${version}, and this graphlab reads up to ` +
        `version ${LATEST_VERSION}. Update graphlab, or run the cell again.`,
    );
  }
  if (!content) throw new Error(`No graph was saved: it was absent or too large. ${REMEDY}`);
  try {
    const compressed = new Blob([Uint8Array.fromBase64(content)]).stream();
    const json = compressed.pipeThrough(new DecompressionStream("gzip")).pipeThrough(limitSize());
    return await new Response(json).json();
  } catch (cause) {
    throw new Error(`The saved graph is damaged or larger than 500 MB. ${REMEDY}`, { cause });
  }
}

function limitSize(): TransformStream<Uint8Array, Uint8Array> {
  let byteCount = 0;
  return new TransformStream({
    transform(chunk, controller) {
      byteCount += chunk.length;
      if (byteCount > MAX_CONTENT_BYTES) controller.error(new RangeError());
      else controller.enqueue(chunk);
    },
  });
}

export class SnapshotTransport implements Transport {
  readonly hasKernel = false;
  private readonly snapshot: Snapshot;
  private readonly detailsByOpName: Map<string, Omit<OpDetails, "doc">>;
  private readonly traitEvents = new EventTarget();
  private readonly traits: Traits;

  constructor(snapshot: Snapshot) {
    this.snapshot = snapshot;
    this.detailsByOpName = new Map(snapshot.ops.map((details) => [details.name, details]));
    this.traits = {
      selection: snapshot.selection,
      region: [],
      position: 0,
      overlay: snapshot.overlay,
      side_by_side: false,
      history_step: null,
      stop_at_nan: false,
      height: snapshot.height,
      _graph_views: snapshot.graph_views,
      _graph_labels: [],
      _side_by_side: null,
      _overlay_data: this.findOverlay(snapshot.overlay),
      _capabilities: describeCapabilities(snapshot),
      _script: "",
      _frame: null,
      _analysis_count: 0,
      _revision: 0,
    };
  }

  getTrait<Name extends keyof Traits>(name: Name): Traits[Name] {
    return this.traits[name];
  }

  setTrait<Name extends keyof Traits>(name: Name, value: Traits[Name]): void {
    this.traits[name] = value;
    this.traitEvents.dispatchEvent(new Event(name));
  }

  observeTrait(name: keyof Traits, listener: () => void): void {
    this.traitEvents.addEventListener(name, listener);
  }

  observeProgress(): () => void {
    return () => {};
  }

  async sendRequest<Result>(method: string, params = {}): Promise<[Result, ...DataView[]]> {
    return [this.handleRequest(method, params) as Result];
  }

  private handleRequest(method: string, params: { op_name?: string; value?: string }): unknown {
    const { op_name: opName = "", value = "" } = params;
    switch (method) {
      case "get_overview":
        return this.snapshot.overview;
      case "get_measured_shapes":
        return this.snapshot.measured_shapes;
      case "get_op_details": {
        const details = this.detailsByOpName.get(opName);
        return { ...details, doc: this.snapshot.docs[details?.op ?? ""] };
      }
      case "set_trait":
        // The overlay is the only trait that a snapshot sets by request.
        this.setTrait("overlay", value);
        this.setTrait("_overlay_data", this.findOverlay(value));
        return null;
      default:
        throw new Error("This operation needs a running Jupyter kernel.");
    }
  }

  private findOverlay(name: string): OverlayData | null {
    return this.snapshot.overlays.find((overlay) => overlay.name === name) ?? null;
  }
}

function describeCapabilities({ overview, overlays, diff }: Snapshot): Capabilities {
  const opCount = `${formatCount(overview.op_count)} ${overview.op_count === 1 ? "op" : "ops"}`;
  return {
    summary: `${opCount} · ${formatQuantity(overview.parameters)} parameters`,
    warnings: [],
    overlays: [DEFAULT_OVERLAY, ...overlays.map((overlay) => overlay.name)],
    history: { step_count: 0, summary: null, conversions: {}, presets: {}, rules: {} },
    targets: [],
    suffix: "",
    hasReference: false,
    canCompare: false,
    savedDiff: diff,
    canUndo: false,
    canRedo: false,
  };
}
