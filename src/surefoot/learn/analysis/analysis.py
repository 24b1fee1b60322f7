"""The paper's section 3: how much of the thinking is reflection, and of what kind."""

import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from surefoot.errors import SurefootError
from surefoot.learn.labels.episodes import steps
from surefoot.learn.sources.corpus import LabelledTrace, Reflection
from surefoot.report.statistics import Share, shares

ALL = "all"
KINDS: tuple[str, ...] = get_args(Reflection)
_KIND_OF = {"necessary": "corrective", "unnecessary": "confirmatory", "inconclusive": "unclassified"}
_TOKEN = re.compile(r"[A-Za-z]{1,10}|\d{1,3}| (?=\d)|[^\w\s]{1,2}|\w")
_RATIOS = {
    "reflective": ("reflective_share", "stepped"),
    **{kind: (kind, "reflections") for kind in KINDS},
    "only_confirm": ("unnecessary", "conclusive"),
    "confirmatory_tokens": ("confirmatory_tokens", "tokens"),
}

_Counts = defaultdict[str, defaultdict[str, float]]
"""By problem, then by name."""


class GroupStats(NamedTuple):
    model: str
    dataset: str
    traces: int
    problems: int
    reflections: int
    rechecks: int
    shares: dict[str, Share]


@dataclass(frozen=True)
class Analysis:
    overall: GroupStats
    datasets: list[GroupStats]
    models: list[GroupStats]
    pairs: list[GroupStats]
    notes: list[str]


def step_kinds(trace: LabelledTrace) -> dict[tuple[int, int], str | None] | None:
    """Every step's kind, or None for one that is not reflective. None in all, if the labels can't tell.

    With labels for sentences, a step takes its kind from those that it holds, a correction first.
    """
    spans = steps(trace.thinking)
    if trace.steps is not None:
        marks = [(start, str(kind)) for start, _, kind in trace.steps]
    elif trace.rethinks is not None:
        marks = [(start, _KIND_OF[check.outcome]) for check in trace.rechecks for start, _ in check.onsets]
        marks += [(start, "rethink") for start, _ in trace.rethinks]
        marks += [(start, "corrective") for start, _ in trace.corrections]
        marks.sort(key=lambda mark: ("unclassified", "rethink", "confirmatory", "corrective").index(mark[1]))
    else:
        return None
    kinds: dict[tuple[int, int], str | None] = dict.fromkeys(spans)
    ends = [end for _, end in spans[:-1]]
    kinds |= {spans[bisect_right(ends, start)]: kind for start, kind in marks if spans}
    return {span: kind for span, kind in kinds.items() if kind != "unparsed"}


def tokens_in(text: str) -> int:
    """An estimate that needs no tokenizer, and so is the same for every model."""
    return len(_TOKEN.findall(text))


def _count(trace: LabelledTrace) -> dict[str, float]:
    counts: dict[str, float] = defaultdict(float, traces=1, tokens=tokens_in(trace.thinking))
    if kinds := step_kinds(trace):
        found = Counter(filter(None, kinds.values()))
        counts |= {**found, "stepped": 1, "reflections": found.total(), "reflective_share": found.total() / len(kinds)}
    counted = 0
    for check in trace.rechecks:
        counts["conclusive"] += check.outcome != "inconclusive"
        if check.outcome == "unnecessary":
            counts["unnecessary"] += 1
            counts["confirmatory_tokens"] += tokens_in(trace.thinking[max(check.onsets[0][0], counted) : check.end])
            counted = max(counted, check.end)
    return counts


def analyse(traces: Iterable[LabelledTrace]) -> Analysis:
    groups = defaultdict[tuple[str | None, str | None], _Counts](lambda: defaultdict(lambda: defaultdict(float)))
    labellers, seen = Counter[str](), Counter[str]()
    for trace in traces:
        if trace.selection != "random":
            seen["chosen"] += 1
            continue
        counts, model, dataset = _count(trace), trace.model or "unnamed", trace.dataset or "unnamed"
        labellers[trace.labeller] += 1
        seen.update(stepless="stepped" not in counts, derived=trace.steps is None, faulty=bool(trace.faults))
        for key in ((None, None), (None, dataset), (model, None), (model, dataset)):
            for name, count in counts.items():
                groups[key][trace.problem_id][name] += count
    if not groups:
        raise SurefootError("Every labelled trace was chosen for its content, so there is no base rate to give.")

    def having(model: bool, dataset: bool) -> list[GroupStats]:
        keys = sorted((key for key in groups if (bool(key[0]), bool(key[1])) == (model, dataset)), key=str)
        return [_group(key[0] or ALL, key[1] or ALL, groups[key]) for key in keys]

    notes = ["Labels: " + ", ".join(f"{name} ({count:,})" for name, count in labellers.most_common()) + "."]
    seen["derived"] -= min(seen["stepless"], seen["derived"])
    for name, what in {
        "chosen": "Left out, as they were chosen for their content",
        "derived": "With steps classed by the labelled sentences in them, which may find fewer than a judge of steps",
        "stepless": "With no labels for steps or rethinks, and so counted for rechecks only",
        "faulty": "With a judge's reply that could not be used",
    }.items():
        if seen[name]:
            notes.append(f"{what}: {seen[name]:,} traces.")
    return Analysis(having(False, False)[0], having(False, True), having(True, False), having(True, True), notes)


def _group(model: str, dataset: str, counts: _Counts) -> GroupStats:
    def column(name: str) -> NDArray[Any]:
        return np.array([counts[problem][name] for problem in sorted(counts)])

    made = shares((column(part), column(whole)) for part, whole in _RATIOS.values())
    traces, reflections, rechecks = (int(column(name).sum()) for name in ("traces", "reflections", "conclusive"))
    return GroupStats(model, dataset, traces, len(counts), reflections, rechecks, dict(zip(_RATIOS, made, strict=True)))
