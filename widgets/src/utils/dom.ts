/** Falsy children are omitted, so `condition && element` renders an optional child. */
export type Child = Node | string | false | null | undefined;

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
/** The browser reads a download's URL asynchronously, so it cannot be revoked at once. */
const DOWNLOAD_URL_LIFETIME_MS = 10_000;

/**
 * Creates an element from a selector of the form "tag.class.class". Each class gets the prefix
 * "gl-". String children become text nodes, so names from a model are never parsed as HTML.
 */
export function createElement<Tag extends keyof HTMLElementTagNameMap>(
  selector: Tag | `${Tag}.${string}`,
  properties: Partial<HTMLElementTagNameMap[Tag]> = {},
  ...children: Child[]
): HTMLElementTagNameMap[Tag] {
  const [tag, ...classNames] = selector.split(".");
  const element = document.createElement(tag as Tag);
  Object.assign(element, properties);
  element.classList.add(...classNames.map((name) => `gl-${name}`));
  replaceChildren(element, ...children);
  return element;
}

export function createSvgElement(tag: string): SVGElement {
  return document.createElementNS(SVG_NAMESPACE, tag);
}

export function replaceChildren(element: HTMLElement, ...children: Child[]): void {
  const nodes = children.filter((child): child is Node | string => Boolean(child));
  element.replaceChildren(...nodes);
}

export function downloadBlob(fileName: string, blob: Blob): void {
  const url = URL.createObjectURL(blob);
  createElement("a", { href: url, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(url), DOWNLOAD_URL_LIFETIME_MS);
}

/** Returns a cleared context, scaled so that one unit is one CSS pixel at any pixel density. */
export function getHiDpiContext(
  canvas: HTMLCanvasElement,
  width = canvas.clientWidth,
  height = canvas.clientHeight,
): CanvasRenderingContext2D {
  const bitmapWidth = Math.max(1, Math.round(width * devicePixelRatio));
  const bitmapHeight = Math.max(1, Math.round(height * devicePixelRatio));
  // Assigning a size reallocates the bitmap, even if the size is unchanged.
  if (canvas.width !== bitmapWidth || canvas.height !== bitmapHeight) {
    canvas.width = bitmapWidth;
    canvas.height = bitmapHeight;
  }
  const context = canvas.getContext("2d") as CanvasRenderingContext2D;
  context.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
  context.clearRect(0, 0, width, height);
  return context;
}
