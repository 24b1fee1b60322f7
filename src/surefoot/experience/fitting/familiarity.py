"""Whether a thought is like those in the pool at all. What holds for mathematics says nothing about code or chat."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from surefoot.experience.table import Table
from surefoot.text.terms import KIND, LEFT_OUT, QUANTITY, WORD

_TAIL = 0.03  # the share of the pool's own windows that fail each test; whole thoughts, being longer, fail less
_SMOOTHING = 0.5


@dataclass(frozen=True)
class Familiarity:
    problems: NDArray[Any]
    """In how many problems each term of the vocabulary occurs."""
    floors: NDArray[Any]
    """The least usual that a text's words may be, and its least share of numbers and operators."""

    def doubt(self, table: Table, hashes: list[int]) -> str | None:
        words = {term for term in hashes if term & KIND == WORD}
        if words:
            known = self.problems[table.look_up(words)]
            usual = np.log1p(known / _SMOOTHING).sum() / len(words)
            if usual < self.floors[0]:
                return "the thought's vocabulary is unlike the pool's"
        if sum(term & KIND == QUANTITY for term in hashes) < self.floors[1] * max(len(hashes), 1):
            return "the thought has far less mathematics than the pool's"
        return None

    @classmethod
    def fit(cls, table: Table) -> "Familiarity":
        size, width = len(table), len(table.vocabulary)
        around = [table.bags["before"], table.bags["after"]]
        units = np.concatenate([bags.units() for bags in around]).astype(np.int64)
        terms = np.concatenate([bags.terms for bags in around]).astype(np.int64)
        counts = np.concatenate([bags.counts for bags in around])
        kinds = table.vocabulary[terms] & KIND
        problems = np.bincount(np.unique(table.groups[units] * width + terms) % width, minlength=width)

        quantities = np.bincount(units, counts * (kinds == QUANTITY), size) / np.bincount(units, counts, size).clip(1)
        unit, word = np.divmod(np.unique((units * width + terms)[kinds == WORD]), width)
        left_out = table.vocabulary[terms] == LEFT_OUT[WORD]  # words that a new thought would not find either
        problems[table.look_up(LEFT_OUT)] = 1
        words = np.bincount(unit, table.vocabulary[word] != LEFT_OUT[WORD], size)
        words += np.bincount(units, counts * left_out, size)
        # Less one, since a new thought can't count on its own problem being in the pool.
        usual = np.bincount(unit, np.log1p((problems[word] - 1) / _SMOOTHING), size)[words > 0] / words[words > 0]
        floors = [np.quantile(values, _TAIL) if len(values) else 0.0 for values in (usual, quantities)]
        return cls(problems.astype(np.uint32), np.array(floors))
