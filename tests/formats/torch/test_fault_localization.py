"""`gl.diff` finds faults with a PyTorch model on either side."""

import copy
import itertools

import numpy as np
import torch

import graphlab as gl
from tests.support.torch_helpers import IMAGE, MATRIX, assert_trees_close
from tests.support.torch_models import Convolutional, SignWithEpsilon

TRIALS_PER_NETWORK = 6


def test_the_diff_finds_the_epsilon_that_the_exporter_drops():
    module = SignWithEpsilon().eval()
    exported = torch.onnx.export(module, (MATRIX,), verbose=False).model_proto
    [fault] = gl.diff(exported, SignWithEpsilon()).faults
    assert [node.op_type for node in exported.graph.node if node.name in fault.ops] == ["Div"]
    assert "division by zero" in fault.cause
    assert "y.abs() + 1e-8" in fault.source
    converted = gl.convert(SignWithEpsilon(), "onnx", inputs=MATRIX).model
    assert gl.diff(converted, SignWithEpsilon()).ok


def test_a_fault_is_localized_in_a_pytorch_model(tmp_path):
    module = Convolutional().eval()
    faulty_module = copy.deepcopy(module)
    faulty_module.block.weight.data[3] *= -1
    for reference in (module, gl.convert(module, "onnx", inputs=IMAGE).model):
        [fault] = gl.diff(faulty_module, reference, IMAGE).faults
        assert fault.ops == ["conv2d_1"]
        assert "block.weight" in fault.cause
    assert_trees_close(gl.run(fault.save(tmp_path), tmp_path / "inputs.npz"), fault.actual)


def test_injected_faults_are_found_across_frameworks_without_names():
    import fault_injection
    import faults

    rng = np.random.default_rng(5)
    found_count = 0
    for _, network, example in itertools.islice(fault_injection.generate_networks(), 4):
        exported = fault_injection.export_network(network, example, False)
        valid_model = fault_injection.anonymize_model(exported)
        reference = gl.load(network, example)
        gl.diff(valid_model, reference).assert_ok()
        for _ in range(TRIALS_PER_NETWORK):
            trial = faults.run_trial(valid_model, reference, example.numpy(), 1, rng)
            found_count += trial["found"]
    assert found_count >= 23
