"""What the proxy did to a reply, as its record tells."""

from collections.abc import Iterator
from typing import Any

from surefoot.errors import SurefootError

FORMAT, VERSION = "surefoot.record", 1


def located(record: dict[str, Any], where: str) -> Iterator[dict[str, Any]]:
    """Its decisions, each with its `start` and `end` in the recorded thinking, where its sentence is looked for."""
    thinking, decisions, at = record.get("thinking") or "", record.get("decisions", []), 0
    if record.get("version") != VERSION:
        raise SurefootError(f"{where} has a format that this release lacks: upgrade surefoot.")
    if not isinstance(thinking, str):
        raise SurefootError(f"{where}: 'thinking' must be a string.")
    if not isinstance(decisions, list) or not all(map(_is_decision, decisions)):
        raise SurefootError(f"{where}: 'decisions' must be a list of objects with 'sentence' and 'action'.")
    injected = iter(_injected(record))
    for decision in decisions:
        sentence = decision["sentence"]
        written = next(injected, "") if decision.get("outcome") == "applied" else ""
        start = decision.get("start")
        if not (type(start) is int and start >= 0 and thinking.startswith(sentence, start)):  # older records have none
            start = thinking.find(sentence + written, at)  # the same words may have come earlier with no decision
        start = thinking.find(sentence, at) if start < 0 else start
        if start < 0:
            raise SurefootError(f"{where}: the sentence of a decision is not in 'thinking'.")
        at = start + len(sentence)
        yield decision | {"start": start, "end": at}


def _is_decision(given: object) -> bool:
    match given:
        case {"sentence": str(), "action": str(), "trial": trial}:
            return (
                isinstance(trial, dict)
                and isinstance(trial.get("confidence", ""), int | float | None)
                and "answer" in trial
            )
        case {"sentence": str(), "action": str()}:
            return True
    return False


def _injected(record: dict[str, Any]) -> list[str]:
    """The first words of each, since an ending's closing marker is not part of the thinking."""
    given = record.get("injected")
    return [str(text)[:12] for text in given] if isinstance(given, list) else []
