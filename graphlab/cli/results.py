"""How commands end: exit statuses, saved files, and errors as JSON."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import graphlab as gl

EXIT_SUCCESS = 0
EXIT_FAILURE = 1
EXIT_ERROR = 2
EXIT_INTERRUPTED = 130
"""As shells report it: 128 plus the number of SIGINT."""

SAVE_EPILOG = (
    "Exit status: 0 if the saved file is verified, 1 if it is saved unverified, "
    "2 if nothing is saved."
)


def save_result(
    history: gl.History, output_path: Path, skip_verification: bool, **save_options: Any
) -> int:
    verification = history.save(output_path, verify=not skip_verification, **save_options)
    print(*history.describe_steps(), verification, f"Saved {output_path}", sep="\n")
    return EXIT_SUCCESS if verification.verified or skip_verification else EXIT_FAILURE


@contextlib.contextmanager
def report_errors_as_json(is_enabled: bool) -> Iterator[None]:
    try:
        yield
    except gl.GraphlabError as error:
        if is_enabled:
            print(json.dumps({"status": "error", "ok": False, "error": str(error)}))
        raise
