import importlib.util

import pytest

if importlib.util.find_spec("torch") is None:  # the torch extra is not installed
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(autouse=True)
def seed_torch():
    """Make the modules' initial weights independent of the order of the tests."""
    import torch

    torch.manual_seed(0)


@pytest.fixture(params=["cpu", "cuda"])
def device(request, monkeypatch):
    """A device on which arrays stay. The CPU is made one, so that it runs a GPU's code path."""
    import torch

    from graphlab.formats.torch import device_array

    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("it needs a CUDA GPU")
    monkeypatch.setattr(device_array, "ARRAY_DEVICE_TYPES", (request.param,))
    return torch.device(request.param)


@pytest.fixture
def host_copies(monkeypatch):
    """The shape of each large tensor that is converted to a NumPy array."""
    from graphlab.formats.torch import device_array, tensors

    shapes = []
    to_numpy = tensors.to_numpy

    def record_copy(tensor):
        if tensor.numel() > device_array.MAX_HOST_SIZE:
            shapes.append(tuple(tensor.shape))
        return to_numpy(tensor)

    monkeypatch.setattr(tensors, "to_numpy", record_copy)
    monkeypatch.setattr(device_array.DeviceWeight, "numpy", lambda weight: record_copy(weight.raw))
    return shapes
