"""What overrides the proxy's settings while it runs: the operator's controls and the guards, with their history."""

import sqlite3
from collections.abc import Iterable
from dataclasses import dataclass, field
from time import time
from typing import Any, Literal, NamedTuple

import msgspec

from surefoot.audit.guard import Guard
from surefoot.errors import SurefootError
from surefoot.presets import DEFAULT, OFF, PRESETS, check_choice, check_max_loss

MOST_CONTROLS, MOST_CHANGES, LONGEST_NOTE = 1000, 10_000, 200
Scope = Literal["all", "model", "client", "guard"]


class Control(msgspec.Struct, frozen=True, omit_defaults=True):
    preset: str = DEFAULT
    max_loss: float | None = None

    def checked(self) -> "Control":
        check_choice(self.preset)
        check_max_loss(self.max_loss)
        if self.max_loss is not None and (self.preset == OFF or not PRESETS[self.preset].takes_max_loss):
            raise SurefootError(f"{self.preset} takes no max_loss: to choose your own, use {DEFAULT}.")
        return self


def ordered(preset: str | None, max_loss: float | None, clear: bool) -> Control | None:
    """What an operator asks for. To clear has to be said, so that a field that was forgotten can't do it."""
    if clear == (preset is not None or max_loss is not None):
        raise SurefootError("Give either a preset or a max_loss, or clear.")
    return None if clear else Control(DEFAULT if preset is None else preset, max_loss).checked()


def worded(control: Control | None) -> str:
    return "as set" if control is None else f"max_loss {control.max_loss:g}" if control.max_loss else control.preset


class Subject(NamedTuple):
    scope: Scope = "all"
    name: str = ""
    """A model's, as its upstream lists it, or a client's id."""
    kind: str = ""
    """For a guard."""

    def __str__(self) -> str:
        named = {"all": "everything", "guard": f"the guard of {self.name}, {self.kind}"}
        return named.get(self.scope, f"{self.scope} {self.name}")


class Change(NamedTuple):
    id: int
    time: float
    who: str
    """The "guard", a "route" or the "command"."""
    subject: Subject
    old: Control | None
    new: Control | None
    why: str

    def as_fields(self) -> dict[str, Any]:
        told = {"change": self.id, "by": self.who, "was": worded(self.old), "now": worded(self.new), "why": self.why}
        return told | self.subject._asdict()


@dataclass(frozen=True)
class Overrides:
    """As they stood after one change. A request keeps to those that it began with."""

    change: int = 0
    controls: dict[Subject, Control] = field(default_factory=dict)
    guards: dict[str, dict[str, Guard]] = field(default_factory=dict)
    """By model and kind, those that have ever stepped."""

    def control(self, model: str, client: str = "") -> Control | None:
        """Off wins, wherever it is set. Otherwise the narrowest does."""
        subjects = (Subject("client", client), Subject("model", model), Subject()) if self.controls else ()
        found = [self.controls[each] for each in subjects if each in self.controls]
        return min(found, key=lambda each: each.preset != OFF, default=None)

    def guard(self, model: str, kind: str) -> Guard:
        return self.guards.get(model, {}).get(kind, _UNMOVED)


_UNMOVED = Guard()


def holds(guard: Guard) -> Control | None:
    return Control(OFF) if guard.off else Control(max_loss=guard.max_loss) if guard.max_loss else None


def last_change(db: sqlite3.Connection) -> int:
    return int(db.execute("SELECT max(id) FROM changes").fetchone()[0] or 0)


def read_rules(db: sqlite3.Connection) -> Overrides:
    rules = Overrides(last_change(db))
    for scope, name, text in db.execute("SELECT * FROM controls ORDER BY scope, name"):
        rules.controls[Subject(scope, name)] = _loads(text) or Control()
    for model, kind, text in db.execute("SELECT model, kind, guard FROM guards"):
        if (guard := Guard.loads(text)).epoch:
            rules.guards.setdefault(model, {})[kind] = guard
    return rules


def history(db: sqlite3.Connection, most: int, after: int = 0) -> list[Change]:
    """The newest first."""
    return _changes(db.execute("SELECT * FROM changes WHERE id > ? ORDER BY id DESC LIMIT ?", (after, most)))


def subject_of(db: sqlite3.Connection, model: str | None, client: str | None, kind: str | None) -> Subject:
    """A name that the proxy has never seen is refused, since a control for it would silently do nothing."""
    if client is not None:
        if model is not None or kind is not None:
            raise SurefootError("A control is for a model or for a client, not both.")
        return Subject("client", client)
    if model is None:
        if kind is not None:
            raise SurefootError("A guard is of one model and kind: give the model too.")
        return Subject()
    known = dict(db.execute("SELECT name, name FROM controls WHERE scope = 'model'"))
    known |= db.execute("SELECT model, model FROM guards UNION ALL SELECT name, listed FROM models")
    if model not in known:
        listed = ", ".join(sorted(set(known.values()))[:20]) or "none yet"
        raise SurefootError(f"No upstream has listed that model. They have listed: {listed}.")
    return Subject("model", known[model]) if kind is None else Subject("guard", known[model], kind)


def known_client(db: sqlite3.Connection, client: str) -> str:
    """What was given is not quoted, since it may be a key."""
    ids = "SELECT id FROM clients UNION SELECT name FROM controls WHERE scope = 'client'"
    if not db.execute(f"SELECT 1 WHERE ? IN ({ids})", (client,)).fetchone():
        raise SurefootError("No recent client has that id: give its key instead.")
    return client


def change(db: sqlite3.Connection, subject: Subject, new: Control | None, who: str, why: str = "") -> Change | None:
    """Within a transaction. None takes a control away, or puts a guard back. Returns None if it was so already."""
    if len(why) > LONGEST_NOTE or not why.isprintable():
        raise SurefootError(f"A note must be one line of at most {LONGEST_NOTE} characters.")
    if subject.scope == "guard":
        row = db.execute("SELECT guard FROM guards WHERE model = ? AND kind = ?", subject[1:]).fetchone()
        if row is None:
            raise SurefootError("That model has no guard for that kind of task.")
        if new and new.preset != OFF and not new.max_loss:
            raise SurefootError("A guard can be cleared, or be set to off or to a max_loss.")
        if (old := holds(guard := Guard.loads(row[0]))) == new:
            return None
        moved = Guard(epoch=guard.epoch + 1, off=new == Control(OFF), max_loss=new.max_loss if new else None)
        again = "UPDATE guards SET guard = ?, answers = 0, cut = 0, steps = steps + ? WHERE model = ? AND kind = ?"
        db.execute(again, (moved.dumps(), who == "guard", *subject[1:]))
    else:
        row = db.execute("SELECT control FROM controls WHERE scope = ? AND name = ?", subject[:2]).fetchone()
        if (old := row and _loads(row[0])) == new:
            return None
        if subject.scope == "client" and not old and _count(db, "controls") >= MOST_CONTROLS:
            raise SurefootError(f"There are {MOST_CONTROLS:,} controls already: clear one first.")
        db.execute("DELETE FROM controls WHERE scope = ? AND name = ?", subject[:2])
        if new:
            db.execute("INSERT INTO controls VALUES (?, ?, ?)", (*subject[:2], _dumps(new)))
    noted = (time(), who, *subject, _dumps(old), _dumps(new), why)
    number = db.execute("INSERT INTO changes VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)", noted).lastrowid or 0
    db.execute("DELETE FROM changes WHERE id <= ?", (number - MOST_CHANGES,))
    return history(db, 1)[0]


def undo(db: sqlite3.Connection, number: int, who: str) -> Change | None:
    """Put its subject back to how it was before that change, whatever has been set for it since."""
    found = _changes(db.execute("SELECT * FROM changes WHERE id = ?", (number,))) if 0 < number < 1 << 63 else []
    if not found:
        raise SurefootError("The history has no change of that number.")
    return change(db, found[0].subject, found[0].old, who, f"Undoes change {number}.")


def _count(db: sqlite3.Connection, table: str) -> int:
    return int(db.execute(f"SELECT count(*) FROM {table}").fetchone()[0])


def _changes(rows: Iterable[Any]) -> list[Change]:
    return [
        Change(number, at, who, Subject(scope, name, kind), _loads(old), _loads(new), why)
        for number, at, who, scope, name, kind, old, new, why in rows
    ]


def _dumps(control: Control | None) -> str:
    return msgspec.json.encode(control).decode()


def _loads(text: str) -> Control | None:
    try:
        control: Control | None = msgspec.json.decode(text, type=Control | None)
    except (msgspec.MsgspecError, TypeError) as error:
        raise SurefootError(f"A control in the state can't be read: {error}.") from error
    return control and control.checked()
