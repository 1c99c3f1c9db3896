/** Text has a contrast of at least 4.5 to 1 in both themes, and lines have 3 to 1 (WCAG AA). */
export const LIGHT_THEME = {
  isDark: false,
  background: "#fafbfc",
  opFill: "#ffffff",
  groupFill: "#e8eef6",
  /** They alternate with the depth, so that deep nesting does not lower the contrast. */
  expandedGroupFills: ["#eff3f7", "#fafbfc"],
  border: "#748191",
  edge: "#5f6c7b",
  text: "#1c2733",
  mutedText: "#4b5765",
  accent: "#0a5fb4",
  currentOp: "#00755b",
  fault: "#b83c08",
  changed: "#8a6100",
  overlayColours: ["#ffffff", "#fee391", "#fdae4b", "#f0752f"],
  sequential: ["#440154", "#3b528b", "#21918c", "#5ec962", "#fde725"],
  diverging: ["#2166ac", "#92c5de", "#f7f7f7", "#f4a582", "#b2182b"],
};
export type Theme = typeof LIGHT_THEME;

export const DARK_THEME: Theme = {
  ...LIGHT_THEME,
  isDark: true,
  background: "#15181d",
  opFill: "#242932",
  groupFill: "#283447",
  expandedGroupFills: ["#1c2129", "#15181d"],
  border: "#7b889b",
  edge: "#97a4b5",
  text: "#e6ebf1",
  mutedText: "#b4bfcc",
  accent: "#5eb0ff",
  currentOp: "#35d0a5",
  fault: "#ff8a50",
  changed: "#e0b341",
  overlayColours: ["#242932", "#54401f", "#80490f", "#a83f08"],
  diverging: ["#6cc0ff", "#2a6199", "#1a1d22", "#9c4a22", "#ffa066"],
};

/** Follows JupyterLab's theme, or outside JupyterLab the browser's preference. */
export function getCurrentTheme(): Theme {
  const jupyterIsLight = document.body.dataset.jpThemeLight;
  if (jupyterIsLight) return jupyterIsLight === "false" ? DARK_THEME : LIGHT_THEME;
  const prefersDark = matchMedia("(prefers-color-scheme: dark)").matches;
  return prefersDark ? DARK_THEME : LIGHT_THEME;
}

// The Okabe-Ito palette, which is distinguishable with colour vision deficiencies.
const CATEGORY_COLOURS: Record<string, string> = {
  quantization: "#cc79a7",
  convolution: "#0072b2",
  matrix_product: "#0072b2",
  recurrent: "#0072b2",
  attention: "#0072b2",
  normalization: "#009e73",
  activation: "#e69f00",
  pooling: "#56b4e9",
  reduction: "#56b4e9",
  resampling: "#56b4e9",
  control_flow: "#d55e00",
};
const DEFAULT_CATEGORY_COLOUR = "#98a2ae";

/** `category` is an element of `GraphView.category`. */
export function getCategoryColour(category: string): string {
  return CATEGORY_COLOURS[category] ?? DEFAULT_CATEGORY_COLOUR;
}
