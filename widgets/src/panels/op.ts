/** The Op tab: the details of the selected op, group, input or output. */
import type { Explorer } from "../explorer/explorer.ts";
import { type Direction, ItemType } from "../graph/graph.ts";
import type { Pane } from "../pane/pane.ts";
import type { OpDetails, Operand } from "../protocol.ts";
import {
  createActionRow,
  createBoldText,
  createButton,
  createDisclosure,
  createLink,
  createPagedList,
  createSectionHeading,
  createTable,
} from "../utils/components.ts";
import { type Child, createElement } from "../utils/dom.ts";
import { formatQuantity } from "../utils/formatting.ts";
import { renderOpTypeCounts } from "./overview.ts";
import { renderSaveForm } from "./save-form.ts";

export async function renderOpPanel(explorer: Explorer): Promise<Child[]> {
  const { graph, renderState } = explorer.activePane;
  const items = [...renderState.selectedItems];
  if (graph.isInputOrOutput(items[0])) return renderInputOrOutput(explorer, items);
  if (items.length > 1 || graph.isGroup(items[0])) return renderRegion(explorer, items);
  return renderOp(explorer, items[0]);
}

function renderInputOrOutput(explorer: Explorer, items: number[]): Child[] {
  const { view } = explorer.activePane.graph;
  const [item] = items;
  return [
    createElement("h3", {}, view.item_type[item] === ItemType.input ? "Input" : "Output"),
    createElement("p.name", {}, view.name[item]),
    createTable([[view.caption[item], explorer.activePane.graph.getShape(item)]]),
    renderActions(explorer, items),
  ];
}

/** Summarises a group, or a selection of several items. */
function renderRegion(explorer: Explorer, items: number[]): Child[] {
  const pane = explorer.activePane;
  const { view } = pane.graph;
  const ops = pane.graph.collectOps(items);
  const isSingleGroup = items.length === 1;
  const title = isSingleGroup ? view.label[items[0]] : `${items.length} selected`;
  const rows = [["ops", `${ops.length}`]];
  if (isSingleGroup) rows.push(...getOverlayRows(pane, items[0]));
  const content = [
    createElement("h3", {}, title),
    createTable(rows),
    renderActions(explorer, items),
  ];

  const canSave =
    explorer.transport.hasKernel && pane === explorer.modelPane && pane.showsMainGraph;
  if (canSave) {
    const opNames = ops.map((op) => view.name[op]);
    content.push(createSectionHeading("Save as a separate model"));
    content.push(renderSaveForm(explorer, "part", opNames));
  }
  const opTypes = ops.map((op) => view.label[op]);
  content.push(createSectionHeading("Op types"), renderOpTypeCounts(countOpTypes(opTypes)));
  return content;
}

function countOpTypes(opTypes: string[]): [string, number][] {
  const counts = new Map<string, number>();
  for (const opType of opTypes) counts.set(opType, (counts.get(opType) ?? 0) + 1);
  return [...counts].sort(([, countA], [, countB]) => countB - countA);
}

async function renderOp(explorer: Explorer, op: number): Promise<Child[]> {
  const pane = explorer.activePane;
  const actions = renderActions(explorer, [op]);
  const overlayRows = getOverlayRows(pane, op);
  const params = { op_name: pane.graph.view.name[op], is_reference: pane !== explorer.modelPane };
  const [details] = await explorer.transport.sendRequest<OpDetails>("get_op_details", params);

  const rows = [];
  if (details.scope) rows.push(["scope", details.scope]);
  if (details.source) rows.push(["source", details.source]);
  if (details.parameters) rows.push(["parameters", formatQuantity(details.parameters)]);
  if (details.flops) rows.push(["compute", formatQuantity(details.flops, "FLOP")]);
  const attributes = details.attributes.length > 0 && createTable(details.attributes);
  const renderOperands = (operands: Operand[]) =>
    operands.length > 0 && createPagedList(operands, (operand) => renderOperand(explorer, operand));
  return [
    createElement("h3", {}, details.op),
    createElement("p.name", {}, details.name),
    createTable([...rows, ...overlayRows]),
    actions,
    ...renderSection("Attributes", attributes),
    ...renderSection("Inputs", renderOperands(details.inputs)),
    ...renderSection("Outputs", renderOperands(details.outputs)),
    details.doc && createDisclosure("Documentation", createElement("pre", {}, details.doc)),
  ];
}

function renderSection(title: string, content: Child): Child[] {
  return content ? [createSectionHeading(title), content] : [];
}

/** Returns a table row with the item's value in the overlay, or no rows if it has none. */
function getOverlayRows(pane: Pane, item: number): string[][] {
  const { overlay } = pane.renderState;
  if (!overlay) return [];
  const formattedValue = overlay.formatValue(item);
  return formattedValue ? [[overlay.data.name, formattedValue]] : [];
}

function renderActions(explorer: Explorer, items: number[]): HTMLElement {
  const pane = explorer.activePane;
  const { graph } = pane;

  function highlightReachable(direction: Direction): void {
    const ops = graph.collectOps(items);
    // A selection of only inputs and outputs has no ops.
    const startItems = ops.length > 0 ? ops : items;
    explorer.selection.highlightItems(graph.findReachableItems(startItems, direction), pane);
  }

  const subgraphButtons = pane.getSubgraphs(items[0]).map((viewIndex) => {
    const { title } = pane.views[viewIndex];
    return createButton(`Enter ${title}`, `View ${title}`, () => pane.enterView(viewIndex));
  });
  return createActionRow(
    createButton("Upstream", "Highlight upstream ops", () => highlightReachable("upstream")),
    createButton("Downstream", "Highlight downstream ops", () => highlightReachable("downstream")),
    ...subgraphButtons,
  );
}

function renderOperand(explorer: Explorer, operand: Operand): HTMLElement {
  const pane = explorer.activePane;
  const { role, name, values, is_weight: isWeight, producer, consumers } = operand;
  const typeRow = createElement(
    "div",
    {},
    role && createBoldText(`${role} `),
    createElement("code", {}, operand.type),
    isWeight && createElement("small", {}, " weight"),
  );

  const canInspect = explorer.transport.hasKernel && pane === explorer.modelPane;
  const nameRow = createElement(
    "div",
    {},
    canInspect ? createLink(name, () => explorer.sidebar.showTensor(name)) : name,
    values && createElement("code", {}, ` = ${values}`),
  );

  function renderNeighbour(prefix: string, opName: string): HTMLElement {
    const link = createLink(opName, () => explorer.selection.selectOpByName(opName, pane));
    return createElement("div.neighbour", {}, prefix, link);
  }
  const producerRow = producer && !isWeight && renderNeighbour("from ", producer);
  const consumerRows = createPagedList(consumers, (consumer) => renderNeighbour("to ", consumer));
  return createElement("div.operand", {}, typeRow, nameRow, producerRow, consumerRows);
}
