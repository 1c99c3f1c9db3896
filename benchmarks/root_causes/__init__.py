"""How often `gl.diff` names the true cause of a fault, and fixes it.

Each class of fault is an ONNX file without names, against the PyTorch module that it should equal.
A pattern such as `root_causes:rotary` selects classes. `dumps` uses dumped tensors as the
reference, `module` compares the faulty module itself, and `dynamo` uses PyTorch's newer exporter.
"""

import importlib
import re
from collections import Counter
from collections.abc import Iterator

from root_causes.harness import FaultClass, Outcome, judge_fault_class

GROUPS = ("cnn", "transformer", "recurrent", "integers", "held_out", "second_held_out")
MODES = ("dumps", "module", "dynamo")
VERDICTS = ("true", "unknown", "false", "error")


def list_fault_classes(group: str) -> list[FaultClass]:
    return importlib.import_module(f"root_causes.{group}").FAULT_CLASSES


def generate_rows(*patterns: str) -> Iterator[dict[str, str | float]]:
    mode = next((pattern for pattern in patterns if pattern in MODES), "")
    selection = "|".join(pattern for pattern in patterns if pattern not in MODES)
    outcomes_by_group: dict[str, list[Outcome]] = {}
    for group in GROUPS:
        for fault_class in list_fault_classes(group):
            if not re.search(selection, f"{group} {fault_class.name}"):
                continue
            try:
                outcome = judge_fault_class(fault_class, mode)
            except Exception as error:  # counts as a failure of this class only
                outcome = Outcome("error", "no", repr(error))
            if outcome:
                outcomes_by_group.setdefault(group, []).append(outcome)
                yield {"group": group, "class": fault_class.name, **outcome._asdict()}
    for group, outcomes in outcomes_by_group.items():
        verdicts = Counter(outcome.verdict for outcome in outcomes)
        yield {
            "group": group,
            "classes": len(outcomes),
            **{verdict: verdicts[verdict] for verdict in VERDICTS},
            "fixed": sum(outcome.fixed == "yes" for outcome in outcomes),
        }
