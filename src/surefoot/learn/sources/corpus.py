"""A folder of traces and their labels, as `docs/formats.md` describes it."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, TypeVar
from zlib import crc32

import msgspec
from msgspec import Struct

from surefoot.control.protocols import CONTEXT
from surefoot.errors import SurefootError
from surefoot.experience.units import Unit
from surefoot.records.rows import Row, read_rows
from surefoot.records.runs import read_manifest

FORMAT, VERSION = "surefoot.corpus", 1
MANIFEST, TRACES, LABELS = "corpus.json", "traces.jsonl", "labels.jsonl"

T = TypeVar("T")
Span = tuple[int, int]
Outcome = Literal["necessary", "unnecessary", "inconclusive"]
Reflection = Literal["rethink", "corrective", "confirmatory", "unclassified"]


class CorpusManifest(Struct, kw_only=True):
    format: str = FORMAT
    version: int = VERSION
    collect: dict[str, Any] = {}
    annotate: dict[str, Any] = {}
    """The settings of each stage that can change a result."""


class RawTrace(Struct, kw_only=True, omit_defaults=True):
    id: str
    problem_id: str = ""
    model: str = ""
    dataset: str = ""
    problem: str = ""
    answer: Any = None
    messages: list[dict[str, Any]] | None = None
    task: Any = None
    tools: Any = None
    schema: Any = None
    thinking: str
    response: str | None = None
    finish: str | None = None
    tokens: int | None = None
    """Of the thinking."""
    correct: Any = None
    probes: Any = None
    """Both are for `replay`, which checks them."""


class LabelledRecheck(Struct, omit_defaults=True):
    onsets: list[Span]
    end: int
    outcome: Outcome
    evidence: dict[str, Any] = {}


class Labels(Struct, kw_only=True):
    id: str
    labeller: str = "model-labelled"
    selection: str = "random"
    rechecks: list[LabelledRecheck]
    rethinks: list[Span] | None = None
    """None if the labeller did not look for them."""
    corrections: list[Span] = []
    first_answer: Span | None = None
    rejected: list[Span] = []
    """Sentences that were taken for onsets and then turned down: the hard negatives."""
    steps: list[tuple[int, int, Reflection | Literal["unparsed"]]] | None = None
    """The reflective steps, if steps were judged one by one."""
    faults: dict[str, int] = {}


class LabelledTrace(Labels, kw_only=True):
    problem_id: str
    model: str
    dataset: str
    problem: str
    thinking: str

    @classmethod
    def of(cls, trace: RawTrace, labels: Labels) -> "LabelledTrace":
        fields = msgspec.structs.asdict(trace) | msgspec.structs.asdict(labels)
        return cls(**{name: fields[name] for name in cls.__struct_fields__})

    def fold(self, folds: int, salt: int = 0) -> int:
        """All traces of a problem share a fold."""
        return crc32(self.problem_id.encode()[:: -1 if salt else 1], salt) % folds

    @property
    def wholly_read(self) -> bool:
        """Where a judge's reply about onsets could not be parsed, an unlisted sentence is no known negative."""
        return not (self.faults.get("extract") or self.faults.get("filter"))

    def answered_by(self, offset: int) -> bool:
        return self.first_answer is not None and self.first_answer[1] <= offset


def manifest_of(folder: Path) -> CorpusManifest | None:
    """A corpus that was put together by other means has none."""
    path = folder / MANIFEST
    return read_manifest(path, CorpusManifest, FORMAT, VERSION) if path.exists() else None


def traces_file(folder: Path) -> Path:
    found = next((path for path in (folder / TRACES, folder / f"{TRACES}.gz") if path.is_file()), None)
    if found is None:
        raise SurefootError(f"{folder} is not a folder with {TRACES}: make one with `surefoot collect`.")
    return found


def read_rollouts(folder: Path) -> Iterator[RawTrace]:
    seen: set[str] = set()
    for row in _rows(traces_file(folder)):
        rollout = _converted(row, RawTrace, "a trace")
        if rollout.id in seen:
            raise SurefootError(f"{row.where}: the id {rollout.id[:60]!r} is that of an earlier trace.")
        seen.add(rollout.id)
        rollout.thinking = rollout.thinking.encode(errors="replace").decode()  # half a character keeps its place
        rollout.problem_id = rollout.problem_id or rollout.problem or rollout.id
        yield rollout


def stream_corpus(folder: Path) -> Iterator[LabelledTrace]:
    """The traces that have labels. Only the labels are held in memory."""
    return (trace for _, trace in _joined(folder, folder / LABELS))


def stream_corpora(folders: Iterable[Path]) -> Iterator[LabelledTrace]:
    """A trace that two of them have would count twice, perhaps with different labels, and so is refused."""
    owners: dict[int, tuple[int, Path]] = {}
    for number, folder in enumerate(folders):
        for trace in stream_corpus(folder):
            owner = owners.setdefault(hash((trace.id, trace.thinking)), (number, folder))
            if owner[0] != number:
                raise SurefootError(
                    f"{owner[1]} and {folder} both label the trace {trace.id[:60]!r}: give one of them."
                )
            yield trace


def read_corpus(folder: Path, labels: Path | None = None) -> list[LabelledTrace]:
    """In the order of the labels, which may be others than the folder's own."""
    return [trace for _, trace in sorted(_joined(folder, labels or folder / LABELS), key=lambda pair: pair[0])]


def _joined(folder: Path, file: Path) -> Iterator[tuple[int, LabelledTrace]]:
    traces_file(folder)
    labels: dict[str, tuple[Row, Labels]] = {}
    for row in _rows(file) if file.exists() else ():
        given = _converted(row, Labels, "a trace's labels")
        if labels.setdefault(given.id, (row._replace(fields={}), given))[1] != given:
            raise SurefootError(f"{row.where}: {given.id[:60]!r} has other labels on an earlier line.")
    if not labels:
        raise SurefootError(f"{folder} has no labels: make them with `surefoot annotate`.")
    for rollout in read_rollouts(folder):
        if rollout.id in labels:
            row, given = labels.pop(rollout.id)
            _check_spans(given, len(rollout.thinking), row.where)
            yield row.number, LabelledTrace.of(rollout, given)
    for row, given in labels.values():
        raise SurefootError(f"{row.where}: there is no trace with the id {given.id[:60]!r}.")


def _check_spans(labels: Labels, length: int, where: str) -> None:
    spans = [*(labels.rethinks or ()), *labels.corrections, *labels.rejected, labels.first_answer or (0, 0)]
    spans += [(start, end) for start, end, _ in labels.steps or ()]
    for check in labels.rechecks:
        if not check.onsets:
            raise SurefootError(f"{where}: a recheck has no onset.")
        spans += [*check.onsets, (check.onsets[0][0], check.end)]
    for start, end in spans:
        if not 0 <= start <= end <= length:
            raise SurefootError(f"{where}: {start} to {end} is no span of a thought of {length:,} characters.")
    if len({check.onsets[0][0] for check in labels.rechecks}) < len(labels.rechecks):
        raise SurefootError(f"{where}: two rechecks start at the same place.")
    labels.rechecks.sort(key=lambda check: check.onsets[0])


def _converted(row: Row, kind: type[T], what: str) -> T:
    fields = {name: value for name, value in row.fields.items() if value is not None}
    fields |= {name: str(fields[name]) for name in ("id", "problem_id") if isinstance(fields.get(name), int)}
    try:
        return msgspec.convert(fields, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise SurefootError(f"{row.where}: this is not {what} ({error}).") from error


def _rows(path: Path) -> Iterator[Row]:
    """In a folder that surefoot writes, a last line without its end is one that a kill cut short."""
    may_be_torn = manifest_of(path.parent) is not None and path.suffix == ".jsonl"
    faults: list[SurefootError] = []
    for row in read_rows(path, faults.append):
        if faults:
            raise faults[0]
        yield row
    if faults:
        with path.open("rb") as file:
            file.seek(-1, 2)
            if len(faults) > 1 or not may_be_torn or file.read() == b"\n":
                raise faults[0]


def units_of(traces: Iterable[LabelledTrace]) -> Iterator[Unit]:
    """A unit for each conclusive recheck."""
    for trace in traces:
        since_answer = 0
        for number, check in enumerate(trace.rechecks):
            start, end = check.onsets[0]
            if check.outcome != "inconclusive":
                yield Unit(
                    id=f"{trace.id}:{start}",
                    necessary=check.outcome == "necessary",
                    onset=trace.thinking[start:end],
                    before=trace.thinking[max(0, start - CONTEXT) : start],
                    after=trace.thinking[end : end + CONTEXT],
                    position=start,
                    answered=trace.answered_by(start),
                    earlier=number,
                    since_answer=since_answer,
                    problem=trace.problem
                    or str(crc32(trace.problem_id.encode(errors="replace"))),  # it groups the folds
                    model=trace.model,
                    labeller=trace.labeller,
                )
            since_answer += trace.answered_by(start)
