"""Open a workspace's model, inputs and reference, and write the Python that does the same."""

import os
from typing import Any

from graphlab.comparison.opening import load_beside_reference, resolve_reference
from graphlab.comparison.reference import is_dump
from graphlab.execution import load
from graphlab.execution.decode_run import open_with_initial_state
from graphlab.execution.decoding import DecodeOptions, add_initial_state
from graphlab.execution.input_preparation import has_raw_inputs
from graphlab.model import Model
from graphlab.model.sources import Dims, Inputs, ModelSource
from graphlab.rewriting.history import History
from graphlab.ui.analysis import ReferenceSource
from graphlab.ui.script import Script, format_argument, format_call


def load_history(
    source: ModelSource | History, inputs: Inputs | None, reference: Any, dims: Dims | None
) -> History:
    """Text, an image or audio may be prepared by the tokenizer or processor of `reference`."""
    if not isinstance(source, History):
        return History(load_beside_reference(source, reference, inputs, dims))
    if has_raw_inputs(inputs):
        inputs = load_beside_reference(source.model, reference, inputs).example_inputs
    return source.copy(inputs, dims)


def open_decoder(source: Any, inputs: Any, decoding: DecodeOptions) -> tuple[Any, Any]:
    """Return the part of `source` that decodes, and `inputs` with the state that they lack."""
    if isinstance(source, History):
        return source, add_initial_state(source.model, inputs, decoding)
    resolved, inputs = open_with_initial_state(source, inputs, decoding)
    return resolved.source if isinstance(resolved.source, Model) else resolved, inputs


def open_reference(reference: Any, trusted: bool) -> ReferenceSource | None:
    """A path is read now, so that a bad file is reported before it replaces a good one."""
    if not isinstance(reference, str):
        return reference
    if _needs_trusted_load(reference, trusted):
        return load(reference, trusted=True)
    is_model_file = isinstance(resolve_reference(reference).source, str | os.PathLike)
    return load(reference) if is_model_file else reference


def _needs_trusted_load(reference: object, trusted: bool) -> bool:
    """`gl.diff` has no `trusted` option, so a trusted model is loaded first."""
    return trusted and reference is not None and not is_dump(reference)


def write_load_script(
    source: object, inputs: object, reference: object, dims: Dims | None, trusted: bool
) -> Script:
    """The first statements of a script."""
    script = Script()
    script.has_history = isinstance(source, History)
    if reference is not None:
        script = script.add_change(format_reference(reference, trusted))
    return add_load(script, format_argument(source, "model"), inputs, reference, dims, trusted)


def add_load(
    script: Script,
    source_code: str | None,
    inputs: object,
    reference: object,
    dims: Dims | None,
    trusted: bool = False,
) -> Script:
    """Extend `script` with the equivalent of `load_history`."""
    inputs_code = format_argument(inputs, "inputs")
    if reference is not None and has_raw_inputs(inputs) and not trusted:
        source_code = "history" if script.has_history else source_code
        call = format_call("gl.explore", source_code, inputs_code, "reference") + ".history"
    elif script.has_history:
        call = format_call("history.copy", inputs_code, dims=dims)
    else:
        call = format_call("gl.load", source_code, inputs_code, dims=dims, trusted=trusted)
        return script.add_change(f"model = {call}")
    script = script.add_change(f"history = {call}")
    script.has_history = True
    return script.add_rewrite("")


def format_reference(reference: object, trusted: bool) -> str:
    """The statement that assigns `reference`."""
    expression = format_argument(reference, "reference")
    if _needs_trusted_load(reference, trusted):
        expression = format_call("gl.load", expression, trusted=True)
    return f"reference = {expression}"
