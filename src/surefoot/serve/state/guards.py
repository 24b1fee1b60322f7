"""Feed each model and kind's guard with the replies and audits of every worker."""

import sqlite3
from typing import NamedTuple, cast

from surefoot.audit.audits import Audit
from surefoot.audit.guard import RISK, Guard
from surefoot.control.scope import Kind
from surefoot.presets import Steering
from surefoot.serve.state.rules import Subject, change, holds

_RECENT = 5000  # about how many replies the share that is cut goes by, so that it follows the traffic


class Watched(NamedTuple):
    """Replies that were steered with the operator's setting, under one state of their guard."""

    model: str
    kind: str
    epoch: int
    max_loss: float
    """The operator's."""


class Standing(NamedTuple):
    model: str
    kind: str
    guard: Guard
    max_loss: float
    answers: float
    cut: float
    steps: int


def standings(db: sqlite3.Connection) -> list[Standing]:
    rows = db.execute("SELECT * FROM guards ORDER BY model, kind")
    return [Standing(model, kind, Guard.loads(guard), *rest) for model, kind, guard, *rest in rows]


def _standing(db: sqlite3.Connection, of: Watched) -> Standing:
    db.execute("INSERT OR IGNORE INTO guards VALUES (?, ?, ?, ?, 0, 0, 0)", (*of[:2], Guard().dumps(), of.max_loss))
    _, _, guard, *rest = db.execute("SELECT * FROM guards WHERE model = ? AND kind = ?", of[:2]).fetchone()
    return Standing(of.model, of.kind, Guard.loads(guard), *rest)


def count_replies(db: sqlite3.Connection, of: Watched, answers: int, cut: int) -> None:
    if (now := _standing(db, of)).guard.epoch == of.epoch:
        kept = min(1, _RECENT / max(now.answers, 1))
        sums = (of.max_loss, now.answers * kept + answers, now.cut * kept + cut)
        db.execute("UPDATE guards SET max_loss = ?, answers = ?, cut = ? WHERE model = ? AND kind = ?", sums + of[:2])


def observe(db: sqlite3.Connection, of: Watched, audit: Audit, operators: Steering) -> None:
    """Within the transaction that counts the audit, so that each is taken once, whichever worker made it."""
    now = _standing(db, of)
    share = now.cut / now.answers if now.cut else 1.0
    after = now.guard.observe(audit, of.epoch, share, operators, cast(Kind, of.kind))
    if after.epoch == now.guard.epoch:
        db.execute("UPDATE guards SET guard = ? WHERE model = ? AND kind = ?", (after.dumps(), *of[:2]))
        return
    why = (
        f"{now.guard.audits + 1:,} audits showed, with {1 - RISK:.0%} confidence, that over {of.max_loss:.1%} of "
        f"answers were changing beyond noise. {share:.0%} of replies were being cut."
    )
    change(db, Subject("guard", of.model, of.kind), holds(after), "guard", why)
