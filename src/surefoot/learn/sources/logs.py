"""Logged requests as problems: the proxy's record, or an API's log with each request under `request` or `body`."""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from surefoot.control.request import Request, is_modest
from surefoot.errors import SurefootError
from surefoot.records import materials, served
from surefoot.records.nesting import decoded
from surefoot.records.rows import Row, read_rows
from surefoot.records.runs import Problem
from surefoot.records.traces import QUESTION_FIELDS, messages_in
from surefoot.text.turns import UNREADABLE


def is_log(path: Path) -> bool:
    if {suffix.lower() for suffix in path.suffixes[-2:]} & {".csv", ".tsv", ".parquet"}:
        return False
    first = next(read_rows(path, lambda _: None), None)
    return first is not None and _body_of(first) is not None


def _body_of(row: Row) -> dict[str, Any] | None:
    if row.fields.get("format") == served.FORMAT:
        if row.fields.get("version") != served.VERSION:
            raise SurefootError(f"{row.where}: the record has a format that this release lacks: upgrade surefoot.")
        return {name: value for name, value in row.fields.items() if name != "format"}
    if row.fields.keys() & {*QUESTION_FIELDS, "prompt", "messages"}:
        return None
    body = decoded(row.fields.get("request") or row.fields.get("body"))
    body = decoded(body.get("body", body)) if isinstance(body, dict) else None
    return body if isinstance(body, dict) and body.keys() & {"messages", "prompt"} else None


def logged_problems(path: Path, name: str, skipped: Counter[str]) -> Iterator[Problem]:
    """None has a reference, since a logged reply is only the model's own. `skipped` counts the rest, by the reason."""
    for row in read_rows(path, lambda _: skipped.update(["the line is broken"])):
        body = _body_of(row) or {}
        try:
            yield _problem(body, name, str(row.number))
        except UnicodeError:
            skipped["the text holds half of a Unicode character"] += 1
        except (ValueError, RecursionError) as error:
            skipped[str(error).partition(" (")[0]] += 1


def _problem(body: dict[str, Any], name: str, number: str) -> Problem:
    if not (messages := messages_in(body.get("messages"))):
        raise ValueError("it has no messages")
    if body.get("system"):
        messages.insert(0, {"role": "system", "content": body["system"]})
    request, tools = Request.of_body(body | {"messages": messages, "system": None, "documents": None}), _tools(body)
    if not is_modest(request.effort):
        raise ValueError("it asks for high effort")
    turns = request.turns[-len(messages) :]
    if any(UNREADABLE in turn.text for turn in turns):
        raise ValueError("it holds more than text")
    messages = materials.messages_of([each | {"content": t.text} for each, t in zip(messages, turns, strict=True)])
    schema = materials.schema_of(request.schema) if request.schema and not tools else None
    json.dumps([messages, tools, schema], ensure_ascii=False).encode()
    asked = next(each["content"] for each in reversed(messages) if each["role"] == "user")
    task = "tools" if tools else "json" if schema else "text"
    return Problem(name, number, asked, "", task=task, messages=tuple(messages), tools=tools, schema=schema)


def _tools(body: dict[str, Any]) -> tuple[dict[str, Any], ...]:
    if (given := body.get("tools") or body.get("functions")) is True:
        raise ValueError("the record doesn't keep its tools")
    return materials.tools_of(given) if given else ()
