import type { Transport } from "../transport.ts";
import { createButton } from "../utils/components.ts";
import { createElement, replaceChildren } from "../utils/dom.ts";

/** Faster requests show no busy indicator, which would only flicker. */
const BUSY_INDICATOR_DELAY_MS = 200;

type StatusType = "busy" | "error" | "info";

/** Shows messages, and the progress and errors of requests. */
export class StatusBar {
  readonly element = createElement("div.status", { role: "status", hidden: true });
  private readonly textElement = createElement("span");
  private readonly transport: Transport;
  private pendingRequestCount = 0;

  constructor(transport: Transport) {
    this.transport = transport;
    transport.observeProgress((text) => this.showProgress(text));
  }

  private get isBusy(): boolean {
    return this.element.dataset.status === "busy";
  }

  /** Shows `activity` while the request runs. On failure, shows the error and returns undefined. */
  runRequest<Result>(
    activity: string,
    method: string,
    params?: object,
  ): Promise<Result | undefined> {
    return this.runTask(activity, async (stopSignal) => {
      stopSignal.onabort = () => this.transport.sendRequest("stop_request");
      const [result] = await this.transport.sendRequest<Result>(method, params);
      return result;
    });
  }

  /** Like `runRequest`, for any task. The Stop button aborts `stopSignal`. */
  async runTask<Result>(
    activity: string,
    task: (stopSignal: AbortSignal) => Promise<Result>,
  ): Promise<Result | undefined> {
    this.dismissMessage();
    this.pendingRequestCount++;
    const controller = new AbortController();
    const stopButton = createButton("Stop", "Stop", () => controller.abort(new Error("Stopped.")));
    const showBusyIndicator = () => this.showStatus("busy", `${activity}…`, stopButton);
    const timerId = setTimeout(showBusyIndicator, BUSY_INDICATOR_DELAY_MS);
    try {
      return await task(controller.signal);
    } catch (error) {
      this.showError(error);
      return undefined;
    } finally {
      clearTimeout(timerId);
      this.pendingRequestCount--;
      if (this.pendingRequestCount === 0 && this.isBusy) this.hideStatus();
    }
  }

  showProgress(text: string): void {
    if (this.isBusy) this.textElement.textContent = text;
  }

  dismissMessage(): void {
    if (!this.isBusy) this.hideStatus();
  }

  showError(error: unknown): void {
    this.showStatus("error", error instanceof Error ? error.message : `${error}`);
  }

  showMessage(text: string): void {
    this.showStatus("info", text);
  }

  private showStatus(
    statusType: StatusType,
    text: string,
    button = createButton("×", "Dismiss", () => this.hideStatus()),
  ): void {
    this.element.dataset.status = statusType;
    this.element.hidden = false;
    this.textElement.textContent = text;
    replaceChildren(this.element, this.textElement, button);
  }

  private hideStatus(): void {
    this.element.hidden = true;
    delete this.element.dataset.status;
  }
}
