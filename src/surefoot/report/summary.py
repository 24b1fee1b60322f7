"""All the figures of a run."""

from collections import Counter, defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from surefoot.errors import SurefootError
from surefoot.records.runs import BASE, Folder, Manifest
from surefoot.report.scores import Score, score
from surefoot.report.statistics import FEWEST, MethodStats, figures

VERSION = 1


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

    @classmethod
    def of(cls, path: Path) -> "Summary":
        folder = Folder(path)
        manifest = folder.manifest()
        unique: dict[tuple[object, ...], Score] = {}
        for offset, rollout in folder.rollouts():
            each = score(rollout, offset)
            if rollout.method not in manifest.methods or rollout.benchmark not in manifest.benchmarks:
                raise SurefootError(f"{folder.rollouts_file} holds a rollout of another run: {rollout.method}.")
            if unique.setdefault((*each.key, each.method), each) is not each:
                raise SurefootError(f"{folder.rollouts_file} holds {rollout.method} on {rollout.id} twice.")
        scores = sorted(unique.values())
        methods = _by_method(scores, manifest)
        parts = {name: [each for each in scores if each.benchmark == name] for name in manifest.benchmarks}
        benchmarks = {
            name: methods if len(part) == len(scores) else _by_method(part, manifest)
            for name, part in parts.items()
            if part
        }
        left_out = {each.key[:2]: each.left_out for each in scores if each.left_out}
        planned = sum(each.rollouts(method) for each in manifest.benchmarks.values() for method in manifest.methods)
        missing = max(planned - len(scores), 0)
        notes = _notes(scores, methods, left_out, missing) + _rates(manifest, methods) + manifest.notes
        return cls(folder, manifest, scores, methods, benchmarks, sum(left_out.values()), missing, notes)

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
            "methods": spelled(self.methods),
            "benchmarks": {name: spelled(methods) for name, methods in self.benchmarks.items()},
            "settings": self.manifest.settings,
            "parameters": self.manifest.methods,
            "left_out": self.left_out,
            "missing": self.missing,
            "notes": self.notes,
        }


def _by_method(scores: list[Score], manifest: Manifest) -> dict[str, MethodStats]:
    grouped = defaultdict(list)
    for each in scores:
        grouped[each.method].append(each)
    base = {each.key: each for each in grouped[BASE]}
    return {name: figures(grouped[name], None if name == BASE else base) for name in manifest.methods if grouped[name]}


def _notes(
    scores: list[Score], methods: dict[str, MethodStats], left_out: dict[tuple[str, str], int], missing: int
) -> list[str]:
    notes = []
    if missing:
        notes.append(
            f"Unfinished: {_count(missing, 'rollout')} missing. If those are the long ones, these figures lean."
        )
    if len({each.n for each in methods.values()}) > 1:
        notes.append("The methods have different numbers of rollouts: compare their changes, which are paired.")
    if methods and min(each.problems for each in methods.values()) < FEWEST:
        notes.append(f"On fewer than {FEWEST} problems, a change in tokens has no interval.")
    flags = Counter(name for each in scores for name in ("retried", "warned", "estimated") if getattr(each, name))
    flags["failed"] = sum(each.grader_errors for each in methods.values())
    for name, what in {
        "failed": "could not be graded, and counted as not right",
        "warned": "had a warning, such as a full window or no thinking: see the trace viewer",
        "retried": "went on after an engine's error",
        "estimated": "had estimates for injected tokens, since the engine can't count",
    }.items():
        if flags[name]:
            notes.append(f"{_count(flags[name], 'rollout')} {what}.")
    units, problems = _count(sum(left_out.values()), "pool unit"), _count(len(left_out), "evaluated problem")
    return [*notes, f"Left out of retrieval: {units}, from {problems}."]


def _rates(manifest: Manifest, methods: dict[str, MethodStats]) -> list[str]:
    notes = []
    for name, described in manifest.methods.items():
        if "measured_rate" in described:
            rate, then = described["measured_rate"], described["measured_on"]
            note = f"`{name}` suppressed at {rate:.0%}, the rate of `paper` in {_count(then, 'rollout')}."
            if "paper" in methods and methods["paper"].n > then:
                note += " The run has grown since, so the two rates may differ: use a new folder, or give `rate`."
            notes.append(note)
    return notes


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
