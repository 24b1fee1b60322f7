"""95% intervals over problems, and how many problems a question needs.

A plain bootstrap can't draw what it has not seen, so it is far too sure of rare flips and rare cuts. These weight the
problems at random (a Bayesian bootstrap), with one unseen problem that goes against each end. For a mean that is
Gaffke's bound, and for a share of yes and no it is Clopper and Pearson's.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

DRAWS = 10_000
FEWEST = 10
"""Problems, below which too little is known of their lengths to give tokens an interval."""
TAIL = 0.025
_POWER = 1.96 + 0.84  # standard errors, for a 95% interval that clears its mark four times in five

Interval = tuple[float, float] | None


def of_mean(sums: NDArray[Any], counts: NDArray[Any], least: int) -> Interval:
    """Of a value from `least` to 1, given each problem's sum of it and number of samples."""
    if len(sums) < 2:
        return None
    size = _typical(counts)
    return _of_ratio(sums, counts, (least * size, size), (size, size))


def of_change(after: NDArray[Any], before: NDArray[Any]) -> Interval:
    """Of summed tokens, as a share of `before`. The unseen problem halves what one side takes."""
    if len(after) < FEWEST or not (before.any() and after.any()):
        return None
    size, ratio = _typical(np.maximum(after, before)), float(after.sum() / before.sum())
    low, high = _of_ratio(after, before, (size * min(ratio, 1) / 2, size), (size, size / max(ratio, 1) / 2))
    return low - 1, high - 1


def problems_to_settle(sums: NDArray[Any], counts: NDArray[Any], margin: float) -> int:
    """In all, until `of_mean` shows a loss or rules out one of `margin`, if flips go on as they have.

    A gain that was seen is not counted on.
    """
    change, size = float(sums.sum() / counts.sum()), float(counts.mean())
    gap = max(margin + min(change, 0), -change)
    noise = _POWER * math.sqrt(np.mean((sums - min(change, 0) * counts) ** 2)) / size
    unseen = -math.log(TAIL) * _typical(counts) / size
    return math.ceil(((noise + math.sqrt(noise**2 + 4 * gap * unseen)) / (2 * gap)) ** 2)  # noise/√n + unseen/n = gap


def _typical(sizes: NDArray[Any]) -> float:
    """The mean size, with each problem counted as it counts in the sum."""
    return float(sizes @ sizes / sizes.sum())


def _of_ratio(parts: NDArray[Any], wholes: NDArray[Any], *unseen: tuple[float, float]) -> tuple[float, float]:
    """`unseen` is the part and the whole of a problem for the low end, and of one for the high end."""
    rows, alike = np.unique(np.column_stack([parts, wholes]), axis=0, return_counts=True)
    draws = DRAWS * max(10 // len(rows), 1)  # flips are of few kinds, so more draws cost little
    random, drawn = np.random.default_rng(0), np.zeros((draws, 2))
    step = max(1_000_000 // len(rows), 1)
    for chunk in np.split(drawn, range(step, draws, step)):
        chunk += random.standard_gamma(alike, (len(chunk), len(rows))) @ rows
    weights = -np.log((np.arange(draws) + 0.5) / draws)  # exponential, and evenly spread so as to add no noise
    low, high = (
        float(np.quantile((drawn[:, 0] + weights * part) / (drawn[:, 1] + weights * whole), tail))
        for (part, whole), tail in zip(unseen, (TAIL, 1 - TAIL), strict=True)
    )
    return low, high
