"""From replies to figures. docs/bench.md says what each means."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import chain
from statistics import fmean, pvariance
from typing import Any

import numpy as np

from surefoot.report import intervals
from surefoot.serve.bench.arms import DIRECT, UNCUT
from surefoot.serve.bench.load import TimedReply

LEAST_SAVING = 0.02
"""Below it, a share of the implied gain would be noise divided by noise."""
_T = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26)  # Student's, for 95%, by degrees of freedom

Rounds = Sequence[Sequence[TimedReply]]
Figures = dict[str, Any]
Comparison = Callable[[Sequence[TimedReply], Sequence[TimedReply]], float | None]


def summarise(replies: Mapping[int, Mapping[str, Rounds]]) -> list[Figures]:
    """One entry for each load and arm."""
    entries = []
    for clients, arms in replies.items():
        for name, rounds in arms.items():
            entry: Figures = {"clients": clients, "arm": name} | _own(_all(rounds), clients)
            if name != DIRECT:
                entry["against_direct"] = _against(rounds, arms[DIRECT], name in UNCUT)
            if clients > 1 and name in replies.get(1, ()):
                idle = _own(_all(replies[1][name]), 1)
                entry["of_idle"] = {each: _ratio(entry[each], idle[each]) for each in ("cuts", "probes")}
            entries.append(entry)
    return entries


def _all(rounds: Iterable[Sequence[TimedReply]]) -> list[TimedReply]:
    return list(chain.from_iterable(rounds))


def _mean(replies: Sequence[TimedReply], name: str) -> float | None:
    """Of those that did not fail and have the figure."""
    values = [value for each in replies if not each.error and (value := getattr(each, name)) is not None]
    return fmean(values) if values else None


def _ratio(part: float | None, whole: float | None) -> float | None:
    return part / whole if part is not None and whole else None


def _rate(replies: Sequence[TimedReply]) -> float:
    """Replies a second for each client, which is never without a request. A failure takes time, and gives none."""
    return sum(not each.error for each in replies) / sum(each.seconds for each in replies)


def _own(replies: Sequence[TimedReply], clients: int) -> Figures:
    good = [each for each in replies if not each.error]
    spreads = {
        name: {
            f"p{n}": float(np.percentile([getattr(each, name) for each in good], n)) if good else None for n in (50, 95)
        }
        for name in ("wait", "seconds")
    }
    return {
        "requests": len(replies),
        "replies_an_hour": 3600 * clients * _rate(replies),
        **spreads,
        **{name: _mean(replies, name) for name in ("tokens", "probe_tokens", "reread", "cuts", "probes")},
        "unanswered": sum(not each.answered for each in good),
        "not_steered": dict(Counter(each.reason for each in good if each.reason)),
        "refusals": sum(each.refusals for each in replies),
        "errors": len(replies) - len(good),
        "first_error": next((each.error for each in replies if each.error), None),
    }


def _of_means(name: str, ours: Sequence[TimedReply], base: Sequence[TimedReply]) -> float | None:
    return _ratio(_mean(ours, name), _mean(base, name))


def _of_rates(ours: Sequence[TimedReply], base: Sequence[TimedReply]) -> float | None:
    return _ratio(_rate(ours), _rate(base))


def _time_a_token(ours: Sequence[TimedReply], base: Sequence[TimedReply]) -> float | None:
    return _ratio(_of_means("seconds", ours, base), _of_means("shown", ours, base))


def _share_in_rate(ours: Sequence[TimedReply], base: Sequence[TimedReply]) -> float | None:
    tokens, rate = _of_means("tokens", ours, base), _of_rates(ours, base)
    return (rate - 1) / (1 / tokens - 1) if rate is not None and tokens and tokens <= 1 - LEAST_SAVING else None


def _share_in_wait(ours: Sequence[TimedReply], base: Sequence[TimedReply]) -> float | None:
    tokens, wait = _of_means("awaited", ours, base), _of_means("wait", ours, base)
    return (1 - wait) / (1 - tokens) if wait and tokens and tokens <= 1 - LEAST_SAVING else None


def _against(ours: Rounds, base: Rounds, uncut: bool) -> Figures:
    ratios: dict[str, Comparison] = {"replies_an_hour": _of_rates, "wait": partial(_of_means, "wait")}
    ratios |= {"time_a_token": _time_a_token} if uncut else {}
    shares = {} if uncut else {"share_in_replies": _share_in_rate, "share_in_wait": _share_in_wait}
    figures = {name: _estimate(each, ours, base, name in ratios) for name, each in (ratios | shares).items()}
    return {"tokens": _tokens(_all(ours), _all(base))} | figures


def _estimate(comparison: Comparison, ours: Rounds, base: Rounds, ratio: bool) -> Figures:
    """The interval is the jackknife's over rounds, since the requests of one wait for each other."""
    value, n = comparison(_all(ours), _all(base)), len(ours)
    others = [comparison(*(_all([*each[:at], *each[at + 1 :]]) for each in (ours, base))) for at in range(n * (n > 1))]
    known = [math.log(each) if ratio else each for each in others if each is not None and (each or not ratio)]
    if value is None or len(known) < n:
        return {"value": value, "interval": None}
    reach = (_T[n - 2] if n - 2 < len(_T) else 1.96 + 2.7 / (n - 1)) * math.sqrt((n - 1) * pvariance(known))
    ends = (value / math.exp(reach), value * math.exp(reach)) if ratio else (value - reach, value + reach)
    return {"value": value, "interval": ends}


def _tokens(ours: Sequence[TimedReply], base: Sequence[TimedReply]) -> Figures:
    """Its interval is over requests, as in a report of `eval`."""
    means = [
        [_mean([each for each in side if each.request == place], "tokens") for side in (ours, base)]
        for place in {each.request for each in ours}
    ]
    after, before = np.array([pair for pair in means if None not in pair]).reshape(-1, 2).T
    change = intervals.of_change(after, before)
    return {"value": _of_means("tokens", ours, base), "interval": change and (1 + change[0], 1 + change[1])}
