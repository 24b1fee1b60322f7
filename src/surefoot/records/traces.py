"""Recorded traces, under the field names that engines and data sets use for them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from surefoot.errors import SurefootError
from surefoot.records import served
from surefoot.records.rows import OnError, Row, fail, read_rows

# In order of preference. A thought given under several names is read once.
THINKING_FIELDS = ("thinking", "reasoning", "reasoning_content", "reasoningcontent", "thought")
OUTPUT_FIELDS = ("text", "output", "completion", "generation", "response", "content")


QUESTION_FIELDS = ("problem", "question", "query", "input")
# All that is passed on of a row's request. Its reference, grade and labels stay behind.
_REQUEST_FIELDS = (
    *("messages", "prompt", "system", "tools", "functions", "schema", "response_format", "json_schema", "format"),
    *("structured_outputs", "effort", "reasoning_effort", "reasoning", "think", "chat_template_kwargs"),
)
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
        yield Trace(row.number if given is None else given, text, request, probes, record, row.where)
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
    if isinstance(prompt := request.get("prompt"), list) and all(isinstance(each, dict) for each in prompt):
        request.setdefault("messages", request.pop("prompt"))
    elif not isinstance(prompt, str) and not (isinstance(prompt, list) and all(isinstance(p, str) for p in prompt)):
        request.pop("prompt", None)  # token ids
    messages = request.get("messages", [])
    if not (isinstance(messages, list) and all(isinstance(each, dict) for each in messages)):
        raise SurefootError(f"{row.where}: 'messages' must be a list of objects with 'role' and 'content'.")
    while messages and messages[-1].get("role") == "assistant":  # a data set's own reply
        request["messages"] = messages = messages[:-1]
    question = next((each for each in map(row.fields.get, QUESTION_FIELDS) if isinstance(each, str) and each), None)
    if question and not (messages or request.get("prompt")):
        request["prompt"] = question  # which may be a whole conversation, as a template wrote it
    return request


def _probes_of(row: Row) -> list[RecordedProbe]:
    given, probes = row.fields.get("probes") or [], []
    for number, probe in enumerate(given if isinstance(given, list) else [None], 1):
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
        if text.strip() and (name in THINKING_FIELDS or not thinking or "think>" in text or "<|channel|>" in text):
            return text
    if wrong := [name for name in given if name not in texts]:
        raise SurefootError(f"{row.where}: '{wrong[0]}' must be a string, not {type(given[wrong[0]]).__name__}.")
    if not texts:
        raise SurefootError(f"{row.where}: there is no 'thinking' or 'text' to read.")
    return ""
