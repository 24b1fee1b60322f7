"""What is fitted to a pool's units. Each fit is made when it is first needed, unless the pool's file has it."""

from functools import cached_property
from typing import Any

from surefoot.experience.familiarity import Familiarity
from surefoot.experience.necessity import MARKED, PLAIN, Necessity
from surefoot.experience.risk import Risks
from surefoot.experience.table import Table
from surefoot.records.archive import Arrays, require

NAME = "necessity-2"
_STORED = {"necessity-1": ("necessity", "familiarity"), NAME: ("necessity", "marked", "familiarity")}
"""What a file holds, by the name in its header. Any other cache is ignored, and fitted again."""


def _kept(fit: str, part: str) -> bool:
    return part != "fields" and (part != "held_out" or fit == "marked")


class Fits:
    def __init__(self, table: Table) -> None:
        self._table = table

    @cached_property
    def necessity(self) -> Necessity:
        return Necessity.fit(self._table, PLAIN)

    @cached_property
    def marked(self) -> Necessity:
        return Necessity.fit(self._table, MARKED)

    @cached_property
    def familiarity(self) -> Familiarity:
        return Familiarity.fit(self._table)

    @cached_property
    def risks(self) -> Risks:
        return Risks.of(self._table, self.marked.held_out)

    def pack(self) -> Arrays:
        fits = ((name, vars(getattr(self, name))) for name in _STORED[NAME])
        return {f"{name}.{part}": array for name, parts in fits for part, array in parts.items() if _kept(name, part)}

    @classmethod
    def unpack(cls, table: Table, cache: Any, arrays: Arrays) -> "Fits":
        fits, width = cls(table), len(table.vocabulary)
        for name in _STORED.get(cache, ()):
            own = {key.partition(".")[2]: array for key, array in arrays.items() if key.startswith(f"{name}.")}
            if name == "familiarity":
                fits.familiarity = Familiarity(**own)
                require(own["problems"].shape == (width,) and own["floors"].shape == (2,))
                continue
            fields = MARKED if name == "marked" else PLAIN
            setattr(fits, name, Necessity(fields, **own))
            require(own["idf"].shape == own["coefficients"].shape == (len(fields), width) and own["rest"].shape == (5,))
            require(fields is PLAIN or own["held_out"].shape == (len(table),))
        return fits
