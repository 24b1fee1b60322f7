"""How a decision is shown, to people and as JSON."""

from typing import Any

from surefoot.cli.shared.terminal import show
from surefoot.control.decider import NO_RECHECK
from surefoot.control.events import Decision

_COLOURS = {"keep": "green", "suppress": "yellow", "end": "magenta"}
_NEIGHBOURS_SHOWN = 5


def mark_action(action: str, reason: str) -> None:
    show(f"  [{action}] {reason}", fg=_COLOURS.get(action, "cyan"))


def mark(decision: Decision, explain: bool) -> None:
    mark_action(decision.action, decision.reason)
    if explain and decision.trial:
        show(f"    trial answer: {excerpt(decision.trial.answer) or 'none'}", dim=True)
    if explain and decision.recheck != NO_RECHECK:
        vote = "none" if decision.vote is None else f"{decision.vote:.2f}"
        show(f"    detector {decision.score:.2f}, vote {vote}, nearest:", dim=True)
        for neighbour in decision.neighbours[:_NEIGHBOURS_SHOWN]:
            text = f"  {excerpt(neighbour.text)}" if neighbour.text else ""
            show(f"    {neighbour.score:6.1f}  {neighbour.label:<11}  {neighbour.id}{text}", dim=True)


def excerpt(text: str, width: int = 160) -> str:
    """The middle of `text`, on one line. A unit's onset is in its middle."""
    line = " ".join(text.split())
    start = (len(line) - width) // 2
    return line if start <= 0 else f"…{line[start : start + width]}…"


def as_fields(decision: Decision, explain: bool) -> dict[str, Any]:
    names = ("start", "end", "p_unnecessary", "action", "reason", "sentence", "recheck", "score", "vote")
    fields = {name: getattr(decision, name) for name in names}
    if decision.trial:
        fields["trial"] = decision.trial.as_fields()
    if explain:
        fields["neighbours"] = [
            {"id": unit.id, "label": unit.label, "score": unit.score, "text": unit.text} for unit in decision.neighbours
        ]
    return fields
