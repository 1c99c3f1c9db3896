import type { Kernel, KernelMessage } from "@jupyterlab/services";
import type { Message, MessageHandler, WidgetModel } from "../transport.ts";

/** The comm target of the Jupyter widgets protocol. */
export const WIDGET_COMM_TARGET = "jupyter.widget";

interface CommData {
  method?: string;
  state?: Record<string, unknown>;
  /** The name of the trait that each buffer holds. */
  buffer_paths?: [string][];
  content?: Message;
}

type CommMessage = KernelMessage.ICommOpenMsg | KernelMessage.ICommMsgMsg;

/** A widget's traits and custom messages, for a tab. ipywidgets serves only notebooks. */
export class CommModel implements WidgetModel {
  private readonly comm: Kernel.IComm;
  private readonly state: Record<string, unknown> = {};
  private unsentState: Record<string, unknown> = {};
  private readonly listenersByEvent = new Map<string, Set<MessageHandler>>();

  constructor(comm: Kernel.IComm, openMessage: KernelMessage.ICommOpenMsg) {
    this.comm = comm;
    this.handleMessage(openMessage);
    comm.onMsg = (message) => this.handleMessage(message);
  }

  get(name: string): unknown {
    return this.state[name];
  }

  set(name: string, value: unknown): void {
    this.unsentState[name] = value;
    this.updateState({ [name]: value });
  }

  save_changes(): void {
    const data = { method: "update", state: this.unsentState, buffer_paths: [] };
    this.unsentState = {};
    this.comm.send(data as never);
  }

  send(content: object, _callbacks: undefined, buffers: ArrayBuffer[]): void {
    this.comm.send({ method: "custom", content } as never, {}, buffers);
  }

  on(eventName: string, listener: MessageHandler): void {
    this.getListeners(eventName).add(listener);
  }

  off(eventName: string, listener: MessageHandler): void {
    this.getListeners(eventName).delete(listener);
  }

  private getListeners(eventName: string): Set<MessageHandler> {
    const listeners = this.listenersByEvent.get(eventName) ?? new Set();
    this.listenersByEvent.set(eventName, listeners);
    return listeners;
  }

  private emitEvent(eventName: string, message: Message = {}, buffers: DataView[] = []): void {
    for (const listener of [...this.getListeners(eventName)]) listener(message, buffers);
  }

  private handleMessage(message: CommMessage): void {
    const { method = "update", state = {}, ...data } = message.content.data as CommData;
    const buffers = (message.buffers ?? []).map(toDataView);
    if (method === "custom") this.emitEvent("msg:custom", data.content, buffers);
    if (method !== "update") return;
    for (const [index, [name]] of (data.buffer_paths ?? []).entries()) state[name] = buffers[index];
    this.updateState(state);
  }

  /** Listeners run only once every trait has its new value. */
  private updateState(state: Record<string, unknown>): void {
    const changedNames = Object.keys(state).filter((name) => state[name] !== this.state[name]);
    Object.assign(this.state, state);
    for (const name of changedNames) this.emitEvent(`change:${name}`);
  }
}

function toDataView(buffer: ArrayBuffer | ArrayBufferView): DataView {
  if (!ArrayBuffer.isView(buffer)) return new DataView(buffer);
  return new DataView(buffer.buffer, buffer.byteOffset, buffer.byteLength);
}
