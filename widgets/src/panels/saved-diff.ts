/** The Diff tab of a snapshot, which has no kernel. */
import type { Explorer } from "../explorer/explorer.ts";
import type { SavedDiff } from "../protocol.ts";
import {
  createBanner,
  createBoldText,
  createHint,
  createLink,
  createPagedList,
  createSectionHeading,
} from "../utils/components.ts";
import { type Child, createElement } from "../utils/dom.ts";

const PAGE_SIZE = 4;

export function renderSavedDiff(explorer: Explorer, diff: SavedDiff): Child[] {
  return [
    createBanner(diff.ok, diff.headline, createHint(diff.subtitle)),
    diff.faults.length > 0 && createSectionHeading("Faults"),
    createPagedList(diff.faults, (fault, index) => renderFault(explorer, fault, index)),
    ...diff.lines.map((line) => createElement("p", {}, line)),
    ...diff.tables.flatMap(renderTable),
    createSectionHeading("Coverage"),
    ...diff.coverage.map((line) => createHint(line)),
  ];
}

function renderFault(
  { selection }: Explorer,
  { ops, cause, details }: SavedDiff["faults"][number],
  index: number,
): HTMLElement {
  const renderOpLink = (opName: string) => {
    const link = createLink(opName, () => selection.selectOpByName(opName));
    return createElement("div", {}, link);
  };
  return createElement(
    "div.card",
    {},
    createBoldText(`${index + 1}. ${cause}`),
    createPagedList(ops, renderOpLink, PAGE_SIZE),
    createHint(details),
  );
}

/** The sidebar is too narrow for columns, so each row is a title above its named cells. */
function renderTable({ title, columns, rows }: SavedDiff["tables"][number]): Child[] {
  function renderRow([name, ...cells]: string[]): HTMLElement {
    const texts = cells.map((cell, index) => cell && `${columns[index + 1]}: ${cell}`);
    const label = `${columns[0]}: ${name}`;
    return createElement("div", {}, label, createHint(texts.filter(Boolean).join(" · ")));
  }

  return [createSectionHeading(title), createPagedList(rows, renderRow, PAGE_SIZE)];
}
