"""The front end's bundle, and one HTML page that holds it with a snapshot and works offline."""

import functools
from html import escape
from pathlib import Path
from typing import Any

import msgspec

from graphlab.errors import GraphlabError

_STATIC_DIRECTORY = Path(__file__).with_name("static")
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline' blob:; "
    "style-src 'unsafe-inline'; img-src blob: data:"
)
GRAPH_ELEMENT = '<div id="graph"></div>'
"""The element of a page's body in which the snapshot is shown."""
_FULL_SIZE_BODY = '<div id="graph" class="graphlab-full-size"></div>'
_FULL_SIZE_STYLE = "body { margin: 0 } #graph { height: 100vh }"
_PAGE_TEMPLATE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><title>{title}</title>
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<style>{style}</style>
<body>{body}{scripts}</body></html>
"""
_SCRIPTS_TEMPLATE = """<script type="application/json" id="data">{data}</script>
<script type="module">
const {{ script, snapshot }} = JSON.parse(document.getElementById("data").textContent);
const scriptUrl = URL.createObjectURL(new Blob([script], {{ type: "text/javascript" }}));
const {{ mountSnapshot }} = await import(scriptUrl);
mountSnapshot(snapshot, document.getElementById("graph"));
</script>"""


@functools.cache
def read_bundle() -> tuple[str, str]:
    """The front end's script and style sheet."""
    script_path = _STATIC_DIRECTORY / "index.js"
    style_path = _STATIC_DIRECTORY / "index.css"
    if not script_path.exists():
        raise GraphlabError(
            "The Explorer's front end has not been built. Run `make setup` in the checkout."
        )
    return script_path.read_text("utf-8"), style_path.read_text("utf-8")


def render_html_page(
    title: str,
    snapshot: dict[str, Any] | None,
    body: str = _FULL_SIZE_BODY,
    style: str = _FULL_SIZE_STYLE,
) -> str:
    """A page that shows `snapshot`, from `pack_snapshot`, in the `GRAPH_ELEMENT` of `body`."""
    scripts = ""
    if snapshot is not None:
        script, bundle_style = read_bundle()
        style += bundle_style
        data = msgspec.json.encode({"script": script, "snapshot": snapshot})
        # An unescaped "</script>" in the bundle would end the element.
        scripts = _SCRIPTS_TEMPLATE.format(data=data.decode().replace("<", "\\u003c"))
    return _PAGE_TEMPLATE.format(
        title=escape(title),
        policy=_CONTENT_SECURITY_POLICY,
        style=style,
        body=body,
        scripts=scripts,
    )
