"""The docs' examples run, and their lists agree with the code."""

import re
import runpy

import pytest

from graphlab.formats.onnx.checks.checker import CHECKER
from graphlab.passes import PASSES
from tests.support.paddle_programs import PADDLE_PYTHON
from tests.support.paths import REPOSITORY_ROOT

DOCS_DIRECTORY = REPOSITORY_ROOT / "docs"


def read_page(name):
    return (DOCS_DIRECTORY / name).read_text(encoding="utf-8")


def extract_python_code(page_name):
    return "\n".join(re.findall(r"```python\n(.*?)```", read_page(page_name), re.DOTALL))


PAGE_NAMES = sorted(path.name for path in DOCS_DIRECTORY.glob("*.md"))


@pytest.mark.parametrize("page_name", list(filter(extract_python_code, PAGE_NAMES)))
def test_examples_run(page_name, tmp_path, monkeypatch):
    code = extract_python_code(page_name)
    if '.on("paddle"' in code and PADDLE_PYTHON is None:
        pytest.skip("the example needs Paddle's environment")
    monkeypatch.chdir(tmp_path)
    exec(code, {})


def test_every_simplify_rule_is_documented():
    page = read_page("rewrites.md")
    assert [rule.name for rule in PASSES["simplify"] if rule.name not in page] == []


def test_every_finding_code_is_documented():
    page = read_page("doctor.md")
    assert [check.code for check in CHECKER.checks if f"`{check.code}`" not in page] == []


def test_coverage_page_equals_its_generated_text():
    pytest.importorskip("torch", reason="Paddle's ops are PyTorch functions")
    generate_page = runpy.run_path(str(DOCS_DIRECTORY / "coverage.py"))["generate_page"]
    assert read_page("coverage.md") == generate_page(), "Run python docs/coverage.py."
