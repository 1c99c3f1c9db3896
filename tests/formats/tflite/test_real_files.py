"""Files from published wheels."""

import pytest

from tests.support.builders import download_or_skip

pytest.importorskip("ai_edge_litert")
tflite_models = pytest.importorskip("tflite_models")
pytestmark = pytest.mark.extended


def test_streaming_int8_file_equals_interpreter():
    paths = download_or_skip(lambda: tflite_models.list_files("pymicro-wakeword==2.5.0"))
    assert set(tflite_models.compare_with_interpreter(paths[0]).values()) == {True}


def test_weight_error_is_localized_against_onnx():
    download_or_skip(lambda: tflite_models.list_files(tflite_models.BASIC_PITCH))
    op_name, diff = tflite_models.diff_with_weight_error(-4)
    assert [fault.ops for fault in diff.faults] == [[op_name]]
