"""`fix_shapes`: give the dynamic dimensions of a model's inputs static sizes."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphlab.errors import GraphlabError, format_name_suggestion, format_names
from graphlab.execution.inputs import bind_inputs
from graphlab.execution.loading import resolve_feeds
from graphlab.model import Model, TensorType
from graphlab.model.types import Shape
from graphlab.rewriting.driver import RewriteDriver
from graphlab.rewriting.empty_dimensions import find_zero_size_problem
from graphlab.rewriting.pass_types import FunctionalPass, Pass, Step

type RequestedSizes = Mapping[str, int | Sequence[int]]
"""A size by the name of a dimension, or a shape by the name of an input."""


def fix_shapes(sizes: RequestedSizes | None = None, /, **more: int | Sequence[int]) -> Pass:
    """Fix dimensions, as in `batch=1`, or the shapes of inputs, as in `x=(1, 3, 48, 320)`.

    Without arguments, all inputs get the shapes of the model's example inputs, or else the default
    shapes.

    Args:
        sizes: The same as `more`, for names that are not Python identifiers.
        **more: A size for a dynamic dimension, or a shape for an input.

    Returns:
        A pass that raises GraphlabError if a name is unknown or a size does not fit. A size of 0
        is refused if the model then cannot run or has an empty output; an empty KV cache is valid.
    """
    requested_sizes = {**(sizes or {}), **more}

    def fix_shapes(model: Model) -> tuple[Model, list[Step]]:
        """Dynamic dimensions of the inputs get fixed sizes.

        "simplify" can then fold the arithmetic on shapes.
        """
        sizes = requested_sizes or _get_example_shapes(model)
        dims = _resolve_dims(model, sizes)
        if not dims:
            return model, []
        result = _declare_input_shapes(model, sizes, dims)
        if 0 in dims.values():
            _require_usable_zero_sizes(model, result, sizes, dims)
        if not _accepts_example(result):
            result = _drop_example(result)
        return result, [Step("fix_shapes", [], [], {})]

    return FunctionalPass(fix_shapes)


def _get_example_shapes(model: Model) -> RequestedSizes:
    feeds = resolve_feeds(model)
    return {name: data.shape for name, data in feeds.items() if isinstance(data, np.ndarray)}


def _resolve_dims(model: Model, sizes: RequestedSizes) -> dict[str, int]:
    """A size for each dimension that `sizes` names, or that belongs to an input that it names."""
    inputs = model.graph.inputs
    input_shapes = {str(value.name): TensorType.from_input(value).shape for value in inputs}
    dim_names: dict[str, None] = {}
    for shape in input_shapes.values():
        dim_names.update((dim, None) for dim in shape or () if isinstance(dim, str))

    dims: dict[str, int] = {}
    for name, size in sizes.items():
        if isinstance(size, Sequence):
            _require_known_name(model, "input", name, input_shapes)
            new_shape = list(size)
            declared_shape = input_shapes[name]
            if declared_shape is None:
                declared_shape = tuple(f"{name}_{axis}" for axis in range(len(new_shape)))
        else:
            _require_known_name(model, "dynamic dimension", name, dim_names)
            new_shape = [size]
            declared_shape = (name,)
        if not _is_compatible_shape(declared_shape, new_shape):
            raise GraphlabError(
                f"{model.name}: {name!r} cannot be {size!r}. "
                f"Give whole numbers for {format_names(declared_shape)}."
            )
        for dim, new_size in zip(declared_shape, new_shape, strict=True):
            if isinstance(dim, str):
                dims[dim] = int(new_size)
    return dims


def _require_known_name(
    model: Model, noun: str, name: str, known_names: Mapping[str, object]
) -> None:
    if name not in known_names:
        suggestion = format_name_suggestion(name, known_names)
        raise GraphlabError(f"{model.name} has no {noun} {name!r}. {suggestion}")


def _is_compatible_shape(declared_shape: Shape, new_shape: Sequence[object]) -> bool:
    if len(declared_shape) != len(new_shape):
        return False
    for dim, size in zip(declared_shape, new_shape, strict=True):
        if not isinstance(size, int | np.integer) or size < 0:
            return False
        if isinstance(dim, int) and dim != size:
            return False
    return True


def _declare_input_shapes(
    model: Model, sizes: RequestedSizes, dims: Mapping[str, int], keep_zeros: bool = True
) -> Model:
    """A copy of `model` with static sizes. Without `keep_zeros`, a size of 0 stays dynamic."""
    driver = RewriteDriver(model)
    for value in driver.ir.graph.inputs:
        new_shape = _compute_input_shape(value, sizes, dims)
        if new_shape is None:
            continue
        for axis, size in enumerate(new_shape):
            if not keep_zeros and size == 0:
                new_shape[axis] = None if value.shape is None else value.shape[axis]
        value.shape = ir.Shape(new_shape)
    driver.context.reset_declared_shapes()
    return model.replace_graph(driver.ir)


def _compute_input_shape(
    value: ir.Value, sizes: RequestedSizes, dims: Mapping[str, int]
) -> list[Any] | None:
    requested_shape = sizes.get(str(value.name))
    if isinstance(requested_shape, Sequence):
        return [int(size) for size in requested_shape]
    if value.shape is None:
        return None
    new_shape = []
    named_dims = TensorType.from_input(value).shape or ()
    for name, declared_dim in zip(named_dims, value.shape, strict=False):
        new_shape.append(dims.get(name, declared_dim) if isinstance(name, str) else declared_dim)
    return new_shape


def _require_usable_zero_sizes(
    model: Model, result: Model, sizes: RequestedSizes, dims: Mapping[str, int]
) -> None:
    dynamic_model = _declare_input_shapes(model, sizes, dims, keep_zeros=False)
    problem = find_zero_size_problem(_drop_example(result), _drop_example(dynamic_model))
    if problem is not None:
        names = format_names(name for name, size in dims.items() if size == 0)
        raise GraphlabError(
            f"{model.name}: dimension {names} cannot be 0, because {problem}. "
            "Give a size of at least 1, or leave the dimension out to keep it dynamic."
        )


def _accepts_example(model: Model) -> bool:
    try:
        if model.example_inputs:
            bind_inputs(model, model.example_inputs)
    except GraphlabError:
        return False
    return True


def _drop_example(model: Model) -> Model:
    return dataclasses.replace(model, example_inputs=None, measure_types=None)
