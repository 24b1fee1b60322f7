"""From a tally to the share of answers changed and of tokens saved, with 95% intervals."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from surefoot.audit.tally import EXCESSES, Tally
from surefoot.report.intervals import FEWEST, TAIL

_DRAWS = 4000
_Z = 1.96


class Range(NamedTuple):
    value: float
    low: float
    high: float

    def times(self, factor: float) -> "Range":
        return Range(*(each * factor for each in self))


@dataclass(frozen=True)
class Findings:
    """A figure is None where nothing is known of it."""

    changed: Range | None = None
    noise: float | None = None
    beyond: Range | None = None
    """These three are shares of the cut replies that could be compared."""
    beyond_of_all: Range | None = None
    """As a share of all answers, if the pairs that could not be compared are like the rest."""
    worst_of_all: float | None = None
    """Its high end, if they had all changed."""
    saved_per_cut: Range | None = None
    saved: Range | None = None
    """As a share of the tokens that the traffic would have taken unsteered."""
    net_saved: Range | None = None
    """The same, less the audits' own tokens."""


def estimate(tally: Tally) -> Findings:
    each = _mean_saving(tally)
    saved = (each, _share_saved(tally, each, 0), _share_saved(tally, each, tally.audit_tokens))
    if not (n := tally.compared):
        return Findings(None, None, None, None, tally.cut_share if tally.audits else None, *saved)
    changed, beyond = _mean((0.0, 1.0), (n - tally.changed, tally.changed)), _beyond(tally)
    worst = (beyond.high * n + tally.incomparable) / tally.audits * tally.cut_share
    noise = min(max(changed.value - beyond.value, 0), 1)
    return Findings(changed, noise, beyond, beyond.times(tally.cut_share), worst, *saved)


def saving_seen(tally: Tally) -> float | None:
    """The share of tokens saved, also where there are too few audits for an interval."""
    if tally.cut and not tally.audits:
        return None
    share = _share_saved(tally, Range(*[tally.saved / max(tally.audits, 1)] * 3), 0)
    return share.value if share else None


def _beyond(tally: Tally) -> Range:
    """An unchecked change counts against each end, and in the value as the checked ones did on average."""
    down, half_down, half_up, up = (int(getattr(tally, name)) for name in EXCESSES)
    level, unknown = tally.compared - down - half_down - half_up - up - tally.unchecked, tally.unchecked
    levels = (-1.0, -0.5, 0.0, 0.5, 1.0)
    low = _mean(levels, (down + unknown, half_down, level, half_up, up)).low
    high = _mean(levels, (down, half_down, level, half_up, up + unknown)).high
    total, checked = up - down + (half_up - half_down) / 2, tally.changed + tally.rescued - unknown
    guessed = unknown * total / checked if checked else tally.changed
    return Range((total + guessed) / tally.compared, low, high)


@lru_cache(maxsize=1024)
def _mean(levels: tuple[float, ...], counts: tuple[int, ...]) -> Range:
    """Gaffke's bound, as in `report.intervals`, but from counts, so that it takes as long for any number of audits."""
    drawn = np.random.default_rng(0).standard_gamma([*counts, 1], (_DRAWS, len(counts) + 1))
    low, high = (
        float(np.quantile(drawn @ [*levels, unseen] / drawn.sum(axis=1), tail))
        for unseen, tail in ((levels[0], TAIL), (levels[-1], 1 - TAIL))
    )
    value = float(np.dot(levels, counts) / sum(counts))
    return Range(value, min(low, value), max(high, value))


def _mean_saving(tally: Tally) -> Range | None:
    """Student's interval, widened on the side of the skew by Hall's transformation: a few thoughts save the most."""
    if (n := tally.audits) < FEWEST:
        return None
    mean = tally.saved / n
    if (variance := tally.squares / n - mean**2) <= 1e-9 * mean**2:
        return Range(mean, mean, mean)
    skew = (tally.cubes / n - 3 * mean * variance - mean**3) / variance**1.5 / math.sqrt(n)
    error, t = math.sqrt(variance / (n - 1)), _Z + 2.4 / (n - 1) + 3 / (n - 1) ** 2

    def bent(quantile: float) -> float:
        return 3 * (math.cbrt(1 + skew * (quantile - skew / 6)) - 1) / skew if abs(skew) > 1e-6 else quantile

    return Range(mean, mean - error * max(t, bent(t)), mean - error * min(-t, bent(-t)))


def _share_saved(tally: Tally, each: Range | None, spent: int) -> Range | None:
    if each is None or not tally.tokens:
        return None
    gross = (tokens * tally.cut - tally.overhead for tokens in each)
    # The low end of a wide interval could leave the unsteered traffic no tokens at all.
    return Range(*((tokens - spent) / max(tally.tokens + tokens, 1) for tokens in gross))
