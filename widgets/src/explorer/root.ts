import { getCurrentTheme } from "../rendering/theme.ts";
import { createElement } from "../utils/dom.ts";

/** The element that holds an Explorer, or its start screen. */
export function createRootElement(): HTMLElement {
  const element = createElement("div", {
    className: "graphlab-explorer",
    tabIndex: 0,
    role: "application",
    ariaLabel: "Model explorer",
  });
  // MathJax would otherwise typeset any name that contains dollar signs.
  element.classList.add("tex2jax_ignore", "mathjax_ignore");
  // JupyterLab would move the focus to the cell, and use Shift + click to select cells.
  element.addEventListener("mousedown", (event) => event.stopPropagation());
  element.addEventListener("keydown", (event) => {
    if (!isHostShortcut(event)) event.stopPropagation();
  });
  updateThemeClass(element);
  return element;
}

/** Whether JupyterLab should see a key. In a notebook, the plain ones cut and convert cells. */
export function isHostShortcut(event: KeyboardEvent): boolean {
  if (event.ctrlKey || event.metaKey || event.altKey) return true;
  const isFunctionKey = /^F\d+$/.test(event.key);
  return isFunctionKey || (event.shiftKey && event.key === "Enter");
}

/** Calls `onChange` after each change of the theme, until the returned function is called. */
export function observeTheme(root: HTMLElement, onChange?: () => void): () => void {
  function applyTheme(): void {
    updateThemeClass(root);
    onChange?.();
  }

  const observer = new MutationObserver(() => {
    applyTheme();
    // JupyterLab hides its shell for a frame during a switch, and a hidden canvas is not drawn.
    requestAnimationFrame(() => requestAnimationFrame(applyTheme));
  });
  observer.observe(document.body, { attributeFilter: ["data-jp-theme-light"] });
  const systemTheme = matchMedia("(prefers-color-scheme: dark)");
  systemTheme.addEventListener("change", applyTheme);
  return () => {
    observer.disconnect();
    systemTheme.removeEventListener("change", applyTheme);
  };
}

function updateThemeClass(root: HTMLElement): void {
  root.classList.toggle("gl-dark", getCurrentTheme().isDark);
}
