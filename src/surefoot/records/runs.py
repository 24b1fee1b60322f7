"""The folder that an evaluation leaves. docs/formats.md describes it."""

import json
from collections.abc import Iterator
from hashlib import blake2b
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Struct

from surefoot.errors import SurefootError
from surefoot.records import atomic, journal

FORMAT, VERSION = "surefoot.run", 1
BASE = "base"

T = TypeVar("T")
Verdict = Literal["correct", "wrong", "no_answer", "grader_error", "no_reference"]


class Problem(Struct, frozen=True, omit_defaults=True):  # a set's digest is of this encoding, so defaults stay out
    benchmark: str
    id: str
    problem: str
    answer: str
    """Empty if there is no reference."""
    task: str = "math"


class Benchmark(Struct):
    digest: str
    """Of all its problems and answers, whatever part of them was run."""
    size: int
    planned: dict[str, list[tuple[int, int]]] = {}
    """For each method, what was asked for: how many of the first problems, and how many samples of each."""

    def rollouts(self, method: str) -> int:
        asked = self.planned.get(method, [])
        most = max((samples for _, samples in asked), default=0)
        return sum(max(problems for problems, samples in asked if samples > n) for n in range(most))


class Manifest(Struct, kw_only=True):
    format: str = FORMAT
    version: int = VERSION
    surefoot: str
    settings: dict[str, Any]
    """Everything that all methods share and that can change a result."""
    methods: dict[str, dict[str, Any]] = {}
    benchmarks: dict[str, Benchmark] = {}
    notes: list[str] = []


class Tokens(Struct):
    prompt: int
    kept: int
    injected: int
    discarded: int
    probe: int
    reread: int | None
    estimated: bool
    total: int
    thinking: int
    """The part of `total` that was spent until the thought closed."""


class Mark(Struct):
    """A decision: on a recheck's onset, or of an exit rule, which has no `recheck`."""

    start: int
    end: int
    recheck: int | None
    action: str
    outcome: str | None
    reason: str
    p_unnecessary: float | None
    vote: float | None
    neighbours: list[tuple[str, str, float, str | None]]


class Rollout(Struct, kw_only=True):
    benchmark: str
    id: str
    sample: int
    method: str
    verdict: Verdict
    given: str
    """The answer that was graded."""
    finish: Literal["stop", "length"]
    tokens: Tokens
    seconds: float
    left_out: int
    """Pool units of this problem that retrieval did not see."""
    retries: int
    warnings: list[str]
    marks: list[Mark]
    probes: list[tuple[int, str, str]]
    injected: list[tuple[int, int]]
    text: str
    task: str = "math"
    same_as_base: bool | None = None
    """Where there is no reference: whether it answers as `base` does. `base` is compared with another of its own."""


def read_manifest(path: Path, kind: type[T], format: str, version: int) -> T:
    try:
        fields = msgspec.convert(json.loads(path.read_bytes()), dict[str, Any])
        if fields.get("format") != format:
            raise SurefootError(f"{path} is not the record of a {format.replace('.', ' ')}.")
        if fields.get("version") != version:
            raise SurefootError(f"{path} has a format that this release lacks: upgrade surefoot.")
        return msgspec.convert(fields, kind)
    except (ValueError, RecursionError) as error:
        raise SurefootError(f"{path} is damaged ({error}).") from error


def write_manifest(path: Path, manifest: object) -> None:
    atomic.write(path, msgspec.json.format(msgspec.json.encode(manifest), indent=1) + b"\n")


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest_file = path / "run.json"
        self.rollouts_file = path / "rollouts.jsonl"
        self.problems_file = path / "problems.jsonl"

    def branches_file(self, problem: Problem, sample: int) -> Path:
        name = blake2b(f"{problem.benchmark}\n{problem.id}".encode(), digest_size=8).hexdigest()
        return self.path / "branches" / f"{name}-{sample}.jsonl"

    def manifest(self) -> Manifest:
        path = self.manifest_file
        if not path.is_file():
            raise SurefootError(f"{self.path} holds no run: give the folder that `surefoot eval --out` wrote.")
        return read_manifest(path, Manifest, FORMAT, VERSION)

    def save(self, manifest: Manifest) -> None:
        write_manifest(self.manifest_file, manifest)

    def rollouts(self, repair: bool = False) -> Iterator[tuple[int, Rollout]]:
        return journal.read(self.rollouts_file, Rollout, repair)

    def rollout_at(self, offset: int) -> Rollout:
        with self.rollouts_file.open("rb") as file:
            file.seek(offset)
            return msgspec.json.decode(file.readline().decode("utf-8-sig"), type=Rollout)

    def problems(self, repair: bool = False) -> dict[tuple[str, str], Problem]:
        """Empty, if the file was left out so as not to pass on a benchmark's text."""
        return {(each.benchmark, each.id): each for _, each in journal.read(self.problems_file, Problem, repair)}
