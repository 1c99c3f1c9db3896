"""Start JupyterLab in the working directory, with a model open in an Explorer tab."""

import hashlib
import json
import os
import secrets
from collections.abc import Mapping
from pathlib import Path

from jupyterlab.labapp import LabApp

_DIGEST_LENGTH = 8
_TOKEN_BYTES = 24
"""As many as Jupyter's own tokens have."""
_LAUNCH_OPTION = "graphlabLaunch"
"""The option of the page that widgets/src/lab/tabs.ts reads. A link cannot set it."""
_SESSION_PATH = "graphlab-launch"
_KERNEL_NAME = "python3"


def launch_jupyterlab(
    title: str, sources: Mapping[str, object], port: int | None, open_browser: bool
) -> None:
    """Serve JupyterLab until the user presses Ctrl-C.

    Args:
        title: The label of the tab.
        sources: The parameters of `RequestHandler.open_model`.
        port: The port on 127.0.0.1. By default, Jupyter chooses one.
        open_browser: Whether to open the address in a browser.
    """
    directory = Path.cwd()
    # A workspace lists its open files relative to the root, so each directory has its own.
    digest = hashlib.sha256(os.fsencode(directory)).hexdigest()[:_DIGEST_LENGTH]
    url_path = f"lab/workspaces/graphlab-{digest}"
    token = os.environ.get("JUPYTER_TOKEN") or secrets.token_hex(_TOKEN_BYTES)
    # Command-line options override a configuration file that would expose the server.
    options = [
        "--ip=127.0.0.1",
        f"--IdentityProvider.token={token}",
        f"--ServerApp.root_dir={directory}",
        "--allow-root",
        f"--LabApp.default_url=/{url_path}",
        "--log-level=WARN",
    ]
    if port is not None:
        options.append(f"--port={port}")
    if not open_browser:
        options.append("--no-browser")
    server = LabApp.initialize_server(options)
    page_config = server.web_app.settings.setdefault("page_config_data", {})
    tab_options = {"title": title, "sessionPath": _SESSION_PATH, "sources": sources}
    page_config[_LAUNCH_OPTION] = json.dumps(tab_options)
    # The tab joins this session, whose kernel starts while the browser loads the page.
    server.io_loop.run_sync(
        lambda: server.session_manager.create_session(_SESSION_PATH, title, "file", _KERNEL_NAME)
    )
    url = f"{server.connection_url}{url_path}?token={token}"
    print(f"JupyterLab: {url}\nPress Ctrl-C to stop.", flush=True)
    server.start()
