"""How many of the checks that would have found a mistake a threshold loses, and the threshold for a chosen risk.

This is conformal risk control (Angelopoulos et al., ICLR 2024), on cross-validated estimates.
Checks of one problem are far from independent, so the problem is the unit: its loss is the share of its necessary
checks that are skipped or come after an ending.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from surefoot.experience.table import Table

_THRESHOLDS = np.arange(250, 501) / 500


@dataclass(frozen=True)
class Risks:
    problems: int
    """Those with a necessary check, which alone say anything of the risk."""
    bounds: NDArray[Any]
    """On a new problem's expected loss, at each threshold. It never rises."""

    @classmethod
    def of(cls, table: Table, held_out: NDArray[Any]) -> "Risks":
        """`held_out` is each unit's estimate by a fit that saw nothing of its problem."""
        answered = table.situation[:, 0] > 0
        ends = np.sort(held_out[answered])
        goes_on = ends.searchsorted(_THRESHOLDS, "right") / len(ends) if len(ends) else np.zeros(len(_THRESHOLDS))
        losses = defaultdict(list)
        for (problem, *_), thought in _thoughts(table).items():
            highest, seen = 0.0, 0
            for unit in thought:
                if table.necessary[unit]:
                    # An earlier check that is not in the pool is as likely as any other to have ended the thought.
                    missing = max(table.situation[unit, 3] - seen, 0)
                    kept = (max(highest, held_out[unit]) <= _THRESHOLDS) * goes_on**missing
                    losses[problem].append(1 - kept)
                if answered[unit]:
                    highest, seen = max(highest, held_out[unit]), seen + 1
        total = sum((np.mean(each, axis=0) for each in losses.values()), np.zeros(len(_THRESHOLDS)))
        return cls(len(losses), (total + 1) / (len(losses) + 1))  # as if one more problem had lost all

    def threshold(self, risk: float) -> float | None:
        """The lowest one whose bound is within `risk`. None if there are too few problems for any."""
        within = _THRESHOLDS[self.bounds <= risk + 1e-9]
        return float(within[0]) if len(within) else None

    def least(self, risk: float, floor: float) -> float:
        """The threshold to act on, no lower than `floor`. It is 1 for a risk that can't be bounded."""
        return max(floor, self.threshold(risk) or 1.0)

    def bound(self, threshold: float) -> float:
        below = self.bounds[threshold + 1e-9 >= _THRESHOLDS]
        return float(below[-1]) if len(below) else 1.0


def problems_needed(risk: float) -> int:
    return math.ceil(1 / risk - 1 - 1e-9)


def _thoughts(table: Table) -> dict[tuple[Any, str, str], list[int]]:
    """The units of each thought that ran whole, in order, by its problem, its model and their ids to the last colon.

    A thought that names no problem is one by itself.
    """
    thoughts, named = defaultdict(list), table.problem.max(axis=1) > 0
    for unit in np.argsort(table.situation[:, 1], kind="stable").tolist():
        if not table.partial[unit]:
            name = table.ids[unit].rpartition(":")[0] or table.ids[unit]
            thoughts[table.groups[unit] if named[unit] else name, table.models[unit], name].append(unit)
    return thoughts
