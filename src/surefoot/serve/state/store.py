"""A worker's use of the state. One thread does it all, so that no lock or disk ever holds up a request."""

import asyncio
import queue
import sqlite3
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from time import monotonic, time
from typing import Any, TypeVar

from surefoot.serve.auditing.audit_record import AuditRecord
from surefoot.serve.observe.request_record import RequestRecord
from surefoot.serve.settings import Settings
from surefoot.serve.state import rules, sums, texts
from surefoot.serve.state.batch import Batch
from surefoot.serve.state.database import PATIENCE, connect, transaction, worded_faults
from surefoot.serve.state.repeats import Repeats

T = TypeVar("T")
SECONDS = 0.25
"""Between writes, and between looks for a change that another process has made."""
TIDY_SECONDS = 10.0
_Job = tuple[Callable[[], Any], Future[Any]]


class Store:
    def __init__(
        self, file: str | None, settings: Settings, event: Callable[..., None], on_fault: Callable[[], None]
    ) -> None:
        """Raises SurefootError for a file that can't be used. `event` and `on_fault` are called from its thread."""
        self._event, self._on_fault, self._settings = event, on_fault, settings
        self.keep_seconds = settings.keep_text * sums.DAY
        self._db = connect(file)
        with ExitStack() as undo, worded_faults(file):
            undo.callback(self._db.close)
            self.rules = rules.read_rules(self._db)
            """Replaced whole, so requests read it with no lock."""
            for end in ("", "-wal") if file and settings.keep_text else ():
                with suppress(FileNotFoundError):
                    Path(f"{file}{end}").expanduser().chmod(0o600)
            undo.pop_all()
        self._wait_for_locks(SECONDS)
        self.fault = ""
        """Why the last write failed, if it did."""
        self._batch, self._unwritten = self._fresh(), self._fresh()
        self._adding, self._tidy_at, self._repeats = threading.Lock(), 0.0, Repeats()
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="surefoot-state", daemon=True)
        self._thread.start()

    def note_request(self, record: RequestRecord) -> None:
        with self._adding:
            if record.operators and record.result == "ok" and record.status in ("steered", "watched"):
                record.repeated = self._repeats.is_repeat(record)
            self._batch.add_request(record, time())

    def note_audit(self, done: AuditRecord) -> None:
        with self._adding:
            self._batch.add_audit(done, time())

    def note_models(self, names: Mapping[str, str]) -> None:
        with self._adding:
            self._batch.models |= {name: listed for name, listed in names.items() if (name + listed).isprintable()}

    async def read(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """It sees all that this worker has noted. Raises sqlite3.Error, or TimeoutError."""

        def job() -> T:
            with transaction(self._db, writes=False):
                return work(self._db)

        return await self._do(job)

    async def change(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Once it returns, the change is stored, and this worker goes by it."""

        def job() -> T:
            self._wait_for_locks(PATIENCE)
            try:
                with transaction(self._db):
                    return work(self._db)
            finally:
                self._wait_for_locks(SECONDS)
                self._sync()

        return await self._do(job)

    def close(self) -> None:
        """Blocks, though not for long on a disk that is stuck."""
        self._jobs.put(None)
        self._thread.join(2 * PATIENCE)

    async def _do(self, job: Callable[[], T]) -> T:
        done: Future[T] = Future()
        self._jobs.put((job, done))
        return await asyncio.wait_for(asyncio.wrap_future(done), 2 * PATIENCE)

    def _fresh(self) -> Batch:
        return Batch(self._settings.mode, self.keep_seconds, self._settings.guard, self._settings.audit > 0)

    def _wait_for_locks(self, seconds: float) -> None:
        self._db.execute(f"PRAGMA busy_timeout = {int(1000 * seconds)}")

    def _run(self) -> None:
        with closing(self._db):
            while True:
                try:
                    if (job := self._jobs.get(timeout=SECONDS)) is None:
                        break
                except queue.Empty:
                    job = None
                self._sync()
                if job and job[1].set_running_or_notify_cancel():
                    try:
                        job[1].set_result(job[0]())
                    except Exception as error:
                        job[1].set_exception(error)
            self._wait_for_locks(PATIENCE / 2)
            self._sync()

    def _sync(self) -> None:
        fault = ""
        for step in (self._write, self._follow, self._tidy):
            try:
                step()
            except Exception as error:
                fault = fault or str(error) or type(error).__name__
        if fault:
            self._on_fault()
        if fault != self.fault:
            self._event("state_failed" if fault else "state_recovered", error=fault)
        self.fault = fault

    def _write(self) -> None:
        """A batch that meets a lock or a full disk is kept for the next time, and the one after it goes on growing."""
        for _ in range(2):
            if not self._unwritten:
                with self._adding:
                    self._unwritten, self._batch = self._batch, self._unwritten
            if self._unwritten:
                batch, self._unwritten = self._unwritten, self._fresh()
                try:
                    batch.write(self._db)
                except sqlite3.OperationalError:
                    self._unwritten = batch
                    raise

    def _follow(self) -> None:
        if rules.last_change(self._db) != self.rules.change:
            with transaction(self._db, writes=False):
                changes, self.rules = rules.history(self._db, 100, self.rules.change), rules.read_rules(self._db)
            for change in reversed(changes):
                self._event("guard" if change.subject.scope == "guard" else "control", **change.as_fields())

    def _tidy(self) -> None:
        if monotonic() >= self._tidy_at:
            with transaction(self._db):
                sums.prune(self._db)
                texts.expire(self._db, self.keep_seconds)
            self._tidy_at = monotonic() + TIDY_SECONDS
            self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")  # or deleted text would stay in the journal
