"""The two ways to ask a pool whether a recheck is unnecessary."""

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
        window = recheck.before[-self._experience.table.window :]
        vote, neighbours = self._experience.recall(hashed(terms(f"{window} {recheck.onset}")))
        return Estimate(vote, vote, neighbours, _NO_SUPPORT if vote is None else None)


class Regression:
    """The pool's regression, trusted only on familiar text. The vote comes along as evidence."""

    slow = False

    def __init__(self, pool: Pool) -> None:
        self._experience = experience_of(pool)

    def estimate(self, recheck: Recheck) -> Estimate:
        experience, table = self._experience, self._experience.table
        window = hashed(terms(recheck.before[-table.window :]))
        vote, neighbours = experience.recall(window + hashed(terms(recheck.onset)))
        # The onset is left out of this test, since it sounds the same whatever the subject.
        doubt = experience.familiarity.doubt(table, hashed(terms(recheck.before[: -table.window])) + window)
        p = experience.necessity.p_unnecessary(table, recheck, window)
        return Estimate(p, vote, neighbours, _NO_SUPPORT if vote is None else doubt)
