/**
 * Wraps `task` so that only one call runs at a time. Calls made during a run are merged into one
 * further run, so a slider never builds a queue of requests.
 *
 * `waitBeforeRun` delays each run. Calls made during that delay are merged into the same run.
 */
export function coalesceCalls(
  task: () => Promise<unknown>,
  waitBeforeRun?: () => Promise<unknown>,
): () => Promise<void> {
  let activeLoop: Promise<void> | undefined;
  let hasPendingCall = false;

  async function runPendingCalls(): Promise<void> {
    try {
      while (hasPendingCall) {
        await waitBeforeRun?.();
        hasPendingCall = false;
        await task();
      }
    } finally {
      activeLoop = undefined;
    }
  }

  return () => {
    hasPendingCall = true;
    activeLoop ??= runPendingCalls();
    return activeLoop;
  };
}

/** Resolves in the next task of the event loop. */
export function waitForNextTask(): Promise<void> {
  return new Promise((resolve) => setTimeout(resolve));
}
