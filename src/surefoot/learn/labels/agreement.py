"""How far two labellers agree, and a blind sample for a person to label."""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from surefoot.errors import SurefootError
from surefoot.learn.analysis.analysis import KINDS, step_kinds
from surefoot.learn.labels.episodes import REACH
from surefoot.learn.sources.corpus import LabelledTrace, stream_corpus
from surefoot.learn.train.recipes import onsets_of
from surefoot.learn.train.scoring import PlainSentences
from surefoot.records.replies import digest
from surefoot.records.tables import Ambiguous, read_table
from surefoot.report.tables import csv_of

UNITS = {
    "outcome": ("necessary", "unnecessary", "inconclusive"),
    "onset": ("yes", "no"),
    "reflective": ("yes", "no"),
    "kind": KINDS,
}
"""What a corpus can be compared on, with the labels of each."""
MAX_LABELS = 200
_ID = ("id", "itemid", "uid", "key")
_LABEL = ("label", "annotation", "class", "outcome")
_MISSING = ("nan", "#n/a")
_BEFORE = 1000  # characters on a sheet


class Item(NamedTuple):
    id: str
    """It tells nothing of the model or the label, and no spreadsheet takes it for a number or a date."""
    label: str
    trace: LabelledTrace
    start: int
    end: int


@dataclass(frozen=True)
class Agreement:
    n: int
    agreement: float
    kappa: float | None
    """None if both gave one and the same label throughout."""
    confusion: dict[str, dict[str, int]]
    """By the first's label, then by the second's."""
    first: dict[str, int]
    second: dict[str, int]
    only_first: int
    only_second: int

    @classmethod
    def of(cls, first: dict[str, str], second: dict[str, str]) -> "Agreement":
        spelled = {label.casefold(): label for labels in (second, first) for label in reversed(labels.values())}
        shared = [name for name in first if name in second]
        pairs = Counter((spelled[first[name].casefold()], spelled[second[name].casefold()]) for name in shared)
        names, n = sorted({label for pair in pairs for label in pair}), len(shared)
        if not n:
            raise SurefootError("The two have no labelled id in common.")
        if len(names) > MAX_LABELS:
            raise SurefootError(f"There are {len(names):,} different labels, and the limit is {MAX_LABELS}.")
        confusion = {a: {b: pairs[a, b] for b in names} for a in names}
        rows = {a: sum(confusion[a].values()) for a in names}
        columns = {b: sum(confusion[a][b] for a in names) for b in names}
        alike, by_chance = sum(pairs[a, a] for a in names), sum(rows[a] * columns[a] for a in names)
        kappa = (alike * n - by_chance) / (n * n - by_chance) if by_chance < n * n else None
        return cls(n, alike / n, kappa, confusion, rows, columns, len(first) - n, len(second) - n)


def unit_of(labels: dict[str, str]) -> str | None:
    """What a sheet from `blind_sheet` was about."""
    found = {name.partition("-")[0] for name in labels}
    return found.pop() if len(found) == 1 and found <= UNITS.keys() else None


def read_labels(path: Path, allowed: bool = False) -> tuple[dict[str, str], int]:
    """By id, and how many rows had none. With `allowed`, a label that a sheet did not offer is an error."""
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise SurefootError(f"{path} is a workbook: save its sheet as CSV.")
    labels: dict[str, str] = {}
    blank, columns = 0, dict[tuple[str, ...], str]()
    for row in read_table(path, _LABEL):
        # Once for the file, or a row that was skipped would take its label from some other column.
        for names in (_ID, _LABEL):
            if names not in columns and (found := next((name for name in names if name in row.fields), None)):
                columns[names] = found
        name, label = (_plain(row.fields.get(columns.get(names, "")), row.where) for names in (_ID, _LABEL))
        if not (name or label):
            continue
        if not name or not (_LABEL in columns or path.suffix.lower() in (".csv", ".tsv")):
            raise SurefootError(f"{row.where}: there is no '{'label' if name else 'id'}'.")
        label = "" if label.lower() in _MISSING else label
        blank += not label
        offered = UNITS.get(name.partition("-")[0]) if allowed else None
        if label and offered and label.casefold() not in offered:
            raise SurefootError(f"{row.where}: the label must be one of {', '.join(offered)}, not {label[:40]!r}.")
        if label and labels.setdefault(name, label).casefold() != label.casefold():
            raise SurefootError(f"{row.where}: the id {name[:60]!r} has another label on an earlier line.")
    if not labels:
        raise SurefootError(f"{path} holds no labels.")
    return labels, blank


def _plain(value: object, where: str) -> str:
    """So that 1, 1.0 and "1" are one."""
    if isinstance(value, list | dict):
        raise SurefootError(f"{where}: an id or a label must be text or a number, not a {type(value).__name__}.")
    text = "" if value is None else " ".join(str(value).split()).encode(errors="replace").decode()
    whole, _, fraction = text.partition("," if isinstance(value, Ambiguous) else ".")
    return whole if whole.lstrip("-").isdecimal() and fraction and not fraction.strip("0") else text


def labels_in(traces: Iterable[LabelledTrace], unit: str) -> dict[str, str]:
    return {item.id: item.label for item in _items(traces, unit)}


def _items(traces: Iterable[LabelledTrace], unit: str) -> Iterator[Item]:
    for trace in traces:
        name = f"{unit}-{digest(trace.thinking)[:10]}"
        for (start, end), label in _spans(trace, unit).items():
            yield Item(f"{name}-{start}", label, trace, start, end)


def _spans(trace: LabelledTrace, unit: str) -> dict[tuple[int, int], str]:
    if unit in ("reflective", "kind"):
        kinds = (step_kinds(trace) or {}).items()
        if unit == "kind":
            return {span: kind for span, kind in kinds if kind}
        return {span: "yes" if kind else "no" for span, kind in kinds}
    cut = PlainSentences(trace.thinking)
    if unit == "outcome":
        return {cut.around(start): check.outcome for check in trace.rechecks for start, _ in check.onsets}
    onsets = {cut.around(start) for start, _ in onsets_of(trace)}
    return {span: "yes" if span in onsets else "no" for span in cut.spans} if trace.wholly_read else {}


def blind_sheet(folder: Path, unit: str, size: int, seed: int) -> tuple[bytes, int]:
    """A CSV file of a random sample, in random order and without its labels, and how many rows it has."""
    rows = {
        item.id: [
            *(item.id, "", " / ".join(UNITS[unit])),
            item.trace.thinking[max(item.start - _BEFORE, 0) : item.start],
            item.trace.thinking[item.start : item.end][: 4 * REACH],
            item.trace.thinking[item.end : item.end + REACH],
        ]
        for item in heapq.nsmallest(size, _items(stream_corpus(folder), unit), key=lambda item: digest(seed, item.id))
    }
    if not rows:
        raise SurefootError(f"The labels in {folder} hold nothing for the unit {unit}.")
    sheet = csv_of([["id", "label", "choices", "before", "text", "after"], *rows.values()])
    return sheet.encode("utf-8-sig"), len(rows)  # the mark makes Excel read it as UTF-8
