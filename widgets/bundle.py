"""Build the widget's bundle and the JupyterLab extension with Node.js, unless they are current."""

import hashlib
import json
import shutil
import subprocess
from pathlib import Path

WIDGETS_DIRECTORY = Path(__file__).resolve().parent
STATIC_DIRECTORY = WIDGETS_DIRECTORY.parent / "graphlab/ui/static"
EXTENSION_DIRECTORY = WIDGETS_DIRECTORY / "labextension/dist"
DIGEST_PATH = STATIC_DIRECTORY / "bundle.sha256"
BUILD_FILE_NAMES = [
    "build.mjs",
    "labextension/package.json",
    "package.json",
    "package-lock.json",
    "tsconfig.json",
]
OUTPUT_FILE_NAMES = ["index.js", "index.css", "THIRD_PARTY_NOTICES.txt"]


def compute_digest() -> str:
    """Hash the sources and the outputs, to detect a change to either.

    Modification times cannot be used, because an archive does not preserve them.
    """
    paths = [WIDGETS_DIRECTORY / name for name in BUILD_FILE_NAMES]
    paths += [STATIC_DIRECTORY / name for name in OUTPUT_FILE_NAMES]
    paths += [path for path in EXTENSION_DIRECTORY.rglob("*") if path.is_file()]
    for suffix in (".ts", ".css"):
        paths += (WIDGETS_DIRECTORY / "src").rglob(f"*{suffix}")

    file_digests = {}
    for path in paths:
        relative_path = path.relative_to(WIDGETS_DIRECTORY.parent).as_posix()
        file_digests[relative_path] = hashlib.sha256(path.read_bytes()).hexdigest()
    return hashlib.sha256(json.dumps(file_digests, sort_keys=True).encode()).hexdigest()


def is_bundle_current() -> bool:
    try:
        return DIGEST_PATH.read_text("ascii") == compute_digest()
    except FileNotFoundError:
        return False


def find_node_and_npm() -> tuple[str, str]:
    """Return the paths of `node` and `npm`, or exit with the required Node.js version."""
    package = json.loads((WIDGETS_DIRECTORY / "package.json").read_bytes())
    required_major = int(package["engines"]["node"].removeprefix(">="))
    install_hint = (
        f"Building graphlab's front end needs Node.js {required_major} or later, with npm. "
        "Install that, or install graphlab from a wheel or a source archive, "
        "which contain the built front end."
    )
    node_path = shutil.which("node")
    npm_path = shutil.which("npm")  # On Windows this finds npm.cmd, which subprocess does not.
    if node_path is None or npm_path is None:
        missing_program = "node" if node_path is None else "npm"
        raise SystemExit(f"{missing_program} is not on the PATH. {install_hint}")
    version = subprocess.check_output([node_path, "--version"], text=True).strip()
    installed_major = int(version.removeprefix("v").partition(".")[0])
    if installed_major < required_major:
        raise SystemExit(f"{node_path} is {version}. {install_hint}")
    return node_path, npm_path


def are_npm_packages_current() -> bool:
    installed_lock_path = WIDGETS_DIRECTORY / "node_modules/.package-lock.json"
    if not installed_lock_path.exists():
        return False
    lock_path = WIDGETS_DIRECTORY / "package-lock.json"
    return installed_lock_path.stat().st_mtime >= lock_path.stat().st_mtime


def run_build_step(*command: str) -> None:
    completed = subprocess.run(command, cwd=WIDGETS_DIRECTORY)
    if completed.returncode != 0:
        summary = f"Building graphlab's front end failed in `{' '.join(command)}`."
        raise SystemExit(f"{summary} Its output is above.")


def update_bundle() -> None:
    if is_bundle_current():
        return
    node_path, npm_path = find_node_and_npm()
    if not are_npm_packages_current():
        # The bundler is a dev dependency, which npm omits under NODE_ENV=production.
        options = ["--include=dev", "--ignore-scripts", "--no-audit", "--no-fund"]
        run_build_step(npm_path, "ci", *options)
    run_build_step(node_path, "build.mjs")
    DIGEST_PATH.write_text(compute_digest(), "ascii")


if __name__ == "__main__":
    update_bundle()
