"""What is fitted to a pool's units. Each fit is made when it is first needed, unless the pool's file has it."""

from functools import cached_property
from typing import Any

from surefoot.experience.fitting.familiarity import Familiarity
from surefoot.experience.fitting.regression import FIELDS, LogisticModel
from surefoot.experience.table import Table
from surefoot.records.archive import Arrays, require

NAME = "necessity-3"
_READABLE = ("necessity-2", NAME)
"""Names in a file's header. Any other cache is ignored, and fitted again."""


class Fits:
    def __init__(self, table: Table) -> None:
        self._table = table

    @cached_property
    def regression(self) -> LogisticModel:
        return LogisticModel.fit(self._table)

    @cached_property
    def familiarity(self) -> Familiarity:
        return Familiarity.fit(self._table)

    def pack(self) -> Arrays:
        regression, familiarity = self.regression, self.familiarity
        return {
            "marked.idf": regression.idf,
            "marked.coefficients": regression.coefficients,
            "marked.rest": regression.rest,
            "marked.held_out": regression.held_out,
            "familiarity.problems": familiarity.problems,
            "familiarity.floors": familiarity.floors,
        }

    @classmethod
    def unpack(cls, table: Table, cache: Any, arrays: Arrays) -> "Fits":
        fits, width = cls(table), len(table.vocabulary)
        if cache in _READABLE:
            idf, coefficients = arrays["marked.idf"], arrays["marked.coefficients"]
            rest, held_out = arrays["marked.rest"], arrays["marked.held_out"]
            problems, floors = arrays["familiarity.problems"], arrays["familiarity.floors"]
            require(idf.shape == coefficients.shape == (len(FIELDS), width))
            require(rest.shape == (5,) and held_out.shape == (len(table),))
            require(problems.shape == (width,) and floors.shape == (2,))
            fits.regression = LogisticModel(idf, coefficients, rest, held_out)
            fits.familiarity = Familiarity(problems, floors)
        return fits
