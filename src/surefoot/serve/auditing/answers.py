"""Gather a reply's answer from its events, in the same way for a steered one and for an unsteered finish."""

import json
from typing import Any

from surefoot.audit.compare import Answer
from surefoot.control.events import Text
from surefoot.control.transcript import ToolCalls
from surefoot.engines.server import ServerEngine
from surefoot.serve.apis.calls import Calls

LONGEST = 8000
"""Characters of a text that is kept to be read."""


class Gathered:
    def __init__(self, engine: ServerEngine) -> None:
        self._split, self._text, self._calls = engine.splits_calls, bytearray(), Calls()

    def take(self, events: list[Any], chunk: bytes | None = None) -> None:
        for event in events:
            if type(event) is Text and event.part == "answer":
                self._text += event.text.encode()
            elif type(event) is ToolCalls:
                self._calls.add(event.parts, self._split)

    def answer(self, finish: str | None, tokens: int) -> Answer:
        return Answer(self._text.decode().strip(), tuple(self._calls.whole()), finish or "stop", tokens)


def shown(answer: Answer) -> str:
    calls = (json.dumps(call.get("function", call), ensure_ascii=False) for call in answer.calls)
    return clipped("\n".join(filter(None, (answer.text, *calls))))


def clipped(text: str, most: int = LONGEST) -> str:
    """Of a longer one, the start and the end."""
    if len(text) <= most:
        return text
    return f"{text[: most // 2]}\n[{len(text) - most:,} characters are left out]\n{text[-(most // 2) :]}"
