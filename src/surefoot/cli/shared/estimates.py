"""How the simulator's estimates are shown, to people and as JSON."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from surefoot.cli.shared.terminal import show, show_columns
from surefoot.report.statistics import Share
from surefoot.run.replay import PROBE_COST
from surefoot.simulate.estimates import ALL, Estimates, Figures

_LEGEND = (
    "These are estimates from recorded thoughts, with 95% intervals by problem: only a live run shows what is saved.",
    f"Saved is the share of the thinking's characters after an ending, less {PROBE_COST} for each probe.",
    "Lost is the share of thoughts made wrong or ended before they settle, and net adds those made right.",
)


def _notes(estimates: Estimates, names: Sequence[str]) -> list[str]:
    notes = [f"{count:,} traces are left out: they {why}." for why, count in estimates.passed_over.items()]
    for name in names:
        if estimates.why_not(name):
            continue
        if count := estimates.unanswered[name]:
            notes.append(
                f"{name} got no trial answer in {count:,} of {estimates.thoughts:,} thoughts, and did without."
            )
        if name.partition(":")[0] == "dynasor":
            notes.append(f"{name} ends sooner than it would live, since a recorded answer shows no hesitation.")
    return notes


def as_json(estimates: Estimates, names: Sequence[str]) -> dict[str, Any]:
    def fields(figures: Figures) -> dict[str, Any]:
        named = {name: asdict(each) if isinstance(each, Share) else each for name, each in figures._asdict().items()}
        by, name = named.pop("group")
        return {"by": by, "name": name} | named

    methods = {}
    for name in names:
        why = estimates.why_not(name)
        methods[name] = {"not_simulated": why, "groups": [] if why else [*map(fields, estimates.tally.figures(name))]}
    return {"version": 1, "estimated": True, "methods": methods, "notes": _notes(estimates, names)}


def print_estimates(estimates: Estimates, names: Sequence[str]) -> None:
    found = {name: list(estimates.tally.figures(name)) for name in names if not estimates.why_not(name)}
    for group in zip(*found.values(), strict=True):
        first = group[0]
        title = "All" if first.group == ALL else f"{first.group[0].capitalize()} {first.group[1]}"
        rest = f", without {first.left_out:,} that can't be scored" * bool(first.left_out)
        rest += ", with no labels or graded whole-number answers to tell a loss by" * (first.lost is None)
        show(f"{title}: {first.thoughts:,} thoughts on {first.problems:,} problems{rest}", bold=True)
        rows = [["method", "saved", "lost", "net"]]
        for name, each in zip(found, group, strict=True):
            rows.append([name, *(share.spell() if share else "unknown" for share in (each.saved, each.lost, each.net))])
        show_columns(rows)
        show("")
    cannot = [f"{name} can't be simulated: {estimates.why_not(name)}." for name in names if name not in found]
    for line in (*cannot, *_notes(estimates, names), *_LEGEND * any(found.values())):
        show(line)
