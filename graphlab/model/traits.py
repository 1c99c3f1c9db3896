"""What analyses know about an op, whichever dialect it belongs to."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, StrEnum, auto

from graphlab.model.flops import FlopFormula, count_elementwise_flops


class Category(StrEnum):
    """A family of canonical functions."""

    CONVOLUTION = auto()
    MATRIX_PRODUCT = auto()
    ATTENTION = auto()
    RECURRENT = auto()
    NORMALIZATION = auto()
    ACTIVATION = auto()
    POOLING = auto()
    REDUCTION = auto()
    RESAMPLING = auto()
    ELEMENTWISE = auto()
    COMPARISON = auto()
    SELECTION = auto()
    """Chooses elements by a condition or by their order."""
    VIEW = auto()
    """Keeps all elements in their order, and at most changes the shape."""
    COPY = auto()
    """Rearranges, repeats or converts elements, with no arithmetic."""
    LOOKUP = auto()
    """Reads a part of a tensor."""
    SHAPE = auto()
    """Depends on the shape of its input, and not on the values."""
    CONSTANT = auto()
    RANDOM = auto()
    QUANTIZATION = auto()
    CONTROL_FLOW = auto()
    OTHER = auto()


class MemoryAccess(Enum):
    """Which bytes an op reads and writes."""

    NONE = auto()
    """The output shares the memory of an input, or is known before the run."""
    PARTIAL = auto()
    """It reads only the elements that it writes."""
    FULL = auto()


@dataclass(frozen=True, slots=True)
class OpTraits:
    """The properties of an op. Each input index refers to `node.inputs`."""

    function: str
    """The canonical name, such as "softmax" for `Softmax`, `aten._softmax` and `nn.Softmax`."""
    category: Category = Category.OTHER
    fused_functions: tuple[str, ...] = ()
    """Elementwise functions that the op then applies to its output, such as an activation."""

    flop_formula: FlopFormula = count_elementwise_flops
    """The FLOPs of `function` alone, without `fused_functions`."""
    memory_access: MemoryAccess = MemoryAccess.FULL

    weight_inputs: Sequence[int] = ()
    """The inputs for a layer's filters, matrices or table. Test it with `in`: it may be open."""
    setting_inputs: Sequence[int] = ()
    """The inputs for shapes, axes, indices, masks, bounds and scales. It may be open too."""
    shape_input: int | None = None
    """The setting input that holds the sizes of the output."""

    is_in_place: bool = False
    """It overwrites its first input."""
    may_be_random: bool = False
    """It draws random numbers, at least in training mode. `Dialect.is_random` decides per node."""
    is_quantized: bool = False
    """It computes on quantised integers, or converts to or from them."""
    is_dynamically_quantized: bool = False
    """It quantises its input internally, with a scale that no tensor shows."""
    has_internal_scales: bool = False
    """It is quantized with scales among its own weights, which no `QuantizationTable` lists."""

    is_data_movement: bool = False
    """Each element of the first input appears once in the outputs, at most in another dtype."""
    is_fan_out: bool = False
    """Its only purpose is to give each consumer of a tensor its own copy."""
    is_exact: bool = False
    """Every runtime gives the same bits, which a model may rely on, as in `x == max_pool(x)`."""
    has_absolute_error: bool = False
    """Runtimes approximate it to a fixed absolute error, however small the result is."""
    is_summation: bool = False
    """Each output element sums many input elements, so its error grows with their count."""
    is_interpolation: bool = False
    """It interpolates at float coordinates, so its error grows with the size of the image."""
    is_order_sensitive: bool = False
    """The output depends on the order of the input values, so rounding can break a tie."""
    has_threshold: bool = False
    """The output jumps where the first input crosses a threshold."""

    @property
    def is_discontinuous(self) -> bool:
        """Whether a rounding error in an input can change the output by a large amount."""
        return self.is_order_sensitive or self.has_threshold


def select_inputs_from(start: int, step: int = 1) -> range:
    """Return the open range of input indices from `start`, for ops with any input count."""
    return range(start, sys.maxsize, step)
