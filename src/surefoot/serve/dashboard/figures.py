"""What the page shows, worked out from the state's sums."""

import sqlite3
from dataclasses import asdict
from typing import Any

from msgspec import structs

from surefoot.audit.estimate import Range, estimate
from surefoot.audit.tally import Tally
from surefoot.serve.admission.messages import State
from surefoot.serve.auditing.audit_record import DROPS
from surefoot.serve.dashboard.reasons import REASONS, UNKNOWN
from surefoot.serve.observe import savings
from surefoot.serve.replicas.replica import Replica
from surefoot.serve.settings import Settings
from surefoot.serve.state import guards, rules, sums

Figures = dict[str, Any]
_HISTORY = 50


def traffic(db: sqlite3.Connection, settings: Settings, period: sums.Period, model: Any, kind: Any) -> Figures:
    """`model` and `kind`, where they are not None, choose whose trend it is."""
    tallies, counts = sums.tallies(db, period), sums.counts(db, period)
    total = _figures(sum(tallies.values(), Tally()))
    total["unaudited"] = sum(each.cut for each in tallies.values() if not each.audits)
    total |= {name: sum(by_model.values()) for name, by_model in counts.get("unfinished", {}).items()}
    steps = sums.trend(db, period if period.span else sums.PERIODS["month"], model, kind)
    return {
        "total": total,
        "saving": _saving(total, savings.summarise(sums.savings(db, period, settings.mode))),
        "tasks": [{"model": model, "kind": kind} | _figures(each) for (model, kind), each in tallies.items()],
        "trend": [{"time": at} | _figures(each) for at, each in steps.items()],
        "reasons": [
            each | dict(zip(("meaning", "advice"), REASONS.get(each["name"], UNKNOWN), strict=True))
            for each in _ranked(counts.get("reason", {}))
        ],
        "dropped": [each | {"meaning": DROPS.get(each["name"], "")} for each in _ranked(counts.get("dropped", {}))],
    }


def steering(db: sqlite3.Connection, operator: bool) -> Figures:
    """Only the operator is told which clients there are, and what was noted of a control."""

    def shown(fields: Figures) -> Figures:
        hidden = {"name": ""} if fields["scope"] == "client" else {}
        return fields if operator else fields | hidden | ({"why": ""} if fields.get("by") != "guard" else {})

    clients = db.execute("SELECT * FROM clients ORDER BY seen DESC LIMIT 50") if operator else ()
    controls = rules.read_rules(db).controls
    return {
        "controls": [shown(subject._asdict() | {"now": rules.worded(each)}) for subject, each in controls.items()],
        "guards": [
            {"model": each.model, "kind": each.kind, "limit": each.max_loss, "steps": each.steps}
            | {name: getattr(each.guard, name) for name in ("off", "max_loss", "audits", "evidence")}
            for each in guards.standings(db)
        ],
        "history": [shown(each.as_fields() | {"time": each.time}) for each in rules.history(db, _HISTORY)],
        "models": [name for (name,) in db.execute("SELECT DISTINCT listed FROM models ORDER BY listed")],
        "clients": [dict(zip(("id", "replies", "seen"), row, strict=True)) for row in clients],
    }


def replica(each: Replica, states: dict[str, State], embedded: bool) -> Figures:
    """`states` are those of every lane that has had a request."""
    name, kind = each.http.name, each.kind or each.gateway
    lanes = (state for lane, state in sorted(states.items()) if f"{lane} ".startswith(f"{name} "))
    return {
        "name": "The embedded engine" if embedded else name,
        "up": each.http.up,
        "engine": kind and kind.kind,
        "models": sorted({card.name for card in each.cards.values()}),
        "lanes": [structs.asdict(lane) | {"name": lane.lane.removeprefix(name).strip()} for lane in lanes],
    }


def _figures(tally: Tally) -> Figures:
    found = {
        name: each._asdict() if isinstance(each, Range) else each for name, each in asdict(estimate(tally)).items()
    }
    shown = ("answers", "cut", "tokens", "audits", "same", "changed", "incomparable", "dropped", "audit_tokens")
    counts = structs.asdict(tally)
    return {name: counts[name] for name in shown} | {"compared": tally.compared, "found": found}


def _saving(total: Figures, entries: list[Figures]) -> Figures | None:
    """As a share of all traffic, by the best measure that there is of what the proxy does now."""
    shares = [entry["all_traffic"] for entry in entries]
    if shadowed := [each for each in shares if each["estimated_saving"] is not None]:
        low, high = (sum(each[name] for each in shadowed) for name in ("estimated_saving", "estimated_saving_upper"))
        return {"by": "shadow", "value": low, "low": low, "high": high}
    if audited := total["found"]["net_saved"]:
        return {"by": "audits", **audited}
    if measured := [(each["measured_saving"], *each["interval"]) for each in shares if each["interval"]]:
        spent = total["audit_tokens"] / max(total["tokens"], 1)
        net = (share - spent * (1 - share) for share in map(sum, zip(*measured, strict=True)))
        return {"by": "control", **Range(*net)._asdict()}
    return None


def _ranked(counts: dict[str, dict[str, int]]) -> list[Figures]:
    found = [{"name": name, "count": sum(models.values()), "models": models} for name, models in counts.items()]
    return sorted(found, key=lambda each: -sum(counts[str(each["name"])].values()))
