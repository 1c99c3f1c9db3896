"""The jobs, one for each column. A job returns its cell, or raises an exception."""

import fnmatch
import logging
import warnings
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from exports.case import Outputs
from exports.runtimes import make_module_runner, make_onnx_runner
from measurement import Row, compute_relative_error
from zoo import CACHE_DIRECTORY

import graphlab as gl
from architectures.catalog import ARCHITECTURES, Architecture
from architectures.native import run_c, run_ncnn
from graphlab.ui.graph_view_builder import build_graph_views

# As a share of the output's largest magnitude.
MAX_ERROR = 1e-3
NOT_APPLICABLE = "n/a"
CHECK_TARGETS = ("onnxruntime", "tensorrt")

logger = logging.getLogger(__name__)


class JobError(Exception):
    """A job finished with an incorrect result."""


class Subject:
    """One architecture, with the intermediate results that its jobs share."""

    def __init__(self, architecture: Architecture) -> None:
        self.architecture = architecture
        self.module = architecture.build_module()
        self.example = architecture.generate_inputs(1)
        self.probe = architecture.generate_inputs(1)
        self.expected = make_module_runner(self.module)(self.probe)
        self.directory = CACHE_DIRECTORY / "architectures" / architecture.name
        self.directory.mkdir(parents=True, exist_ok=True)

    @cached_property
    def model(self) -> gl.Model:
        return gl.load(self.module, self.example)

    @cached_property
    def onnx_history(self) -> gl.History:
        return gl.convert(self.model, "onnx")

    @cached_property
    def onnx_path(self) -> Path:
        path = self.directory / "net.onnx"
        self.onnx_history.model.save(path)
        np.savez(self.directory / "inputs.npz", **self.model.example_inputs)
        return path

    @cached_property
    def onnx_model(self) -> gl.Model:
        return gl.load(self.onnx_path, self.example)

    def cast_probe(self, model: gl.Model) -> list[np.ndarray]:
        """Return the probe in the element types of the inputs of `model`."""
        pairs = zip(self.probe, model.inputs.values(), strict=True)
        return [tensor.numpy().astype(declared.dtype) for tensor, declared in pairs]

    def judge_onnx_file(self, path: Path, history: gl.History) -> str:
        outputs = make_onnx_runner(path, list(self.model.inputs))(self.probe)
        return self.judge_outputs(outputs, history)

    def judge_outputs(self, outputs: Outputs, history: gl.History) -> str:
        """Return the largest error of `outputs`. Axes of size 1 are ignored, as ncnn has fewer."""
        errors = []
        for actual, expected in zip(outputs, self.expected, strict=True):
            if actual.squeeze().shape != expected.squeeze().shape:
                raise JobError(f"Expected the shape {expected.shape}, got {actual.shape}.")
            errors.append(compute_relative_error(actual.squeeze(), expected.squeeze()))
        error = np.max(errors)
        if not error <= MAX_ERROR:
            raise JobError(f"error={error:.1e}, with history.verified={history.verified}.")
        return f"{error:.0e}" if history.verified else f"{error:.0e}, unverified"


def open_module(subject: Subject) -> str:
    cell = f"{len(subject.model.graph)} ops"
    for note in subject.model.notes:
        logger.warning("%s: %s", subject.architecture.name, note)
    return f"{cell}, recorded" if subject.model.notes else cell


def draw_graph(subject: Subject) -> str:
    build_graph_views(subject.model)
    return "ok"


def diff_against_module(subject: Subject) -> str:
    diff = gl.diff(subject.onnx_path, subject.module, subject.example)
    if diff.status != "match":
        raise JobError(str(diff))
    return diff.status


def convert_to_onnx(subject: Subject) -> str:
    return subject.judge_onnx_file(subject.onnx_path, subject.onnx_history)


def simplify_onnx(subject: Subject) -> str:
    history = gl.rewrite(subject.onnx_model, "simplify")
    path = subject.directory / "simplified.onnx"
    history.model.save(path)
    op_counts = f"{len(subject.onnx_model.graph)} → {len(history.model.graph)}"
    return f"{op_counts} ops, {subject.judge_onnx_file(path, history)}"


def check_targets(subject: Subject) -> str:
    """ONNX Runtime runs each file, so a blocking finding for that target is a false alarm."""
    reports = {target: gl.check(subject.onnx_model, target) for target in CHECK_TARGETS}
    if not reports["onnxruntime"].ok:
        raise JobError(str(reports["onnxruntime"]))
    if reports["tensorrt"].ok:
        return "ok"
    findings = reports["tensorrt"].findings
    codes = {finding.code for finding in findings if finding.stage and finding.fix is None}
    return f"TensorRT: {', '.join(sorted(codes))}" if codes else "TensorRT: fixable"


def convert_to_ncnn(subject: Subject) -> str:
    if subject.architecture.has_data_dependent_shapes:
        return NOT_APPLICABLE
    history = gl.convert(subject.onnx_model, "ncnn")
    path = subject.directory / "net.param"
    history.model.save(path)
    feeds = dict(zip(history.model.inputs, subject.cast_probe(history.model), strict=True))
    return subject.judge_outputs(run_ncnn(path, feeds, list(history.model.outputs)), history)


def convert_to_c(subject: Subject) -> str:
    if subject.architecture.has_data_dependent_shapes:
        return NOT_APPLICABLE
    history = gl.convert(subject.onnx_model, "c")
    path = subject.directory / "net.c"
    history.model.save(path, side_file=True)
    outputs = [np.zeros_like(expected) for expected in subject.expected]
    run_c(path, subject.cast_probe(history.model), outputs)
    return subject.judge_outputs(outputs, history)


JOBS: dict[str, Callable[[Subject], str]] = {
    "open": open_module,
    "draw": draw_graph,
    "onnx": convert_to_onnx,
    "diff": diff_against_module,
    "simplify": simplify_onnx,
    "check": check_targets,
    "ncnn": convert_to_ncnn,
    "c": convert_to_c,
}
# The later jobs need the results of these.
PREREQUISITE_JOBS = ("open", "onnx")


def run_job(job_name: str, subject: Subject) -> tuple[str, bool]:
    """Return the cell, and whether the job succeeded. The reason for a failure is logged."""
    label = f"{subject.architecture.name}, {job_name}"
    try:
        return JOBS[job_name](subject), True
    except gl.GraphlabError as error:
        logger.warning("%s: %s", label, error)
        return "**rejected**", False
    except JobError as error:
        logger.warning("%s: %s", label, error)
        return "**wrong**", False
    except Exception:
        logger.exception(label)
        return "**crashed**", False


def measure_architecture(architecture: Architecture, job_names: list[str]) -> Row:
    subject = Subject(architecture)
    row = {"architecture": architecture.name, "domain": architecture.domain}
    row |= dict.fromkeys(job_names, "")
    for job_name in job_names:
        row[job_name], has_succeeded = run_job(job_name, subject)
        if not has_succeeded and job_name in PREREQUISITE_JOBS:
            break
    return row


def generate_rows(*patterns: str) -> Iterator[Row]:
    """Each of `patterns` is the name of a job, or a glob for an architecture's name or domain."""
    torch.set_num_threads(1)
    job_names = [name for name in JOBS if name in patterns] or list(JOBS)
    row_patterns = [pattern for pattern in patterns if pattern not in JOBS] or ["*"]
    for architecture in ARCHITECTURES:
        labels = [architecture.name, architecture.domain]
        if any(fnmatch.filter(labels, pattern) for pattern in row_patterns):
            with warnings.catch_warnings(action="ignore"):
                yield measure_architecture(architecture, job_names)
