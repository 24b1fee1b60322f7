"""The pool: built from units, stored in one file, and asked for a recheck's nearest neighbours."""

import os
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from surefoot.control.events import Neighbour
from surefoot.control.protocols import CONTEXT
from surefoot.errors import SurefootError
from surefoot.experience.bm25 import Index
from surefoot.experience.fitting import fits
from surefoot.experience.privacy import without_text
from surefoot.experience.table import PRIOR, Table
from surefoot.experience.units import Unit
from surefoot.records import archive
from surefoot.text import terms

VERSION = 2
K = 30
MAX_UNITS = 2_000_000
WINDOW = 300
_SLACK = 1e-6


class Experience:
    """A pool's insides, for estimators. Safe to share between requests and threads."""

    def __init__(self, table: Table, name: str, fitted: fits.Fits | None = None) -> None:
        necessary = int(table.necessary.sum())
        if necessary < round(K * (1 - PRIOR)) or len(table) - necessary < round(K * PRIOR):
            has = (
                f"has {necessary} necessary and {len(table) - necessary} unnecessary rechecks" if table else "is empty"
            )
            raise SurefootError(
                f"{name} {has}, and a vote of {K} needs at least {K * (1 - PRIOR):.0f} necessary and "
                f"{K * PRIOR:.0f} unnecessary."
            )
        self.table = table
        self.hidden: NDArray[Any] | None = None
        """Units that are never recalled."""
        self.fits = fitted or fits.Fits(table)
        self._reach = int(2 * K / table.weights.mean()) + 1  # how many neighbours usually weigh enough

    @cached_property
    def index(self) -> Index:
        return Index(self.table)

    def recall(self, query: list[int]) -> tuple[float | None, tuple[Neighbour, ...]]:
        """The unnecessary share among the nearest units whose weights sum to K, and the nearest K of them.

        In a 7:3 pool every weight is 1, and this is the paper's vote. There is none if too few units share a term.
        """
        table = self.table
        scores = self.index.scores(table.look_up(query))
        if self.hidden is not None:
            scores[self.hidden] = 0
        reach = self._reach
        while True:
            nearest = _nearest(scores, reach)
            filled = table.weights[nearest].cumsum()
            enough = len(nearest) > 0 and filled[-1] >= K - _SLACK
            if enough or len(nearest) < reach:
                break
            reach *= 4
        vote = None
        if enough:
            voters = nearest[: filled.searchsorted(K - _SLACK) + 1]
            shares = table.weights[voters]
            shares[-1] -= filled[len(voters) - 1] - K  # the last counts only for what was missing
            # Rounded, so that 24 of 30 is not above 0.8.
            vote = round(1 - float(shares @ table.necessary[voters]) / K, 9)
        shown = nearest[:K]
        texts = table.texts
        return vote, tuple(
            Neighbour(
                table.ids[i],
                "necessary" if found else "unnecessary",
                score,
                ("".join(texts[i]) or None) if texts else None,
            )
            for i, found, score in zip(
                shown.tolist(), table.necessary[shown].tolist(), scores[shown].tolist(), strict=True
            )
        )


def _nearest(scores: NDArray[Any], count: int) -> NDArray[Any]:
    """At least the best `count` units that score at all, best first. Ties go to the earlier unit."""
    least = np.partition(scores, -count)[-count] if count < len(scores) else 0
    chosen = np.flatnonzero(scores >= least if least > 0 else scores > 0)
    return chosen[np.argsort(-scores[chosen], kind="stable")]


class Pool:
    """Past rechecks and how they ended. Make one with `build` or `load`."""

    def __init__(self, experience: Experience, credit: str) -> None:
        self._experience = experience
        self._credit = credit

    def __len__(self) -> int:
        return len(self._experience.table)

    @classmethod
    def build(cls, units: Iterable[Unit], *, keep_text: bool = False, window: int = WINDOW, credit: str = "") -> "Pool":
        """Any class balance will do. `window` is the characters kept on each side of an onset."""
        if not 0 < window <= CONTEXT:
            raise SurefootError(f"A pool's window must be from 1 to {CONTEXT} characters, not {window}.")
        table = Table.of(limited(units), window, keep_text)
        return cls(Experience(table if keep_text else without_text(table), "The pool"), credit)

    def save(self, path: str | os.PathLike[str]) -> None:
        experience = self._experience
        header, arrays = experience.table.pack()
        header = {"tokenizer": terms.NAME, "credit": self._credit, "fit": fits.NAME, **header}
        archive.write(Path(path), "pool", VERSION, header, arrays | experience.fits.pack())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Pool":
        with archive.read(Path(path), "pool", VERSION) as (header, arrays):
            if header["tokenizer"] != terms.NAME:
                raise SurefootError(f"The pool {path} uses a tokenizer that this release lacks: upgrade surefoot.")
            table = Table.unpack(header, arrays)
            fitted = fits.Fits.unpack(table, header.get("fit"), arrays)
            return cls(Experience(table, f"The pool {path}", fitted), header["credit"])


def experience_of(pool: Pool) -> Experience:
    return pool._experience


def credit_of(pool: Pool) -> str:
    return pool._credit


def require_room(units: int) -> None:
    if units > MAX_UNITS:
        raise SurefootError(f"A pool holds at most {MAX_UNITS:,} units.")


def limited(units: Iterable[Unit]) -> Iterable[Unit]:
    for number, unit in enumerate(units, 1):
        require_room(number)
        yield unit
