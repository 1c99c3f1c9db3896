"""The source archive, the wheel, and their front-end bundle.

`.ci/check_wheel.py` tests an installation.
"""

import json
import os
import subprocess
import sys
import tarfile
import zipfile
from email.parser import BytesParser

import pytest

from tests.support.paths import REPOSITORY_ROOT

BUNDLE_PATH = "graphlab/ui/static/index.js"


def run_build(project_directory, target, output_directory, search_path=None):
    """Run the build backend, with `search_path` as PATH if it is given."""
    environment = dict(os.environ)
    if search_path is not None:
        environment["PATH"] = str(search_path)
    command = [
        sys.executable,
        "-m",
        "hatchling",
        "build",
        "--target",
        target,
        "--directory",
        output_directory,
    ]
    return subprocess.run(
        command, cwd=project_directory, env=environment, capture_output=True, text=True
    )


def build_distribution(project_directory, target, output_directory, search_path=None):
    completed = run_build(project_directory, target, output_directory, search_path)
    assert completed.returncode == 0, completed.stderr
    (distribution_path,) = output_directory.iterdir()
    return distribution_path


def edit_front_end(project_directory):
    with (project_directory / "widgets/src/index.ts").open("a", encoding="utf-8") as file:
        file.write('console.log("edited after the bundle was built");\n')


@pytest.fixture(scope="module")
def source_archive(tmp_path_factory):
    return build_distribution(REPOSITORY_ROOT, "sdist", tmp_path_factory.mktemp("sdist"))


@pytest.fixture
def source_directory(source_archive, tmp_path):
    with tarfile.open(source_archive) as archive:
        archive.extractall(tmp_path / "source")
    (directory,) = (tmp_path / "source").iterdir()
    return directory


@pytest.fixture
def empty_directory(tmp_path):
    directory = tmp_path / "empty"
    directory.mkdir()
    return directory


def test_the_source_archive_builds_a_complete_wheel_without_node(
    source_directory, empty_directory, tmp_path
):
    wheel_path = build_distribution(
        source_directory, "wheel", tmp_path / "dist", search_path=empty_directory
    )
    with zipfile.ZipFile(wheel_path) as wheel:
        wheel.extractall(tmp_path / "site")

    for path in (REPOSITORY_ROOT / "graphlab").rglob("*"):
        if path.is_file() and "__pycache__" not in path.parts:
            assert (tmp_path / "site" / path.relative_to(REPOSITORY_ROOT)).is_file()
    assert (
        b"Permission is hereby granted"
        in (tmp_path / "site/graphlab/ui/static/THIRD_PARTY_NOTICES.txt").read_bytes()
    )
    (extension_directory,) = (tmp_path / "site").glob("*.data/data/share/jupyter/labextensions/*")
    manifest = json.loads((extension_directory / "package.json").read_bytes())
    assert (extension_directory / manifest["jupyterlab"]["_build"]["load"]).is_file()
    (metadata_directory,) = (tmp_path / "site").glob("*.dist-info")
    assert b"the graphlab contributors" in (metadata_directory / "licenses/LICENSE").read_bytes()
    metadata = BytesParser().parsebytes((metadata_directory / "METADATA").read_bytes())
    paddle_requirements = [
        line for line in metadata.get_all("Requires-Dist") if line.endswith("extra == 'paddle'")
    ]
    assert any(line.startswith("torch>=") for line in paddle_requirements)


@pytest.mark.parametrize("change", ["source", "bundle"])
def test_a_stale_bundle_is_an_error_without_node(
    change, source_directory, empty_directory, tmp_path
):
    if change == "source":
        edit_front_end(source_directory)
    else:
        (source_directory / BUNDLE_PATH).write_text("// built from other sources")
    completed = run_build(source_directory, "wheel", tmp_path / "dist", search_path=empty_directory)
    assert completed.returncode != 0
    assert "node is not on the PATH" in completed.stderr
    assert "Node.js 26 or later" in completed.stderr


@pytest.mark.skipif(sys.platform == "win32", reason="the old node is a shell script")
def test_an_old_node_is_reported_with_its_version(source_directory, empty_directory, tmp_path):
    edit_front_end(source_directory)
    for name in ("node", "npm"):
        (empty_directory / name).write_text("#!/bin/sh\necho v22.1.0\n")
        (empty_directory / name).chmod(0o755)
    completed = run_build(source_directory, "wheel", tmp_path / "dist", search_path=empty_directory)
    assert completed.returncode != 0
    assert "is v22.1.0" in completed.stderr
    assert "Node.js 26 or later" in completed.stderr


def test_a_stale_bundle_is_rebuilt(source_directory, tmp_path):
    installed_packages = REPOSITORY_ROOT / "widgets/node_modules"
    if not installed_packages.is_dir():
        pytest.skip("the npm packages are not installed")
    (source_directory / "widgets/node_modules").symlink_to(installed_packages)
    edit_front_end(source_directory)
    with zipfile.ZipFile(build_distribution(source_directory, "wheel", tmp_path / "dist")) as wheel:
        assert b"edited after the bundle was built" in wheel.read(BUNDLE_PATH)
