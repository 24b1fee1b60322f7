"""A run's folder while it is being written: what it holds already, and what may be added to it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from surefoot import __version__
from surefoot.errors import SurefootError
from surefoot.evaluate.benchmarks import BenchmarkSubset
from surefoot.evaluate.methods import Method
from surefoot.records import atomic, journal
from surefoot.records.locks import holding
from surefoot.records.runs import Benchmark, Folder, Manifest, Rollout

_ADVICE = "Use the settings that it had, or another --out."


class RunStore:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.manifest = folder.manifest() if folder.manifest_file.exists() else None
        if self.manifest is None and (folder.rollouts_file.exists() or folder.problems_file.exists()):
            raise SurefootError(
                f"{folder.path} has files with the names of a run's, but no run.json: use another --out."
            )
        (folder.path / "branches").mkdir(0o700, exist_ok=True)
        self.done = {(each.benchmark, each.id, each.sample, each.method) for _, each in folder.rollouts(repair=True)}
        """As the run began."""
        if not (self.done or any((folder.path / "branches").iterdir())):
            self.manifest = None  # nothing came of its settings, so they may be changed

    def admit(
        self,
        settings: dict[str, Any],
        methods: dict[str, dict[str, Any]],
        sets: Sequence[BenchmarkSubset],
        notes: list[str],
    ) -> None:
        """Add methods, benchmarks, problems and samples, but refuse whatever would change a result that is there."""
        manifest = self.manifest
        if manifest is None:
            manifest = Manifest(surefoot=__version__, settings=settings)
            if self.folder.problems_file.exists():
                atomic.write(self.folder.problems_file, b"")
        lead = f"{self.folder.path} holds a run with"
        require_same(manifest.settings, settings, lead)
        for name, described in methods.items():
            known = {"pool": manifest.settings.get("pool")}  # where the first release recorded a user's own
            require_same(known | manifest.methods.setdefault(name, described), described, lead, f"{name}'s ")
        for chosen in sets:
            benchmark = manifest.benchmarks.setdefault(chosen.name, Benchmark(chosen.digest, chosen.size))
            if benchmark.digest != chosen.digest:
                raise SurefootError(f"{self.folder.path} holds a run on other problems called {chosen.name}. {_ADVICE}")
            for name in methods:
                asked = {*benchmark.planned.get(name, ()), (len(chosen.problems), chosen.samples)}
                benchmark.planned[name] = sorted(asked)
        manifest.notes = list(dict.fromkeys(manifest.notes + notes))
        self.folder.save(manifest)
        self.manifest = manifest
        stored = self.folder.problems(repair=True)
        new = [problem for each in sets for problem in each.problems if (problem.benchmark, problem.id) not in stored]
        journal.append(self.folder.problems_file, *new)

    def add(self, rollout: Rollout) -> None:
        journal.append(self.folder.rollouts_file, rollout)

    def rate_for(self, method: Method, rival: str) -> float:
        """The share of rechecks outside a cooldown that `rival` suppressed. Once measured, it stays."""
        assert self.manifest
        described = self.manifest.methods[method.name]
        if "measured_rate" not in described:
            rechecks, rollouts = Counter[bool](), 0
            for _, rollout in self.folder.rollouts():
                if rollout.method == rival:
                    rollouts += 1
                    free = [mark for mark in rollout.marks if mark.action != "cooldown"]
                    rechecks.update({mark.recheck: mark.action == "suppress" for mark in free}.values())
            if not rollouts:
                raise SurefootError(f"{method.name} takes its rate from {rival}, of which no rollout has finished.")
            described["measured_rate"] = round(rechecks[True] / max(rechecks.total(), 1), 4)
            described["measured_on"] = rollouts
            self.folder.save(self.manifest)
        return float(described["measured_rate"])


def require_same(old: dict[str, Any], new: dict[str, Any], lead: str, whose: str = "") -> None:
    changes = [
        f"{whose}{name} {old.get(name)!r}, not {value!r}" for name, value in new.items() if old.get(name) != value
    ]
    if changes:
        raise SurefootError(f"{lead} {', and '.join(changes)}. {_ADVICE}")


@contextmanager
def locked(path: Path, rival: str) -> Iterator[None]:
    """Make a folder, and keep other writers out of it."""
    try:
        path.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise SurefootError(f"Can't write to {path}: {error.strerror}.") from error
    with holding(path / ".surefoot.lock", path, rival):
        yield


@contextmanager
def open_store(path: Path) -> Iterator[RunStore]:
    with locked(path, "evaluation"):
        yield RunStore(Folder(path))
