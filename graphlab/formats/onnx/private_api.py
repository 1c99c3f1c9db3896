"""The only module that uses private APIs of ONNX Runtime. Each has a test."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import onnxruntime as ort
from onnxruntime.capi import _pybind_state


class KernelDefinition(NamedTuple):
    """One kernel in ONNX Runtime's registry."""

    provider: str
    domain: str
    op_type: str
    version_range: tuple[int, int]
    """The first and the last version of the op that it implements."""


def get_native_run(session: ort.InferenceSession) -> Callable[..., list[Any]]:
    """`session.run` without its argument checks, which would double the time of a small op.

    The result takes the output names, the feeds and the run options.
    """
    return session._sess.run


def get_native_bound_run(
    session: ort.InferenceSession, binding: ort.IOBinding
) -> tuple[Callable[..., None], Any]:
    """`session.run_with_iobinding` without its wrapper, which takes 70 µs per call.

    Returns the function and its first argument. Its second argument is the run options.
    """
    return session._sess.run_with_iobinding, binding._iobinding


def iterate_kernel_definitions() -> Iterator[KernelDefinition]:
    """The registered kernels. There are none if a build option has left out the listing."""
    list_kernels = getattr(_pybind_state, "get_all_opkernel_def", list)
    for kernel in list_kernels():
        yield KernelDefinition(kernel.provider, kernel.domain, kernel.op_name, kernel.version_range)
