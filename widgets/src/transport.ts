/** The front end's only channel to Python: synchronised traits, and requests with IDs. */
import type { Traits } from "./protocol.ts";

export interface Transport {
  /** False in a snapshot, which has no Python kernel. */
  readonly hasKernel: boolean;
  getTrait<Name extends keyof Traits>(name: Name): Traits[Name];
  setTrait<Name extends keyof Traits>(name: Name, value: Traits[Name]): void;
  observeTrait(name: keyof Traits, listener: () => void): void;
  /** Resolves to the decoded JSON result, followed by any binary buffers. */
  sendRequest<Result>(
    method: string,
    params?: object,
    buffers?: ArrayBuffer[],
  ): Promise<[Result, ...DataView[]]>;
  /** Reports the progress of the running request, until the returned function is called. */
  observeProgress(listener: (text: string) => void): () => void;
}

/** The part of a Jupyter widget's model that a `CommTransport` uses. */
export interface WidgetModel {
  get(name: string): unknown;
  set(name: string, value: unknown): void;
  save_changes(): void;
  on(eventName: string, listener: MessageHandler): void;
  off(eventName: string, listener: MessageHandler): void;
  send(content: object, callbacks: undefined, buffers: ArrayBuffer[]): void;
}

export interface Message {
  id?: string;
  error?: string;
  progress?: string;
}

export type MessageHandler = (message: Message, buffers: DataView[]) => void;

function decodeJson(bytes: DataView) {
  return JSON.parse(new TextDecoder().decode(bytes));
}

/** Communicates with a running kernel through the widget's Jupyter comm. */
export class CommTransport implements Transport {
  readonly hasKernel = true;
  private readonly model: WidgetModel;
  private readonly progressListeners = new Set<(text: string) => void>();
  // Every view of a widget receives every response, so request IDs must be unique across views.
  private readonly requestIdPrefix = Math.random().toString(36);
  private requestCount = 0;
  private readonly pendingRequests = new Map<string, MessageHandler>();
  private readonly unsubscribeCallbacks: (() => void)[] = [];

  constructor(model: WidgetModel) {
    this.model = model;
    const handleMessage: MessageHandler = (message, buffers) => {
      const { progress } = message;
      if (progress) for (const listener of this.progressListeners) listener(progress);
      const handleResponse = this.pendingRequests.get(message.id ?? "");
      handleResponse?.(message, buffers);
    };
    model.on("msg:custom", handleMessage);
    this.unsubscribeCallbacks.push(() => model.off("msg:custom", handleMessage));
  }

  getTrait<Name extends keyof Traits>(name: Name): Traits[Name] {
    const value = this.model.get(name);
    return value instanceof DataView ? decodeJson(value) : (value as Traits[Name]);
  }

  setTrait<Name extends keyof Traits>(name: Name, value: Traits[Name]): void {
    this.model.set(name, value);
    this.model.save_changes();
  }

  observeTrait(name: keyof Traits, listener: () => void): void {
    this.model.on(`change:${name}`, listener);
    this.unsubscribeCallbacks.push(() => this.model.off(`change:${name}`, listener));
  }

  observeProgress(listener: (text: string) => void): () => void {
    this.progressListeners.add(listener);
    return () => this.progressListeners.delete(listener);
  }

  sendRequest<Result>(
    method: string,
    params = {},
    requestBuffers: ArrayBuffer[] = [],
  ): Promise<[Result, ...DataView[]]> {
    const id = `${this.requestIdPrefix}:${this.requestCount}`;
    this.requestCount++;
    return new Promise((resolve, reject) => {
      this.pendingRequests.set(id, ({ error }, [json, ...buffers] = []) => {
        this.pendingRequests.delete(id);
        if (error) reject(new Error(error));
        else resolve([decodeJson(json), ...buffers]);
      });
      this.model.send({ id, method, params }, undefined, requestBuffers);
    });
  }

  dispose(): void {
    for (const unsubscribe of this.unsubscribeCallbacks) unsubscribe();
  }
}
