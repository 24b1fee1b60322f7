"""One method's figures, and how they differ from base on the same samples."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from surefoot.report.scores import Score

DRAWS = 10_000
FEWEST = 10
"""Problems, below which a bootstrap's interval for tokens would be far too narrow."""
_TAIL = 0.025
_FEW_CHANGED = 10  # problems
_MEANS = ("tokens", "thinking_tokens", "injected_tokens", "discarded_tokens", "probe_tokens", "seconds")

Interval = tuple[float, float] | None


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
    """Against base. The intervals are 95%, and there are none for too few problems."""

    n: int
    accuracy_change: float
    accuracy_interval: Interval
    tokens_change: float
    """Of the summed tokens, as a share of base's."""
    tokens_interval: Interval
    gained: int
    lost: int


@dataclass(frozen=True, kw_only=True)
class MethodStats:
    """Means over rollouts, but for the counts."""

    n: int
    accuracy: float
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


def figures(scores: Sequence[Score], base: Mapping[tuple[str, str, int], Score] | None) -> MethodStats:
    def total(name: str) -> Any:
        return sum(getattr(score, name) for score in scores)

    n, verdicts = len(scores), [score.verdict for score in scores]
    pairs = [(base[score.key], score) for score in scores if score.key in base] if base else []
    return MethodStats(
        n=n,
        accuracy=total("right") / n,
        problems=len({score.key[:2] for score in scores}),
        right=total("right"),
        no_answer=verdicts.count("no_answer"),
        grader_errors=verdicts.count("grader_error"),
        reread_tokens=None if any(score.reread_tokens is None for score in scores) else total("reread_tokens") / n,
        relapsed=total("relapses") / total("signals") if total("signals") else None,
        against_base=compare(pairs) if pairs else None,
        **{name: total(name) / n for name in (*_MEANS, "capped", "rechecks", "interventions", "looped")},
    )


def compare(pairs: Sequence[tuple[Score, Score]]) -> Paired:
    """Problems are resampled, each with all of its samples, since those are not independent."""
    by_problem: defaultdict[tuple[str, str], NDArray[Any]] = defaultdict(lambda: np.zeros(4))
    for base, other in pairs:
        by_problem[base.key[:2]] += (1, other.right - base.right, base.tokens, other.tokens)
    sums = np.array([by_problem[key] for key in sorted(by_problem)])
    accuracy, tokens = (float(each) for each in _changes(sums.sum(0)))
    accuracy_interval = tokens_interval = None
    if len(sums) > 1:
        drawn = _changes(_resampled(sums, [key[0] for key in sorted(by_problem)]))
        (low, high), (least, most) = (np.quantile(values, [_TAIL, 1 - _TAIL]).tolist() for values in drawn)
        # A bootstrap can't draw a flip that it has not seen, and would call a run with none certain. This is the
        # highest share of problems that could flip, and still show none among so many.
        unseen = 1 - _TAIL ** (1 / len(sums)) if np.count_nonzero(sums[:, 1]) < _FEW_CHANGED else 0
        accuracy_interval = max(min(low, accuracy - unseen), -1.0), min(max(high, accuracy + unseen), 1.0)
        tokens_interval = (least, most) if len(sums) >= FEWEST else None
    flips = [other.right for base, other in pairs if base.right != other.right]
    return Paired(len(pairs), accuracy, accuracy_interval, tokens, tokens_interval, sum(flips), len(flips) - sum(flips))


def shares(ratios: Iterable[tuple[NDArray[Any], NDArray[Any]]]) -> list[Share]:
    """Ratios of sums, given as each problem's part and whole, with 95% intervals from resampling the problems."""
    sums = np.array([column for ratio in ratios for column in ratio], float).T
    drawn, made = _resampled(sums, [""] * len(sums)), []
    for column in range(0, sums.shape[1], 2):
        (part, whole), (parts, wholes) = sums[:, column : column + 2].sum(0), drawn[:, column : column + 2].T
        interval = None
        if np.count_nonzero(sums[:, column + 1]) > 1:
            low, high = np.quantile(parts[wholes > 0] / wholes[wholes > 0], [_TAIL, 1 - _TAIL]).tolist()
            interval = (low, high) if low < high else None  # a bootstrap can't draw what it has not seen
        made.append(Share(float(part / whole) if whole else None, interval))
    return made


def _changes(sums: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    count, flips, base, other = sums.T
    return flips / count, (other - base) / np.maximum(base, 1)


def _resampled(sums: NDArray[Any], benchmarks: list[str]) -> NDArray[Any]:
    """Each benchmark keeps its number of problems, unless one has a single problem, which would then never vary."""
    random, drawn = np.random.default_rng(0), np.zeros((DRAWS, sums.shape[1]))
    strata = [sums[np.array(benchmarks) == name] for name in dict.fromkeys(benchmarks)]
    for stratum in strata if min(map(len, strata)) > 1 else [sums]:
        step = max(1_000_000 // len(stratum), 1)
        for rows in np.split(drawn, range(step, DRAWS, step)):
            rows += stratum.take(random.integers(len(stratum), size=(len(stratum), len(rows))), axis=0).sum(0)
    return drawn
