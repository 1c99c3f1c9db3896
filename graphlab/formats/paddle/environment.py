"""Find the Python environment that has Paddle, and start a worker process in it."""

import os
import shutil
import sys
from pathlib import Path

from graphlab.errors import GraphlabError, WorkerCrashError
from graphlab.system.worker_process import WorkerProcess

PYTHON_VARIABLE = "GRAPHLAB_PADDLE_PYTHON"

_WORKER_PATH = Path(__file__).with_name("worker.py")
_WORKERS: dict[str | None, WorkerProcess] = {}
_SETUP_ADVICE = (
    "Install paddlepaddle 3 and setuptools in an environment with Python 3.10 to 3.13. "
    'Then pass the path of its interpreter, as in model.on("paddle", python_executable=path), '
    f"or set {PYTHON_VARIABLE} to it."
)


def find_python_executable(python_executable: str | os.PathLike[str] | None = None) -> str | None:
    """The absolute path from the argument, or else from the environment variable, or else None."""
    setting_name = "python_executable"
    if python_executable is None:
        setting_name = PYTHON_VARIABLE
        python_executable = os.environ.get(PYTHON_VARIABLE) or None
    if python_executable is None:
        return None
    if not isinstance(python_executable, str | os.PathLike):
        raise GraphlabError(
            f"python_executable={python_executable!r} is not a path. {_SETUP_ADVICE}"
        )

    requested_path = os.fspath(python_executable)
    executable_path = shutil.which(os.path.expanduser(requested_path))
    if executable_path is None:
        raise GraphlabError(
            f"{setting_name}={requested_path!r} is not an executable file. {_SETUP_ADVICE}"
        )
    # Not resolved: a virtual environment's interpreter is a symbolic link to one outside it.
    return os.path.abspath(executable_path)


def start_worker(python_executable: str | os.PathLike[str] | None) -> WorkerProcess:
    """The worker that all models share for an interpreter, once it has imported Paddle 3."""
    executable_path = find_python_executable(python_executable)
    worker = _WORKERS.setdefault(
        executable_path, WorkerProcess(_WORKER_PATH, "Paddle", executable_path)
    )
    interpreter = executable_path or sys.executable
    try:
        version = worker.call_function("get_version")
    except WorkerCrashError as error:
        raise GraphlabError(
            f"Importing Paddle crashed {interpreter} ({error.reason}). {_SETUP_ADVICE}"
        ) from None
    except RuntimeError as error:
        worker.close()  # A new process will find a package that the user installs after this error.
        raise GraphlabError(
            f"Paddle cannot be imported in {interpreter} ({error}). {_SETUP_ADVICE}"
        ) from None
    if version.startswith(("1.", "2.")):  # A build from source reports 0.0.0.
        worker.close()
        raise GraphlabError(
            f"{interpreter} has Paddle {version}, which does not read PIR programs. {_SETUP_ADVICE}"
        )
    return worker
