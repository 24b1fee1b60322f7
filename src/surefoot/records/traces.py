"""Recorded traces, under the field names that engines and data sets use for them."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from surefoot.errors import SurefootError
from surefoot.records import served
from surefoot.records.rows import OnError, Row, fail, read_rows
from surefoot.text.formats import THINKING_MARKERS

# In order of preference. A thought given under several names is read once.
THINKING_FIELDS = ("thinking", "reasoning", "reasoning_content", "reasoningcontent", "thought")
OUTPUT_FIELDS = ("text", "output", "completion", "generation", "response", "content")


QUESTION_FIELDS = ("problem", "question", "query", "input")
# All that is passed on of a row's request. Its reference, grade and labels stay behind.
_REQUEST_FIELDS = (
    *("messages", "prompt", "system", "tools", "functions", "schema", "response_format", "json_schema", "format"),
    *("structured_outputs", "effort", "reasoning_effort", "reasoning", "think", "chat_template_kwargs"),
)
_ROLES = {"system": "system", "human": "user", "user": "user", "gpt": "assistant", "assistant": "assistant"}
_PROBE_FIELDS = ("at", "answer", "confidence")
DEER = "deer"
"""The kind of probe that has a confidence."""


class RecordedProbe(NamedTuple):
    at: int
    """An offset into the thought."""
    kind: str
    answer: str
    confidence: float | None


class Trace(NamedTuple):
    id: Any
    text: str
    request: dict[str, Any]
    """As the fields of a request's body."""
    probes: list[RecordedProbe]
    """In order."""
    record: dict[str, Any] | None
    """The whole row, if the proxy wrote it."""
    where: str
    raw: bool
    """Whether `text` is a whole output, in which the thought may start later."""


def read_traces(path: Path, on_error: OnError = fail) -> Iterator[Trace]:
    """A trace's id is its `id` field, or else its line or place in the file."""
    empty = True

    def report(error: SurefootError) -> None:
        nonlocal empty
        empty = False
        on_error(error)

    for row in read_rows(path, report, plain="text"):
        try:
            text, request, probes = text_of(row), _request_of(row), _probes_of(row)
        except SurefootError as error:
            report(error)
            continue
        empty = False
        given = row.fields.get("id")
        record = row.fields if row.fields.get("format") == served.FORMAT else None
        raw = not any(row.fields.get(name) is text for name in THINKING_FIELDS)
        yield Trace(row.number if given is None else given, text, request, probes, record, row.where, raw)
    if empty:
        raise SurefootError(f"{'Standard input' if str(path) == '-' else path} holds no traces.")


def _request_of(row: Row) -> dict[str, Any]:
    request = {name: row.fields[name] for name in _REQUEST_FIELDS if row.fields.get(name) is not None}
    if not isinstance(request.get("reasoning"), dict):  # which is then the thought
        request.pop("reasoning", None)
    if not (isinstance(form := request.get("format"), dict) or form == "json"):  # which then names the file's
        request.pop("format", None)
    if isinstance(request.get("tools"), str) and request["tools"].strip().lower() in ("", "[]", "false", "null"):
        del request["tools"]
    prompt = request.pop("prompt", None)
    asked = (row.fields.get(name) for name in QUESTION_FIELDS)
    question = next((each for each in asked if isinstance(each, str) and each), "")
    if isinstance(instruction := row.fields.get("instruction"), str):
        question = f"{instruction}\n\n{question}".strip()
    # A question is read as a prompt, since it may be a whole conversation as a template wrote it.
    prompt = prompt[0] if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str) else prompt
    messages = messages_in(request.get("messages")) or messages_in(prompt)
    return request | {"messages": messages, "prompt": prompt if isinstance(prompt, str) and prompt else question}


def messages_in(given: Any) -> list[dict[str, Any]]:
    """Without a data set's own reply. Empty if the field holds something else, which leaves the request unknown."""
    if isinstance(given, str):
        with suppress(ValueError, RecursionError):
            given = json.loads(given)
    if not (isinstance(given, list) and all(isinstance(each, dict) for each in given)):
        return []
    messages = [
        each if "role" in each else {"role": _ROLES.get(str(each.get("from")), "tool"), "content": each.get("value")}
        for each in given
    ]
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    return messages


def _probes_of(row: Row) -> list[RecordedProbe]:
    """A field of that name with no offsets in it is someone else's."""
    given, probes = row.fields.get("probes"), []
    if not (isinstance(given, list) and any(isinstance(each, dict) and "at" in each for each in given)):
        return []
    for number, probe in enumerate(given, 1):
        at, answer, confidence = (probe.get(name) if isinstance(probe, dict) else None for name in _PROBE_FIELDS)
        if type(at) is not int or at < 0:
            raise SurefootError(f"{row.where}: probe {number} must be an object whose 'at' is an offset.")
        if confidence is not None and not (type(confidence) in (int, float) and 0 <= confidence <= 1 + 1e-4):
            raise SurefootError(f"{row.where}: the 'confidence' of probe {number} must be from 0 to 1, or null.")
        assert isinstance(probe, dict)
        probes.append(RecordedProbe(at, probe.get("kind", DEER), "" if answer is None else str(answer), confidence))
    return sorted(probes, key=lambda probe: probe.at)


def text_of(row: Row) -> str:
    values = {name: row.fields.get(name) for name in THINKING_FIELDS + OUTPUT_FIELDS}
    given = {name: value for name, value in values.items() if value is not None}
    texts = {name: value for name, value in given.items() if isinstance(value, str)}
    thinking = [name for name in THINKING_FIELDS if name in row.fields]
    for name, text in texts.items():
        # Beside an empty thinking field, an output without markers is the answer, and no thought.
        if text.strip() and (
            name in THINKING_FIELDS or not thinking or any(marker in text for marker in THINKING_MARKERS)
        ):
            return text
    if wrong := [name for name in given if name not in texts]:
        raise SurefootError(f"{row.where}: '{wrong[0]}' must be a string, not {type(given[wrong[0]]).__name__}.")
    if not texts:
        raise SurefootError(f"{row.where}: there is no 'thinking' or 'text' to read.")
    return ""
