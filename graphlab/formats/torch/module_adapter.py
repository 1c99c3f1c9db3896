"""PyTorch's implementation of `ModuleAdapter`, through which `gl.diff` calls a live module."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

from graphlab.comparison.module_adapter import ModuleAdapter
from graphlab.execution.input_specs import InputSignature, InputSpec
from graphlab.execution.inputs import Feeds
from graphlab.formats.torch import caches, live_modules, module_caller, private_api, tensors
from graphlab.formats.torch.precision import use_autocast


class TorchModuleAdapter(ModuleAdapter):
    def create_caller(
        self, module: torch.nn.Module, is_reference: bool
    ) -> module_caller.TorchModuleCaller:
        return module_caller.TorchModuleCaller(module, is_reference)

    def disable_autocast(
        self, module: torch.nn.Module, arguments: Any
    ) -> AbstractContextManager[Any]:
        return use_autocast(live_modules.find_call_device(module, arguments), None)

    def get_name(self, module: torch.nn.Module) -> str:
        return module_caller.get_module_name(module)

    def is_compiled(self, module: torch.nn.Module) -> bool:
        return module_caller.has_compiled_code(module)

    def is_training(self, module: torch.nn.Module) -> bool:
        return module_caller.is_in_training_mode(module)

    def copy_module(self, module: torch.nn.Module) -> torch.nn.Module:
        return live_modules.copy_module(private_api.get_eager_module(module))

    def set_eval_mode(self, module: torch.nn.Module) -> None:
        for submodule in module.modules():  # the module of an exported program rejects .eval()
            submodule.training = False

    def find_float_dtype(self, module: torch.nn.Module) -> np.dtype[Any] | None:
        for parameter in module.parameters():
            if parameter.is_floating_point():
                return tensors.to_numpy(torch.zeros(0, dtype=parameter.dtype)).dtype
        return None

    def describe_inputs(self, module: torch.nn.Module) -> InputSignature:
        eager_module = private_api.get_eager_module(module)
        optional_names = live_modules.get_optional_parameter_names(eager_module)
        specs = {
            name: InputSpec(name, is_required=name not in optional_names)
            for name in live_modules.get_parameter_names(eager_module)
        }
        convolutions = (item for item in module.modules() if isinstance(item, torch.nn.Conv2d))
        return InputSignature(
            self.get_name(module),
            specs or {"input": InputSpec("input")},  # forward takes only *args
            float_dtype=self.find_float_dtype(module),
            channel_count=next((item.in_channels for item in convolutions), None),
        )

    def create_tensor(self, array: np.ndarray) -> torch.Tensor:
        return tensors.from_numpy(np.array(array, order="C"))

    def build_arguments(self, module: torch.nn.Module, feeds: Feeds) -> Any:
        return live_modules.build_example_inputs(private_api.get_eager_module(module), feeds)

    def find_tensors(self, module: torch.nn.Module, arguments: Any) -> list[np.ndarray]:
        tree = caches.map_caches(caches.find_cache_tensors, _normalize_arguments(module, arguments))
        return [tensors.to_numpy(tensor) for tensor in private_api.find_tree_tensors(tree)]

    def replace_tensors(
        self, module: torch.nn.Module, arguments: Any, arrays: Sequence[np.ndarray]
    ) -> Any:
        remaining_arrays = iter(arrays)

        def replace_tensor(item: Any) -> Any:
            if not isinstance(item, torch.Tensor):
                return item
            array = next(remaining_arrays)
            # A module without parameters runs on the device of its arguments.
            return array if item.is_cpu else self.create_tensor(array).to(item.device)

        return live_modules.map_arguments(replace_tensor, _normalize_arguments(module, arguments))

    def vary_python_scalars(
        self, module: torch.nn.Module, arguments: Any
    ) -> Iterator[tuple[str, Any]]:
        tree = _normalize_arguments(module, arguments)
        leaves_with_paths, tree_spec = private_api.flatten_tree_with_paths(tree)
        for index, (path, leaf) in enumerate(leaves_with_paths):
            if not isinstance(leaf, bool | int | float):
                continue
            varied_leaves = [item for _, item in leaves_with_paths]
            varied_leaves[index] = not leaf if isinstance(leaf, bool) else leaf + 1
            description = f"argument {private_api.format_tree_path(path)}={varied_leaves[index]}"
            yield description, private_api.unflatten_tree(varied_leaves, tree_spec)


def _normalize_arguments(module: torch.nn.Module, arguments: Any) -> Any:
    """Return `arguments` as a dict of keywords or else a tuple, with tensors in place of arrays."""
    eager_module = private_api.get_eager_module(module)
    args, kwargs = live_modules.build_call_arguments(eager_module, arguments)
    return kwargs or args


ADAPTER = TorchModuleAdapter()
