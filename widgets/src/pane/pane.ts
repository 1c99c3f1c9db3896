/** Shows one model on a canvas, and navigates its groups and subgraphs. */
import { chooseExpandedGroups } from "../graph/expansion.ts";
import { Graph, NO_ITEM } from "../graph/graph.ts";
import {
  findSubgraphOwner,
  findViewWithOp,
  MAIN_VIEW_INDEX,
  type SubgraphOwner,
} from "../graph/subgraphs.ts";
import {
  type Box,
  findBounds,
  findBoxAt,
  findLabelAt,
  type Hit,
  listLeafItems,
} from "../layout/box.ts";
import { Layout } from "../layout/layout.ts";
import type { GraphView, ViewLabels } from "../protocol.ts";
import { FONTS, measureTextWidth } from "../rendering/fonts.ts";
import { CanvasRenderer } from "../rendering/renderers.ts";
import { drawScene, type RenderState } from "../rendering/scene.ts";
import { getCurrentTheme } from "../rendering/theme.ts";
import { createElement, getHiDpiContext, replaceChildren } from "../utils/dom.ts";
import type { Point, Rectangle, Size } from "../utils/geometry.ts";
import { coalesceCalls } from "../utils/scheduling.ts";
import { renderBreadcrumbs } from "./breadcrumbs.ts";
import {
  type Camera,
  clampPosition,
  clampZoom,
  computeCentredPosition,
  type FitOptions,
  fitCamera,
  getViewport,
  isInViewport,
  TOP_MARGIN,
  toGraphPoint,
} from "./camera.ts";
import { type ExportedScene, exportPng, exportSvg } from "./image-export.ts";
import { Minimap } from "./minimap.ts";
import { addPointerListeners } from "./pointer-input.ts";

/** The initial view keeps labels legible, even if the graph then does not fit. */
const INITIAL_FIT = { minZoom: 0.85 };
/** Revealing an item from below this zoom also zooms in to `REVEAL_ZOOM`. */
const MIN_LEGIBLE_ZOOM = 0.5;
const REVEAL_ZOOM = 0.9;
/** Bounds the chain of owners, in case functions call each other. */
const MAX_SUBGRAPH_DEPTH = 40;

export interface PaneListeners {
  /** `item` is `NO_ITEM` for the background. `isAdditive` keeps the current selection. */
  onSelect?(item: number, isAdditive: boolean): void;
  /** The boxes have moved, or another graph is shown. */
  onLayout?(): void;
  onError(error: unknown): void;
}

/** The main graph and each subgraph keep their own expanded groups and camera. */
interface GraphViewState {
  graph: Graph;
  layout: Layout;
  owner?: SubgraphOwner;
  /** Undefined until the first layout is complete. */
  rootBox?: Box;
  /** Undefined until the graph has been fitted to the canvas. */
  camera?: Camera;
  /** The fit that is repeated if the canvas or the labels change. Moving the camera removes it. */
  activeFit?: FitOptions;
}

function createRenderState(): RenderState {
  return { selectedItems: new Set(), currentOp: NO_ITEM };
}

export class Pane {
  readonly views: GraphView[];
  readonly listeners: PaneListeners;
  /** Call `refreshDisplay` after changing this. */
  renderState = createRenderState();
  /** Call `enterView` to change this. */
  viewIndex = MAIN_VIEW_INDEX;
  private readonly canvas = createElement("canvas.graph");
  private readonly breadcrumbs = createElement("div.crumbs");
  private readonly minimap = new Minimap((position) => this.centreOnRelativePosition(position));
  readonly element = createElement(
    "div.pane",
    {},
    this.canvas,
    this.breadcrumbs,
    this.minimap.element,
  );
  // JupyterLab hides off-screen cells, and ResizeObserver does not always fire when one returns.
  private readonly observers = [
    new ResizeObserver(() => this.handleResize()),
    new IntersectionObserver(() => this.handleResize()),
  ];
  private readonly viewStates = new Map<number, GraphViewState>();
  private animationFrameId = 0;
  /** The last size at which the canvas was shown. JupyterLab hides it during a theme switch. */
  private canvasSize: Size = { width: 0, height: 0 };
  /** An item whose top centre keeps this offset from the camera through the next layout. */
  private anchor?: { item: number; offset: Point };

  constructor(views: GraphView[], listeners: PaneListeners) {
    this.views = views;
    this.listeners = listeners;
    for (const observer of this.observers) observer.observe(this.canvas);
    addPointerListeners(this.canvas, this);
  }

  dispose(): void {
    for (const observer of this.observers) observer.disconnect();
    cancelAnimationFrame(this.animationFrameId);
  }

  get graph(): Graph {
    return this.viewState.graph;
  }

  get mainGraph(): Graph {
    return this.getGraph(MAIN_VIEW_INDEX);
  }

  getGraph(viewIndex: number): Graph {
    return this.getViewState(viewIndex).graph;
  }

  get expandedGroups(): Set<number> {
    return this.viewState.layout.expandedGroups;
  }

  get showsMainGraph(): boolean {
    return this.viewIndex === MAIN_VIEW_INDEX;
  }

  private get viewState(): GraphViewState {
    return this.getViewState(this.viewIndex);
  }

  /** Before the first fit, this is a temporary camera, and changes to it have no effect. */
  private get camera(): Camera {
    return this.viewState.camera ?? { x: 0, y: 0, zoom: 1 };
  }

  private get viewport(): Rectangle {
    return getViewport(this.camera, this.canvasSize);
  }

  private getViewState(viewIndex: number): GraphViewState {
    let viewState = this.viewStates.get(viewIndex);
    if (!viewState) {
      const graph = new Graph(this.views[viewIndex]);
      const layout = new Layout(graph, chooseExpandedGroups(graph), measureTextWidth);
      viewState = { graph, layout, owner: findSubgraphOwner(this.views, viewIndex) };
      this.viewStates.set(viewIndex, viewState);
    }
    return viewState;
  }

  // Subgraphs

  enterView(viewIndex: number): Promise<void> {
    this.viewIndex = viewIndex;
    this.renderState = createRenderState();
    return this.updateLayout();
  }

  async returnToOwner(owner = this.viewState.owner): Promise<void> {
    if (!owner) return;
    await this.enterView(owner.viewIndex);
    this.listeners.onSelect?.(owner.op, false);
  }

  /** Lists the ops that enclose the current view, outermost first. */
  listOwners(): SubgraphOwner[] {
    const owners = [];
    let { owner } = this.viewState;
    while (owner && owners.length < MAX_SUBGRAPH_DEPTH) {
      owners.unshift(owner);
      owner = this.getViewState(owner.viewIndex).owner;
    }
    return owners;
  }

  /** Returns the view indices of the item's subgraphs. */
  getSubgraphs(item: number): number[] {
    return this.graph.view.subgraphs[item] ?? [];
  }

  /** Enters the view that has the op `opName`, and returns the op's index there. */
  async navigateToOp(opName: string): Promise<number | undefined> {
    if (!this.graph.opsByName.has(opName)) {
      const viewIndex = findViewWithOp(this.views, opName);
      if (viewIndex >= 0) await this.enterView(viewIndex);
    }
    return this.graph.opsByName.get(opName);
  }

  // Groups and layout

  readonly updateLayout = coalesceCalls(async () => {
    const { viewState } = this;
    try {
      viewState.rootBox = await viewState.layout.computeBox(viewState.graph.root);
    } catch (error) {
      this.listeners.onError(error);
      return;
    }
    if (viewState !== this.viewState) return; // `enterView` has requested another layout.
    if (!viewState.camera) this.fitGraph(INITIAL_FIT);
    else if (this.anchor) this.restoreAnchor(viewState.camera);
    else if (viewState.activeFit) this.fitGraph(viewState.activeFit);
    this.anchor = undefined;
    this.listeners.onLayout?.();
    this.refreshDisplay();
    // Waiting for the next frame would delay the first paint.
    if (!this.canvas.closest("[data-painted]")) this.drawFrame();
  });

  /** Replaces the labels of each view, and keeps the selected item in its position on screen. */
  replaceLabels(labelsByView: ViewLabels[]): Promise<void> {
    for (const [viewIndex, labels] of labelsByView.entries()) {
      Object.assign(this.views[viewIndex], labels);
      this.viewStates.get(viewIndex)?.layout.invalidateBoxes();
    }
    const [selectedItem] = this.renderState.selectedItems;
    if (selectedItem !== undefined && !this.viewState.activeFit) this.saveAnchor(selectedItem);
    return this.updateLayout();
  }

  /** Expands or collapses a group, or enters an op's first subgraph. */
  async toggleItem(item: number): Promise<void> {
    const subgraphs = this.getSubgraphs(item);
    if (subgraphs.length > 0) return this.enterView(subgraphs[0]);
    if (!this.graph.isGroup(item)) return;
    this.viewState.activeFit = undefined;
    this.saveAnchor(item);
    this.viewState.layout.setExpanded(item, !this.expandedGroups.has(item));
    await this.updateLayout();
  }

  /** Shape groups are collapsed in either case. */
  setAllExpanded(isExpanded: boolean): Promise<void> {
    const { graph, layout } = this.viewState;
    for (let item = 0; item < graph.root; item++) {
      if (graph.isGroup(item)) layout.setExpanded(item, isExpanded && !graph.isShapeGroup(item));
    }
    this.viewState.camera = undefined;
    return this.updateLayout();
  }

  /** Expands the item's ancestors, and moves the camera if the item is not clearly visible. */
  async revealItem(item: number): Promise<void> {
    const drawnItem = this.graph.getDrawnItem(item);
    const ancestors = this.graph.getPathFromRoot(drawnItem).slice(0, -1);
    const wasHidden = ancestors.some((group) => !this.expandedGroups.has(group));
    for (const group of ancestors) this.viewState.layout.setExpanded(group, true);
    if (wasHidden) this.viewState.activeFit = undefined;
    if (wasHidden || !this.viewState.rootBox) await this.updateLayout();

    const bounds = this.findItemBounds(drawnItem);
    const { camera } = this.viewState;
    if (!bounds || !camera) return;
    const needsZoom = wasHidden || camera.zoom < MIN_LEGIBLE_ZOOM;
    if (needsZoom) camera.zoom = Math.max(camera.zoom, REVEAL_ZOOM);
    if (needsZoom || !isInViewport(bounds, this.viewport)) {
      this.moveCamera(computeCentredPosition(bounds, this.viewport));
    }
  }

  findItemAt(screenPoint: Point): Hit | undefined {
    const { rootBox } = this.viewState;
    return rootBox && findBoxAt(rootBox, toGraphPoint(this.camera, screenPoint));
  }

  /** Returns the tensor whose edge label is at `screenPoint`. */
  findTensorAt(screenPoint: Point): number | undefined {
    const { rootBox, graph } = this.viewState;
    const measureLabel = (tensor: number) =>
      measureTextWidth(graph.getTensorShape(tensor), FONTS.caption);
    return rootBox && findLabelAt(rootBox, toGraphPoint(this.camera, screenPoint), measureLabel);
  }

  private findItemBounds(item: number): Rectangle | undefined {
    const { rootBox } = this.viewState;
    return rootBox && findBounds(rootBox, this.graph.getPathFromRoot(item));
  }

  private saveAnchor(item: number): void {
    const bounds = this.findItemBounds(item);
    if (!bounds) return;
    const x = bounds.x + bounds.width / 2 - this.camera.x;
    const y = Math.max(bounds.y - this.camera.y, TOP_MARGIN);
    this.anchor = { item, offset: { x, y } };
  }

  private restoreAnchor(camera: Camera): void {
    if (!this.anchor) return;
    const bounds = this.findItemBounds(this.anchor.item);
    if (!bounds) return;
    camera.x = bounds.x + bounds.width / 2 - this.anchor.offset.x;
    camera.y = bounds.y - this.anchor.offset.y;
  }

  // Camera

  fitGraph(options: FitOptions = {}): void {
    this.measureCanvas();
    const { viewState, canvasSize } = this;
    if (!viewState.rootBox || !canvasSize.width) return;
    viewState.camera = fitCamera(viewState.rootBox, canvasSize, options, viewState.graph.opCounts);
    viewState.activeFit = options;
    this.scheduleDraw();
  }

  /** `screenPoint`, by default the centre of the canvas, stays over the same part of the graph. */
  zoomBy(factor: number, screenPoint?: Point): void {
    const { camera, canvasSize } = this;
    const pivot = screenPoint ?? { x: canvasSize.width / 2, y: canvasSize.height / 2 };
    const { x, y } = toGraphPoint(camera, pivot);
    camera.zoom = clampZoom(camera.zoom * factor, this.viewState.rootBox?.height ?? 1);
    this.moveCamera({ x: x - pivot.x / camera.zoom, y: y - pivot.y / camera.zoom });
  }

  /** The deltas are in screen pixels. */
  panBy(deltaX: number, deltaY: number): void {
    this.moveCamera(toGraphPoint(this.camera, { x: deltaX, y: deltaY }));
  }

  private centreOnRelativePosition({ x, y }: Point): void {
    const { rootBox } = this.viewState;
    if (!rootBox) return;
    const { width, height } = this.viewport;
    this.moveCamera({ x: x * rootBox.width - width / 2, y: y * rootBox.height - height / 2 });
  }

  private moveCamera(position: Point): void {
    const { rootBox, camera } = this.viewState;
    if (!rootBox || !camera) return;
    this.viewState.activeFit = undefined;
    Object.assign(camera, clampPosition(position, this.viewport, rootBox));
    this.scheduleDraw();
  }

  private measureCanvas(): void {
    const { clientWidth: width, clientHeight: height } = this.canvas;
    if (width > 0 && height > 0) this.canvasSize = { width, height };
  }

  private handleResize(): void {
    const previousWidth = this.canvasSize.width;
    this.measureCanvas();
    const { camera, activeFit } = this.viewState;
    if (!camera || activeFit) this.fitGraph(activeFit ?? INITIAL_FIT);
    else this.panBy((previousWidth - this.canvasSize.width) / 2, 0);
  }

  // Drawing and export

  refreshDisplay(): void {
    const { rootBox } = this.viewState;
    if (rootBox) this.renderState.overlay?.fitRange(listLeafItems(rootBox));
    this.minimap.invalidateThumbnail();
    replaceChildren(this.breadcrumbs, ...renderBreadcrumbs(this, this.canvasSize.width));
    this.scheduleDraw();
  }

  private scheduleDraw(): void {
    if (this.animationFrameId) return;
    this.animationFrameId = requestAnimationFrame(() => this.drawFrame());
  }

  private drawFrame(): void {
    cancelAnimationFrame(this.animationFrameId);
    this.animationFrameId = 0;
    const { graph, rootBox, camera } = this.viewState;
    if (!rootBox || !camera) return;
    const { viewport, renderState: state } = this;
    const context = getHiDpiContext(this.canvas, this.canvasSize.width, this.canvasSize.height);
    const renderer = new CanvasRenderer(context, viewport, camera.zoom);
    const theme = getCurrentTheme();
    drawScene(rootBox, { graph, state, theme, renderer, viewport, zoom: camera.zoom });
    this.minimap.drawOverview(rootBox, viewport, state.overlay?.faultyItems);
    this.canvas.closest(".graphlab-explorer")?.toggleAttribute("data-painted", true);
  }

  private get exportedScene(): ExportedScene {
    const { graph, viewport, renderState: state } = this;
    return { graph, state, viewport, rootBox: this.viewState.rootBox as Box };
  }

  exportSvg(): Blob {
    return exportSvg(this.exportedScene);
  }

  /** Resolves to null, after reporting the error, if the image would be too large. */
  exportPng(): Promise<Blob | null> {
    return exportPng(this.exportedScene).catch((error) => {
      this.listeners.onError(error);
      return null;
    });
  }
}
