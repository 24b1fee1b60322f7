"""Whether one value would settle a request. Only then can a sure trial answer mean that a thought is done.

It is a list of what is allowed: a request passes if it is read, whole, as one English question for one value.
A request that can't be read so is left alone, which costs tokens and never an answer.
"""

import re
from collections.abc import Mapping
from itertools import takewhile
from typing import Any

from surefoot.control.request import LONGEST, Request, is_modest
from surefoot.text import asks
from surefoot.text.turns import UNREADABLE, Turn

LONGEST_QUESTION = 6_000
"""Characters. More is not read."""
_SCALARS = ("number", "integer")
_HIGH_EFFORT = re.compile(r"reasoning(?:[ _]effort)?\s*[:=]\s*(?:x?high|max)|ultrathink", re.IGNORECASE)


def why_open(request: Request) -> str | None:
    """Why a thought about this request must run on after it has found a value. None if it need not."""
    turns = request.turns
    if request.tools:
        return "the request has tools, and the rest of the thought may plan a call"
    if not is_modest(request.effort):
        return "the request asks for high effort"
    if request.schema is not None and not _holds_one_value(request.schema):
        return "the request's schema asks for more than one value"
    last = [turn.text for turn in takewhile(lambda turn: turn.role == "user", reversed(turns))]
    question = "\n".join(reversed(last))
    if len(question) > LONGEST_QUESTION or sum(len(turn.text) for turn in turns) > LONGEST:
        return "the request is too long to tell what it needs"
    if not question.strip():
        return "the request is not known, so there is no telling what it still needs"
    if UNREADABLE in question:
        return "the request has a part that is not text"
    if any(_HIGH_EFFORT.search(turn.text) for turn in turns):
        return "the request asks for high effort"
    for turn in turns[: -len(last)]:
        if turn.role != "assistant" and not _leaves_no_order(turn):
            return "an earlier message may want more of every reply than its answer"
    return (more := asks.more_than_a_value(question)) and f"the request {more}"


def _leaves_no_order(turn: Turn) -> bool:
    if len(turn.text) > LONGEST_QUESTION:
        return False
    return asks.asks_for_nothing(turn.text) or (turn.role == "user" and not asks.more_than_a_value(turn.text))


def _holds_one_value(schema: Mapping[str, Any]) -> bool:
    fields = schema.get("properties")
    if isinstance(fields, Mapping) and len(fields) == 1:
        (schema,) = fields.values()
    return isinstance(schema, Mapping) and schema.get("type") in _SCALARS
