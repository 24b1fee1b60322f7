"""Recent thoughts and changed answers, for an operator who has asked that they be kept for a time."""

import json
import os
import sqlite3
from collections.abc import Iterable
from time import time
from typing import Any

from surefoot.audit.compare import HOWS
from surefoot.serve.auditing.answers import LONGEST, clipped, shown
from surefoot.serve.auditing.audit_record import AuditRecord
from surefoot.serve.observe.request_record import ChoiceRecord, RequestRecord

Entry = dict[str, Any]
TOPICS = ("thoughts", "changes")
MOST = 100
"""Entries of each topic."""
_MOST_CUTS = 4  # that are marked: the last ones


def thought_of(record: RequestRecord, index: int) -> Entry:
    choice = record.choices[index]
    question = next((turn.text for turn in reversed(record.request.turns) if turn.role == "user"), "")
    about = {"id": record.id, "model": record.model, "kind": record.kind, "client": record.client}
    about |= {"question": clipped(question), "answer": clipped(choice.answer)}
    return about | {"cut": bool(choice.injected), "reason": record.reason, "thought": _marked(choice)}


def change_of(done: AuditRecord) -> Entry:
    assert done.audit
    return thought_of(done.record, done.choice) | {
        "answer": shown(done.steered),
        "unsteered": [shown(each) for each in done.unsteered],
        "skipped": clipped(done.skipped),
        "how": HOWS.get(done.audit.how, done.audit.how),
        "excess": done.audit.excess,
    }


def _marked(choice: ChoiceRecord) -> list[tuple[str, str]]:
    """The thought in parts: the model's `text`, each sentence that it was cut `after`, and what was `injected`."""
    thought, parts, done = choice.thinking, list[tuple[str, str]](), 0
    applied = [decision for decision, status in choice.decisions if status == "applied"]
    for decision, injected in list(zip(applied, choice.injected, strict=False))[-_MOST_CUTS:]:
        end = min(max(decision.end - choice.start, done), len(thought))
        start = min(max(decision.start - choice.start, done), end)
        rest, words = thought[end:], injected.strip()  # an ending's marker is not part of the thought
        stop = len(thought) - len(rest.lstrip()) + len(os.path.commonprefix([rest.lstrip(), words]))
        parts += [("text", thought[done:start]), ("after", thought[start:end]), ("injected", thought[end:stop])]
        done = stop
    parts.append(("text", thought[done:]))
    parts[0] = "text", parts[0][1].lstrip()
    most = LONGEST // max(1, min(len(applied), _MOST_CUTS))
    return [(what, clipped(text, most)) for what, text in parts if text or what == "injected"]


def keep(db: sqlite3.Connection, topic: str, entries: Iterable[tuple[float, Entry]], seconds: float) -> None:
    rows = [(topic, at, at + seconds, json.dumps(entry, ensure_ascii=False)) for at, entry in entries]
    if rows:
        whole = [(*row[:3], row[3].encode(errors="replace").decode()) for row in rows]  # with no lone surrogate
        db.executemany("INSERT INTO texts VALUES (NULL, ?, ?, ?, ?)", whole)
        older = "SELECT id FROM texts WHERE topic = ? ORDER BY id DESC LIMIT -1 OFFSET ?"
        db.execute(f"DELETE FROM texts WHERE id IN ({older})", (topic, MOST))


def expire(db: sqlite3.Connection, seconds: float) -> None:
    """By the time that was stated when it was kept, or by the present one if that is shorter."""
    db.execute("DELETE FROM texts WHERE min(expires, time + ?1) <= ?2 OR NOT ?1", (seconds, time()))


def recent(db: sqlite3.Connection, seconds: float, most: int) -> dict[str, list[Entry]]:
    query = "SELECT time, entry FROM texts WHERE topic = ? AND min(expires, time + ?) > ? ORDER BY id DESC LIMIT ?"
    return {
        topic: [json.loads(entry) | {"time": at} for at, entry in db.execute(query, (topic, seconds, time(), most))]
        for topic in TOPICS
    }
