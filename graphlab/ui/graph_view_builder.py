"""Build the `GraphView` of each graph in a model."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import onnx_ir as ir

from graphlab.model import Model
from graphlab.model.graph import get_attributes, pause_gc
from graphlab.model.traits import Category
from graphlab.model.views import get_nested_graphs
from graphlab.ui.folding import Folding, IndexedGraph, fold_ops
from graphlab.ui.graph_view import NO_PARENT, GraphView, ItemType, ViewLabels
from graphlab.ui.grouping import Grouper
from graphlab.ui.groups import Group, GroupMember
from graphlab.ui.labels import TensorLabels, join_dims

MAX_UNGROUPED_OPS = 12
"""A graph of this size is legible without groups."""
_MAX_FLAT_OPS = 300
"""A larger graph gets groups even if none were asked for, as its layout would take too long."""
_MAX_CAPTION_CONSTANTS = 3
_WINDOW_CATEGORIES = (Category.CONVOLUTION, Category.POOLING)


def build_graph_views(
    model: Model, show_values: bool = True, flat: bool = False
) -> list[GraphView]:
    """The view of the main graph, followed by that of each subgraph and function.

    Args:
        model: The model to draw.
        show_values: If False, even scalar weights and quantisation scales are left out.
        flat: Whether to draw every op, without folding or groups.
    """
    model_view = ModelView(model, show_values, flat)
    model_view.infer_labels()
    return model_view.views


class ModelView:
    """The views of one model. It takes the arguments of `build_graph_views`.

    Shape inference takes longer than everything else, so the views can be drawn without it. Until
    `infer_labels` is called, they have no shapes, and only the outermost ops have captions.
    """

    def __init__(self, model: Model, show_values: bool = True, flat: bool = False) -> None:
        self._model = model
        self._show_values = show_values
        self._builders: list[_GraphViewBuilder] = []
        self._inferred_labels: list[ViewLabels] = []
        self._inference_lock = threading.Lock()
        with pause_gc():
            self._build_views(flat)
        self.views = [builder.view for builder in self._builders]

    def _build_views(self, flat: bool) -> None:
        model = self._model
        labels = TensorLabels(model, self._show_values, infer_types=False)
        titled_graphs = [(model.name, model.graph)]
        view_indices = {model.graph: 0}
        for title, graph in titled_graphs:  # the list grows as subgraphs are found
            is_flat = flat and len(graph) <= _MAX_FLAT_OPS
            ops = IndexedGraph(model, graph)
            builder = _GraphViewBuilder(ops, title, is_flat)
            builder.add_initial_labels(labels)
            self._builders.append(builder)
            for op, node in enumerate(ops.nodes):
                if not node.attributes.data and not model.ir.functions:
                    continue
                for subgraph_title, subgraph in get_nested_graphs(model, node).items():
                    if subgraph not in view_indices:
                        view_indices[subgraph] = len(titled_graphs)
                        titled_graphs.append((subgraph_title, subgraph))
                    builder.view.subgraphs.setdefault(op, []).append(view_indices[subgraph])

    def infer_labels(self) -> list[ViewLabels]:
        """Complete the labels of `views` in place, and return them."""
        with self._inference_lock, pause_gc():
            if not self._inferred_labels:
                labels = TensorLabels(self._model, self._show_values)
                self._inferred_labels = [builder.build_labels(labels) for builder in self._builders]
                for view, view_labels in zip(self.views, self._inferred_labels, strict=True):
                    vars(view).update(vars(view_labels))
        return self._inferred_labels

    @property
    def has_inferred_labels(self) -> bool:
        return bool(self._inferred_labels)

    def format_measured_shapes(
        self, get_shape: Callable[[ir.Value], Sequence[int | str] | None]
    ) -> dict[int, str]:
        """For each tensor of the main view that has a dynamic shape, its real dimensions."""
        builder = self._builders[0]
        measured_labels = {}
        for value, tensor in builder.tensor_indices.items():
            inferred_type = self._model.types[value]
            if inferred_type.size is not None or "<" in str(inferred_type.dtype):  # a container
                continue
            shape = get_shape(value)
            if shape is not None and all(isinstance(dim, int) for dim in shape):
                measured_labels[tensor] = join_dims(shape)
        return measured_labels


class _GraphViewBuilder:
    def __init__(self, ops: IndexedGraph, title: str, flat: bool) -> None:
        self._ops = ops
        self._model = ops.model
        self._folding = Folding() if flat else fold_ops(ops)
        self.view = GraphView(title, len(ops.nodes))
        self.tensor_indices: dict[ir.Value, int] = {}
        self._values_by_item: dict[int, ir.Value] = {}
        """The tensor of each input and output."""
        self._weight_consumers: dict[ir.Value, int] = {}

        self._add_ops()
        self._add_edges()
        self._add_weights()
        if not flat:
            self._add_groups()
        self._add_shape_groups()
        self._add_root()

    # Ops and tensors

    def _add_ops(self) -> None:
        view = self.view
        nodes = self._ops.nodes
        view.item_type = [ItemType.OP] * len(nodes)
        view.name = [str(node.name) for node in nodes]
        view.label = [node.op_type for node in nodes]
        view.parent = [NO_PARENT] * len(nodes)
        view.category = [traits.category for traits in self._ops.traits]
        for op, owner in self._folding.folded_op_owners.items():
            view.item_type[op] = ItemType.FOLDED
            view.parent[op] = self._folding.resolve_owner(owner)
        for value, op in self._ops.producer_indices.items():
            if value.name:  # an omitted optional output has no name
                self._add_tensor(value, op)

    def _add_tensor(self, value: ir.Value, item: int) -> None:
        self.tensor_indices[value] = len(self.view.tensor_name)
        self.view.tensor_name.append(value.name or "")
        self.view.tensor_item.append(item)

    def _add_weights(self) -> None:
        for value, op in self._weight_consumers.items():
            if value not in self.tensor_indices:  # a weight may also be a graph output
                self._add_tensor(value, op)
                self.view.weight_count += 1

    def _is_constant(self, value: ir.Value) -> bool:
        """Whether `value` is shown in its consumers' captions, and not as an edge."""
        producer = self._ops.producer_indices.get(value)
        if producer is None:
            return value.const_value is not None and value.producer() is None
        folding = self._folding
        return producer in folding.folded_op_owners and value not in folding.quantized_edges

    # Edges, inputs and outputs

    def _add_edges(self) -> None:
        ops = self._ops
        for value in ops.graph.inputs:
            if not self._is_constant(value):
                self._add_tensor(value, self._add_tensor_item(ItemType.INPUT, value))
        for op, input_values in enumerate(ops.input_values):
            is_drawn = op not in self._folding.folded_op_owners
            for value in dict.fromkeys(input_values):
                if not self._is_constant(value):
                    if is_drawn:
                        self._add_edge(value, op)
                elif value not in ops.producer_indices:
                    self._weight_consumers.setdefault(value, op)
        for value in ops.graph.outputs:
            self._add_edge(value, self._add_tensor_item(ItemType.OUTPUT, value))

    def _add_tensor_item(self, item_type: ItemType, value: ir.Value) -> int:
        item = self.view.add_item(item_type, str(value.name), str(value.name))
        self._values_by_item[item] = value
        return item

    def _add_edge(self, value: ir.Value, target: int) -> None:
        view = self.view
        source_value, shown_value = self._folding.quantized_edges.get(value, (value, value))
        if source_value not in self.tensor_indices:  # such as a tensor of an enclosing graph
            self._add_tensor(source_value, self._add_tensor_item(ItemType.INPUT, source_value))
        view.source.append(view.tensor_item[self.tensor_indices[source_value]])
        view.target.append(target)
        view.tensor.append(self.tensor_indices[shown_value])

    # Groups

    def _add_groups(self) -> None:
        ops = self._ops
        hidden_ops = self._folding.folded_op_owners.keys() | self._folding.shape_op_owners.keys()
        drawn_ops = [op for op in range(len(ops.nodes)) if op not in hidden_ops]
        if len(drawn_ops) <= MAX_UNGROUPED_OPS:
            return
        grouper = Grouper(
            op_types=self.view.label,
            traits=ops.traits,
            scopes=self._find_scope_paths(drawn_ops),
            producer_indices=self._find_data_producers(hidden_ops),
            resampling_ops=set(filter(self._changes_resolution, drawn_ops)),
        )
        for member in _unwrap_single_group(grouper.group_ops(drawn_ops)):
            self._add_group_member(member)

    def _find_scope_paths(self, drawn_ops: list[int]) -> list[tuple[str, ...]]:
        paths: list[tuple[str, ...]] = [()] * self.view.op_count
        get_scope = self._model.format.get_scope
        nodes = self._ops.nodes
        for op in drawn_ops:
            if scope := get_scope(nodes[op]):
                paths[op] = tuple(scope.split("/"))
        return paths

    def _find_data_producers(self, hidden_ops: set[int]) -> list[list[int]]:
        view = self.view
        producers: list[list[int]] = [[] for _ in range(view.op_count)]
        for source, target in zip(view.source, view.target, strict=True):
            if target >= view.op_count or source in hidden_ops:
                continue
            if source >= view.op_count:
                producers[target].append(-source)
            elif source < target:  # an invalid graph may be unsorted
                producers[target].append(source)
        return producers

    def _changes_resolution(self, op: int) -> bool:
        category = self._ops.traits[op].category
        if category not in _WINDOW_CATEGORIES:
            return category is Category.RESAMPLING
        for name, value in get_attributes(self._ops.nodes[op]).items():
            strides = value if isinstance(value, list) else [value]
            if name.startswith("stride") and any(stride not in (0, 1) for stride in strides):
                return True
        return False

    def _add_group_member(self, member: GroupMember) -> int:
        """Add a group after its descendants, and return its item. An op has one already."""
        if isinstance(member, int):
            return member
        child_items = [self._add_group_member(child) for child in member.children]
        item_type = ItemType.REPEAT_GROUP if member.category == "repeat" else ItemType.GROUP
        group_item = self.view.add_item(item_type, "", member.label)
        for child_item in child_items:
            self.view.parent[child_item] = group_item
        return group_item

    def _add_shape_groups(self) -> None:
        """The shape arithmetic of each op becomes a group beside that op."""
        view = self.view
        ops_by_owner = defaultdict(list)
        for op, owner in self._folding.shape_op_owners.items():
            ops_by_owner[owner].append(op)
        for owner, shape_ops in ops_by_owner.items():
            group_item = view.add_item(ItemType.SHAPE_GROUP, "", f"shape ×{len(shape_ops)}")
            for op in shape_ops:
                view.parent[op] = group_item
            view.parent[group_item] = view.parent[self._folding.resolve_owner(owner)]

    def _add_root(self) -> None:
        view = self.view
        root = view.add_item(ItemType.GROUP, "", view.title)
        for item in range(root):
            if view.parent[item] == NO_PARENT:
                view.parent[item] = root

    # Labels

    def add_initial_labels(self, labels: TensorLabels) -> None:
        """Add captions to the ops of the root and of its groups, which the first paint may show."""
        view = self.view
        root = view.root
        outer_groups = {root} | {item for item, parent in enumerate(view.parent) if parent == root}
        outer_ops = [op for op in range(view.op_count) if view.parent[op] in outer_groups]
        view.caption = self._format_captions(outer_ops, labels)
        view.tensor_shape = [""] * len(view.tensor_name)

    def build_labels(self, labels: TensorLabels) -> ViewLabels:
        view_labels = ViewLabels()
        view_labels.tensor_shape = list(map(labels.format_shape, self.tensor_indices))
        view_labels.caption = self._format_captions(range(self.view.op_count), labels)
        edge_tensors = set(self.view.tensor)
        for value in filter(labels.is_quantized, self.tensor_indices):
            tensor = self.tensor_indices[value]
            if tensor in edge_tensors and (text := labels.format_quantization(value)):
                view_labels.tensor_quantization[tensor] = text
        for shape in dict.fromkeys(view_labels.tensor_shape):
            view_labels.dim_definitions |= labels.find_dim_definitions(shape)
        return view_labels

    def _format_captions(self, ops: Iterable[int], labels: TensorLabels) -> list[str]:
        captions = [""] * len(self.view.item_type)
        for op in ops:
            if op not in self._folding.folded_op_owners:
                captions[op] = self._format_op_caption(op, labels)
        for item, value in self._values_by_item.items():
            captions[item] = labels.format_dtype(value)
        return captions

    def _format_op_caption(self, op: int, labels: TensorLabels) -> str:
        """The format's caption, followed by the op's first few constant inputs."""
        node = self._ops.nodes[op]
        constants = [value for value in self._ops.input_values[op] if self._is_constant(value)]
        if self._ops.traits[op].is_quantized and node.op_type.startswith("Q"):
            # Its other constants are scales and zero points, which its edges show.
            constants = [value for value in constants if labels.is_quantized(value)]
        parts = [labels.format_weight(value) for value in constants[:_MAX_CAPTION_CONSTANTS]]
        if format_caption := self._model.format.get_caption(node):
            parts.insert(0, format_caption)
        return "  ".join(parts)


def _unwrap_single_group(members: list[GroupMember]) -> list[GroupMember]:
    """A group that holds the entire graph duplicates the root, unless its label explains it."""
    while len(members) == 1 and isinstance(members[0], Group):
        if members[0].category in ("repeat", "pattern"):
            break
        members = members[0].children
    return members
