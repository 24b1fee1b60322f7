"""What steering saves on the operator's traffic: measured against a control group, or estimated in shadow."""

import math
from collections import defaultdict
from typing import Any

from prometheus_client import CollectorRegistry

FEWEST = 10
"""Requests in each group before a measured saving is given."""
_Z = 1.959964

_Sums = dict[str, float]


def summarise(registry: CollectorRegistry) -> list[dict[str, Any]]:
    """One entry for each model and preset, over the complete replies since the proxy started."""
    sums: dict[tuple[str, str], dict[str, _Sums]] = defaultdict(lambda: defaultdict(lambda: defaultdict(float)))
    forwarded: dict[str, float] = defaultdict(float)
    for family in registry.collect():
        for sample in family.samples:
            labels = sample.labels
            if sample.name == "surefoot_requests_total" and labels["status"] == "forwarded":
                forwarded[labels["model"]] += sample.value * (labels["reason"] != "route" and labels["result"] == "ok")
            elif sample.name == "surefoot_savings_total":
                sums[labels["model"], labels["preset"]][labels["group"]][labels["sum"]] += sample.value
    entries = []
    for (model, preset), groups in sorted(sums.items()):
        entry: dict[str, Any] = {"model": model, "preset": preset, "forwarded": int(forwarded[model])}
        for name in ("steered", "control", "shadow"):
            entry[name] = {key: int(groups[name][key]) for key in ("requests", "acted", "tokens")}
        shadow = groups["shadow"]
        entry["shadow"]["acted_upper"] = int(shadow["acted_upper"])
        for end in ("", "_upper"):
            entry[f"estimated_saving{end}"] = shadow[f"skippable{end}"] / shadow["tokens"] if shadow["tokens"] else None
        entry["measured_saving"], entry["interval"] = _measure(groups["steered"], groups["control"])
        entries.append(entry)
    return entries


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
    left_out = f" That leaves out {entry['forwarded']:,} requests for this model, which were forwarded."
    return _of_the_steerable(entry) + left_out * bool(entry["forwarded"])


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
