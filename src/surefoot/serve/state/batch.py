"""What a worker has seen since it last wrote. It is added up in memory, and written in one transaction."""

import sqlite3
from collections import Counter, defaultdict, deque
from time import time
from typing import Any

from surefoot.audit.audits import Audit
from surefoot.audit.tally import Tally
from surefoot.presets import Steering
from surefoot.serve.auditing.audit_record import AuditRecord
from surefoot.serve.observe.request_record import RequestRecord
from surefoot.serve.observe.savings import sums_of
from surefoot.serve.state import guards, sums, texts
from surefoot.serve.state.database import transaction

_MOST_AUDITS, _MOST_CLIENTS, _MOST_TEXTS = 10_000, 200, 8  # however long the state can't be written


class Batch:
    def __init__(self, mode: str, keep_seconds: float, guarded: bool, audited: bool = True) -> None:
        self._mode, self._keep_seconds, self._guarded, self._audited = mode, keep_seconds, guarded, audited
        self._tallies: dict[tuple[int, str, str], Tally] = defaultdict(Tally)
        self._counts: Counter[tuple[Any, ...]] = Counter()
        self._savings: dict[tuple[Any, ...], float] = defaultdict(float)
        self._watched: dict[guards.Watched, Tally] = defaultdict(Tally)
        self._audits: deque[tuple[guards.Watched, Audit, Steering]] = deque(maxlen=_MOST_AUDITS)
        self._clients: Counter[str] = Counter()
        self._texts = {topic: deque[tuple[float, texts.Entry]](maxlen=_MOST_TEXTS) for topic in texts.TOPICS}
        self.models: dict[str, str] = {}
        """Each name that a model answers to, with the one that it is listed by."""

    def __bool__(self) -> bool:
        return bool(self._tallies or self._counts or self.models)

    def add_request(self, record: RequestRecord, at: float) -> None:
        hour, model = int(at // sums.HOUR * sums.HOUR), record.model
        if record.result != "ok":
            if model:
                self._counts[hour, model, "unfinished", record.result] += 1
            return
        preset, group, values = sums_of(record)
        if not values:  # nothing was generated
            return
        for name, value in values.items():
            if value:
                self._savings[hour, self._mode, model, preset, group, name] += value
        cut = sum(bool(choice.injected) for choice in record.choices)
        tokens, probes = (record.tokens.total, record.tokens.probe) if record.tokens else (0, 0)
        tally = Tally(answers=len(record.choices) or 1, cut=cut, tokens=tokens, overhead=0 if cut else probes)
        self._tallies[hour, model, record.kind] += tally
        if not cut:
            self._counts[hour, model, "reason", record.left_out or record.reason or record.status] += 1
        elif not self._audited:
            self._counts[hour, model, "unfinished", "unsampled"] += cut
        if not record.tokens:
            self._counts[hour, model, "unfinished", "uncounted"] += 1
        if self._guarded and group == "steered" and (watched := _watched(record)):
            self._watched[watched] += tally
        if record.client and (record.client in self._clients or len(self._clients) < _MOST_CLIENTS):
            self._clients[record.client] += 1
        if self._keep_seconds and record.choices and record.choices[0].thinking:
            self._texts["thoughts"].append((at, texts.thought_of(record, 0)))

    def add_audit(self, done: AuditRecord, at: float) -> None:
        hour, record, audit = int(at // sums.HOUR * sums.HOUR), done.record, done.audit
        # The record's own count has the tokens of finishes that gave way to a client, too.
        spent = Tally(dropped=int(not audit), audit_tokens=max(0, done.spent - (audit.spent if audit else 0)))
        self._tallies[hour, record.model, record.kind] += spent + Tally.of_audit(audit) if audit else spent
        if not audit:
            self._counts[hour, record.model, "dropped", done.dropped or "error"] += 1
            return
        if self._guarded and record.operators and (watched := _watched(record)):
            self._audits.append((watched, audit, record.operators))
        if self._keep_seconds and audit.outcome == "changed":
            self._texts["changes"].append((at, texts.change_of(done)))

    def write(self, db: sqlite3.Connection) -> None:
        """All of it or none, so that it can be tried again."""
        with transaction(db):
            sums.add_tallies(db, self._tallies)
            sums.add_values(db, "counts", self._counts)
            sums.add_values(db, "savings", self._savings)
            for watched, tally in self._watched.items():
                guards.count_replies(db, watched, tally.answers, tally.cut)
            for each in self._audits:
                guards.observe(db, *each)
            db.executemany("REPLACE INTO models VALUES (?, ?, ?)", [(*each, time()) for each in self.models.items()])
            db.executemany(
                "INSERT INTO clients VALUES (?, ?, ?) "
                "ON CONFLICT (id) DO UPDATE SET replies = replies + excluded.replies, seen = excluded.seen",
                [(*each, time()) for each in self._clients.items()],
            )
            for topic, entries in self._texts.items():
                texts.keep(db, topic, entries, self._keep_seconds)


def _watched(record: RequestRecord) -> guards.Watched | None:
    if record.repeated or not (record.operators and record.kind):
        return None
    return guards.Watched(record.model, record.kind, record.epoch, record.operators.max_loss)
