"""The ways to ask a pool whether a recheck is unnecessary."""

from surefoot.control.protocols import Estimate, Recheck
from surefoot.experience.pool import Pool, experience_of
from surefoot.text.terms import hashed, terms

_NO_SUPPORT = "too few past rechecks resemble this one"


class Vote:
    """The paper's: the labels of the nearest units by BM25, asked with the onset and the window before it."""

    slow = False

    def __init__(self, pool: Pool) -> None:
        self._experience = experience_of(pool)

    def estimate(self, recheck: Recheck) -> Estimate:
        return self._vote(recheck, self._window(recheck))

    def _window(self, recheck: Recheck) -> list[int]:
        return hashed(terms(recheck.before[-self._experience.table.window :]))

    def _vote(self, recheck: Recheck, window: list[int]) -> Estimate:
        vote, neighbours = self._experience.recall(window + hashed(terms(recheck.onset)))
        return Estimate(vote, vote, neighbours, _NO_SUPPORT if vote is None else None)


class Regression(Vote):
    """The pool's regression, trusted only on familiar text. The vote comes along as evidence."""

    def __init__(self, pool: Pool) -> None:
        """This takes a while if the pool has yet to be fitted."""
        super().__init__(pool)
        fits = self._experience.fits
        self._model, self._familiarity = fits.regression, fits.familiarity

    def estimate(self, recheck: Recheck) -> Estimate:
        table, window = self._experience.table, self._window(recheck)
        voted = self._vote(recheck, window)
        # The onset is left out of this test, since it sounds the same whatever the subject.
        doubt = self._familiarity.doubt(table, hashed(terms(recheck.before[: -table.window])) + window)
        p = self._model.p_unnecessary(table, recheck, window)
        return Estimate(p, voted.vote, voted.neighbours, voted.doubt or doubt)
