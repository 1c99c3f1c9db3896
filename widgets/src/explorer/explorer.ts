/** Assembles the Explorer's components, and keeps them consistent with the traits. */
import { Dialogs } from "../dialogs/dialogs.ts";
import { addDropZones } from "../dialogs/drop-zones.ts";
import { SourceLoader, type SourceRole } from "../dialogs/source-loader.ts";
import { listReferenceChanges, propagateChanges } from "../graph/changes.ts";
import { type Graph, NO_ITEM } from "../graph/graph.ts";
import { Overlay } from "../graph/overlay.ts";
import { Pane } from "../pane/pane.ts";
import { HistoryViewer } from "../panels/history-viewer.ts";
import {
  type Capabilities,
  type GraphView,
  type OpMatching,
  REFERENCE_EVENT,
} from "../protocol.ts";
import type { Transport } from "../transport.ts";
import { createButton } from "../utils/components.ts";
import { type Child, createElement, replaceChildren } from "../utils/dom.ts";
import { ComparisonController } from "./comparison.ts";
import { ExecutionController } from "./execution.ts";
import { renderFrameControls } from "./frame-controls.ts";
import { handleKeyDown } from "./keyboard.ts";
import { LabelSync } from "./label-sync.ts";
import { renderLegend } from "./legend.ts";
import { renderOutline } from "./outline.ts";
import { createRootElement, observeTheme } from "./root.ts";
import { renderScriptDrawer } from "./script-drawer.ts";
import { SearchBox } from "./search-box.ts";
import { SelectionController } from "./selection.ts";
import { Sidebar, type Tab } from "./sidebar.ts";
import { StatusBar } from "./status-bar.ts";
import { Timeline } from "./timeline.ts";
import { renderStepControls, renderTopToolbar, renderViewControls } from "./toolbars.ts";

const TOOLBAR_TRAITS = ["_capabilities", "overlay", "side_by_side", "height"] as const;

/** The second model in the side-by-side view. */
interface ReferenceView {
  pane: Pane;
  mainGraph: Graph;
  matching: OpMatching;
}

export class Explorer {
  readonly element = createRootElement();
  readonly transport: Transport;
  readonly statusBar: StatusBar;
  readonly sourceLoader: SourceLoader;
  readonly dialogs = new Dialogs(this);
  readonly selection = new SelectionController(this);
  readonly execution = new ExecutionController(this);
  readonly comparison = new ComparisonController(this);
  readonly searchBox = new SearchBox(this);
  readonly historyViewer = new HistoryViewer(this);
  readonly sidebar = new Sidebar(this);
  private readonly labelSync = new LabelSync(this);

  // The constructor assigns these three through `loadModel`.
  modelPane!: Pane;
  mainGraph!: Graph;
  /** The pane that was clicked last. */
  activePane!: Pane;
  reference?: ReferenceView;
  private overlay?: Overlay;
  /** The "overlay" trait is updated only after the kernel has finished any earlier request. */
  hasRequestedOverlay = false;

  private readonly topToolbar = createElement("div.toolbar");
  private readonly outline = createElement("div.tree");
  private readonly paneContainer = createElement("div.panes");
  private readonly legend = createElement("div.legend");
  private readonly frameControls = createElement("div.frame-controls");
  private readonly positionCounter = createElement("output.counter");
  private readonly nextFaultButton = createButton("Next fault", "Next fault (f)", () =>
    this.comparison.showNextFault(),
  );
  private readonly timeline = new Timeline((op) => this.handleTimelineClick(op));
  private readonly stopObservingTheme = observeTheme(this.element, () => this.applyTheme());
  private readonly timelineObserver = new ResizeObserver(() => this.timeline.drawChart());

  constructor(transport: Transport, parent: HTMLElement) {
    this.transport = transport;
    this.statusBar = new StatusBar(transport);
    this.sourceLoader = new SourceLoader(transport, this.statusBar);
    this.sourceLoader.onLoad = (role) => this.handleSourceLoad(role);
    this.buildElement();
    parent.append(this.element);
    this.addListeners();
    this.sidebar.activeTab = this.chooseInitialTab();
    this.loadModel();
    if (transport.hasKernel) this.syncHistoryStep();
  }

  get capabilities(): Capabilities {
    return this.transport.getTrait("_capabilities");
  }

  dispose(): void {
    this.stopObservingTheme();
    this.timelineObserver.disconnect();
    this.modelPane.dispose();
    this.reference?.pane.dispose();
    this.historyViewer.disposePanes();
    this.element.remove();
  }

  private buildElement(): void {
    const { element } = this;
    const { hasKernel } = this.transport;
    const viewport = createElement(
      "div.viewport",
      {},
      this.paneContainer,
      renderViewControls(this),
      this.legend,
      this.historyViewer.previewElement,
      this.statusBar.element,
    );
    const body = createElement("div.body", {}, this.outline, viewport, this.sidebar.element);
    const stepControls = hasKernel ? renderStepControls(this) : [];
    const bottomToolbar = createElement(
      "div.toolbar",
      {},
      ...stepControls,
      this.frameControls,
      this.nextFaultButton,
      this.timeline.element,
      this.positionCounter,
    );
    replaceChildren(element, this.topToolbar, body, bottomToolbar, this.dialogs.element);
    element.classList.add(hasKernel ? "gl-live" : "gl-offline");
    if (hasKernel) this.sidebar.element.append(renderScriptDrawer(this.transport));
    else this.sidebar.hideKernelTabs();
  }

  private addListeners(): void {
    const { element, transport } = this;
    element.onkeydown = (event) => handleKeyDown(event, this);
    element.addEventListener(REFERENCE_EVENT, (event) =>
      this.sourceLoader.setReference((event as CustomEvent).detail),
    );
    if (transport.hasKernel)
      addDropZones(element, this.sourceLoader, ["model", "reference", "inputs"]);
    this.timelineObserver.observe(this.timeline.element);

    transport.observeTrait("_analysis_count", () => this.loadModel());
    this.labelSync.observeTraits();
    transport.observeTrait("_side_by_side", () => this.loadReference());
    transport.observeTrait("_overlay_data", () => this.loadOverlay());
    transport.observeTrait("selection", () => this.selection.syncFromTrait());
    transport.observeTrait("region", () => this.selection.syncFromRegion());
    transport.observeTrait("position", () => this.refreshDisplay());
    transport.observeTrait("_frame", () => {
      this.refreshFrameControls();
      this.refreshDisplay();
    });
    transport.observeTrait("_revision", () => this.sidebar.refreshTabIfActive("Tensor"));
    for (const name of TOOLBAR_TRAITS) transport.observeTrait(name, () => this.refreshToolbars());
    transport.observeTrait("history_step", () => this.syncHistoryStep());
  }

  private chooseInitialTab(): Tab {
    if (this.historyViewer.stepIndex !== null) return "Passes";
    const { hasReference, history, savedDiff } = this.capabilities;
    if (savedDiff) return "Diff";
    const hasDefaultOverlay = this.transport.getTrait("overlay") === "op";
    if (hasReference && hasDefaultOverlay) return "Diff";
    return history.step_count > 0 ? "Passes" : "Op";
  }

  private handleSourceLoad(role: SourceRole): void {
    this.dialogs.closeDialog();
    if (role === "model") this.sidebar.showTab(this.chooseInitialTab());
    if (role === "reference") this.sidebar.showTab("Diff");
  }

  private syncHistoryStep(): void {
    const showsStep = this.historyViewer.stepIndex !== null;
    if (showsStep && this.sidebar.activeTab !== "Passes") this.sidebar.showTab("Passes");
    this.historyViewer.syncFromTrait();
  }

  private handleTimelineClick(op: number): void {
    if (this.transport.hasKernel) this.execution.moveToPosition(op + 1);
    else this.selection.selectOpByName(this.mainGraph.view.name[op]);
  }

  private createPane(views: GraphView[]): Pane {
    const pane: Pane = new Pane(views, {
      onSelect: (item, isAdditive) => this.selection.selectItem(item, pane, isAdditive),
      onLayout: () => this.refreshDisplay(),
      onError: (error) => this.statusBar.showError(error),
    });
    return pane;
  }

  private loadModel(): void {
    this.modelPane?.dispose();
    this.modelPane = this.createPane(this.transport.getTrait("_graph_views"));
    this.activePane = this.modelPane;
    this.mainGraph = this.modelPane.graph;
    this.comparison.clearResult();
    this.sidebar.resetState();
    this.element.removeAttribute("data-painted");
    this.loadReference();
    this.loadOverlay();
    this.refreshToolbars();
    this.applyTheme();
    this.modelPane.updateLayout().then(() => {
      this.selection.syncFromTrait();
      this.selection.syncFromRegion();
      this.labelSync.applyInferredLabels();
    });
    const { warnings } = this.capabilities;
    if (warnings.length > 0) this.statusBar.showMessage(warnings.join(" "));
  }

  private loadReference(): void {
    const referenceData = this.transport.getTrait("_side_by_side");
    this.reference?.pane.dispose();
    this.reference = undefined;
    if (referenceData) {
      const pane = this.createPane(referenceData.views);
      this.reference = { pane, mainGraph: pane.graph, matching: referenceData.matching };
    }
    this.activePane = this.modelPane;
    replaceChildren(this.paneContainer, this.modelPane.element, this.reference?.pane.element);
    this.element.classList.toggle("gl-split", this.reference !== undefined);
    this.reference?.pane.updateLayout().then(() => this.selection.mirrorSelection(this.modelPane));
    this.refreshDisplay();
  }

  private loadOverlay(): void {
    const data = this.transport.getTrait("_overlay_data");
    // Traits arrive one at a time, so the data may still be that of the previous model.
    const matchesGraph = data?.values.length === this.mainGraph.view.op_count;
    this.overlay = matchesGraph ? new Overlay(this.mainGraph, data) : undefined;
    this.refreshDisplay();
    this.sidebar.refreshTabIfActive("Op");
  }

  async requestOverlay(name: string): Promise<void> {
    this.hasRequestedOverlay = true;
    const activity = name === "latency" ? "Profiling" : "Measuring";
    await this.statusBar.runRequest(activity, "set_trait", { trait: "overlay", value: name });
    // After an error, this resets the dropdown to the trait's value.
    this.refreshToolbars();
  }

  private applyTheme(): void {
    this.refreshDisplay();
    this.historyViewer.refreshPanes();
    this.sidebar.refreshTab();
  }

  private refreshToolbars(): void {
    this.replaceContent(this.topToolbar, renderTopToolbar(this));
    this.refreshFrameControls();
    this.nextFaultButton.hidden = !this.capabilities.canCompare;
    this.element.style.height = `${this.transport.getTrait("height")}px`;
  }

  private refreshFrameControls(): void {
    this.replaceContent(this.frameControls, renderFrameControls(this));
  }

  private formatPosition(position: number): string {
    const text = `${position}/${this.mainGraph.view.op_count}`;
    const frame = this.transport.getTrait("_frame");
    return frame?.call_stack.length ? `${text} › ${frame.position}/${frame.op_count}` : text;
  }

  /** Updates everything that depends on the selection, the position, the overlay or the theme. */
  refreshDisplay(): void {
    const { overlay, reference, mainGraph, modelPane } = this;
    const position = this.transport.getTrait("position");
    this.updateRenderStates(position);
    this.modelPane.refreshDisplay();
    reference?.pane.refreshDisplay();
    this.timeline.updateData(mainGraph.view, overlay, position);
    if (this.transport.hasKernel) this.positionCounter.value = this.formatPosition(position);

    replaceChildren(
      this.legend,
      ...renderLegend(modelPane.renderState.overlay, reference?.matching),
    );
    this.legend.hidden = !modelPane.renderState.overlay && !reference;
    const outlineRows = renderOutline(this.activePane, (item) =>
      this.selection.selectAndReveal(item),
    );
    this.replaceContent(this.outline, outlineRows);
  }

  /** Python reports changes for main graphs only. */
  private updateRenderStates(position: number): void {
    const { modelPane, mainGraph, reference } = this;
    if (modelPane.showsMainGraph) {
      const { renderState } = modelPane;
      renderState.overlay = this.overlay;
      renderState.currentOp = position <= mainGraph.view.op_count ? position - 1 : NO_ITEM;
      renderState.changes = undefined;
      if (reference) {
        const { added, changed } = reference.matching;
        renderState.changes = propagateChanges(mainGraph, { added, changed });
      }
    } else {
      modelPane.renderState.overlay = this.overlay?.projectOntoSubgraph(modelPane.graph);
      const opName = this.transport.getTrait("_frame")?.op ?? "";
      modelPane.renderState.currentOp = modelPane.graph.opsByName.get(opName) ?? NO_ITEM;
    }
    if (reference?.pane.showsMainGraph) {
      const changes = listReferenceChanges(reference.matching);
      reference.pane.renderState.changes = propagateChanges(reference.mainGraph, changes);
    }
  }

  /** Removing the focused element would move the focus out of the Explorer, so this restores it. */
  replaceContent(container: HTMLElement, children: Child[]): void {
    const hadFocus = container.contains(document.activeElement);
    replaceChildren(container, ...children);
    if (hadFocus) this.element.focus({ preventScroll: true });
  }
}
