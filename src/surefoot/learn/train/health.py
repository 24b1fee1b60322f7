"""Whether a pool can tell necessary rechecks from the rest, on problems that it has not seen."""

import copy
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from surefoot.experience.pool import Experience, Pool, credit_of, experience_of
from surefoot.experience.table import PRIOR, Table
from surefoot.jobs.progress import Progress
from surefoot.report.statistics import Share

FEWEST, FEWEST_PROBLEMS = 100, 30
"""Units of the rarer class, and problems, below which a pool is too small to help."""
_ONE_SIDED = 0.02
_MOST_VOTES = 1000  # of each class
_DRAWS = 200


@dataclass(frozen=True)
class PoolHealth:
    units: int
    necessary: int
    problems: int
    window: int
    has_text: bool
    models: dict[str, int]
    labellers: dict[str, int]
    credit: str
    auc: dict[str, Share]
    """Within each model, for the regression that `default` uses and for the vote of `paper`."""
    warnings: list[str]


def shortcomings(table: Table) -> list[str]:
    necessary, problems = int(table.necessary.sum()), len(np.unique(table.groups))
    rarer, name = min((necessary, "necessary"), (len(table) - necessary, "unnecessary"))
    found = []
    if rarer < FEWEST or problems < FEWEST_PROBLEMS:
        found.append(
            f"It is too small to help: it has {rarer:,} {name} rechecks and {problems:,} problems, and needs about "
            f"{FEWEST} and {FEWEST_PROBLEMS}."
        )
    if rarer < _ONE_SIDED * len(table):
        harder = ": collect on harder problems" * (name == "necessary")
        found.append(f"It is one-sided, with only {rarer / len(table):.1%} of its rechecks {name}{harder}.")
    return found


def health(pool: Pool) -> PoolHealth:
    experience = experience_of(pool)
    table = experience.table
    regression = auc_within_models(table, np.arange(len(table)), experience.fits.regression.held_out)
    auc = {"regression": regression, "vote": _vote_auc(experience)}
    warnings = shortcomings(table)
    if not any(each.interval and each.interval[0] > 0.5 for each in auc.values()):
        warnings.append("Neither AUC is clearly above 0.5, so it would skip rechecks as if by chance.")
    return PoolHealth(
        units=len(table),
        necessary=int(table.necessary.sum()),
        problems=len(np.unique(table.groups)),
        window=table.window,
        has_text=bool(table.texts),
        models=dict(Counter(table.models).most_common()),
        labellers=dict(Counter(table.labellers).most_common()),
        credit=credit_of(pool),
        auc=auc,
        warnings=warnings,
    )


def _vote_auc(whole: Experience) -> Share:
    """Each unit asks as it would in use, with its own problem's units hidden."""
    table, random, _ = whole.table, np.random.default_rng(0), whole.index
    classes = (np.flatnonzero(table.necessary == label) for label in (False, True))
    asked = np.concatenate([random.permutation(units)[:_MOST_VOTES] for units in classes])
    fields = [(bags, bags.lengths.cumsum(dtype=int)) for bags in (table.bags["before"], table.bags["onset"])]
    experience, votes = copy.copy(whole), []
    for unit in Progress("votes").over(asked.tolist(), len(asked)):
        query = []
        for bags, ends in fields:
            own = slice(ends[unit] - int(bags.lengths[unit]), ends[unit])
            query += table.vocabulary[bags.terms[own]].repeat(bags.counts[own]).tolist()
        experience.hidden = np.flatnonzero(table.groups == table.groups[unit])
        vote, _neighbours = experience.recall(query)
        votes.append(PRIOR if vote is None else vote)
    return auc_within_models(table, asked, np.array(votes))


def auc_within_models(table: Table, units: NDArray[Any], scores: NDArray[Any]) -> Share:
    """The AUC within each model, weighted by its necessary units: a model's name alone would predict much else.

    The interval comes from resampling problems.
    """
    models = np.unique(table.models, return_inverse=True)[1][units]
    necessary, groups = table.necessary[units], table.groups[units]
    strata = [np.flatnonzero(models == model) for model in np.unique(models)]
    ranks = [np.unique(scores[rows], return_inverse=True)[1] for rows in strata]

    def of(weights: NDArray[Any]) -> float:
        total = mass = 0.0
        for rows, rank in zip(strata, ranks, strict=True):
            low, high = (np.bincount(rank, weights[rows] * (necessary[rows] == label)) for label in (True, False))
            if high.any():
                total += high @ (low.cumsum() - low / 2) / high.sum()
                mass += low.sum()
        return float(total / mass) if mass else np.nan

    random, problems = np.random.default_rng(0), table.groups.max() + 1
    value = of(np.ones(len(units)))
    if np.isnan(value):
        return Share(None, None)
    counts = (np.bincount(random.integers(problems, size=problems), minlength=problems) for _ in range(_DRAWS))
    low, high = np.nanquantile([value, *(of(drawn[groups]) for drawn in counts)], [0.025, 0.975]).tolist()
    return Share(value, (low, high) if problems > 1 else None)
