"""Compare an export that is split into several graph files, part by part.

A match of the encoder alone would say nothing about the decoder, so a directory's status is that
of its worst part.
"""

import re
from pathlib import Path
from typing import Any, NamedTuple

from graphlab.comparison.feeds import is_module
from graphlab.comparison.result import Diff
from graphlab.errors import GraphlabError, format_names
from graphlab.execution.input_preparation import has_raw_inputs
from graphlab.execution.loading import get_pretrained_source, open_resolved_source
from graphlab.model import Model
from graphlab.model.repository import ResolvedSource
from graphlab.model.sources import Dims

_STATELESS_PART_NAME = re.compile("encoder|vision|text_model|embedding")


class Part(NamedTuple):
    file_name: str
    model: ResolvedSource
    reference: ResolvedSource

    @property
    def is_decoder(self) -> bool:
        return not _STATELESS_PART_NAME.search(self.file_name)


def pair_parts(model: ResolvedSource, reference: ResolvedSource) -> list[Part]:
    """Return what to compare with what. Empty unless a side is a split export."""
    if model.parts and reference.parts:
        return [
            Part(path.name, _select_part(model, path), _find_part_by_name(reference, path.name))
            for path in model.parts
        ]
    if model.parts:
        paths = _find_comparable_parts(model, reference)
        return [Part(path.name, _select_part(model, path), reference) for path in paths]
    if reference.parts:
        paths = _find_comparable_parts(reference, model)
        return [Part(path.name, model, _select_part(reference, path)) for path in paths]
    return []


def choose_shared_inputs(parts: list[Part], inputs: Any, dims: Dims | None) -> Any:
    """Return raw inputs, from which each part's can be derived, or None to have them generated."""
    if has_raw_inputs(inputs):
        return inputs
    if inputs is not None or dims:
        names = format_names(part.file_name for part in parts)
        raise GraphlabError(
            f"The export is split into {names}, and arrays or dims= fit only one of them. "
            "Pass text, an image or a WAV file as inputs, or the path of one part."
        )
    preprocessor = parts[0].model.preprocessor or parts[0].reference.preprocessor
    return preprocessor.create_example() if preprocessor else None


def merge_part_diffs(diffs_by_file_name: dict[str, Diff]) -> Diff:
    """Return one diff, in which the name of each test case, output and tensor has its part's."""
    diffs = list(diffs_by_file_name.values())
    if len(diffs) == 1:
        return diffs[0]
    model_names = _join_names([diff.model_name for diff in diffs])
    reference_names = _join_names([diff.reference_name for diff in diffs])
    total = Diff(model_names, reference_names, diffs[0].output_tolerance)
    for file_name, diff in diffs_by_file_name.items():
        _add_part(total, file_name, diff)
    for diff in diffs:
        total.notes += [note for note in diff.notes if note not in total.notes]
    return total


def _select_part(export: ResolvedSource, path: Path) -> ResolvedSource:
    return ResolvedSource(path, export.preprocessor)


def _find_part_by_name(export: ResolvedSource, file_name: str) -> ResolvedSource:
    for path in export.parts:
        if path.name == file_name:
            return _select_part(export, path)
    names = format_names(path.name for path in export.parts)
    raise GraphlabError(
        f"The reference has no part {file_name!r}, but {names}. Pass the paths of two files."
    )


def _find_comparable_parts(export: ResolvedSource, other_side: ResolvedSource) -> list[Path]:
    """A module has every part. A graph is compared with the part that has its inputs."""
    source = other_side.source
    if is_module(source) or get_pretrained_source(source):
        return list(export.parts)
    if isinstance(source, Model | Path):
        input_names = _get_input_names(open_resolved_source(other_side))
        for path in export.parts:
            if _get_input_names(open_resolved_source(ResolvedSource(path))) == input_names:
                return [path]
    raise GraphlabError(
        f"{export.parts[0].parent} is split into {format_names(path.name for path in export.parts)}"
        ", and the other side has the inputs of none. Pass the path of the file to compare."
    )


def _get_input_names(model: Model) -> set[str | None]:
    return {value.name for value in model.graph.inputs}


def _join_names(names: list[str]) -> str:
    return " + ".join(dict.fromkeys(names))


def _add_part(total: Diff, file_name: str, diff: Diff) -> None:
    def qualify(name: str | None) -> str | None:
        return None if name is None else f"{file_name}: {name}"

    total.notes.append(f"{file_name}: {diff.headline}")
    for case in diff.cases:
        reason = case.reason if case.is_variant else qualify(case.reason)
        total.cases.append(case._replace(variation=f"{file_name}: {case.variation}", reason=reason))
    for row, is_variant in diff.outputs.values():
        qualified_row = row._replace(
            output=qualify(row.output), test_case=f"{file_name}: {row.test_case}"
        )
        key = qualified_row.output, qualify(row.reference_output)
        total.outputs[key] = qualified_row, is_variant
    for name, tensor_row in diff.rows.items():
        total.rows[f"{file_name}: {name}"] = tensor_row._replace(tensor=f"{file_name}: {name}")
    for fault in diff.faults:
        fault.test_case = f"{file_name}: {fault.test_case}"
    total.faults += diff.faults
    total.inconclusive_reason = total.inconclusive_reason or qualify(diff.inconclusive_reason)
    total.samples = diff.samples
    if diff.decode_steps:
        total.decode_steps = diff.decode_steps
    # The last part is the one that produces the model's predictions.
    total.prediction_count = diff.prediction_count
    total.matching_prediction_count = diff.matching_prediction_count
