"""Installs graphlab in a new environment outside the checkout, and runs `smoke_test.py` there."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

PROJECT_DIRECTORY = Path(__file__).resolve().parents[1]


def build_wheel(uv_path: str, output_directory: Path) -> Path:
    """uv builds the source archive first, and the wheel from that."""
    subprocess.run(
        [uv_path, "build", "--quiet", "--out-dir", output_directory, PROJECT_DIRECTORY], check=True
    )
    (wheel_path,) = output_directory.glob("*.whl")
    return wheel_path


def check_installation(uv_path: str, requirement: str, resolution: str, directory: Path) -> None:
    environment_directory = directory / "environment"
    scripts_directory = environment_directory / ("Scripts" if sys.platform == "win32" else "bin")
    environment = dict(os.environ)
    environment.pop("PYTHONPATH", None)

    def run_command(*command: str | Path) -> None:
        subprocess.run(command, cwd=directory, env=environment, check=True)

    run_command(uv_path, "venv", "--quiet", "--python", sys.executable, environment_directory)
    install_command = [uv_path, "pip", "install", "--quiet", "--python", environment_directory]
    if resolution == "lowest-direct":
        # The requirements of a wheel count as indirect, so they are also given directly.
        install_command += [
            "--resolution",
            resolution,
            "--requirements",
            PROJECT_DIRECTORY / "pyproject.toml",
        ]
    run_command(*install_command, requirement)
    run_command(
        scripts_directory / "python",
        shutil.copy(Path(__file__).with_name("smoke_test.py"), directory),
    )
    run_command(scripts_directory / "graphlab", "diff", "model.onnx", "simplified.onnx")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "requirement", nargs="?", help="what to install, such as a git URL (default: a new wheel)"
    )
    parser.add_argument("--uv", default="uv", help="the uv executable")
    parser.add_argument("--resolution", choices=["highest", "lowest-direct"], default="highest")
    arguments = parser.parse_args()
    uv_path = shutil.which(arguments.uv)
    if uv_path is None:
        parser.error(f"--uv={arguments.uv!r} is not an executable file")
    uv_path = os.path.abspath(uv_path)

    with tempfile.TemporaryDirectory(prefix="graphlab-") as directory:
        requirement = arguments.requirement or str(build_wheel(uv_path, Path(directory, "dist")))
        check_installation(uv_path, requirement, arguments.resolution, Path(directory))
    print(f"{requirement} installs and runs.")


if __name__ == "__main__":
    main()
