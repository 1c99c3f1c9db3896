import type { Explorer } from "../explorer/explorer.ts";
import { createButton, createHint, createLink } from "../utils/components.ts";
import { type Child, createElement } from "../utils/dom.ts";

/** The error of a request that was stopped, as a background request is by any other. */
const STOPPED_MESSAGE = "Stopped.";

interface BackgroundRequest<Result> {
  /** One of `_BACKGROUND_METHODS` in graphlab/ui/request_server.py. */
  method: string;
  activity: string;
  buttonText: string;
  startsAtOnce: boolean;
  renderResult: (result: Result) => Child[];
}

/** A section that a slow request fills in later. Other requests go first, and it then restarts. */
export function renderBackgroundResult<Result>(
  explorer: Explorer,
  request: BackgroundRequest<Result>,
): HTMLElement {
  const { transport } = explorer;
  const { method, activity, buttonText, renderResult } = request;
  const startButton = createButton(buttonText, buttonText, loadResult);
  const container = createElement("div", {}, startButton);

  async function loadResult(): Promise<void> {
    let isStoppedByUser = false;
    const stopLink = createLink("Stop", () => {
      isStoppedByUser = true;
      transport.sendRequest("stop_request");
    });
    const progress = createElement("span", {}, `${activity}…`);
    explorer.replaceContent(container, [createHint(progress, " ", stopLink)]);
    const stopObserving = transport.observeProgress((text) => {
      // Inner loops report too, and would hide how much of the entire work is done.
      if (text.startsWith(activity)) progress.textContent = text;
    });
    try {
      const [result] = await transport.sendRequest<Result>(method);
      explorer.replaceContent(container, renderResult(result));
    } catch (error) {
      const { message } = error as Error;
      if (message !== STOPPED_MESSAGE) explorer.replaceContent(container, [createHint(message)]);
      else if (container.isConnected && !isStoppedByUser) loadResult();
      else explorer.replaceContent(container, [startButton]);
    } finally {
      stopObserving();
    }
  }

  if (request.startsAtOnce) loadResult();
  return container;
}
