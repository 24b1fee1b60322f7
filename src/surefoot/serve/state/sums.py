"""The running sums by hour, by day and in all. No request has a row, so no query grows with the traffic."""

import sqlite3
from collections.abc import Iterable, Mapping
from time import time
from typing import Any, NamedTuple

from msgspec.structs import astuple

from surefoot.audit.tally import FIELDS, Tally

HOUR, DAY, EVER = 3600, 86400, 0
_KEPT = {HOUR: 8 * DAY, DAY: 400 * DAY}
_MOST_NAMES = {"clients": 200, "models": 2000}


class Period(NamedTuple):
    span: int
    steps: int
    """Of that span, of which the last is under way."""

    def times(self) -> range:
        last = _start(self.span, time())
        return range(last - (self.steps - 1) * self.span, last + 1, self.span or 1)


ALL = Period(EVER, 1)
PERIODS = {"day": Period(HOUR, 24), "week": Period(DAY, 7), "month": Period(DAY, 30), "all": ALL}


def _start(span: int, at: float) -> int:
    return int(at // span * span) if span else 0


def _spread(rows: Iterable[tuple[Any, ...]]) -> list[tuple[Any, ...]]:
    return [(span, _start(span, at), *rest) for at, *rest in rows for span in (HOUR, DAY, EVER)]


def add_tallies(db: sqlite3.Connection, tallies: Mapping[tuple[int, str, str], Tally]) -> None:
    """By time, model and kind."""
    added = ", ".join(f"{name} = {name} + excluded.{name}" for name in FIELDS)
    db.executemany(
        f"INSERT INTO tallies VALUES (?, ?, ?, ?{', ?' * len(FIELDS)}) "
        f"ON CONFLICT (span, at, model, kind) DO UPDATE SET {added}",
        _spread((*key, *map(float, astuple(tally))) for key, tally in tallies.items()),
    )


def add_values(db: sqlite3.Connection, table: str, values: Mapping[tuple[Any, ...], float]) -> None:
    """By time, and then the table's other keys. Floats, since an upstream may claim any number of tokens."""
    keys = {"counts": "model, topic, name", "savings": "mode, model, preset, party, name"}[table]
    db.executemany(
        f"INSERT INTO {table} VALUES (?, ?, ?, ?{', ?' * keys.count(',')}) "
        f"ON CONFLICT (span, at, {keys}) DO UPDATE SET value = value + excluded.value",
        _spread((*key, float(value)) for key, value in values.items()),
    )


def prune(db: sqlite3.Connection) -> None:
    for table in ("tallies", "counts", "savings"):
        for span, seconds in _KEPT.items():
            db.execute(f"DELETE FROM {table} WHERE span = ? AND at < ?", (span, time() - seconds))
    for table, most in _MOST_NAMES.items():
        older = f"SELECT rowid FROM {table} ORDER BY seen DESC LIMIT -1 OFFSET {most}"
        db.execute(f"DELETE FROM {table} WHERE rowid IN ({older})")


def _summed(db: sqlite3.Connection, table: str, by: str, of: Iterable[str], period: Period, only: Any) -> Any:
    given = {name: value for name, value in only.items() if value is not None}
    where = "".join(f" AND {name} = ?" for name in given)
    totals = ", ".join(f"total({name})" for name in of)
    query = f"SELECT {by}, {totals} FROM {table} WHERE span = ? AND at >= ?{where} GROUP BY {by}"
    return db.execute(query, (period.span, period.times()[0], *given.values()))


def _tally(row: Iterable[float]) -> Tally:
    return Tally(*(type(zero)(value) for zero, value in zip(astuple(Tally()), row, strict=True)))


def tallies(db: sqlite3.Connection, period: Period) -> dict[tuple[str, str], Tally]:
    """By model and kind."""
    return {row[:2]: _tally(row[2:]) for row in _summed(db, "tallies", "model, kind", FIELDS, period, {})}


def trend(db: sqlite3.Connection, period: Period, model: str | None, kind: str | None) -> dict[int, Tally]:
    rows = _summed(db, "tallies", "at", FIELDS, period, {"model": model, "kind": kind})
    found = {row[0]: _tally(row[1:]) for row in rows}
    return {at: found.get(at, Tally()) for at in period.times()}


def counts(db: sqlite3.Connection, period: Period) -> dict[str, dict[str, dict[str, int]]]:
    """By topic, name and model."""
    found: dict[str, dict[str, dict[str, int]]] = {}
    for topic, name, model, value in _summed(db, "counts", "topic, name, model", ["value"], period, {}):
        found.setdefault(topic, {}).setdefault(name, {})[model] = int(value)
    return found


def savings(db: sqlite3.Connection, period: Period, mode: str) -> list[tuple[str, str, str, str, float]]:
    """Model, preset, group, sum and value."""
    return list(_summed(db, "savings", "model, preset, party, name", ["value"], period, {"mode": mode}))
