import { createElement } from "../utils/dom.ts";

/** Renders a rule's docstring. A paragraph that does not end in "." or ":" is a formula. */
export function renderDocstring(docstring: string): HTMLElement[] {
  const paragraphs = docstring.split("\n\n").filter(Boolean);
  return paragraphs.map((paragraph) => {
    if (/[.:]$/.test(paragraph)) return createElement("p", {}, paragraph);
    const dedentedFormula = paragraph.replace(/^ {4}/gm, "");
    return createElement("pre.code", {}, dedentedFormula);
  });
}
