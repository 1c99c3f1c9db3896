/** Heat maps and exact values for a slice of a tensor, with the controls that choose the slice. */
import {
  type ColourScale,
  chooseColourScale,
  computeFiniteRange,
  createDivergingScale,
} from "../rendering/colour-scale.ts";
import { getCurrentTheme } from "../rendering/theme.ts";
import {
  createActionRow,
  createButton,
  createColourBar,
  createDropdown,
  createHint,
  createTable,
} from "../utils/components.ts";
import { createElement, replaceChildren } from "../utils/dom.ts";
import { formatNumber } from "../utils/formatting.ts";
import { chooseAspectRatio, renderHeatMap, renderNonFiniteLegend } from "./charts.ts";
import {
  type DisplayDimension,
  listIndexableAxes,
  type Slice,
  type SliceSelection,
  selectCell,
  setDisplayAxis,
  toggleGridAxis,
} from "./slice-selection.ts";
import { type TokenAxes, TokenLabels } from "./token-labels.ts";

/** The order of a response's buffers. Without a reference, only the first is sent. */
const BUFFER_CAPTIONS = ["model", "reference", "difference"];
const DIFFERENCE_INDEX = 2;
/** Heat maps that are wider than this, relative to their height, each get a row of their own. */
const MAX_SIDE_BY_SIDE_RATIO = 4;

export class SliceViewer {
  readonly controlsElement = createElement("div.controls");
  readonly chartsElement = createElement("div");
  private readonly shape: number[];
  private readonly selection: SliceSelection;
  private readonly onChange: () => void;
  private readonly tokenLabels: TokenLabels;

  /** The controls modify `selection` in place, and then call `onChange`. */
  constructor(
    shape: number[],
    selection: SliceSelection,
    onChange: () => void,
    tokenAxes?: TokenAxes | null,
  ) {
    this.shape = shape;
    this.selection = selection;
    this.onChange = onChange;
    this.tokenLabels = new TokenLabels(tokenAxes, selection);
  }

  /** A vector or a scalar is one row. */
  private get planeShape(): [rowCount: number, columnCount: number] {
    const { shape, selection } = this;
    if (shape.length < 2) return [1, shape[0] ?? 1];
    return [shape[selection.rows], shape[selection.columns]];
  }

  private get aspectRatio(): number {
    return chooseAspectRatio(...this.planeShape);
  }

  showControls(): void {
    const controls = [];
    if (this.shape.length > 2) {
      controls.push(
        createActionRow(this.renderAxisDropdown("rows"), this.renderAxisDropdown("columns")),
      );
    }
    for (const axis of listIndexableAxes(this.shape, this.selection)) {
      controls.push(this.renderIndexSlider(axis));
    }
    replaceChildren(this.controlsElement, ...controls);
  }

  private handleAxisChange(): void {
    this.showControls();
    this.onChange();
  }

  private renderAxisDropdown(dimension: DisplayDimension): HTMLElement {
    const options = this.shape.map((size, axis) => `${axis} (${size})`);
    return createDropdown(dimension, options, this.selection[dimension], (axis) => {
      setDisplayAxis(this.selection, dimension, axis);
      this.handleAxisChange();
    });
  }

  private renderIndexSlider(axis: number): HTMLElement {
    const { selection } = this;
    const label = `axis ${axis}`;
    const value = `${selection.index[axis]}`;
    const max = `${this.shape[axis] - 1}`;
    const output = createElement(
      "output",
      {},
      this.tokenLabels.formatIndex(axis, selection.index[axis]),
    );
    const slider = createElement("input", { type: "range", max, value, ariaLabel: label });
    slider.oninput = () => {
      selection.index[axis] = slider.valueAsNumber;
      output.value = this.tokenLabels.formatIndex(axis, slider.valueAsNumber);
      this.onChange();
    };
    const gridButton = createButton("grid", `Show a grid along axis ${axis}`, () => {
      toggleGridAxis(selection, axis);
      this.handleAxisChange();
    });
    gridButton.ariaPressed = `${selection.grid_axis === axis}`;
    return createElement("div.slider", {}, label, slider, output, gridButton);
  }

  showSlice(slice: Slice, buffers: DataView[]): void {
    const theme = getCurrentTheme();
    const arrays = buffers.map(decodeFloat64Array);
    // The model's and the reference's values share a scale, so equal values have equal colours.
    const sharedRange = computeFiniteRange(arrays.slice(0, DIFFERENCE_INDEX));
    const figures = arrays.map((values, index) => {
      let scale = chooseColourScale(sharedRange, theme);
      if (index === DIFFERENCE_INDEX)
        scale = createDivergingScale(computeFiniteRange([values]), theme);
      const caption = arrays.length > 1 ? BUFFER_CAPTIONS[index] : undefined;
      return this.renderFigure(slice, values, scale, caption);
    });

    const [mapCount] = slice.size;
    const isDownsampled = slice.strides.some((stride) => stride > 1);
    const [rowCount, columnCount] = this.planeShape;
    const isStretched = this.aspectRatio !== columnCount / rowCount;
    const isStacked =
      mapCount > 1 ||
      this.tokenLabels.hasDisplayedTokens ||
      this.aspectRatio > MAX_SIDE_BY_SIDE_RATIO;
    replaceChildren(
      this.chartsElement,
      createElement(isStacked ? "div" : "div.figures", {}, ...figures),
      renderNonFiniteLegend(arrays),
      isStretched && createHint(`${rowCount}×${columnCount} is too thin to draw to scale.`),
      isDownsampled &&
        createHint(`Each pixel shows the extreme value of ${slice.strides.join("×")} values.`),
      mapCount === 1 && this.renderExactValues(slice),
    );
  }

  private renderFigure(
    slice: Slice,
    values: Float64Array,
    scale: ColourScale,
    caption?: string,
  ): HTMLElement {
    const [mapCount, height, width] = slice.size;
    const container = createElement(mapCount > 1 ? "div.grid" : "div");
    if (this.aspectRatio > MAX_SIDE_BY_SIDE_RATIO) container.style.gridTemplateColumns = "1fr";
    for (let mapIndex = 0; mapIndex < mapCount; mapIndex++) {
      const start = mapIndex * height * width;
      const mapValues = values.subarray(start, start + height * width);
      const heatMap = renderHeatMap(mapValues, { width, height }, this.aspectRatio, scale);
      this.addHeatMapInteraction(heatMap, slice, mapIndex);
      container.append(mapCount > 1 ? heatMap : this.tokenLabels.labelHeatMap(heatMap));
    }
    const colourBar = createColourBar(
      scale.colours,
      formatNumber(scale.min),
      formatNumber(scale.max),
    );
    return createElement(
      "div",
      {},
      caption && createElement("small", {}, caption),
      container,
      colourBar,
    );
  }

  private addHeatMapInteraction(heatMap: HTMLElement, slice: Slice, mapIndex: number): void {
    const { selection } = this;
    if (selection.grid_axis === null) heatMap.title = "Click for exact values";
    else heatMap.title = `${selection.index[selection.grid_axis] + mapIndex}`;
    heatMap.onclick = ({ offsetX, offsetY }) => {
      const wasGrid = selection.grid_axis !== null;
      const relativePoint = { x: offsetX / heatMap.clientWidth, y: offsetY / heatMap.clientHeight };
      selectCell(selection, slice, mapIndex, relativePoint);
      if (wasGrid) this.showControls();
      this.onChange();
    };
  }

  private renderExactValues({ values }: Slice): HTMLElement {
    const [firstRow, firstColumn] = this.selection.corner;
    const { tokenLabels } = this;
    const columnLabels = values[0].map((_, offset) =>
      tokenLabels.formatColumn(firstColumn + offset),
    );
    const rows = values.map((row, offset) => [tokenLabels.formatRow(firstRow + offset), ...row]);
    return createElement("div.values", {}, createTable([["", ...columnLabels], ...rows]));
  }
}

function decodeFloat64Array({ buffer, byteOffset, byteLength }: DataView): Float64Array {
  // A Float64Array needs 8-byte alignment, which only a copy guarantees.
  return new Float64Array(buffer.slice(byteOffset, byteOffset + byteLength));
}
