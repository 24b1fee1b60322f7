"""Find JSON in an answer, and compare values and tool calls."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from surefoot.text.calls import ToolCall, Untyped

_FENCE = re.compile(r"^[ \t]*```+[ \t]*([\w+#-]*)[^\n`]*\n(.*?)```+[ \t]*\r?$", re.DOTALL | re.MULTILINE)


def blocks(answer: str, *languages: str) -> list[str]:
    return [body for language, body in _FENCE.findall(answer) if language.lower() in ("", *languages)]


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")


def json_in(answer: str) -> str:
    """The whole answer, its last fenced block, or its last object or array. Empty if that is broken."""
    decoder, text = json.JSONDecoder(parse_constant=_refuse), (blocks(answer, "json") or [answer])[-1].strip()
    try:
        return json.dumps(decoder.decode(text), ensure_ascii=False)
    except (ValueError, RecursionError):
        found, at = "", 0
    opening = re.compile(r"""\{\s*["'}]|(?:^|(?<=: ))\[\s*[\[{"\d\]-]""", re.MULTILINE)
    while start := opening.search(text, at):
        try:
            value, at = decoder.raw_decode(text, start.start())
        except (ValueError, RecursionError):
            return ""  # or a part of it would pass for the whole
        found = json.dumps(value, ensure_ascii=False)
    return found


def equal(given: Any, wanted: Any, loose: bool = False) -> bool:
    """As JSON: 1 is 1.0, but not true or "1". `loose` follows BFCL, whose objects list what each key accepts."""
    if isinstance(given, dict) and isinstance(wanted, dict):
        if loose and all(isinstance(each, list) for each in wanted.values()):
            return given.keys() <= wanted.keys() and all(
                any(equal(given[key], each, True) for each in values) if key in given else "" in values
                for key, values in wanted.items()
            )
        return given.keys() == wanted.keys() and all(equal(given[key], wanted[key], loose) for key in wanted)
    if isinstance(given, list) and isinstance(wanted, list):
        return len(given) == len(wanted) and all(equal(a, b, loose) for a, b in zip(given, wanted, strict=True))
    if loose and isinstance(given, str) and isinstance(wanted, str):
        given, wanted = (re.sub(r"[ ,./\-_*^]", "", each).lower().replace("'", '"') for each in (given, wanted))
    return isinstance(given, bool) == isinstance(wanted, bool) and bool(given == wanted)


def typed(call: ToolCall, tools: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Its arguments. Those that came with no type are read as JSON, unless the tool takes a string there."""
    function: Any = next((each["function"] for each in tools if each["function"]["name"] == call["name"]), {})
    arguments = dict(call.get("arguments", {}))
    for name, value in arguments.items():
        kind = ""
        with suppress(KeyError, TypeError):
            kind = function["parameters"]["properties"][name]["type"]
        if isinstance(value, Untyped) and "string" not in str(kind):
            with suppress(ValueError):
                arguments[name] = json.loads(value.lower() if value in ("True", "False") else value)
    return arguments


def same_calls(given: list[ToolCall], wanted: list[ToolCall]) -> bool:
    """In any order."""
    partners: dict[int, ToolCall] = {}

    def pair(call: ToolCall, tried: set[int]) -> bool:
        for n, each in enumerate(wanted):
            arguments, loose = each.get("accepts", each.get("arguments")), "accepts" in each
            if n not in tried and call["name"] == each["name"] and equal(call.get("arguments"), arguments, loose):
                tried.add(n)
                if n not in partners or pair(partners[n], tried):
                    partners[n] = call
                    return True
        return False

    return len(given) == len(wanted) and all(pair(call, set()) for call in given)
