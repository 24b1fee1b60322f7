"""A folder of labelled traces, as `docs/formats.md` describes it."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal
from zlib import crc32

import msgspec

from surefoot.control.protocols import CONTEXT
from surefoot.errors import SurefootError
from surefoot.experience.units import Unit
from surefoot.records.rows import read_rows

Span = tuple[int, int]


class Check(msgspec.Struct):
    onsets: list[Span]
    end: int
    outcome: Literal["necessary", "unnecessary", "inconclusive"]


class Trace(msgspec.Struct):
    id: str
    problem_id: str
    model: str
    dataset: str
    problem: str
    thinking: str
    rechecks: list[Check]
    rethinks: list[Span]
    corrections: list[Span]
    first_answer: Span | None
    selection: str = "random"

    def fold(self, folds: int, salt: int = 0) -> int:
        """All traces of a problem share a fold."""
        return crc32(self.problem_id.encode()[:: -1 if salt else 1], salt) % folds

    def answered_by(self, offset: int) -> bool:
        return self.first_answer is not None and self.first_answer[1] <= offset


def read_corpus(folder: Path) -> list[Trace]:
    """The traces that have labels."""
    traces = {row.fields.get("id"): row.fields for row in read_rows(folder / "traces.jsonl.gz")}
    corpus = []
    for row in read_rows(folder / "labels.jsonl"):
        try:
            corpus.append(msgspec.convert(traces.get(row.fields.get("id"), {}) | row.fields, Trace))
        except msgspec.ValidationError as error:
            raise SurefootError(f"{row.where}: these labels and their trace don't fit together ({error}).") from error
    return corpus


def units_of(traces: Iterable[Trace]) -> Iterator[Unit]:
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
                    problem=trace.problem,
                    model=trace.model,
                    labeller="model-labelled",
                )
            since_answer += trace.answered_by(start)
