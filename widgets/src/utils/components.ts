/** Small elements that the toolbars and panels share. */
import { type Child, createElement, createSvgElement } from "./dom.ts";
import { formatCount } from "./formatting.ts";

const DEFAULT_PAGE_SIZE = 20;

const ICON_PATHS = {
  start: "M4 3v10M13 3L6 8l7 5z",
  previous: "M11 3L4 8l7 5z",
  next: "M5 3l7 5-7 5z",
  end: "M12 3v10M3 3l7 5-7 5z",
  tree: "M2 3h12M5 8h9M5 13h9",
  fit: "M2 6V2h4M10 2h4v4M14 10v4h-4M6 14H2v-4",
  fullScreen: "M9 2h5v5M14 2L9 7M7 14H2V9M2 14l5-5",
  expand: "M4 6l4-4 4 4M4 10l4 4 4-4",
  collapse: "M4 2l4 4 4-4M4 14l4-4 4 4",
};

export function createButton(
  content: Child,
  title: string,
  onClick: () => unknown,
): HTMLButtonElement {
  return createElement(
    "button",
    { title, ariaLabel: title, onclick: onClick, type: "button" },
    content,
  );
}

export function createIconButton(
  iconName: keyof typeof ICON_PATHS,
  title: string,
  onClick: () => unknown,
): HTMLButtonElement {
  const path = createSvgElement("path");
  path.setAttribute("d", ICON_PATHS[iconName]);
  const icon = createSvgElement("svg");
  icon.setAttribute("viewBox", "0 0 16 16");
  icon.append(path);
  return createButton(icon, title, onClick);
}

export function createLink(text: string, onClick: () => unknown): HTMLButtonElement {
  return createElement("button.link", { onclick: onClick, type: "button" }, text);
}

export function createDropdown(
  label: string,
  options: string[],
  selectedIndex: number,
  onChange: (index: number) => unknown,
): HTMLElement {
  const optionElements = options.map((text) => createElement("option", {}, text));
  const select = createElement("select", { ariaLabel: label }, ...optionElements);
  select.selectedIndex = selectedIndex;
  select.onchange = () => onChange(select.selectedIndex);
  return createElement("label", {}, label, select);
}

/** A dropdown that runs one of `actions`, and then shows `label` again. */
export function createMenu(label: string, actions: Record<string, () => unknown>): HTMLElement {
  const placeholder = createElement("option", { hidden: true }, label);
  const options = Object.keys(actions).map((text) => createElement("option", {}, text));
  const select = createElement("select.menu", { ariaLabel: label }, placeholder, ...options);
  select.onchange = () => {
    const action = actions[select.value];
    select.selectedIndex = 0;
    action();
  };
  return select;
}

export function createTable(rows: Child[][]): HTMLTableElement {
  const table = createElement("table");
  for (const row of rows) {
    const cells = row.map((content) => createElement("td", {}, content));
    table.append(createElement("tr", {}, ...cells));
  }
  return table;
}

export function createHint(...children: Child[]): HTMLElement {
  return createElement("p.hint", {}, ...children);
}

export function createBoldText(text: string): HTMLElement {
  return createElement("b", {}, text);
}

export function createSectionHeading(text: string): HTMLElement {
  return createElement("h4", {}, text);
}

export function createActionRow(...children: Child[]): HTMLElement {
  return createElement("div.actions", {}, ...children);
}

/** A result's headline, in the colour for success or for failure. */
export function createBanner(isSuccess: boolean, text: string, ...children: Child[]): HTMLElement {
  const headline = createElement("p", {}, createBoldText(text));
  const selector = isSuccess ? "div.banner.success" : "div.banner.error";
  return createElement(selector, {}, headline, ...children);
}

/** A paragraph in the colour for success or for failure. */
export function createResultMessage(isSuccess: boolean, ...children: Child[]): HTMLElement {
  return createElement(isSuccess ? "p.success" : "p.error", {}, ...children);
}

export function createDisclosure(summary: string, ...children: Child[]): HTMLDetailsElement {
  return createElement("details", {}, createElement("summary", {}, summary), ...children);
}

export function createColourBar(
  colours: string[],
  minLabel: string,
  maxLabel: string,
): HTMLElement {
  const gradient = createElement("i");
  gradient.style.background = `linear-gradient(to right, ${colours.join(",")})`;
  return createElement("div.scale", {}, minLabel, gradient, maxLabel);
}

/** Renders `pageSize` items, and a button that counts the rest and adds the next page. */
export function createPagedList<Item>(
  items: Item[],
  renderItem: (item: Item, index: number) => Node,
  pageSize = DEFAULT_PAGE_SIZE,
  container: HTMLElement = createElement("div"),
): HTMLElement {
  const moreButton = createLink("", renderNextPage);
  moreButton.classList.add("gl-more");
  let renderedCount = 0;

  function renderNextPage(): void {
    // Each page is as long as all earlier ones, so that a long list needs few clicks.
    const endIndex = Math.min(items.length, Math.max(pageSize, 2 * renderedCount));
    for (; renderedCount < endIndex; renderedCount++)
      container.append(renderItem(items[renderedCount], renderedCount));
    moreButton.textContent = `Show more (${formatCount(endIndex)} of ${formatCount(items.length)})`;
    moreButton.hidden = endIndex === items.length;
  }

  renderNextPage();
  if (items.length <= pageSize) return container;
  return createElement("div", {}, container, moreButton);
}

export function createForm(onSubmit: () => unknown, ...children: HTMLElement[]): HTMLFormElement {
  const form = createElement("form", {}, ...children);
  form.onsubmit = (event) => {
    event.preventDefault();
    onSubmit();
  };
  return form;
}

export function createSubmitButton(text: string): HTMLButtonElement {
  return createElement("button.primary", { type: "submit" }, text);
}
