"""Turn the sites that a search finds into faults, each with a reproducer for the vendor."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from graphlab.comparison import metrics
from graphlab.comparison.black_box.narrow_types import FLOAT16, NarrowType, find_storage_type
from graphlab.comparison.black_box.probes import Prober
from graphlab.comparison.black_box.search import FaultSite
from graphlab.comparison.black_box.subgraphs import ReferenceRun
from graphlab.comparison.black_box.tensor_checks import TensorCheck
from graphlab.comparison.causes import Cause, CauseKind
from graphlab.comparison.fault import Fault
from graphlab.comparison.reproducers import save_reproducer
from graphlab.display import format_count
from graphlab.errors import format_names
from graphlab.model import Model, TensorType
from graphlab.model.graph import get_input_values, get_output_values
from graphlab.model.types import is_float
from graphlab.system.paths import expand_path

_MAX_RESIDUAL_RATIO = 0.01
"""A factor or an offset explains an error if it leaves at most this share of it."""
_MAX_NAMED_OP_TYPES = 6
_UNFINISHED_NOTE = "The search did not finish, so the saved model is not the smallest"
_NUMBER = re.compile(r"[\d.,]+")
_MAX_FLOAT16 = float(np.finfo(np.float16).max)


@dataclass
class Reproducer:
    model: Model
    feeds: dict[str, Any]
    expected: dict[str, Any]
    actual: dict[str, Any]
    """Empty if the runtime fails."""


@dataclass(repr=False, eq=False)
class RuntimeFault(Fault):
    """A fault of the runtime under test. The model is correct, so it has no fix."""

    reproducer: Reproducer | None = field(default=None, kw_only=True)

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write the smallest model on which the runtime went wrong, as a bug report.

        Beside it are inputs.npz, expected.npz, report.txt, and any outputs as actual.npz.

        Args:
            folder: The output directory. It is created if it does not exist.

        Returns:
            The path of the model file.

        Raises:
            GraphlabError: The model cannot be written, or it would replace a file that does not
                belong to an earlier reproducer.
        """
        reproducer = self.reproducer
        assert reproducer is not None
        return save_reproducer(
            reproducer.model,
            expand_path(folder),
            reproducer.feeds,
            reproducer.expected,
            self.model or reproducer.model,
            actual=reproducer.actual,
            report=_format_report(self, reproducer),
        )


@dataclass
class FaultBuilder:
    model: Model
    """On the runtime under test."""
    runtime_name: str
    run: ReferenceRun
    prober: Prober
    narrow_type: NarrowType | None

    def build_fault(self, site: FaultSite) -> RuntimeFault:
        nodes = site.nodes
        check = site.check
        cause = self._describe_cause(site)
        value = check.value if check else get_output_values(nodes[-1])[0]
        is_full_graph = self._is_full_graph(site)
        source_lines = map(self.model.format.get_source_line, reversed(nodes))
        return RuntimeFault(
            ops=[] if is_full_graph else [str(node.name) for node in nodes],
            cause=cause.message if site.is_minimal else f"{cause.message}. {_UNFINISHED_NOTE}",
            remedy=self._describe_remedy(site),
            mistake=None if is_full_graph else self._identify_mistake(site, cause),
            cause_kind=cause.kind,
            tensor=str(value.name),
            reference=str(value.name) if check else "",
            errors=check.errors if check else metrics.INCOMPARABLE_METRICS,
            source=next(filter(None, source_lines), None) if not is_full_graph else None,
            actual=check.actual if check else np.zeros(0),
            expected=check.expected if check else np.zeros(0),
            is_deployment_only=True,
            reproducer=self._build_reproducer(site),
        )

    def _identify_mistake(self, site: FaultSite, cause: Cause) -> str:
        """Return a text that is equal for the same symptom in ops of the same types."""
        if site.check is None:
            return cause.message
        return _NUMBER.sub("", cause.message)

    def _is_full_graph(self, site: FaultSite) -> bool:
        """Return whether `site` says nothing about which op is at fault."""
        if site.affects_any_op:
            return True
        return not site.is_minimal and len(site.nodes) == len(self.run.nodes)

    def _build_reproducer(self, site: FaultSite) -> Reproducer:
        probe = site.reproducer.probe
        model, feeds = self.run.extract_model(probe.subgraph, self.model)
        return Reproducer(
            model,
            feeds,
            expected={str(value.name): self.run.cache[value] for value in probe.subgraph.outputs},
            actual={str(value.name): array for value, array in probe.results.items()},
        )

    def _describe_cause(self, site: FaultSite) -> Cause:
        subject = self._describe_ops(site)
        if error := site.reproducer.probe.error:
            if site.untested_count:
                others = format_count(site.untested_count, "later instance")
                subject += f", and on some or all of {others}"
            return Cause(CauseKind.LOGIC, f"on {subject}, {self.prober.describe_error(error)}")
        assert site.check is not None
        cause = self._describe_wrong_tensor(site.check)
        message = f"on {subject}, {self.runtime_name} {cause.message}"
        if site.is_minimal and site.is_hidden_by_outputs and len(site.nodes) > 1:
            message += ". They are right when each tensor is an output, which stops a fusion"
        return Cause(cause.kind, message)

    def _describe_ops(self, site: FaultSite) -> str:
        nodes = site.nodes
        if site.affects_any_op:
            is_dynamic = site.reproducer.probe.subgraph.style.is_dynamic
            return "any graph with dynamic dimensions" if is_dynamic else "any graph"
        if self._is_full_graph(site):
            return "the full graph"
        if len(nodes) == 1:
            return f"this {nodes[0].op_type}"
        if len(nodes) > _MAX_NAMED_OP_TYPES:
            return f"these {len(nodes):,} ops"
        return f"{' + '.join(node.op_type for node in nodes)} together"

    def _describe_remedy(self, site: FaultSite) -> str | None:
        if not site.is_minimal:
            return None
        if site.reproducer.probe.subgraph.style.is_dynamic:
            return "give the model static shapes, with gl.passes.fix_shapes"
        if site.affects_any_op:
            return f"check the setup of {self.runtime_name}, and that it runs the file that it gets"
        inner_names = [str(value.name) for value in _find_inner_values(site)]
        if site.is_hidden_by_outputs and inner_names:
            workaround = f"disable that fusion or make {format_names(inner_names)} an output"
        elif len(site.nodes) == 1:
            workaround = "replace this op or run it on another runtime"
        else:
            workaround = "replace one of these ops or run it on another runtime"
        return f"send the files of fault.save to the runtime's vendor; until then, {workaround}"

    def _describe_wrong_tensor(self, check: TensorCheck) -> Cause:
        """Return a predicate on the runtime. Only a pattern that the values confirm is named."""
        actual = check.actual
        expected = check.expected
        if actual.shape != expected.shape:
            message = f"gives shape {list(actual.shape)} in place of {list(expected.shape)}"
            return Cause(CauseKind.LOGIC, message)
        if not is_float(expected.dtype):
            wrong_count = np.count_nonzero(actual != expected)
            return Cause(CauseKind.LOGIC, f"gets {wrong_count:,} of {expected.size:,} values wrong")
        if not np.isfinite(check.errors.max_abs):
            return self._describe_non_finite_tensor(check)
        if storage_type := find_storage_type(actual, expected):
            return Cause(CauseKind.PRECISION, f"rounds the result to {storage_type.name}")
        if np.array_equal(np.sort(actual, axis=None), np.sort(expected, axis=None)):
            return Cause(CauseKind.LAYOUT, "gives the right values in the wrong order")
        return Cause(CauseKind.LOGIC, _describe_linear_error(actual, expected))

    def _describe_non_finite_tensor(self, check: TensorCheck) -> Cause:
        if self.narrow_type is FLOAT16:
            for node in check.nodes:
                for value in (*get_input_values(node), *get_output_values(node)):
                    data = self.run.cache[value]
                    if metrics.is_float_array(data) and np.abs(data).max(initial=0) > _MAX_FLOAT16:
                        message = f"overflows float16, as {value.name!r} exceeds {_MAX_FLOAT16:,g}"
                        return Cause(CauseKind.PRECISION, message)
        is_wrong = np.isfinite(check.actual) != np.isfinite(check.expected)
        wrong_count = np.count_nonzero(is_wrong)
        message = f"differs by NaN or Inf in {wrong_count:,} of {is_wrong.size:,} values"
        return Cause(CauseKind.LOGIC, message)


def _describe_linear_error(actual: np.ndarray, expected: np.ndarray) -> str:
    if not actual.any():
        return "gives only zeros"
    flat_actual = metrics.to_flat_float64(actual)
    flat_expected = metrics.to_flat_float64(expected)
    with np.errstate(all="ignore"):
        error = flat_actual - flat_expected
        max_residual = _MAX_RESIDUAL_RATIO * np.linalg.norm(error)
        factor = flat_actual @ flat_expected / (flat_expected @ flat_expected)
        is_scaled = np.linalg.norm(flat_actual - factor * flat_expected) <= max_residual
        is_shifted = np.linalg.norm(error - error.mean()) <= max_residual
    if is_scaled and not is_shifted:
        return f"gives {factor:.5g} times the right values"
    if is_shifted and not is_scaled:
        return f"adds {error.mean():.3g} to the right values"
    return "gives wrong values"


def _find_inner_values(site: FaultSite) -> list[ir.Value]:
    """Return the tensors that only the ops of `site` read."""
    values = []
    for node in site.nodes:
        for value in get_output_values(node):
            consumers = set(value.consumers())
            if consumers and consumers.issubset(site.nodes) and not value.is_graph_output():
                values.append(value)
    return values


def _format_report(fault: RuntimeFault, reproducer: Reproducer) -> str:
    lines = [fault.cause[0].upper() + fault.cause[1:] + ".", ""]
    lines += [f"op {node.name!r}: {node.op_type}" for node in reproducer.model.graph]
    for name, data in reproducer.feeds.items():
        lines.append(f"input {name!r}: {TensorType.from_data(data)}")
    for name, expected in reproducer.expected.items():
        line = f"output {name!r}: {TensorType.from_data(expected)}"
        if name in reproducer.actual:
            errors = metrics.measure_errors(reproducer.actual[name], expected)
            line += f", relative L2 error {errors.rel_l2:.3g}, largest error {errors.max_abs:.3g}"
        lines.append(line)
    lines += ["", "On inputs.npz, the model must give expected.npz."]
    if reproducer.actual:
        lines.append("The runtime gave actual.npz.")
    return "\n".join(lines) + "\n"
