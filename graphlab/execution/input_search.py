"""Search for generated inputs on which a model runs, if the default sizes violate a constraint."""

import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np

from graphlab.errors import FailureCause, GraphlabError, get_failure_cause
from graphlab.execution.dimensions import DEFAULT_LENGTH, resolve_dims
from graphlab.execution.input_generation import generate_inputs
from graphlab.execution.input_roles import InputRole, infer_roles
from graphlab.execution.inputs import MAX_LISTED_INPUTS, Feeds, bind_inputs
from graphlab.model import Model, TensorType
from graphlab.model.graph import get_stored_tensor

# Each attempt is a run of the model, so these bound the time of a search that fails.
MAX_ATTEMPTS = 24
MAX_ELEMENT_COUNT = 2**23
MAX_CONSTANT_SIZE = 4096
_MAX_CONSTANT_SIZE_COUNT = 4
_MAX_DOUBLED_DIMS = 3
_MAX_SEPARATELY_SIZED_DIMS = 2

_MOST_COMMON_SIZES = (64, 128, 8)
_OTHER_COMMON_SIZES = (32, 256, 4, 48, 320, 512, 840, 16000)
"""840 is a multiple of every number up to 8."""
_SIZE_CONSTRAINING_FUNCTIONS = {"reshape", "split", "expand", "concat"}
_MAX_RANK = 8
"""A longer integer constant is not a shape."""


def run_on_generated_inputs[T](model: Model, run: Callable[[Feeds], T]) -> tuple[Feeds, T]:
    """The first generated inputs on which `run` raises no GraphlabError, and its result."""
    default_feeds = bind_inputs(model, generate_inputs(model))
    try:
        return default_feeds, run(default_feeds)
    except GraphlabError as error:
        first_error = error
    if get_failure_cause(first_error) is not FailureCause.INPUTS:
        raise first_error
    for feeds in itertools.islice(propose_inputs(model, default_feeds), MAX_ATTEMPTS):
        try:
            return feeds, run(feeds)
        except GraphlabError:
            continue
    raise GraphlabError(f"{first_error} {describe_generated_inputs(model, default_feeds)}")


def propose_inputs(model: Model, default_feeds: Feeds) -> Iterator[Feeds]:
    zeroed_integers = {}
    for name, role in infer_roles(model, default_feeds).items():
        if role in (InputRole.INTEGERS, InputRole.TOKENS):
            zeroed_integers[name] = np.zeros_like(default_feeds[name])
    if zeroed_integers:  # they may be indices into an axis whose size is unknown
        yield default_feeds | zeroed_integers
    input_types = [TensorType.from_input(value) for value in model.graph.inputs]
    for dims in _propose_dims(model):
        if any(_count_elements(input_type, dims) > MAX_ELEMENT_COUNT for input_type in input_types):
            continue
        try:
            feeds = bind_inputs(model, generate_inputs(model, dims))
        except GraphlabError:  # the sizes violate a guard
            continue
        yield feeds


def describe_generated_inputs(model: Model, feeds: Feeds) -> str:
    names = list(feeds)[:MAX_LISTED_INPUTS]
    types = "; ".join(f"{name!r}: {TensorType.from_data(feeds[name])}" for name in names)
    placeholders = ", ".join(f"{name!r}: array" for name in names)
    remedy = f"Pass real ones with inputs={{{placeholders}}}"
    if sizes := resolve_dims(model):
        remedy += f", or other sizes than dims={sizes}"
    return f"The inputs were generated ({types}), and no others that were tried run. {remedy}."


def _propose_dims(model: Model) -> Iterator[dict[str, int]]:
    default_sizes = resolve_dims(model)
    independent_names = [name for name in default_sizes if not set(name) & set("+*/")]
    long_names = [name for name in independent_names if default_sizes[name] > 1]
    unit_names = [name for name in independent_names if default_sizes[name] == 1]
    if not long_names and not unit_names:
        return
    if unit_names:
        yield dict.fromkeys(unit_names, 2)
    constant_sizes = _find_constant_sizes(model)
    multiples = [size * math.ceil(DEFAULT_LENGTH / size) for size in constant_sizes]
    sizes = [*_MOST_COMMON_SIZES, *constant_sizes, *multiples, *_OTHER_COMMON_SIZES]
    for size in dict.fromkeys(sizes):
        yield dict.fromkeys(long_names or unit_names, size)
        if len(long_names) > 2 and size == _MOST_COMMON_SIZES[0]:
            # A mask may cover both a cache and the new tokens.
            for name in long_names[:_MAX_DOUBLED_DIMS]:
                yield dict.fromkeys(long_names, size) | {name: 2 * size}
        if size not in constant_sizes:
            continue
        if len(long_names) > 1:
            for name in long_names[:_MAX_SEPARATELY_SIZED_DIMS]:
                yield {name: size}
        if long_names and unit_names:
            yield dict.fromkeys(unit_names, size)


def _find_constant_sizes(model: Model) -> list[int]:
    """The first sizes in reshape targets and the like, which may have to divide an input's size."""
    sizes: list[int] = []
    for node in model.graph:
        if model.dialect.get_traits(node).function not in _SIZE_CONSTRAINING_FUNCTIONS:
            continue
        for value in filter(None, node.inputs[1:]):
            tensor = get_stored_tensor(value)
            if tensor is not None and tensor.dtype.is_integer() and tensor.size <= _MAX_RANK:
                sizes += tensor.numpy().ravel().tolist()
    plausible_sizes = [size for size in dict.fromkeys(sizes) if 1 < size <= MAX_CONSTANT_SIZE]
    return plausible_sizes[:_MAX_CONSTANT_SIZE_COUNT]


def _count_elements(tensor_type: TensorType, dims: dict[str, int]) -> int:
    shape = tensor_type.shape or ()
    return math.prod(dims.get(dim, 1) if isinstance(dim, str) else dim for dim in shape)
