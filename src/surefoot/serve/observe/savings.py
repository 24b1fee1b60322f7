"""What steering saves on the operator's traffic: measured against a control group, or estimated in shadow."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from surefoot.serve.observe.request_record import RequestRecord

FEWEST = 10
"""Requests in each group before a measured saving is given."""
_Z = 1.959964

_Sums = dict[str, float]
Row = tuple[str, str, str, str, float]
"""A model, a preset, a group, and the name and value of a sum."""


def sums_of(record: RequestRecord) -> tuple[str, str, _Sums]:
    """The preset and the group of a complete reply, and what it adds to their sums. Nothing, if no model made it."""
    tokens = record.tokens
    if why := record.reason if record.status == "forwarded" else record.left_out:
        sums: _Sums = {"requests": 1, f"reason:{why}": 1, "uncounted": not tokens}
        sums |= {"tokens": tokens.total, "estimated": tokens.estimated} if tokens else {}
        return "", "forwarded", sums if record.generated else {}
    if not tokens:
        return "", "", {}
    sums = {"requests": 1, "tokens": tokens.total, "squares": tokens.total**2, "skippable": record.skippable}
    sums["acted"] = any(status in ("applied", "shadow") for choice in record.choices for _, status in choice.acts())
    sums |= {"skippable_upper": record.skippable_upper, "acted_upper": record.acted_upper}
    sums["unknown_engine"] = record.reason == "engine"
    # Grouped by what was drawn, not by what then happened: a request with no cut is in the steered group too.
    return record.preset, "steered" if record.status == "watched" else record.status, sums


def summarise(rows: Iterable[Row]) -> list[dict[str, Any]]:
    """One entry for each model and preset. A model whose requests were all forwarded has one with no preset."""
    sums: dict[tuple[str, str], dict[str, _Sums]] = defaultdict(lambda: defaultdict(lambda: defaultdict(float)))
    forwarded: dict[str, Counter[str]] = defaultdict(Counter)
    traffic = Counter[str]()
    for model, preset, group, name, value in rows:
        traffic[name] += int(value)
        if group == "forwarded":
            forwarded[model][name] += int(value)
        else:
            sums[model, preset][group][name] += value
    steerable = {model for model, _ in sums}
    keys = [*sums, *((model, "") for model in forwarded.keys() - steerable if model)] or [("", "")] * bool(forwarded)
    entries = [
        _entry(model, preset, sums[model, preset], sum((forwarded[name] for name in {model, ""}), Counter[str]()))
        for model, preset in sorted(keys)
    ]
    unsteered = traffic["tokens"] + sum(_saved(entry, entry["measured_saving"] or 0) for entry in entries)
    for entry in entries:
        entry["all_traffic"] = {name: traffic[name] for name in ("requests", "tokens", "estimated", "uncounted")}
        entry["all_traffic"] |= _shares(entry, unsteered)
    return entries


def _entry(model: str, preset: str, groups: dict[str, _Sums], forwarded: Counter[str]) -> dict[str, Any]:
    entry: dict[str, Any] = {"model": model, "preset": preset, "forwarded": forwarded["requests"]}
    reasons = ((name.partition("reason:")[2], count) for name, count in forwarded.most_common())
    entry["forwarded_because"] = {reason: count for reason, count in reasons if reason}
    for name in ("steered", "control", "shadow"):
        entry[name] = {key: int(groups[name][key]) for key in ("requests", "acted", "tokens")}
    shadow = groups["shadow"]
    entry["shadow"]["acted_upper"], entry["unknown_engine"] = int(shadow["acted_upper"]), int(shadow["unknown_engine"])
    for end in ("", "_upper"):
        entry[f"estimated_saving{end}"] = shadow[f"skippable{end}"] / shadow["tokens"] if shadow["tokens"] else None
    entry["measured_saving"], entry["interval"] = _measure(groups["steered"], groups["control"])
    return entry


def _saved(entry: dict[str, Any], saving: float) -> float:
    """The tokens that the steered group would have added. The control group saved none."""
    return float(entry["steered"]["tokens"] * saving / (1 - saving))


def _shares(entry: dict[str, Any], unsteered: float) -> dict[str, Any]:
    """Its savings, as shares of the tokens that all traffic would have taken with no steering."""
    shares: dict[str, Any] = {"measured_saving": None, "interval": None}
    for name in ("estimated_saving", "estimated_saving_upper"):
        shares[name] = entry[name] and entry[name] * entry["shadow"]["tokens"] / unsteered
    if entry["interval"]:
        others = unsteered - _saved(entry, entry["measured_saving"])
        saved = (_saved(entry, each) for each in (entry["measured_saving"], *entry["interval"]))
        shares["measured_saving"], *shares["interval"] = (each / (others + each) for each in saved)
    return shares


def _measure(steered: _Sums, control: _Sums) -> tuple[float | None, list[float] | None]:
    """One minus the ratio of the mean tokens, with a 95% interval by the delta method on its logarithm."""
    if any(group["requests"] < FEWEST or not group["tokens"] for group in (steered, control)):
        return None, None
    means, variance = [], 0.0
    for group in (steered, control):
        n, mean = group["requests"], group["tokens"] / group["requests"]
        variance += max(0.0, group["squares"] - n * mean**2) / (n - 1) / n / mean**2
        means.append(mean)
    freedom = min(steered["requests"], control["requests"]) - 1
    t = _Z + (_Z**3 + _Z) / (4 * freedom) + (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / (96 * freedom**2)  # Student's
    ratio, spread = means[0] / means[1], math.exp(t * math.sqrt(variance))
    return 1 - ratio, [1 - ratio * spread, 1 - ratio / spread]


def sentence(entry: dict[str, Any]) -> str:
    why = ", ".join(f"{reason}: {count:,}" for reason, count in entry["forwarded_because"].items())
    forwarded = f"{entry['forwarded']:,} requests, which can't be steered ({why})"
    if not entry["preset"]:
        return f"{entry['model'] or 'Unknown models'}: no saving on {forwarded}."
    told = [_of_the_steerable(entry)]
    if count := entry["unknown_engine"]:
        told.append(
            f"{count:,} of them went to an engine that surefoot doesn't know and can't steer: "
            "their saving needs one that it does."
        )
    if entry["forwarded"]:
        told.append(f"That leaves out {forwarded}.")
    return " ".join(told + _of_all(entry["all_traffic"]))


def _of_all(traffic: dict[str, Any]) -> list[str]:
    if traffic["estimated_saving"] is not None:
        share = f"{traffic['estimated_saving']:.0%} to {traffic['estimated_saving_upper']:.0%}"
    elif traffic["interval"]:
        share = "{:.1%} (95% interval {:.1%} to {:.1%})".format(traffic["measured_saving"], *traffic["interval"])
    else:
        return []
    told = [f"Of the tokens of all {traffic['requests']:,} requests, the saving is {share}."]
    if traffic["estimated"] or traffic["uncounted"]:
        told.append(
            f"Of the replies that told no usage, {traffic['estimated']:,} were estimated from their chunks, "
            f"and {traffic['uncounted']:,} add no tokens."
        )
    return told


def _of_the_steerable(entry: dict[str, Any]) -> str:
    name = f"{entry['model']}, {entry['preset']}"
    steered, control, shadow = entry["steered"], entry["control"], entry["shadow"]
    if shadow["requests"]:
        return (
            f"{name}: would have acted on {shadow['acted']:,} to {shadow['acted_upper']:,} of {shadow['requests']:,} "
            f"requests, and saved {entry['estimated_saving'] or 0:.0%} to {entry['estimated_saving_upper'] or 0:.0%} "
            f"of {shadow['tokens']:,} tokens. The lower estimate makes no probe, and the upper takes every probe to be "
            "sure: --control measures it."
        )
    told = f"{name}: steered {steered['acted']:,} of {steered['requests']:,} requests."
    if entry["interval"] is None:
        return f"{told} A measured saving needs --control, and {FEWEST} requests in each group."
    low, high = entry["interval"]
    return (
        f"{told} Against {control['requests']:,} unsteered, that saved {entry['measured_saving']:.1%} of the tokens "
        f"(95% interval {low:.1%} to {high:.1%}, unpaired)."
    )
