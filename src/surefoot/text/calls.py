"""Read the tool calls in a model's raw output, in each family's syntax."""

import ast
import json
import re
from collections.abc import Iterator
from typing import Any

from surefoot.text.formats import CALL_SYNTAX, GEMMA, HARMONY, MISTRAL, TAGS

ToolCall = dict[str, Any]
"""`name`, and `arguments` or else `accepts`, which lists the values that each argument may have."""

_JSON = json.JSONDecoder(strict=False)
_NAME = r"\s*+([\w.\-]++)\s*+"
_BLANKS = re.compile(r"\s*")
_KEY = re.compile(r"(?<![\w.\-$])([\w.\-$]++)\s*+:")
_ALONE = re.compile(rf"{_NAME}(?=<arg_key>|{re.escape(TAGS.tool_marks[1])}|\Z)")
_FUNCTION = re.compile(r"\s*<function=([^>]+)>(.*?)</function>", re.DOTALL)
_PARAMETER = ("<parameter=", re.compile(">"), "</parameter>")
_PAIR = ("<arg_key>", re.compile(r"</arg_key>\s*<arg_value>"), "</arg_value>")
_SYNTAX = {name: re.escape(mark) for name, mark in CALL_SYNTAX.items()}
_STARTS = (*(each.tool_marks[0] for each in (TAGS, GEMMA, MISTRAL)), CALL_SYNTAX["action"], CALL_SYNTAX["begin"])
_START = re.compile(rf"(?:{'|'.join(map(re.escape, _STARTS))})(?=\s*[{{\[<]|\s*[\w.\-]+\s*[:{{\[<(]|\s*\Z)")
_NAMED = re.compile(
    rf"(?:function{_SYNTAX['separator']})?{_NAME}(?:{_SYNTAX['arguments']}|{_SYNTAX['separator']}|```json)?\s*(?={{)"
)
assert HARMONY.channels
_BODY, _CHANNEL = re.escape(HARMONY.channels.bodies[0]), re.escape(HARMONY.channels.starts[0])
_ADDRESSED = re.compile(
    rf"(?:{_CHANNEL}\w+|{re.escape(HARMONY.turn)}assistant) {HARMONY.channels.call.pattern}"
    rf"(?:functions\.)?([\w.\-]+)[^{{]{{0,80}}?{_BODY}"
)


class Untyped(str):
    """An argument from a syntax that doesn't tell a string from a number."""


def calls_of(value: Any) -> list[ToolCall]:
    """From one call or a list of them, as chat APIs and data sets write them. Raises ValueError."""
    if isinstance(value, dict) and "tool_calls" in value:
        value = value["tool_calls"] or []
    calls = []
    for each in value if isinstance(value, list) else [value]:
        each = each["function"] if isinstance(each, dict) and isinstance(each.get("function"), dict) else each
        if not (isinstance(each, dict) and isinstance(name := each.get("name", each.get("tool_name")), str)):
            raise ValueError("a tool call must be an object with a 'name' and 'arguments'")
        key = next((key for key in ("arguments", "parameters", "args", "input", "accepts") if key in each), None)
        if key is None and each.keys() - {"name", "tool_name", "id", "type"}:
            raise ValueError(f"the call of {name[:40]} has no 'arguments'")
        given = each.get(key) or {}
        if not isinstance(given := json.loads(given) if isinstance(given, str) else given, dict):
            raise ValueError("a tool call's arguments must be an object")
        if key == "accepts" and not all(isinstance(values, list) for values in given.values()):
            raise ValueError("'accepts' must have a list of values for each argument")
        calls.append({"name": name, "accepts" if key == "accepts" else "arguments": given})
    return calls


def calls_in(answer: str, raw: str = "") -> list[ToolCall]:
    """`raw` is the whole output, since one family has its calls in headers. A broken call raises ValueError."""
    calls = [_call(head[1], _value(raw, head.end())[0]) for head in _ADDRESSED.finditer(raw)]
    at = 0
    while mark := _START.search(answer, at):
        found, at = _after(mark, answer)
        calls += found
    bare = re.sub(r"\A```\w*|```\Z", "", answer.strip()).strip()
    if not calls and re.match(r"""\[?\s*\{\s*["'](?:name|type|function)["']""", bare):
        return calls_of(_value(bare, 0)[0])
    return calls


def _call(name: str, arguments: Any) -> ToolCall:
    return calls_of({"name": name.strip(), "arguments": arguments})[0]


def _value(text: str, at: int) -> tuple[Any, int]:
    blanks = _BLANKS.match(text, at)
    return _JSON.raw_decode(text, blanks.end() if blanks else at)


def _up_to(closer: str, text: str, at: int) -> str:
    return text[at : end if (end := text.find(closer, at)) >= 0 else None]


def _tagged(text: str, opener: str, between: re.Pattern[str], closer: str) -> Iterator[list[str]]:
    """Each argument's name and value. One pattern for the whole would search again from every unclosed opener."""
    for piece in text.split(closer)[:-1]:
        if len(pair := between.split(piece.partition(opener)[2], maxsplit=1)) == 2:
            yield pair


def _after(mark: re.Match[str], text: str) -> tuple[list[ToolCall], int]:
    """The calls that follow a mark, and where they end."""
    at = mark.end()
    if mark[0] == GEMMA.tool_marks[0]:
        body = _up_to(GEMMA.tool_marks[1], text, at)
        name, brace, rest = body.strip().removeprefix("call:").partition("{")
        parts = (brace + rest).split(CALL_SYNTAX["quote"])
        quoted = (json.dumps(p) if n % 2 else _KEY.sub(r'"\1":', p) for n, p in enumerate(parts))
        return [_call(name, json.loads("".join(quoted)))], at + len(body)
    if function := _FUNCTION.match(text, at):
        given = {k: Untyped(v.removeprefix("\n").removesuffix("\n")) for k, v in _tagged(function[2], *_PARAMETER)}
        return [_call(function[1], given)], function.end()
    if named := _NAMED.match(text, at):
        arguments, end = _value(text, named.end())
        return [_call(named[1], arguments)], end
    if alone := _ALONE.match(text, at):
        body = _up_to(TAGS.tool_marks[1], text, at)
        return [_call(alone[1], {k.strip(): Untyped(v) for k, v in _tagged(body, *_PAIR)})], at + len(body)
    try:
        value, end = _value(text, at)
    except ValueError:
        body = _up_to(TAGS.tool_marks[1], text, at)
        try:  # a template that shows its tools as Python's dicts is answered in kind
            value, end = json.loads(json.dumps(ast.literal_eval(body.strip()))), at + len(body)
        except (SyntaxError, TypeError, MemoryError) as error:
            raise ValueError("a tool call can't be read") from error
    return calls_of(value), end
