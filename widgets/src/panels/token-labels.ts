/** The tokens of the input text, as labels for the axes of a tensor that run over them. */
import { createElement } from "../utils/dom.ts";
import type { SliceSelection } from "./slice-selection.ts";

/** A longer axis has too little space for a label at each index. */
const MAX_LABELLED_SIZE = 32;
/** In pixels. */
const ROW_HEIGHT = 14;

export interface TokenAxes {
  axes: number[];
  /** The tokens of each text. With several texts, axis 0 selects one. */
  tokens: string[][];
}

export class TokenLabels {
  private readonly tokenAxes: TokenAxes | null | undefined;
  private readonly selection: SliceSelection;

  constructor(tokenAxes: TokenAxes | null | undefined, selection: SliceSelection) {
    this.tokenAxes = tokenAxes;
    this.selection = selection;
  }

  /** Returns the index, followed by its token if `axis` has tokens. */
  formatIndex(axis: number, index: number): string {
    const token = this.getTokens(axis)?.[index];
    return token === undefined ? `${index}` : `${index} ${formatToken(token)}`;
  }

  formatRow(index: number): string {
    return this.isVector ? `${index}` : this.formatIndex(this.selection.rows, index);
  }

  formatColumn(index: number): string {
    return this.formatIndex(this.selection.columns, index);
  }

  /** Returns `heatMap` with tokens beside its rows and above its columns, where they have any. */
  labelHeatMap(heatMap: HTMLElement): HTMLElement {
    const { rows, columns } = this.selection;
    const rowLabels = this.isVector ? undefined : this.renderLabels(rows, "div.row-tokens");
    const columnLabels = this.renderLabels(columns, "div.column-tokens");
    if (!rowLabels && !columnLabels) return heatMap;
    // The map fills its grid cell, so that each label lines up with its row or column.
    heatMap.style.maxWidth = "none";
    if (rowLabels) {
      heatMap.style.aspectRatio = "auto";
      heatMap.style.height = `${rowLabels.childElementCount * ROW_HEIGHT}px`;
      heatMap.style.maxHeight = "none";
    }
    return createElement("div.token-map", {}, columnLabels, rowLabels, heatMap);
  }

  get hasDisplayedTokens(): boolean {
    const { rows, columns } = this.selection;
    return [rows, columns].some((axis) => this.getTokens(axis));
  }

  /** A vector has one axis, which is drawn as columns. */
  private get isVector(): boolean {
    return this.selection.rows === this.selection.columns;
  }

  private renderLabels(axis: number, selector: `div.${string}`): HTMLElement | undefined {
    const tokens = this.getTokens(axis);
    if (!tokens || tokens.length > MAX_LABELLED_SIZE) return undefined;
    const labels = tokens
      .map(formatToken)
      .map((text) => createElement("span", { title: text }, text));
    return createElement(selector, {}, ...labels);
  }

  private getTokens(axis: number): string[] | undefined {
    if (!this.tokenAxes?.axes.includes(axis)) return undefined;
    const { tokens } = this.tokenAxes;
    if (tokens.length === 1) return tokens[0];
    const { rows, columns, grid_axis: gridAxis, index } = this.selection;
    const showsSeveralTexts = [rows, columns, gridAxis].includes(0);
    return showsSeveralTexts ? undefined : tokens[index[0]];
  }
}

/** Makes white space visible. */
function formatToken(token: string): string {
  return token.replaceAll(" ", "␣").replaceAll("\n", "↵").replaceAll("\t", "⇥");
}
