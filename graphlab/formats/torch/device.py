"""What every runtime on PyTorch shares: a device, its float32 precision and its random seed."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import torch

from graphlab.errors import GraphlabError
from graphlab.formats.torch import device_array, private_api, tensors
from graphlab.formats.torch.cuda_timer import CudaEventTimer
from graphlab.formats.torch.precision import (
    FULL_PRECISION,
    TF32_PRECISION,
    Float32Precision,
    read_float32_precision,
    remove_unsupported_settings,
    use_float32_precision,
)
from graphlab.model import Model
from graphlab.model.graph import get_output_values, walk_nodes
from graphlab.model.runtime import OpRuntime
from graphlab.model.timers import OpTimer

_MAX_CAUSE_LENGTH = 200
"""An error about an unknown device goes on to list every backend."""


_HOST_ARGUMENT_NAMES = ["batch_sizes", "tensor_indices_or_sections"]
SETTINGS_KEY = "device settings"
"""In `Graph.meta`, the `DeviceSettings` of a graph that was traced from a module."""


class DeviceSettings(NamedTuple):
    """Where a module was when it was loaded, and how the process had set up that device."""

    device: torch.device = torch.device("cpu")
    precision: Float32Precision = FULL_PRECISION

    @classmethod
    def from_device(cls, device: torch.device) -> DeviceSettings:
        """A module on a device on which arrays do not stay is copied to the CPU."""
        if device.type != "cpu" and device.type not in device_array.ARRAY_DEVICE_TYPES:
            return cls()
        return cls(device, read_float32_precision(device))


class TorchDeviceRuntime(OpRuntime):
    """The base class of runtimes whose kernels take torch tensors.

    Args:
        model: The model to run.
        device: A device such as "cpu" or "cuda:0". By default, that of the module that was loaded.
        tf32: Whether float32 matrices may be multiplied at TF32 precision. By default, as PyTorch
            was set when the module was loaded.

    Raises:
        GraphlabError: `device` is not available.
    """

    name = "torch"

    def __init__(
        self, model: ir.Model, *, device: str | torch.device | None = None, tf32: bool | None = None
    ) -> None:
        super().__init__(model)
        settings: DeviceSettings = model.graph.meta.get(SETTINGS_KEY, DeviceSettings())
        self.device = _resolve_device(settings.device if device is None else device)
        self._precision = FULL_PRECISION
        if tf32:
            self._precision = remove_unsupported_settings(self.device, TF32_PRECISION)
        elif tf32 is None and self.device.type == settings.device.type:
            self._precision = settings.precision

    @functools.cached_property
    def machine_epsilon(self) -> float:  # type: ignore[override]
        return max(map(self.get_op_epsilon, walk_nodes(self.ir.graph)), default=0.0)

    def get_op_epsilon(self, node: ir.Node) -> float:
        return self._get_setting_epsilon(node)

    def _get_setting_epsilon(self, node: ir.Node) -> float:
        if self._precision == FULL_PRECISION or _has_only_other_floats(node):
            return 0.0
        return self._precision.get_epsilon(node.op_type.lower())

    def describe_precision(self) -> str:
        if not any(map(self._get_setting_epsilon, walk_nodes(self.ir.graph))):
            return ""
        settings = self._precision._asdict().items()
        coarse_settings = [f"{op_class} at {name}" for op_class, name in settings if name != "ieee"]
        return (
            f"On {self.device}, PyTorch is set to compute float32 {', '.join(coarse_settings)}. "
            'model.on("torch", tf32=False) turns that off'
        )

    def get_reference_model(self, model: Model) -> Model:
        if self._precision == FULL_PRECISION or model.runtime_options.get("tf32"):
            return model
        return model.on(self.name, **{**model.runtime_options, "tf32": False})

    def load_weight(self, tensor: ir.TensorProtocol) -> Any:
        return device_array.load_stored_tensor(tensor).to(self.device)

    def from_numpy(self, data: Any, value: ir.Value) -> Any:
        return device_array.to_tensor(data, self.device)

    def from_array(self, data: Any, value: ir.Value) -> Any:
        return self.from_numpy(data, value)  # it takes a `TorchArray` too

    def to_array(self, data: Any) -> Any:
        return device_array.to_array(data) if isinstance(data, torch.Tensor) else np.asarray(data)

    def to_numpy(self, data: Any) -> Any:
        return tensors.to_numpy(data) if isinstance(data, torch.Tensor) else np.asarray(data)

    def create_timer(self) -> OpTimer:
        return CudaEventTimer(self.device) if self.device.type == "cuda" else super().create_timer()

    def synchronize_device(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)

    def configure_precision(self) -> contextlib.AbstractContextManager[None]:
        """A context with the precision that `tf32` selects, whatever the process has set."""
        return use_float32_precision(self.device, self._precision)


def adapt_host_arguments(
    function: Callable[..., Any], argument_names: Sequence[str], device: torch.device
) -> Callable[..., Any]:
    """Every tensor of a graph is on `device`, but some ops take or return sizes only on the CPU."""
    host_names = ["lengths"] if function is private_api.PACK_OP else _HOST_ARGUMENT_NAMES
    if not any(name in host_names for name in argument_names):
        return function

    def call_function(*args: Any, **kwargs: Any) -> Any:
        named_args = zip(argument_names, args, strict=True)
        moved_args = [item.cpu() if name in host_names else item for name, item in named_args]
        result = function(*moved_args, **kwargs)
        return private_api.map_tree_tensors(lambda tensor: tensor.to(device), result)

    return call_function


def find_tensor_device(items: Iterable[Any]) -> torch.device:
    """The first `device` of `items` that is not the CPU, or else the CPU."""
    devices = (item.device for item in items)
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


def _has_only_other_floats(node: ir.Node) -> bool:
    """Whether each output of `node` is declared with another dtype than float32."""
    return all(value.dtype not in (None, ir.DataType.FLOAT) for value in get_output_values(node))


def _resolve_device(device: str | torch.device) -> torch.device:
    """`device` with its index, after a test that it can store a tensor and return its data."""
    try:
        test_tensor = torch.zeros(1, device=device)
        test_tensor.cpu()
    except Exception as error:  # each backend has its own class, even ImportError or AssertionError
        cause = str(error).splitlines()[0][:_MAX_CAUSE_LENGTH].rstrip(".")
        raise GraphlabError(
            f"Device {device!r} is not available: {cause}. Choose one that is, such as 'cpu'."
        ) from None
    return test_tensor.device


@contextlib.contextmanager
def use_seed(device: torch.device, seed: int) -> Iterator[None]:
    """Seed the generators of the CPU and of `device`, and restore their states on exit."""
    with preserve_generators(device):
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            state = torch.Generator(device).manual_seed(seed).get_state()
            torch.get_device_module(device).set_rng_state(state, device)
        yield


def preserve_generators(device: torch.device) -> contextlib.AbstractContextManager[None]:
    """Restore the states of the generators of the CPU and of `device` on exit."""
    accelerators = [] if device.type == "cpu" else [device]
    return torch.random.fork_rng(accelerators, device_type=device.type)
