"""A separate distribution extends graphlab through entry points, with no edit to graphlab."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.paths import REPOSITORY_ROOT

SCENARIOS_PATH = Path(__file__).with_name("scenarios.py")
BROKEN_ENTRY_POINTS = """
[graphlab.formats]
broken = missing_module:FORMAT
[graphlab.targets]
broken = missing_module:TARGET
onnxruntime = missing_module:TARGET
"""


@pytest.fixture(scope="module")
def site_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("site")
    options = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--target", directory]
    package_path = Path(__file__).with_name("toy_package")
    subprocess.run([sys.executable, "-m", "pip", "install", *options, package_path], check=True)
    return directory


def run_scenario(name, site_directory, working_directory):
    search_path = os.pathsep.join([str(REPOSITORY_ROOT), str(site_directory)])
    process = subprocess.run(
        [sys.executable, "-P", SCENARIOS_PATH, name],
        cwd=working_directory,
        env=os.environ | {"PYTHONPATH": search_path, "ORT_DISABLE_TELEMETRY": "1"},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize(
    "scenario",
    [
        "check_opening",
        "check_drawing",
        "check_stepping",
        "check_diffing",
        "check_rewriting",
        "check_converting",
        "check_target",
        "check_full_graph_runtime",
        "check_lazy_import",
    ],
)
def test_installed_extensions_work(scenario, site_directory, tmp_path):
    run_scenario(scenario, site_directory, tmp_path)


def test_an_extension_that_fails_to_import_affects_only_its_own_name(tmp_path):
    metadata_directory = tmp_path / "site" / "broken-1.0.dist-info"
    metadata_directory.mkdir(parents=True)
    (metadata_directory / "METADATA").write_text("Name: broken\nVersion: 1.0\n")
    (metadata_directory / "entry_points.txt").write_text(BROKEN_ENTRY_POINTS)
    run_scenario("check_broken_extension", tmp_path / "site", tmp_path)
