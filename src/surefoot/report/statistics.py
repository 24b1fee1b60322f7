"""One method's figures, and how they differ from base on the same samples."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from surefoot.report import intervals
from surefoot.report.intervals import DRAWS, TAIL, Interval
from surefoot.report.scores import Score

MARGIN = 0.01
"""The loss of accuracy that a run is asked to rule out, unless the user names another."""
_MEANS = ("tokens", "thinking_tokens", "injected_tokens", "discarded_tokens", "probe_tokens", "seconds")


@dataclass(frozen=True)
class Share:
    value: float | None
    """None if it is a share of nothing."""
    interval: Interval

    def spell(self, scale: int = 100, digits: int = 1) -> str:
        if self.value is None:
            return "–"
        value, *ends = (f"{each * scale:.{digits}f}" for each in (self.value, *(self.interval or ())))
        return value + "%" * (scale == 100) + (f" ({ends[0]} to {ends[1]})" if ends else "")


@dataclass(frozen=True)
class Paired:
    """One method against another, on the same samples. The intervals are 95%, and too few problems have none."""

    n: int
    accuracy_change: float | None
    """None if no problem has a reference."""
    accuracy_interval: Interval
    tokens_change: float
    """Of the summed tokens, as a share of the other's."""
    tokens_interval: Interval
    gained: int
    lost: int
    problems: int
    graded: int
    """The part of `n` that has a reference."""
    more_problems: int | None
    """To show a loss, or to rule out one of the margin: 0 if that is settled, and None if it can't be told."""


@dataclass(frozen=True, kw_only=True)
class MethodStats:
    """Means over rollouts, but for the counts."""

    n: int
    accuracy: float | None
    """Of those that have a reference."""
    tokens: float
    problems: int
    right: int
    no_answer: int
    grader_errors: int
    thinking_tokens: float
    injected_tokens: float
    discarded_tokens: float
    probe_tokens: float
    reread_tokens: float | None
    seconds: float
    capped: float
    rechecks: float
    interventions: float
    relapsed: float | None
    """The share of signals on which another recheck followed."""
    looped: float
    against_base: Paired | None
    graded: int
    compared: int
    """Rollouts with no reference whose answer was compared with base's, or for base with another of its own."""
    same: int
    agreement: float | None
    agreement_interval: Interval


def figures(scores: Sequence[Score], base: Mapping[tuple[str, str, int], Score] | None, margin: float) -> MethodStats:
    def total(name: str) -> Any:
        return sum(getattr(score, name) for score in scores)

    n, verdicts = len(scores), [score.verdict for score in scores]
    graded = total("graded")
    agreed = _by_problem([(each, (each.same_as_base, 1)) for each in scores if each.same_as_base is not None], 2)
    same, compared = map(int, agreed.sum(1))
    return MethodStats(
        n=n,
        accuracy=total("right") / graded if graded else None,
        problems=len({score.problem for score in scores}),
        right=total("right"),
        no_answer=verdicts.count("no_answer"),
        grader_errors=verdicts.count("grader_error"),
        reread_tokens=None if any(score.reread_tokens is None for score in scores) else total("reread_tokens") / n,
        relapsed=total("relapses") / total("signals") if total("signals") else None,
        against_base=against(scores, base or {}, margin),
        graded=graded,
        compared=compared,
        same=same,
        agreement=same / compared if compared else None,
        agreement_interval=intervals.of_mean(agreed[0], agreed[1], 0),
        **{name: total(name) / n for name in (*_MEANS, "capped", "rechecks", "interventions", "looped")},
    )


def against(scores: Sequence[Score], other: Mapping[tuple[str, str, int], Score], margin: float) -> Paired | None:
    pairs = [(other[score.key], score) for score in scores if score.key in other]
    return compare(pairs, margin) if pairs else None


def compare(pairs: Sequence[tuple[Score, Score]], margin: float = MARGIN) -> Paired:
    """A problem counts once, with all of its samples and copies, since those are not independent."""
    before, after = _by_problem([(base, (base.tokens, other.tokens)) for base, other in pairs], 2)
    flips = [(base, other.right - base.right) for base, other in pairs if base.graded and other.graded]
    sums, counts = _by_problem([(base, (flip, 1)) for base, flip in flips], 2)
    interval, more = intervals.of_mean(sums, counts, -1), None
    if interval:
        more = 0
        if interval[0] < -margin and interval[1] >= 0:
            more = max(intervals.problems_to_settle(sums, counts, margin) - len(sums), 1)
            unit = 10 ** max(len(str(more)) - 2, 0)  # it is good to two figures at best
            more = math.ceil(more / unit) * unit
    return Paired(
        n=len(pairs),
        accuracy_change=float(sums.sum() / len(flips)) if flips else None,
        accuracy_interval=interval,
        tokens_change=float((after.sum() - before.sum()) / max(before.sum(), 1)),
        tokens_interval=intervals.of_change(after, before),
        gained=sum(flip > 0 for _, flip in flips),
        lost=sum(flip < 0 for _, flip in flips),
        problems=len(before),
        graded=len(flips),
        more_problems=more,
    )


def _by_problem(values: Iterable[tuple[Score, tuple[float, ...]]], width: int) -> NDArray[Any]:
    """A row for each kind of value, with each problem's sum of it."""
    sums: defaultdict[tuple[str, str], NDArray[Any]] = defaultdict(lambda: np.zeros(width))
    for score, own in values:
        sums[score.problem] += own
    return np.array([sums[key] for key in sorted(sums)]).reshape(-1, width).T


def shares(ratios: Iterable[tuple[NDArray[Any], NDArray[Any]]]) -> list[Share]:
    """Ratios of sums, given as each problem's part and whole, with 95% intervals from resampling the problems."""
    sums = np.array([column for ratio in ratios for column in ratio], float).T
    drawn, made = _resampled(sums), []
    for column in range(0, sums.shape[1], 2):
        (part, whole), (parts, wholes) = sums[:, column : column + 2].sum(0), drawn[:, column : column + 2].T
        interval = None
        if np.count_nonzero(sums[:, column + 1]) > 1:
            low, high = np.quantile(parts[wholes > 0] / wholes[wholes > 0], [TAIL, 1 - TAIL]).tolist()
            interval = (low, high) if low < high else None  # a bootstrap can't draw what it has not seen
        made.append(Share(float(part / whole) if whole else None, interval))
    return made


def _resampled(sums: NDArray[Any]) -> NDArray[Any]:
    random, drawn = np.random.default_rng(0), np.zeros((DRAWS, sums.shape[1]))
    step = max(1_000_000 // len(sums), 1)
    for rows in np.split(drawn, range(step, DRAWS, step)):
        rows += sums.take(random.integers(len(sums), size=(len(sums), len(rows))), axis=0).sum(0)
    return drawn
