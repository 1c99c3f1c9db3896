"""The `Model` that users hold."""

import annotationlib
import dataclasses
import inspect
import os
import pickle
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import onnx_ir

from graphlab.display import abbreviate_number, format_count, render_html_summary
from graphlab.errors import GraphlabError, format_name_suggestion, format_names
from graphlab.model import copying, costs, views
from graphlab.model.black_box import RUNNER_OPTION, BlackBoxRuntime, Runner, create_runner
from graphlab.model.dialect import Dialect
from graphlab.model.format import Format
from graphlab.model.graph import get_output_values, pause_gc, walk_nodes
from graphlab.model.preprocessing import PreparedFeeds, Preprocessor
from graphlab.model.quantization_params import QuantizationTable
from graphlab.model.runtime import RUNTIMES, OpRuntime, Runtime
from graphlab.model.types import TensorType
from graphlab.system.paths import expand_path

if TYPE_CHECKING:
    import networkx as nx
    import pandas as pd

Types = dict[onnx_ir.Value, TensorType]


class ValidationError(NamedTuple):
    """A defect of a file that leaves its graph viewable."""

    message: str
    op_name: str = ""
    """Empty if the defect belongs to no single op."""


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A network of any format. It is immutable: `on` and `gl.rewrite` return new models."""

    ir: onnx_ir.Model
    format: Format
    name: str
    example_inputs: Mapping[str, Any] | None = None
    """The inputs that the model was loaded with, which calls without inputs use."""
    measure_types: Callable[[Model], Types] | None = None
    """Runs `example_inputs` to measure the shapes that depend on data."""
    runtime_name: str | None = None
    runtime_options: Mapping[str, Any] = field(default_factory=dict)
    cache: dict[str, Any] = field(default_factory=dict)
    """The runtime and its kernels, shared by copies that differ only in `example_inputs`."""
    validation_errors: tuple[ValidationError, ...] = ()
    """Why the model can be viewed but not run."""
    notes: tuple[str, ...] = ()
    """What users should know about how the model was read."""
    enforces_guards: bool = True
    """Whether inputs must satisfy the format's guards on their sizes, beyond the declared types."""
    preprocessor: Preprocessor | None = None
    """The tokenizer or processor that is shipped with the model."""
    source_notes: tuple[str, ...] = ()
    """Which file of a directory, or which dtype of a checkpoint, was chosen."""

    @property
    def graph(self) -> onnx_ir.Graph:
        return self.ir.graph

    @property
    def dialect(self) -> Dialect:
        return self.format.dialect

    @property
    def inputs(self) -> dict[str, TensorType]:
        """The type of each input that must be fed, by name."""
        required_inputs = [value for value in self.graph.inputs if value.const_value is None]
        return {str(value.name): self.types[value] for value in required_inputs}

    @property
    def outputs(self) -> dict[str, TensorType]:
        """The type of each output, by name."""
        return {str(value.name): self.types[value] for value in self.graph.outputs}

    @property
    def input_notes(self) -> list[str]:
        """How `example_inputs` were prepared from text, images or audio, and what was assumed."""
        feeds = self.example_inputs
        return list(feeds.notes) if isinstance(feeds, PreparedFeeds) else []

    @property
    def input_tokens(self) -> list[list[str]]:
        """For each text in `example_inputs`, the text of each token."""
        feeds = self.example_inputs
        return list(feeds.tokens) if isinstance(feeds, PreparedFeeds) else []

    @cached_property
    def types(self) -> Types:
        """The type of every value, including those in subgraphs."""
        with pause_gc():
            types = self.format.infer_types(self)
        if self.measure_types and _has_unknown_sizes(self.graph, types):
            types.update(self.measure_types(self))
        return types

    @cached_property
    def quantization_table(self) -> QuantizationTable:
        return self.format.build_quantization_table(self)

    @cached_property
    def parameters(self) -> int:
        """The number of weight elements. A weight that several ops read counts once."""
        return sum(self.parameter_counts.values())

    @cached_property
    def parameter_counts(self) -> dict[onnx_ir.Node, int]:
        """The parameters of each op of the main graph. A shared weight goes to its first reader."""
        return costs.count_parameters(self)

    @cached_property
    def nodes(self) -> dict[str, onnx_ir.Node]:
        """Every op by name, including those in subgraphs and functions."""
        nodes: dict[str, onnx_ir.Node] = {}
        for graph in (self.graph, *self.ir.functions.values()):
            nodes.update((str(node.name), node) for node in walk_nodes(graph))
        return nodes

    @cached_property
    def values(self) -> dict[str, onnx_ir.Value]:
        """The main graph's tensors by name."""
        values = [*self.graph.inputs, *self.graph.initializers.values()]
        for node in self.graph:
            values += get_output_values(node)
        return {str(value.name): value for value in values}

    @property
    def ops(self) -> "pd.DataFrame":
        """A row per op, in execution order."""
        return views.build_ops_table(self)

    @property
    def tensors(self) -> "pd.DataFrame":
        """A row per input, weight and computed tensor."""
        return views.build_tensors_table(self)

    @property
    def runtime(self) -> Runtime:
        if "runtime" not in self.cache:
            self.cache["runtime"] = self._create_runtime()
        return self.cache["runtime"]

    @property
    def op_runtime(self) -> OpRuntime:
        """The runtime, for work that goes op by op. Raises GraphlabError if it cannot."""
        runtime = self.runtime
        if not isinstance(runtime, OpRuntime):
            raise GraphlabError(
                f"{self.name} is on {runtime.name!r}, which runs only full graphs, so its ops "
                "cannot be run one at a time. Use gl.run, or choose another runtime with model.on."
            )
        return runtime

    def get_declared_types(self) -> Types:
        """The types that the file declares, with those of `example_inputs` for the inputs."""
        values: list[onnx_ir.Value] = []
        for graph in (self.graph, *self.graph.subgraphs()):
            values += [*graph.inputs, *graph.initializers.values()]
        for node in walk_nodes(self.graph):
            values += node.outputs
        types = {value: TensorType.from_value(value) for value in values}
        for value in self.graph.inputs:
            data = (self.example_inputs or {}).get(str(value.name))
            if data is None:
                types[value] = TensorType.from_input(value)
            else:
                types[value] = TensorType.from_data(data)
        return types

    def get_node(self, name: str) -> onnx_ir.Node:
        """The op called `name`. Raises GraphlabError if there is none."""
        if name not in self.nodes:
            suggestion = format_name_suggestion(name, self.nodes)
            raise GraphlabError(f"{self.name} has no op {name!r}. {suggestion}")
        return self.nodes[name]

    def get_value(self, name: str) -> onnx_ir.Value:
        """The tensor called `name`, or else the first output of the op called `name`."""
        if name in self.values:
            return self.values[name]
        node = self.nodes.get(name)
        if node is not None and node.graph is self.graph and get_output_values(node):
            return get_output_values(node)[0]
        suggestion = format_name_suggestion(name, self.values)
        raise GraphlabError(f"{self.name} has no tensor {name!r}. {suggestion}")

    def to_networkx(self, op: str | None = None, body: str | None = None) -> "nx.MultiDiGraph[str]":
        """Build a graph with a node per op and an edge per use of a tensor.

        Args:
            op: An If, a Loop or a function call, whose subgraph is returned instead.
            body: The name of that subgraph, if `op` has several.

        Returns:
            A new graph, which the caller may change.

        Raises:
            GraphlabError: There is no such op or subgraph.
        """
        graph = self.graph if op is None else self._get_nested_graph(op, body)
        with pause_gc():
            return views.to_networkx(self, graph)

    def on(self, runtime: str | Callable[..., object] | Runner, **options: Any) -> Model:
        """Select a runtime, as in `on("onnxruntime", optimization="all")`.

        Args:
            runtime: The name of a runtime for this model's format. Or a function
                `run_model(path, inputs)`, which runs a saved model and returns a dict of arrays.
            **options: That runtime's options. A function has `timeout_seconds` and `precision`.

        Returns:
            A model that shares this one's graph.

        Raises:
            GraphlabError: The runtime or an option is unknown or not available.
        """
        if not isinstance(runtime, str):
            runner = create_runner(runtime)
            options[RUNNER_OPTION] = runner
            runtime = runner.label
        model = dataclasses.replace(self, runtime_name=runtime, runtime_options=options, cache={})
        model.cache["runtime"] = model._create_runtime()
        return model

    def replace_graph(self, ir: onnx_ir.Model) -> Model:
        """A model of the graph `ir`, with this model's name, example inputs and runtime options."""
        return dataclasses.replace(self, ir=ir, cache={})

    def extract(
        self,
        ops: Iterable[str],
        outputs: Iterable[str] | None = None,
        like: Mapping[str, Any] | None = None,
    ) -> Model:
        """Copy some ops of the main graph to a model of their own.

        Args:
            ops: The names of the ops.
            outputs: The tensors to return. By default, those that no chosen op alone consumes.
            like: Example arrays by tensor name, which fix the types of the inputs and outputs.

        Returns:
            A model whose inputs are the computed tensors that `ops` read from other ops.

        Raises:
            GraphlabError: A name is unknown, or an op is inside a subgraph.
        """
        self.require_valid()
        selected_nodes = {self.get_node(name) for name in ops}
        nodes = [node for node in self.graph if node in selected_nodes]
        if not nodes or len(nodes) != len(selected_nodes):
            raise GraphlabError(
                f"{self.name}: choose one or more ops of the main graph, "
                "and none from inside a body."
            )
        types = dict(self.types)
        for name, data in (like or {}).items():
            types[self.get_value(name)] = TensorType.from_data(data)
        output_values = [self.get_value(name) for name in outputs] if outputs else None
        extracted = copying.extract_nodes(self.ir, nodes, output_values, types)
        self.format.finalize_extracted_model(extracted, self)
        return dataclasses.replace(
            self, ir=extracted, example_inputs=None, measure_types=None, cache={}
        )

    def get_warnings(self) -> list[str]:
        """The notes, and the messages of the validation errors."""
        messages = [error.message for error in self.validation_errors]
        return [*self.source_notes, *self.notes, *messages]

    def require_valid(self) -> None:
        """Raise GraphlabError if the model has `validation_errors`."""
        if self.validation_errors:
            raise GraphlabError(
                f"{self.name} is invalid and can only be viewed. "
                f"{self.validation_errors[0].message} "
                "Export it again."
            )

    def save(self, path: str | os.PathLike[str], **options: Any) -> None:
        """Write the model. An existing file is replaced atomically.

        Args:
            path: The file to write, whose suffix must suit the model's format.
            **options: The format's options, such as `fp16` for ncnn.

        Raises:
            GraphlabError: The suffix or an option does not suit the format, or the write fails.
        """
        _check_options(f"Saving as {self.format.name}", options, self.format.save_options)
        self.format.save_model(self, expand_path(path), **options)

    def _get_nested_graph(self, op: str, body: str | None) -> onnx_ir.Graph:
        graphs = views.get_nested_graphs(self, self.get_node(op))
        if body is None and len(graphs) == 1:
            return next(iter(graphs.values()))
        if body not in graphs:
            raise GraphlabError(
                f"{self.name}: the bodies of {op!r} are {format_names(graphs)}. "
                "Name one with body=."
            )
        return graphs[body]

    def _create_runtime(self) -> Runtime:
        runtime_class = self._find_runtime_class()
        signature = inspect.signature(runtime_class, annotation_format=annotationlib.Format.STRING)
        _, *known_options = signature.parameters
        _check_options(runtime_class.name, self.runtime_options, known_options)
        return runtime_class(self.ir, **self.runtime_options)

    def _find_runtime_class(self) -> type[Runtime]:
        if isinstance(self.runtime_options.get(RUNNER_OPTION), Runner):
            return BlackBoxRuntime
        own_runtimes = self.format.get_runtimes()
        name = self.runtime_name
        if not name:
            return own_runtimes[0]
        class_by_name = {runtime.name: runtime for runtime in own_runtimes}
        if name in class_by_name:
            return class_by_name[name]
        if name in RUNTIMES and self.format.key in RUNTIMES.load(name).format_keys:
            return RUNTIMES.load(name)
        known_names = [*class_by_name, *(other for other in RUNTIMES.names if other != name)]
        raise GraphlabError(
            f"{self.name} ({self.format.name}) does not run on {name!r}. "
            f"{format_name_suggestion(name, known_names)}"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the weights too, since a worker process may not see the file."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        fields.update(ir=copying.serialize_model(self.ir), cache={})
        return _unpickle_model, (fields,)

    def __repr__(self) -> str:
        op_count = format_count(len(self.graph), "op")
        parameter_count = f"{abbreviate_number(self.parameters)} parameters"
        title = " · ".join([self.name, self.format.name, op_count, parameter_count])
        return "\n".join([title, *self.get_warnings(), *self.input_notes])

    def _repr_html_(self) -> str:
        title, *lines = repr(self).splitlines()
        lines += [f"input {name}: {tensor_type}" for name, tensor_type in self.inputs.items()]
        lines += [f"output {name}: {tensor_type}" for name, tensor_type in self.outputs.items()]
        op_counts = Counter(node.op_type for node in self.graph).most_common()
        lines.append(", ".join(f"{count} {op_type}" for op_type, count in op_counts))
        return render_html_summary(title, lines)


def _has_unknown_sizes(graph: onnx_ir.Graph, types: Types) -> bool:
    for node in graph:
        if any(types[value].size is None for value in get_output_values(node)):
            return True
    return False


def _check_options(subject: str, options: Iterable[str], known_options: list[str]) -> None:
    for option in options:
        if option not in known_options:
            suggestion = format_name_suggestion(option, known_options)
            raise GraphlabError(f"{subject} has no option {option!r}. {suggestion}")


def _unpickle_model(fields: dict[str, Any]) -> Model:
    return Model(**fields | {"ir": pickle.loads(fields["ir"])})
