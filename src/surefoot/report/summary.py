"""All the figures of a run."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from itertools import combinations
from pathlib import Path
from typing import Any

import msgspec

from surefoot.errors import SurefootError
from surefoot.records.runs import BASE, Folder, Manifest
from surefoot.report.intervals import FEWEST
from surefoot.report.scores import Score, score
from surefoot.report.statistics import MARGIN, MethodStats, Paired, against, figures
from surefoot.report.verdict import count, verdicts

VERSION = 1
_ALL_PAIRS = 6
"""So many methods besides base are all compared with one another, unasked."""


@dataclass(frozen=True)
class Summary:
    folder: Folder
    manifest: Manifest
    scores: list[Score]
    methods: dict[str, MethodStats]
    """Over all benchmarks, weighted by rollouts as in the paper."""
    benchmarks: dict[str, dict[str, MethodStats]]
    left_out: int
    missing: int
    notes: list[str]
    tasks: dict[str, dict[str, MethodStats]]
    pairs: dict[tuple[str, str], Paired]
    """By method, and the method that it is set against."""
    margin: float

    @classmethod
    def of(cls, path: Path, rival: str | None = None, margin: float = MARGIN) -> "Summary":
        folder = Folder(path)
        manifest = folder.manifest()
        copies = _copies(folder)
        unique: dict[tuple[object, ...], Score] = {}
        for offset, rollout in folder.rollouts():
            each = score(rollout, offset, copies.get((rollout.benchmark, rollout.id)))
            if rollout.method not in manifest.methods or rollout.benchmark not in manifest.benchmarks:
                raise SurefootError(f"{folder.rollouts_file} holds a rollout of another run: {rollout.method}.")
            if unique.setdefault((*each.key, each.method), each) is not each:
                raise SurefootError(f"{folder.rollouts_file} holds {rollout.method} on {rollout.id} twice.")
        scores = sorted(unique.values())
        methods = _by_method(scores, manifest, margin)
        if rival is not None and rival not in methods:
            raise SurefootError(f"{path} has no rollout of {rival}; it has {', '.join(methods) or 'none'}.")

        def split(field: str, names: Iterable[str]) -> dict[str, dict[str, MethodStats]]:
            parts = {name: [each for each in scores if getattr(each, field) == name] for name in names}
            return {
                name: methods if len(part) == len(scores) else _by_method(part, manifest, margin)
                for name, part in parts.items()
                if part
            }

        benchmarks, tasks = split("benchmark", manifest.benchmarks), split("task", sorted({s.task for s in scores}))
        left_out = {each.key[:2]: each.left_out for each in scores if each.left_out}
        planned = sum(each.rollouts(method) for each in manifest.benchmarks.values() for method in manifest.methods)
        missing = max(planned - len(scores), 0)
        notes = _notes(scores, methods, left_out, missing) + _rates(manifest, methods) + manifest.notes
        others = [name for name in methods if name != BASE]
        asked = [(name, rival) for name in methods if name != rival] if rival else []
        if not rival and len(others) > _ALL_PAIRS:
            notes.append("To set the methods against one of them, give `surefoot report --against METHOD`.")
        elif not rival:
            asked = [(second, first) for first, second in combinations(others, 2)]
        pairs, units = _pairs(scores, asked, margin), sum(left_out.values())
        return cls(folder, manifest, scores, methods, benchmarks, units, missing, notes, tasks, pairs, margin)

    @property
    def verdicts(self) -> dict[str, str]:
        parts = {f"the task {name}": each for name, each in self.tasks.items()}
        parts |= {f"the benchmark {name}": each for name, each in self.benchmarks.items()}
        return verdicts(self.methods, parts, self.margin, self.missing > 0)

    @property
    def title(self) -> str:
        settings = self.manifest.settings
        return (
            f"{settings['model']} on {settings['engine']}: a cap of {settings['max_tokens']:,} tokens, temperature "
            f"{settings['temperature']:g}, {'forked from base' if settings['fork'] else 'not forked'}. "
            f"{', '.join(self.manifest.benchmarks)}."
        )

    def as_json(self) -> dict[str, Any]:
        def spelled(methods: dict[str, MethodStats]) -> dict[str, Any]:
            return {name: asdict(each) for name, each in methods.items()}

        return {
            "version": VERSION,
            "verdicts": self.verdicts,
            "margin": self.margin,
            "methods": spelled(self.methods),
            "benchmarks": {name: spelled(methods) for name, methods in self.benchmarks.items()},
            "tasks": {name: spelled(methods) for name, methods in self.tasks.items()},
            "pairs": [{"method": name, "against": other, **asdict(each)} for (name, other), each in self.pairs.items()],
            "settings": self.manifest.settings,
            "parameters": self.manifest.methods,
            "left_out": self.left_out,
            "missing": self.missing,
            "notes": self.notes,
        }


def _copies(folder: Folder) -> dict[tuple[str, str], tuple[str, str]]:
    """For each problem that asks what an earlier one does, the key of the first."""
    first: dict[bytes, tuple[str, str]] = {}
    copies = {}
    for key, each in folder.problems().items():
        asked = msgspec.structs.replace(each, benchmark="", id="", answer="", problem=" ".join(each.problem.split()))
        if (earliest := first.setdefault(msgspec.json.encode(asked), key)) != key:
            copies[key] = earliest
    return copies


def _pairs(scores: list[Score], asked: list[tuple[str, str]], margin: float) -> dict[tuple[str, str], Paired]:
    keyed: defaultdict[str, dict[tuple[str, str, int], Score]] = defaultdict(dict)
    for each in scores:
        keyed[each.method][each.key] = each
    found = {(name, other): against(list(keyed[name].values()), keyed[other], margin) for name, other in asked}
    return {names: pair for names, pair in found.items() if pair}


def _by_method(scores: list[Score], manifest: Manifest, margin: float) -> dict[str, MethodStats]:
    grouped = defaultdict(list)
    for each in scores:
        grouped[each.method].append(each)
    base = {each.key: each for each in grouped[BASE]}
    return {
        name: figures(grouped[name], None if name == BASE else base, margin)
        for name in manifest.methods
        if grouped[name]
    }


def _notes(
    scores: list[Score], methods: dict[str, MethodStats], left_out: dict[tuple[str, str], int], missing: int
) -> list[str]:
    notes = []
    if missing:
        notes.append(
            f"Unfinished: {count(missing, 'rollout')} missing. If those are the long ones, these figures lean."
        )
    if len({each.n for each in methods.values()}) > 1:
        notes.append("The methods have different numbers of rollouts: compare their changes, which are paired.")
    if methods and min(each.problems for each in methods.values()) < FEWEST:
        notes.append(f"On fewer than {FEWEST} problems, a change in tokens has no interval.")
    listed, distinct = len({each.key[:2] for each in scores}), len({each.problem for each in scores})
    if distinct < listed:
        notes.append(
            f"Some problems are there more than once, so the {listed:,} count as {count(distinct, 'problem')}."
        )
    flags = Counter(name for each in scores for name in ("retried", "warned", "estimated") if getattr(each, name))
    flags["failed"] = sum(each.grader_errors for each in methods.values())
    for name, what in {
        "failed": "could not be graded, and counted as not right",
        "warned": "had a warning, such as a full window or no thinking: see the trace viewer",
        "retried": "went on after an engine's error",
        "estimated": "had estimates for injected tokens, since the engine can't count",
    }.items():
        if flags[name]:
            notes.append(f"{count(flags[name], 'rollout')} {what}.")
    units, problems = count(sum(left_out.values()), "pool unit"), count(len(left_out), "evaluated problem")
    return [*notes, f"Left out of retrieval: {units}, from {problems}."]


def _rates(manifest: Manifest, methods: dict[str, MethodStats]) -> list[str]:
    notes = []
    for name, described in manifest.methods.items():
        if "measured_rate" in described:
            rate, then = described["measured_rate"], described["measured_on"]
            note = f"`{name}` suppressed at {rate:.0%}, the rate of `paper` in {count(then, 'rollout')}."
            if "paper" in methods and methods["paper"].n > then:
                note += " The run has grown since, so the two rates may differ: use a new folder, or give `rate`."
            notes.append(note)
    return notes
