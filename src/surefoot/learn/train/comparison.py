"""Whether a new pool predicts better than the one in use, on problems that neither has learned from."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from surefoot.experience.pool import Pool, experience_of
from surefoot.experience.table import Table
from surefoot.experience.units import PRINT_BITS
from surefoot.learn.train.health import FEWEST_PROBLEMS, auc_within_models
from surefoot.report.statistics import shares

FEWEST_OF_EACH = 10
"""Problems with a necessary recheck, and with an unnecessary one."""
_ABOVE_CHANCE = 0.55
"""For the low end of the AUC's interval. That leaves out the luck of the folds, so noise clears 0.5 one time in ten."""


class PoolComparison(NamedTuple):
    wins: bool
    why: str


def compare_pools(challenger: Pool, present: Pool) -> PoolComparison:
    """The test is the challenger's units of problems that `present` has none of.

    The challenger estimates each by a fit that saw nothing of its problem. It must rank them better than chance, no
    worse than `present`, and with less error: one that only ever says the prior can have less error too.
    """
    experience, known = experience_of(challenger), experience_of(present)
    unseen = _unseen(experience.table, known.table)
    test = experience.table.only(unseen)
    problems, *of_each = (len(np.unique(test.groups[rows])) for rows in (slice(None), test.necessary, ~test.necessary))
    if problems < FEWEST_PROBLEMS or min(of_each) < FEWEST_OF_EACH:
        return PoolComparison(
            False,
            f"there are {problems:,} new problems, {of_each[0]:,} with a necessary recheck and {of_each[1]:,} with an "
            f"unnecessary one, and it takes {FEWEST_PROBLEMS}, {FEWEST_OF_EACH} and {FEWEST_OF_EACH} to tell",
        )
    estimated = experience.fits.regression.held_out[unseen], known.fits.regression.of_units(known.table, test)
    new, old = (auc_within_models(test, np.arange(len(test)), each) for each in estimated)
    errors = [np.bincount(test.groups, test.weights * (each - ~test.necessary) ** 2) for each in estimated]
    (gain,) = shares([(errors[1] - errors[0], np.bincount(test.groups, test.weights))])
    predicts = new.interval is not None and new.interval[0] > _ABOVE_CHANCE and (new.value or 0) >= (old.value or 0)
    return PoolComparison(
        predicts and gain.interval is not None and gain.interval[0] > 0,
        f"on {problems:,} held-out problems its AUC is {new.spell(1, 2)} against {old.spell(1, 2)}, and its gain in "
        f"Brier score is {gain.spell(1, 3)}",
    )


def _unseen(table: Table, known: Table) -> NDArray[Any]:
    """A unit that names no problem can't be held out by it."""
    prints = {row.tobytes() for row in known.problem & PRINT_BITS}
    return np.array([row.any() and row.tobytes() not in prints for row in table.problem & PRINT_BITS], bool)
