"""Group the faults that are one mistake, repeated in several layers."""

from collections.abc import Iterable
from dataclasses import dataclass

from graphlab.comparison.fault import Fault
from graphlab.errors import format_names

_MAX_LISTED_LOCATIONS = 3


@dataclass(frozen=True, repr=False)
class Finding:
    """One mistake, with a fault for each of its locations."""

    faults: list[Fault]

    @property
    def cause(self) -> str:
        """The cause at the first location. The others differ only in the names."""
        return self.faults[0].cause

    @property
    def locations(self) -> list[list[str]]:
        """The faulty ops of each location."""
        return [fault.ops for fault in self.faults]

    def __repr__(self) -> str:
        first_fault, *other_faults = self.faults
        if not other_faults:
            return repr(first_fault)
        names = format_names([fault.ops[-1] for fault in other_faults], _MAX_LISTED_LOCATIONS)
        return f"In {len(self.faults)} locations: {first_fault!r}. The same at {names}"


def group_faults(faults: Iterable[Fault]) -> list[Finding]:
    """Return the findings in the order of their first faults. An unknown cause is never shared."""
    faults_by_mistake: dict[object, list[Fault]] = {}
    for fault in faults:
        faults_by_mistake.setdefault(fault.mistake or fault, []).append(fault)
    return list(map(Finding, faults_by_mistake.values()))
