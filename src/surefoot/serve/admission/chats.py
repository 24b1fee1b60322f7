"""Name a conversation, so that its next turn can be sent to where its prefix is cached."""

from collections.abc import Mapping
from hashlib import blake2b
from typing import Any

_ENOUGH = 2000  # characters at each end of a message
_ASKED = ("user", "tool")


def names_of(body: Mapping[str, Any], client: str) -> tuple[str, str]:
    """As it was one turn ago, if it has had one, and as it is now. A wrong name costs only a cache miss.

    Clients rewrite the model's turns and move their cache marks, so a name is made of the first question and the last.
    """
    messages = body.get("messages", body.get("input"))
    if not isinstance(messages, list):
        prompt = body.get("prompt", messages)
        start = _name(client, body.get("model"), 0, _words(prompt), _words(prompt))
        return start, start
    last = len(messages)
    while last and _is_asked(messages[last - 1]):
        last -= 1
    while last and not _is_asked(messages[last - 1]):
        last -= 1
    first = _words(next(filter(_is_asked, messages[:8]), None))
    before, now = (
        _name(client, body.get("model"), end - 1, first, _words(messages[end - 1])) if end else ""
        for end in (last, len(messages))
    )
    return before, now


def _is_asked(message: Any) -> bool:
    return isinstance(message, dict) and (message.get("role") in _ASKED or "output" in message)


def _words(value: Any) -> str:
    for _ in range(6):  # as deep as a tool's result in Anthropic's shape
        if isinstance(value, list) and value:
            value = value[-1]
        elif isinstance(value, dict):
            value = value.get("content") or value.get("text") or value.get("output")
    return value[:_ENOUGH] + value[-_ENOUGH:] if isinstance(value, str) else ""


def _name(*parts: object) -> str:
    return blake2b(ascii(parts).encode(), digest_size=8).hexdigest()
