import type { StatusBar } from "../explorer/status-bar.ts";
import type { Transport } from "../transport.ts";

/** Jupyter's server refuses messages over 10 MB. */
const UPLOAD_CHUNK_BYTES = 4_000_000;

export type SourceRole = "model" | "reference" | "inputs";

/** The parameters of the "open_model" request. */
export interface OpenModelParams {
  path: string;
  inputs?: string;
  reference?: string;
  trusted?: boolean;
}

/** Sends a model, a reference or inputs to Python. Each method resolves to whether it succeeded. */
export class SourceLoader {
  readonly transport: Transport;
  readonly statusBar: StatusBar;
  onLoad?: (role: SourceRole) => void;

  constructor(transport: Transport, statusBar: StatusBar) {
    this.transport = transport;
    this.statusBar = statusBar;
  }

  openModel(params: OpenModelParams): Promise<boolean> {
    return this.runRequest("model", "open_model", params);
  }

  setReference(path: string | null, trusted = false): Promise<boolean> {
    return this.runRequest("reference", "set_reference", { path, trusted });
  }

  generateInputs(dims: Record<string, number>): Promise<boolean> {
    return this.runRequest("inputs", "set_inputs", { dims });
  }

  /** `path` is on the kernel's machine. */
  loadPath(role: SourceRole, path: string, trusted = false): Promise<boolean> {
    if (role === "model") return this.openModel({ path, trusted });
    if (role === "reference") return this.setReference(path, trusted);
    return this.runRequest(role, "set_inputs", { inputs: path });
  }

  /** Several files, such as a graph and its weights, are loaded as their directory. */
  async loadFiles(role: SourceRole, files: File[], trusted = false): Promise<boolean> {
    const batchName = Math.random().toString(36).slice(2);
    let path: string | undefined;
    for (const file of files) {
      path = await this.statusBar.runTask("Uploading", (stopSignal) =>
        this.uploadFile(file, batchName, stopSignal),
      );
      if (path === undefined) return false;
    }
    if (path === undefined) return false;
    if (files.length > 1) path = path.slice(0, path.lastIndexOf(batchName) + batchName.length);
    return this.loadPath(role, path, trusted);
  }

  private async uploadFile(
    file: File,
    batchName: string,
    stopSignal: AbortSignal,
  ): Promise<string> {
    const params = { batch_name: batchName, file_name: file.name };
    for (let offset = 0; ; offset += UPLOAD_CHUNK_BYTES) {
      stopSignal.throwIfAborted();
      const chunk = await file.slice(offset, offset + UPLOAD_CHUNK_BYTES).arrayBuffer();
      const [path] = await this.transport.sendRequest<string>("upload_chunk", params, [chunk]);
      const sentBytes = offset + chunk.byteLength;
      if (sentBytes >= file.size) return path;
      const percentage = Math.round((100 * sentBytes) / file.size);
      this.statusBar.showProgress(`Uploading ${file.name} ${percentage}%`);
    }
  }

  private async runRequest(role: SourceRole, method: string, params: object): Promise<boolean> {
    const result = await this.statusBar.runRequest(`Loading the ${role}`, method, params);
    const hasSucceeded = result !== undefined;
    if (hasSucceeded) this.onLoad?.(role);
    return hasSucceeded;
  }
}
