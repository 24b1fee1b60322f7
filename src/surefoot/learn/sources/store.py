"""A corpus while it is being written. Each piece of finished work is a line, so a kill or a full disk loses none."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import msgspec

from surefoot.errors import SurefootError
from surefoot.evaluate.store import locked, require_same
from surefoot.learn.sources.corpus import LABELS, MANIFEST, TRACES, CorpusManifest, Labels, RawTrace, manifest_of
from surefoot.records import atomic, journal
from surefoot.records.replies import CachedReply, digest
from surefoot.records.runs import write_manifest

REPLIES = "replies.jsonl"
FILES = (MANIFEST, TRACES, f"{TRACES}.gz", LABELS, REPLIES)
_LATE_TRIALS = ".surefoot-trials.jsonl"


def problem_id_of(text: str) -> str:
    """The same wherever the problem comes from, so that no split has it on both sides."""
    return digest(text)[:12]


def is_void(labels: Labels) -> bool:
    """Whether all that they hold is that a judge's replies could not be read."""
    read = labels.rechecks or any(kind != "unparsed" for *_, kind in labels.steps or ())
    return not read and bool(labels.faults.get("extract") or labels.faults.get("filter"))


def require_own(folder: Path) -> None:
    """Refuse a folder with files of a corpus's names that surefoot did not write."""
    for name in () if manifest_of(folder) else FILES:
        if os.path.lexists(folder / name):
            raise SurefootError(f"{folder} holds a {name} that surefoot did not write: give --out a new folder.")


class CorpusStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = manifest_of(folder) or CorpusManifest()
        self._save()
        self.traces: dict[str, str] = {}
        self.labelled: set[str] = set()
        # Failures that earlier releases stored as finished work are taken out, and so are done again.
        empty, void = dict[int, str](), set[int]()
        for offset, rollout in journal.read(folder / TRACES, RawTrace, True):
            if rollout.thinking.strip():
                self.traces[rollout.id] = self.content_of(rollout)
            else:
                empty[offset] = rollout.id
        thoughtless = set(empty.values())
        for offset, labels in journal.read(folder / LABELS, Labels, True):
            if labels.id in thoughtless or is_void(labels):
                void.add(offset)
            else:
                self.labelled.add(labels.id)
        _remove_lines(folder / LABELS, void)  # first, since labels without their trace are an error
        _remove_lines(folder / TRACES, set(empty))

    @staticmethod
    def content_of(rollout: RawTrace) -> str:
        return digest(rollout.problem, rollout.thinking)

    def admit(self, stage: Literal["collect", "annotate"], settings: dict[str, Any]) -> None:
        """Refuse settings that differ from those of the work that is here."""
        if (earlier := getattr(self.manifest, stage)) and (self.traces if stage == "collect" else self.labelled):
            require_same(earlier, settings, f"{self.folder} holds {'traces' if stage == 'collect' else 'labels'} with")
        setattr(self.manifest, stage, settings)
        self._save()

    def add_trace(self, rollout: RawTrace) -> None:
        journal.append(self.folder / TRACES, rollout)
        self.traces[rollout.id] = self.content_of(rollout)

    def unprobed(self) -> dict[str, int]:
        """Where each trace is that has no trial answers. That holds until `merge_trials`."""
        self.merge_trials()
        return {each.id: offset for offset, each in journal.read(self.folder / TRACES, RawTrace) if each.probes is None}

    def trace_at(self, offset: int) -> RawTrace:
        with (self.folder / TRACES).open("rb") as file:
            file.seek(offset)
            return msgspec.json.decode(file.readline().decode("utf-8-sig"), type=RawTrace)

    def add_trials(self, rollout: RawTrace) -> None:
        """To a trace that was stored without them. They wait in a file of their own, since a line can't grow."""
        fields = {name: getattr(rollout, name) for name in ("id", "task", "correct", "probes")}
        journal.append(self.folder / _LATE_TRIALS, {name: value for name, value in fields.items() if value is not None})

    def merge_trials(self) -> None:
        if late := {each["id"]: each for _, each in journal.read(self.folder / _LATE_TRIALS, dict[str, Any])}:
            with atomic.replacing(self.folder / TRACES) as new:
                for _, fields in journal.read(self.folder / TRACES, dict[str, Any]):
                    new.write(journal.lines([fields | late.get(fields["id"], {})]))
        (self.folder / _LATE_TRIALS).unlink(missing_ok=True)

    def add_labels(self, labels: Labels) -> None:
        journal.append(self.folder / LABELS, labels)
        self.labelled.add(labels.id)

    def add_reply(self, reply: CachedReply) -> CachedReply:
        known = self.replies  # read, and so repaired, before it grows
        journal.append(self.folder / REPLIES, reply)
        known[reply.key] = reply
        return reply

    @cached_property
    def replies(self) -> dict[str, CachedReply]:
        return {reply.key: reply for reply in self.every_reply()}

    def every_reply(self) -> Iterator[CachedReply]:
        """Those that were asked again are here twice."""
        return (reply for _, reply in journal.read(self.folder / REPLIES, CachedReply, True))

    def _save(self) -> None:
        write_manifest(self.folder / MANIFEST, self.manifest)


def _remove_lines(path: Path, offsets: set[int]) -> None:
    """Each offset lies within its line."""
    if offsets:
        with atomic.replacing(path) as new, path.open("rb") as old:
            waiting, end = sorted(offsets, reverse=True), 0
            for line in old:
                end += len(line)
                if waiting and waiting[-1] < end:
                    waiting.pop()
                else:
                    new.write(line)


@contextmanager
def open_store(folder: Path) -> Iterator[CorpusStore]:
    require_own(folder)
    with locked(folder, "command"):
        yield CorpusStore(folder)
