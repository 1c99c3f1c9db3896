"""Every notebook runs, and its exercise distinguishes a wrong answer from the correct one."""

import importlib.util
import re

import pytest
from lessons import LESSONS, run_lesson

# A warning starts with its file and line. A file outside site-packages is graphlab's or a cell's.
DEPRECATION_IN_OUR_CODE = re.compile(
    r"^(?!.*site-packages).*:\d+: \w*(Deprecation|Future)Warning", re.MULTILINE
)
EXPECTED_OUTPUT = {
    "tour": "attribute epsilon is 0.001",
    "porting-paddle": "'scale_27': the result is offset by 0.125",
    "broken-conversion": "Verified against the reference",
    "int8-and-qnnpack": "float-fallback",
    "engine-or-c": "layout mistake",
    "stepping": "after /block.1/first/BatchNormalization, stopped by NaN",
    "writing-a-pass": "needed elsewhere",
    "why-it-will-not-convert": "dynamic-quant-scale",
    "pt2-to-ncnn": "match: output error",
    "time-and-fusion": "fused:",
    "four-bit-decoder": "/layers.7/attn/GroupQueryAttention' at decode step 1",
}
# These download a model, and run for minutes. Each also needs a package that no extra installs.
SLOW_LESSONS = (
    "broken-conversion",
    "engine-or-c",
    "int8-and-qnnpack",
    "porting-paddle",
    "pt2-to-ncnn",
)
EXTENDED_LESSON_PACKAGES = {"four-bit-decoder": "onnxruntime_genai"}


def make_parameter(path):
    marks = [pytest.mark.extended] if path.stem in SLOW_LESSONS else []
    if path.stem in EXTENDED_LESSON_PACKAGES:
        package = EXTENDED_LESSON_PACKAGES[path.stem]
        is_missing = importlib.util.find_spec(package) is None
        marks += [pytest.mark.extended, pytest.mark.timeout(1800)]
        marks.append(pytest.mark.skipif(is_missing, reason=f"{package} is not installed"))
    return pytest.param(path, id=path.stem, marks=marks)


def get_printed_text(cell):
    return "".join(output.get("text", "") for output in cell.outputs)


@pytest.mark.parametrize("path", list(map(make_parameter, LESSONS)))
def test_a_lesson_runs_and_checks_its_exercise(path):
    cells = [cell for cell in run_lesson(path).cells if cell.cell_type == "code"]
    unsolved = get_printed_text(cells[-2])
    solved = get_printed_text(cells[-1])
    assert "Not yet" in unsolved
    assert "Correct." in solved
    assert "Correct." not in unsolved
    assert EXPECTED_OUTPUT[path.stem] in repr([cell.outputs for cell in cells])
    for cell in cells:
        for output in cell.outputs:
            if output.get("name") == "stderr":
                assert not DEPRECATION_IN_OUR_CODE.search(output.text)
