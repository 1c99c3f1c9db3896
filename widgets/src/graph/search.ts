/** Searches the ops, groups, tensors and weights of a model, in all of its graphs. */
import type { GraphView } from "../protocol.ts";
import { ItemType } from "./graph.ts";

export interface SearchMatch {
  viewIndex: number;
  item: number;
  /** Set if the match is a tensor or a weight of `item`, and not the item itself. */
  tensor?: number;
}

export interface SearchOptions {
  /** The matches in this view precede those of equal quality in the others. */
  firstViewIndex?: number;
  /** The measured shapes of the main view's tensors. */
  measuredShapes?: Record<number, string>;
}

/** Converts "[1, 64]", "(1,64)" or "1x64" to "1×64", the notation of `tensor_shape`. */
function normalizeShapeQuery(query: string): string {
  const withoutBrackets = query.replace(/^[[(]|[\])]$/g, "");
  // An "x" is a separator only next to a digit. Elsewhere it is part of a dimension's name.
  return withoutBrackets.replace(/\s*[,×]\s*|(?<=\d)x|x(?=\d)/g, "×");
}

class Query {
  private readonly lowerCaseText: string;
  private readonly regex: RegExp;
  private readonly shapeRegex: RegExp;

  constructor(text: string) {
    this.lowerCaseText = text.toLowerCase();
    const regexSource = text.match(/^\/(.+)\/$/)?.[1];
    this.regex = new RegExp(regexSource ?? escapeRegex(text), "i");
    // Only entire dimensions match, so "6" does not match "64".
    const shapeSource = `(^|×)${escapeRegex(normalizeShapeQuery(this.lowerCaseText))}(×|$)`;
    this.shapeRegex = new RegExp(regexSource ?? shapeSource, "i");
  }

  isEqualTo(text: string): boolean {
    return text.length === this.lowerCaseText.length && text.toLowerCase() === this.lowerCaseText;
  }

  matchesText(text: string): boolean {
    return text !== "" && this.regex.test(text);
  }

  matchesShape(shape = ""): boolean {
    return shape !== "" && this.shapeRegex.test(shape);
  }
}

function escapeRegex(text: string): string {
  return text.replace(/[^\w]/g, "\\$&");
}

interface RankedMatches {
  exact: SearchMatch[];
  partial: SearchMatch[];
}

/**
 * Finds items and tensors by name, op type or shape, or by a /regular expression/, ignoring case.
 * Exact matches come first. Throws a SyntaxError if the regular expression is invalid.
 */
export function searchViews(
  views: GraphView[],
  text: string,
  { firstViewIndex = 0, measuredShapes = {} }: SearchOptions = {},
): SearchMatch[] {
  const query = new Query(text);
  const matches: RankedMatches = { exact: [], partial: [] };
  for (const viewIndex of new Set([firstViewIndex, ...views.keys()])) {
    const view = views[viewIndex];
    const matchedItems = searchItems(view, viewIndex, query, matches);
    const viewShapes = viewIndex === 0 ? measuredShapes : {};
    const hasShape = (tensor: number) =>
      query.matchesShape(view.tensor_shape[tensor]) || query.matchesShape(viewShapes[tensor]);
    const firstWeight = view.tensor_name.length - view.weight_count;
    for (const [tensor, name] of view.tensor_name.entries()) {
      const item = view.tensor_item[tensor];
      const match = { viewIndex, item, tensor };
      const isExact = query.isEqualTo(name);
      // Exporters name a result after its op, which would list most matches twice.
      const isDuplicate = tensor < firstWeight && matchedItems.has(item);
      if (isDuplicate && (!isExact || name === view.name[item])) continue;
      if (isExact) matches.exact.push(match);
      else if (hasShape(tensor) || query.matchesText(name)) matches.partial.push(match);
    }
    for (const [edge, item] of view.target.entries()) {
      const isNewOutput = view.item_type[item] === ItemType.output && !matchedItems.has(item);
      if (isNewOutput && hasShape(view.tensor[edge])) matches.partial.push({ viewIndex, item });
    }
  }
  return matches.exact.concat(matches.partial);
}

/** Adds the items that match to `matches`, and returns them. */
function searchItems(
  view: GraphView,
  viewIndex: number,
  query: Query,
  matches: RankedMatches,
): Set<number> {
  const matchedItems = new Set<number>();
  const root = view.item_type.length - 1;
  for (let item = 0; item < root; item++) {
    if (view.item_type[item] === ItemType.shapeGroup) continue;
    const name = view.name[item];
    const label = view.label[item];
    if (!query.matchesText(name) && !query.matchesText(label)) continue;
    const isExact = query.isEqualTo(name) || query.isEqualTo(label);
    (isExact ? matches.exact : matches.partial).push({ viewIndex, item });
    matchedItems.add(item);
  }
  return matchedItems;
}
