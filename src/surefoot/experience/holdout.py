"""A pool as it must look to a problem that it has units of, when that problem is being evaluated."""

import copy

import numpy as np

from surefoot.errors import SurefootError
from surefoot.experience.fitting.fits import Fits
from surefoot.experience.pool import Pool, experience_of
from surefoot.experience.units import PRINT_BITS, fingerprint

ALIKE = 0.53  # the share of two fingerprints that must agree: a half, and of the rest what does so by chance
_FOLDS = 5


class Holdout:
    """Retrieval skips the problem's own units. The regression is one fitted without the fifth of problems it is in."""

    def __init__(self, pool: Pool) -> None:
        self._pool, self._whole = pool, experience_of(pool)
        _ = self._whole.index  # built before the copies are made, so that they share it
        table = self._whole.table
        _, firsts = np.unique(table.groups, return_index=True)
        self._prints = table.problem[firsts]  # by group
        self._named = self._prints.any(axis=1)
        self._fits: dict[frozenset[int], Fits] = {}

    def without(self, problem: str, refit: bool) -> tuple[Pool, int]:
        """The pool, and how many units are left out of it."""
        groups = np.flatnonzero(
            (((self._prints ^ fingerprint(problem)) & PRINT_BITS == 0).mean(axis=1) >= ALIKE) & self._named
        )
        if not len(groups):
            return self._pool, 0
        table, experience = self._whole.table, copy.copy(self._whole)
        experience.hidden = np.flatnonzero(np.isin(table.groups, groups))
        if refit:
            folds = frozenset((groups % _FOLDS).tolist())
            if folds not in self._fits:
                rest = table.only(~np.isin(table.groups % _FOLDS, list(folds)))
                if rest.necessary.all() or not rest.necessary.any():
                    raise SurefootError("The pool has too few problems to be fitted without an evaluated one.")
                self._fits[folds] = Fits(rest)
            experience.fits = self._fits[folds]
        return Pool(experience, ""), len(experience.hidden)
