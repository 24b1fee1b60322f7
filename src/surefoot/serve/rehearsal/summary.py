"""What the audit of a file found, as the JSON that every form of its report is made from."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from msgspec import structs

from surefoot.audit.advice import Advice, recommend, recommend_for_all
from surefoot.audit.compare import HOWS
from surefoot.audit.estimate import Range, estimate, saving_seen
from surefoot.audit.tally import Tally
from surefoot.control.scope import KINDS
from surefoot.presets import DEFAULT, Steering
from surefoot.serve.auditing.audit_record import DROPS
from surefoot.serve.dashboard.reasons import REASONS, UNKNOWN
from surefoot.serve.rehearsal.journal import Audited
from surefoot.serve.rehearsal.sample import Drawn

Found = dict[str, Any]
FORMAT, VERSION = "surefoot.audit-report", 1
SETTLED, UNSETTLED = 0.05, 0.2
"""The shares of replies that a proxy is advised to audit."""
_COUNTS = (
    "cut",
    "tokens",
    "audits",
    "same",
    "changed",
    "rescued",
    "unanswered",
    "incomparable",
    "unchecked",
    "dropped",
)
_MOST_WARNINGS = 5


@dataclass(frozen=True)
class Served:
    """How the traffic would be served."""

    steering: Mapping[str, Any]
    """Arguments of `Steering.of`."""
    source: Sequence[str]
    """The flags of `serve` for the engine."""
    judge: Sequence[str] = ()


def summarise(file: str, drawn: Drawn, stored: Mapping[str, Audited], settings: Found, served: Served) -> Found:
    entries = [stored[key] for key in drawn.requests if key in stored]
    by_kind: dict[str, Tally] = defaultdict(Tally)
    for entry in entries:
        by_kind[entry.kind] += entry.tally()
    total, steering = sum(by_kind.values(), Tally()), Steering.of(**served.steering)
    kinds = {kind: by_kind[kind] for kind in KINDS if kind in by_kind}
    places = {key: each.where.removeprefix(f"{file}, ") for key, each in drawn.requests.items()}
    pairs = [_pair(each, places[each.key]) for each in entries if each.texts]
    pairs.sort(key=lambda each: (-(0.75 if each["excess"] is None else each["excess"]), len(each["at"]), each["at"]))
    tasks = [
        {"kind": kind, **_figures(each), "advice": recommend(each, steering, kind).action}
        for kind, each in kinds.items()
    ]
    unread = by_kind.get("", Tally())
    return {
        "format": FORMAT,
        "version": VERSION,
        "file": file,
        "settings": settings,
        "requests": {"in_file": len(drawn.keys), "drawn": len(drawn.requests), "done": len(entries)},
        "total": _figures(total),
        "tasks": tasks + [{"kind": None, **_figures(unread), "advice": None}] * bool(unread.answers),
        "recommended": _recommended(recommend_for_all(total, kinds, steering), total, steering, served),
        "not_steered": [
            {"reason": name, "count": count} | dict(zip(("meaning", "advice"), REASONS.get(name, UNKNOWN), strict=True))
            for name, count in Counter(each.reason for each in entries if each.reason).most_common()
        ],
        "changed": [each for each in pairs if each["outcome"] == "changed"],
        "not_comparable": [each for each in pairs if each["outcome"] != "changed"],
        "dropped": [
            {"at": places[each.key], "cause": each.dropped, "meaning": DROPS.get(each.dropped, "")}
            for each in entries
            if each.dropped
        ],
        "failed": [{"at": places[each.key], "error": each.error} for each in entries if each.error],
        "to_retry": sum(each.failed for each in entries),
        "left_out": dict(drawn.left_out),
        "notes": _notes(drawn, entries, settings["model"]),
    }


def _figures(tally: Tally) -> Found:
    found = {
        name: each._asdict() if isinstance(each, Range) else each for name, each in asdict(estimate(tally)).items()
    }
    if found["saved"] is None and (seen := saving_seen(tally)) is not None:
        found["saved"] = {"value": seen, "low": None, "high": None}
    shares = {name: found[name] for name in ("saved", "noise", "beyond", "beyond_of_all", "worst_of_all")}
    counts = {name: getattr(tally, name) for name in (*_COUNTS, "compared", "audit_tokens")}
    return {"replies": tally.answers, **counts, **shares}


def _pair(entry: Audited, place: str) -> Found:
    assert entry.audit and entry.texts
    told = {"at": place, "kind": entry.kind, **structs.asdict(entry.audit), **structs.asdict(entry.texts)}
    return told | {"meaning": HOWS.get(entry.audit.how, entry.audit.how)}


def _recommended(advice: Advice, total: Tally, steering: Steering, served: Served) -> Found:
    """Where nothing is settled, it steers only if the loss seen so far is within the limit, and then under a guard."""
    given, loss = dict(served.steering), estimate(total).beyond_of_all
    trial = ["--audit", f"{SETTLED if advice.action == 'keep' and total.cut else UNSETTLED:g}", *served.judge]
    if advice.action == "tighten":
        given |= {"preset": DEFAULT, "max_loss": advice.max_loss}
    elif steering.preset.takes_max_loss:
        given["max_loss"] = steering.max_loss
    flags = [
        word
        for name, value in given.items()
        if value is not None and (name, value) != ("preset", DEFAULT)
        for word in (f"--{name.replace('_', '-')}", str(value))
    ]
    watch = advice.action == "judge" or (advice.action == "more" and not (loss and loss.value <= steering.max_loss))
    flags = ["--preset", "off"] if advice.action == "off" else [*flags, *(["--shadow"] if watch else trial)]
    more = round(advice.more * total.answers / total.cut) if advice.more and total.cut else None
    enough = f"About {more:,} more requests would tell." if more else "It may take many more requests to tell."
    unseen = (
        "Read the pairs, or try a stronger judge." if served.judge else "Audit again with --judge and another --out."
    )
    step = {
        "keep": "Keep this setting." if total.cut else "This setting saves nothing on these requests.",
        "tighten": "Tighten it, and audit the new setting with another --out.",
        "off": "Don't steer this traffic, or fit a policy to it with `surefoot learn`.",
        "judge": f"{unseen} Until then, only watch.",
        "more": f"Not settled. {enough} "
        + ("Until then, only watch." if watch else "Or steer now, and let the guard go on auditing."),
    }[advice.action]
    command = shlex.join(["surefoot", "serve", *served.source, *flags])
    return {"action": advice.action, "why": advice.why, "step": step, "more": more, "flags": flags, "command": command}


def _notes(drawn: Drawn, entries: Sequence[Audited], model: str) -> list[str]:
    sent = [drawn.requests[each.key] for each in entries]
    keys = {each.key for each in entries}
    counts = {
        f"named another model, and went to {model}": sum(each.model not in (None, model) for each in sent),
        "ended with the assistant's old reply, which was taken off": sum(each.had_reply for each in sent),
        "were read as problems, and worded as `eval` words them": sum(each.instructed for each in sent),
        "had a `surefoot` field, a seed or a slot, which was taken out": len(keys & drawn.wishes),
        "repeated another, so the intervals say less about new requests": len(keys & drawn.repeats),
    }
    notes = [f"{count:,} of the requests {what}." for what, count in counts.items() if count]
    if len(entries) < len(drawn.requests):
        notes.insert(0, f"Only {len(entries):,} of {len(drawn.requests):,} are done, and quick ones finish first.")
    notes += [f"{count:,} of the rows went unused: {why}." for why, count in drawn.left_out.items()]
    warnings = Counter(each.warning for each in entries if each.warning).most_common(_MOST_WARNINGS)
    return notes + [f"{count:,} of the requests had a warning. {warning}" for warning, count in warnings]
