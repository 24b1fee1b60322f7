"""What is fitted to a pool's units. Each fit is made when it is first needed, unless the pool's file has it."""

from functools import cached_property
from typing import Any

from surefoot.experience.familiarity import Familiarity
from surefoot.experience.necessity import FIELDS, Necessity
from surefoot.experience.risk import Risks
from surefoot.experience.table import Table
from surefoot.records.archive import Arrays, require

NAME = "necessity-3"
_READABLE = ("necessity-2", NAME)
"""Names in a file's header. Any other cache is ignored, and fitted again."""


class Fits:
    def __init__(self, table: Table) -> None:
        self._table = table

    @cached_property
    def marked(self) -> Necessity:
        return Necessity.fit(self._table)

    @cached_property
    def familiarity(self) -> Familiarity:
        return Familiarity.fit(self._table)

    @cached_property
    def risks(self) -> Risks:
        return Risks.of(self._table, self.marked.held_out)

    def pack(self) -> Arrays:
        fits = {"marked": self.marked, "familiarity": self.familiarity}
        return {f"{name}.{part}": array for name, fit in fits.items() for part, array in vars(fit).items()}

    @classmethod
    def unpack(cls, table: Table, cache: Any, arrays: Arrays) -> "Fits":
        fits, width = cls(table), len(table.vocabulary)

        def stored(name: str) -> Arrays:
            return {key.partition(".")[2]: array for key, array in arrays.items() if key.startswith(f"{name}.")}

        if cache in _READABLE:
            fits.marked = marked = Necessity(**stored("marked"))
            fits.familiarity = familiarity = Familiarity(**stored("familiarity"))
            require(marked.idf.shape == marked.coefficients.shape == (len(FIELDS), width))
            require(marked.rest.shape == (5,) and marked.held_out.shape == (len(table),))
            require(familiarity.problems.shape == (width,) and familiarity.floors.shape == (2,))
        return fits
