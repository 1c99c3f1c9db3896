/** The top of the Diff tab for `gl.explore(diff)`: the score, and the samples to open. */
import type { Explorer } from "../explorer/explorer.ts";
import {
  createBanner,
  createBoldText,
  createHint,
  createLink,
  createPagedList,
  createSectionHeading,
} from "../utils/components.ts";
import { type Child, createElement } from "../utils/dom.ts";

const PAGE_SIZE = 5;

interface Sample {
  index: number;
  /** The start of its text, or the name of its file. */
  input: string | null;
  details: string;
}

export interface SampleList {
  ok: boolean;
  headline: string;
  lines: string[];
  title: string;
  /** The one that changed most is first. */
  samples: Sample[];
  current: Sample;
}

export function renderSamples(explorer: Explorer): Child[] {
  const list = explorer.capabilities.samples;
  if (!list) return [];
  const { current, samples } = list;

  function renderSample({ index, input, details }: Sample): HTMLElement {
    const text = input === null ? `Sample ${index}` : `${index}. ${input}`;
    const openSample = () => explorer.statusBar.runRequest("Opening", "open_sample", { index });
    const title = index === current.index ? createBoldText(text) : createLink(text, openSample);
    return createElement("div", {}, title, createHint(details));
  }

  // Opening a sample renders the list again, and the next one must stay visible.
  const currentRow = samples.findIndex(({ index }) => index === current.index);
  return [
    createBanner(list.ok, list.headline),
    ...list.lines.map((line) => createHint(line)),
    createSectionHeading(list.title),
    createPagedList(samples, renderSample, Math.max(PAGE_SIZE, currentRow + 2)),
    createSectionHeading(`Sample ${current.index} alone`),
  ];
}
