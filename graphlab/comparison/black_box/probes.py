"""Run subgraphs on the runtime under test, and count those calls."""

import difflib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from graphlab.comparison.black_box.subgraphs import ReferenceRun, Subgraph
from graphlab.errors import GraphlabError, TimeLimitError, WorkerCrashError
from graphlab.model import GraphRuntime, Model
from graphlab.model.black_box import MissingOutputsError
from graphlab.system.atomic_files import WriteError

MAX_CALL_COUNT = 60
"""Enough for three faults that each need a bisection. Each call may take minutes."""
_MIN_TIMEOUT_SECONDS = 60
"""For a subgraph. A runtime that compiles in each call extends it by its earlier durations."""
_MIN_MESSAGE_SIMILARITY = 0.6
"""The share of equal words in two messages about one failure, whose names and sizes differ."""
_WORD = re.compile(r"[A-Za-z]+")


class SearchAbortedError(Exception):
    """The search cannot continue. The message is the reason, as a clause."""


@dataclass
class Probe:
    """One call of the runtime."""

    subgraph: Subgraph
    results: dict[ir.Value, np.ndarray] = field(default_factory=dict)
    error: GraphlabError | None = None


class Prober:
    """Runs parts of `model` on its runtime. It calls `report_progress` before each call."""

    def __init__(
        self, model: Model, run: ReferenceRun, report_progress: Callable[[], object]
    ) -> None:
        self.call_count = 0
        self.success_count = 0
        self._model = model
        self._run = run
        self._report_progress = report_progress

    def run_subgraph(self, subgraph: Subgraph) -> Probe:
        """Call the runtime. Raises SearchAbortedError after `MAX_CALL_COUNT` calls."""
        if not subgraph.outputs:
            return Probe(subgraph)
        if self.call_count >= MAX_CALL_COUNT:
            raise SearchAbortedError(f"it reached its limit of {MAX_CALL_COUNT} calls")
        self._report_progress()
        model, feeds = self._run.extract_model(subgraph, self._model)
        runtime = model.runtime
        assert isinstance(runtime, GraphRuntime)
        self.call_count += 1
        try:
            with runtime.open_session(model) as session:
                outputs = session.run_graph(feeds, _MIN_TIMEOUT_SECONDS)
        except WriteError:
            raise
        except MissingOutputsError as error:  # a runtime may remove an Identity with its output
            return self.create_probe(subgraph, error.outputs)
        except GraphlabError as error:
            return Probe(subgraph, error=error.with_traceback(None))
        return self.create_probe(subgraph, dict(zip(_list_names(subgraph), outputs, strict=True)))

    def create_probe(self, subgraph: Subgraph, outputs: Mapping[str, Any]) -> Probe:
        """Return the probe of a call that returned `outputs`."""
        self.success_count += 1
        results = {}
        for value in subgraph.outputs:
            data = outputs.get(str(value.name))
            if isinstance(data, np.ndarray):
                results[value] = data
        return Probe(subgraph, results)

    def describe_error(self, error: GraphlabError) -> str:
        """Return the message of `error` without the model's name, which every message has."""
        return str(error).removeprefix(f"{self._model.name}: ").rstrip(".")

    def is_same_failure(self, error: GraphlabError | None, original: GraphlabError) -> bool:
        """A subgraph may fail for a reason of its own, which must not lead the search astray."""
        if error is None:
            return False
        for error_class in (TimeLimitError, WorkerCrashError):
            if isinstance(error, error_class) or isinstance(original, error_class):
                return isinstance(error, error_class) and isinstance(original, error_class)
        matcher = difflib.SequenceMatcher(
            a=_WORD.findall(self.describe_error(error)),
            b=_WORD.findall(self.describe_error(original)),
            autojunk=False,
        )
        return matcher.ratio() >= _MIN_MESSAGE_SIMILARITY


def _list_names(subgraph: Subgraph) -> list[str]:
    return [str(value.name) for value in subgraph.outputs]
