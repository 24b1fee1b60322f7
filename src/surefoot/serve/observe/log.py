"""The log and the record. A thread writes them, so a full disk or a stuck pipe never holds up a stream."""

import json
import math
import os
import queue
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from logging.handlers import QueueListener
from pathlib import Path
from typing import Any
from zlib import crc32

from surefoot.errors import SurefootError
from surefoot.records import served
from surefoot.records.lessons import MOST_WAITING, starts_record
from surefoot.records.rows import MAX_LINE
from surefoot.serve.auditing.audit_record import AuditRecord
from surefoot.serve.observe.request_record import ChoiceRecord, RequestRecord
from surefoot.serve.settings import Settings

_WAITING_BYTES = 64 << 20
_WAITING_LINES = 20_000
_CLOSE_SECONDS = 5.0
_LOGGED = ("id", "method", "code", "result", "status", "reason", "model", "preset", "upstream", "error", "warning")


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


class _Writer:
    """Appends whole lines, each with one write, so that workers can share the file."""

    def __init__(self, write: Callable[[bytes], None], on_loss: Callable[[str], None]) -> None:
        self._write, self._on_loss = write, on_loss
        self._lines: queue.Queue[Any] = queue.Queue()
        self._queued = self._written = 0  # bytes; each is changed by one thread
        self._listener = QueueListener(self._lines, self)  # type: ignore[arg-type]
        self._listener.start()

    def add(self, line: bytes) -> None:
        if len(line) > MAX_LINE:  # which no reader would take
            self._on_loss(f"a line is over {MAX_LINE >> 20} MB")
            return
        if self._queued - self._written > _WAITING_BYTES or self._lines.qsize() > _WAITING_LINES:
            self._on_loss("it can't keep up")
            return
        self._queued += len(line)
        self._lines.put(line)

    def handle(self, line: bytes) -> None:
        try:
            self._write(line)
        except OSError as error:
            self._on_loss(error.strerror or str(error))
        self._written += len(line)

    def close(self) -> None:
        """The listener's own `stop` would wait for ever on a pipe that no one reads."""
        self._listener.enqueue_sentinel()
        with self._lines.all_tasks_done:
            self._lines.all_tasks_done.wait_for(lambda: not self._lines.unfinished_tasks, _CLOSE_SECONDS)


def _write_all(descriptor: int, data: bytes) -> None:
    while data:
        data = data[os.write(descriptor, data) :]


def append(path: str, line: bytes, most: float = math.inf) -> None:
    """The file is opened for each line, so it can be rotated. A line that a crash cut short is ended first."""
    flags = os.O_RDWR | os.O_APPEND | os.O_CREAT | getattr(os, "O_BINARY", 0)
    with os.fdopen(os.open(path, flags, 0o600), "rb", buffering=0) as file:
        if file.seekable() and (size := file.seek(0, os.SEEK_END)):
            if size > most:
                raise OSError(f"{path} is full")
            file.seek(-1, os.SEEK_END)
            line = line if file.read(1) == b"\n" else b"\n" + line
        _write_all(file.fileno(), line)


def check_record(path: str) -> None:
    try:
        if Path(path).is_file():
            with Path(path).open(encoding="utf-8-sig", errors="replace") as file:
                lines = file.read(4096).encode().lstrip().splitlines()
            if not all(map(starts_record, lines[:2])):
                raise SurefootError(f"{path} is there already and is no record: give --record another file.")
        append(path, b"")
    except OSError as error:
        raise SurefootError(f"Can't record to {path}: {error.strerror}.") from error


def log_line(event: str, **fields: Any) -> bytes:
    given = {name: value for name, value in fields.items() if value not in (None, "", [])}
    return json.dumps({"time": _now(), "event": event, **given}).encode() + b"\n"


def log(event: str, **fields: Any) -> None:
    """For a process that has no streams to hold up."""
    with suppress(OSError):
        os.write(2, log_line(event, **fields))


class Log:
    def __init__(self, settings: Settings, on_drop: Callable[[str], None], log: int = 2) -> None:
        self._on_drop, self._last_loss = on_drop, ""
        self._log = _Writer(lambda line: _write_all(log, line), lambda _: on_drop("log"))
        self._record = self._appender("record", settings.record)
        self._lessons = self._appender("learning", settings.lessons.waiting if settings.lessons else None, MOST_WAITING)
        self._unsteered_share = 1.0 if settings.shadow else settings.control

    def _appender(self, what: str, file: str | Path | None, most: float = math.inf) -> _Writer | None:
        path = file and str(Path(file).expanduser().absolute())
        return _Writer(lambda line: append(path, line, most), partial(self._lost, what)) if path else None

    def _lost(self, what: str, why: str) -> None:
        self._on_drop(what)
        if why != self._last_loss:
            self._last_loss = why
            self.event(f"{what}_failed", error=why)

    def event(self, name: str, /, **fields: Any) -> None:
        self._log.add(log_line(name, **fields))

    def request(self, record: RequestRecord) -> None:
        """The log has no text of a client's or a model's, and no header or query."""
        self.event(
            "request",
            **{name: getattr(record, name) for name in _LOGGED},
            path=record.path[:200],
            seconds=round(record.seconds, 3),
            queued=round(record.waited, 2) or None,
            tokens=record.token_fields(),
            skippable=record.skippable or None,
            skippable_upper=record.skippable_upper or None,
            decisions=[f"{action}:{status}" for choice in record.choices for action, status in choice.acts()][:64],
            failovers=record.moves or None,
        )
        for index, choice in enumerate(record.choices if record.result == "ok" else ()):
            if self._record:
                self._record.add(_line(_row(record, index)))
            if self._lessons and record.files and _may_teach(record, choice):
                more = {"answer": "", "files": record.files, "unsteered_share": self._unsteered_share}
                self._lessons.add(_line(_row(record, index) | more))

    def audit(self, done: AuditRecord) -> None:
        record, audit = done.record, done.audit
        found = {"outcome": audit.outcome, "how": audit.how} if audit else {}
        self.event("audit", id=record.id, **found, dropped=done.dropped, tokens=done.spent)
        grounds = record.choices[done.choice].grounds
        if self._lessons and record.operators and audit and audit.excess is not None and grounds is not None:
            ending = {"kind": record.kind, "grounds": grounds.round(4).tolist(), "excess": float(audit.excess)}
            ending["problems"] = crc32(repr(record.request.turns).encode(errors="replace"))
            ending["ids"] = int(record.id[:15], 16)
            marks = {"format": served.FORMAT, "version": served.VERSION, "model": record.model, "files": record.files}
            self._lessons.add(_line(marks | {"ending": ending}))

    def close(self) -> None:
        for writer in filter(None, (self._record, self._lessons, self._log)):
            writer.close()


def _may_teach(record: RequestRecord, choice: ChoiceRecord) -> bool:
    """A reply that could be steered teaches only where the policy abstained."""
    drawn = record.status in ("control", "shadow")
    return any(each.familiar and (drawn or each.action == "abstain") for each, _ in choice.decisions)


def _line(row: dict[str, Any]) -> bytes:
    return json.dumps(row, ensure_ascii=False).encode(errors="replace") + b"\n"


def _row(record: RequestRecord, index: int) -> dict[str, Any]:
    choice = record.choices[index]
    return {
        "format": served.FORMAT,
        "version": served.VERSION,
        "id": f"{record.id}-{index}",
        "time": _now(),
        "model": record.model,
        "preset": record.preset,
        "status": record.status,
        **{name: record.body[name] for name in ("messages", "prompt", "system") if name in record.body},
        "tools": record.request.tools,
        "schema": record.request.schema,
        "effort": record.request.effort,
        "thinking": choice.thinking,
        "answer": choice.answer,
        "finish": choice.finish,
        "injected": choice.injected,
        "decisions": [
            {name: getattr(decision, name) for name in ("sentence", "p_unnecessary", "familiar", "action", "reason")}
            | {"start": decision.start - choice.start, "outcome": status}
            | ({"trial": decision.trial.as_fields()} if decision.trial else {})
            for decision, status in choice.decisions
        ],
        "tokens": record.token_fields(),
    }
