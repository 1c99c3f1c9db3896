"""The interface through which a run's tensors are changed op by op, in a graph or a live module."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from graphlab.model.traits import OpTraits


class OpHook(Protocol):
    """Transforms tensors around each op. A data tensor is computed from the inputs' values."""

    def transform_input(self, traits: OpTraits, index: int, array: np.ndarray) -> np.ndarray:
        """Return `array`, or its replacement.

        Args:
            traits: The traits of the op.
            index: The index of `array` among the op's tensor arguments.
            array: A data tensor of a float or a signed integer dtype.
        """

    def transform_output(
        self, traits: OpTraits, inputs: Sequence[np.ndarray], array: np.ndarray, is_data: bool
    ) -> np.ndarray:
        """Return `array`, or its replacement.

        Args:
            traits: The traits of the op.
            inputs: The op's leading inputs, as far as the caller has them.
            array: One float output of the op.
            is_data: Whether `array` is a data tensor.
        """
