/** Keeps the shapes on the graph as exact as the kernel knows them. */
import type { Graph } from "../graph/graph.ts";
import { coalesceCalls } from "../utils/scheduling.ts";
import type { Explorer } from "./explorer.ts";

/** A series of steps is not delayed by a request for shapes after each one. */
const MEASUREMENT_DELAY_MS = 250;
const STATIC_SHAPE = /^([\d×]+|scalar)$/;

export class LabelSync {
  private readonly explorer: Explorer;

  constructor(explorer: Explorer) {
    this.explorer = explorer;
  }

  observeTraits(): void {
    const { transport } = this.explorer;
    transport.observeTrait("_graph_labels", () => this.applyInferredLabels());
    // Stepping, profiling and comparing all run the model.
    transport.observeTrait("_revision", this.updateMeasuredShapes);
    transport.observeTrait("_overlay_data", this.updateMeasuredShapes);
  }

  /** A large model is drawn before its shapes are inferred. Call this once it is drawn. */
  async applyInferredLabels(): Promise<void> {
    const { transport, modelPane, searchBox, sidebar, statusBar } = this.explorer;
    const labels = transport.getTrait("_graph_labels");
    // The kernel sends them unasked only after it has displayed the widget by itself.
    if (labels === null) {
      transport.sendRequest("send_labels").catch((error) => statusBar.showError(error));
      return;
    }
    // Traits arrive one at a time, so the labels may still be those of the previous model.
    const matchesGraph = labels[0]?.tensor_shape.length === modelPane.views[0].tensor_name.length;
    if (matchesGraph) {
      await modelPane.replaceLabels(labels);
      searchBox.refreshResults();
      // The lists of passes and targets arrive with the labels.
      sidebar.refreshTabIfActive("Passes");
      sidebar.refreshTabIfActive("Doctor");
    }
    this.updateMeasuredShapes();
  }

  private readonly updateMeasuredShapes = coalesceCalls(
    async () => {
      const { transport, mainGraph, modelPane } = this.explorer;
      if (!hasDynamicShape(mainGraph)) return;
      const request = transport.sendRequest<Record<number, string>>("get_measured_shapes");
      // The panel that ran the model reports its errors, and a snapshot may have no such shapes.
      [mainGraph.measuredShapes] = await request.catch(() => [{}]);
      modelPane.refreshDisplay();
    },
    () => new Promise((resolve) => setTimeout(resolve, MEASUREMENT_DELAY_MS)),
  );
}

function hasDynamicShape(graph: Graph): boolean {
  return graph.view.tensor_shape.some((shape) => !STATIC_SHAPE.test(shape));
}
