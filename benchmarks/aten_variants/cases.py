"""The cases of the sweep, as Python expressions over shared inputs.

In a template, `{a|b}` stands for each of its alternatives. Combinations that PyTorch rejects are
skipped. The group `known_differences` has the cases that docs/pytorch.md lists under its limits.
"""

import itertools
import random
import re
from pathlib import Path

import torch

# A template with more combinations gives a seeded sample of them.
MAX_CASES_PER_TEMPLATE = 16
ALTERNATIVES = re.compile(r"\{(.*?)\}")


def read_groups(path: Path) -> dict[str, list[str]]:
    """Return the templates, one on each line, under each `[group]` heading."""
    groups = {}
    for section in path.read_text().split("\n\n"):
        heading, *templates = section.splitlines()
        groups[heading.strip("[]")] = templates
    return groups


GROUPS = read_groups(Path(__file__).with_name("templates.txt"))


def expand_template(template: str) -> list[str]:
    alternatives = [choice.split("|") for choice in ALTERNATIVES.findall(template)]
    combinations = list(itertools.product(*alternatives))
    # The first choice is usually the op, and each op gets at least one case.
    case_count = max(MAX_CASES_PER_TEMPLATE, len(alternatives[0]) if alternatives else 0)
    if len(combinations) > case_count:
        combinations = random.Random(template).sample(combinations, case_count)
    pattern = ALTERNATIVES.sub("{}", template)
    return [pattern.format(*combination) for combination in combinations]


def generate_inputs(seed: int, growth: int = 0) -> dict[str, torch.Tensor]:
    """Return the inputs by name. `growth` enlarges the batch and the spatial dimensions."""
    torch.manual_seed(seed)
    rows = 4 + growth
    batch = 2 + growth
    special_values = torch.tensor([0, -0.0, 0.5, -1.5, 2.5, 1e-6, 100, -100, 1, -1])
    non_finite_values = torch.tensor([torch.nan, torch.inf, -torch.inf, 0, 1, -2])
    return {
        "scalar": torch.randn(()),
        "vector": torch.randn(6),
        "x": torch.randn(rows, 6),
        "y": torch.randn(rows, 6),
        "square": torch.randn(3, 3) + 3 * torch.eye(3),
        "sequence": torch.randn(batch, 4, 9 + 3 * growth),
        "image": torch.randn(batch, 4, 7 + 3 * growth, 10 + growth),
        "volume": torch.randn(batch, 2, 5 + growth, 6, 7),
        "signal": torch.randn(batch, 64 + 8 * growth),
        "spectrum": torch.randn(batch, 9, 6 + growth, 2),
        "grid": torch.rand(batch, 3, 5, 2) * 2.6 - 1.3,
        "weight": torch.randn(4, 4, 3, 3),
        "special": special_values[torch.randperm(len(special_values))],
        "nonfinite": non_finite_values[torch.randperm(len(non_finite_values))],
        "ints": torch.randint(-9, 10, (rows, 6)),
        "divisors": torch.randint(1, 5, (rows, 6)) * (torch.randint(2, (rows, 6)) * 2 - 1),
        "index": torch.randint(4, (rows, 6)),
        "labels": torch.randint(4, (rows,)),
        "permutation": torch.randperm(4),
        "mask": torch.rand(rows, 6) > 0.5,
    }
