import type { Overlay } from "../graph/overlay.ts";
import type { OpMatching } from "../protocol.ts";
import { getCurrentTheme } from "../rendering/theme.ts";
import { createColourBar } from "../utils/components.ts";
import { createElement } from "../utils/dom.ts";
import { formatQuantity } from "../utils/formatting.ts";

/** Explains the overlay's colours, and the badges of the side-by-side view. */
export function renderLegend(overlay?: Overlay, matching?: OpMatching): HTMLElement[] {
  const elements = [];
  if (overlay) {
    const { unit, caption } = overlay.data;
    const minLabel = formatQuantity(overlay.range.min, unit);
    const maxLabel = formatQuantity(overlay.range.max, unit);
    elements.push(createColourBar(getCurrentTheme().overlayColours, minLabel, maxLabel));
    elements.push(createElement("small", {}, caption));
  }
  if (matching) elements.push(createElement("small", {}, describeMatching(matching)));
  return elements;
}

function describeMatching({ added, removed, changed, status }: OpMatching): string {
  const parts = status ? [`outputs: ${status}`] : [];
  if (added.length > 0) parts.push(`+ ${added.length} only left`);
  if (removed.length > 0) parts.push(`− ${removed.length} only right`);
  if (changed.length > 0) parts.push(`Δ ${changed.length} changed`);
  return parts.join(" · ") || "no differences";
}
