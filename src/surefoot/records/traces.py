"""Recorded traces, under the field names that engines and data sets use for them."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from surefoot.errors import SurefootError
from surefoot.records import nesting, served
from surefoot.records.nesting import CONVERSATIONS, OUTPUT_FIELDS, THINKING_FIELDS, decoded, flattened, turns_of
from surefoot.records.rows import OnError, Row, fail, read_rows
from surefoot.records.tables import plain_name, read_table
from surefoot.text.formats import has_marker

QUESTION_FIELDS = ("problem", "question", "query", "input")
# All that is passed on of a row's request. Its reference, grade and labels stay behind.
_REQUEST_FIELDS = (
    *("messages", "prompt", "system", "tools", "functions", "schema", "response_format", "json_schema", "format"),
    *("structured_outputs", "effort", "reasoning_effort", "reasoning", "think", "chat_template_kwargs"),
)
_HOLDERS = (
    *(*THINKING_FIELDS, *OUTPUT_FIELDS, *CONVERSATIONS),
    *(*nesting.SAMPLES, *nesting.ENVELOPES, *nesting.REPLIES),
)
_WANTED = tuple(dict.fromkeys(map(plain_name, _HOLDERS)))
_COLUMNS = {
    plain_name(name): name
    for name in (*reversed(_HOLDERS), *_REQUEST_FIELDS, "problem_id", "doc_id", "custom_id", "finish_reason")
}
_STRUCTURED = (
    "probes",
    "settled",
    "loop",
    "schema",
    "response_format",
    "chat_template_kwargs",
    "decisions",
    "injected",
)
_LISTS = ("data", "rows", "samples", "traces", "results", "records")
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
    fields: dict[str, Any]
    """Its flat row, with any reference, grade and labels. These are never for a policy."""


def trace_rows(path: Path, on_error: OnError = fail) -> Iterator[Row]:
    """A flat row for each reply in the file, however it is nested. Every command reads traces through this."""
    for row in _rows(path, on_error):
        try:
            rows = [row] if row.fields.get("format") == served.FORMAT else flattened(row)
        except SurefootError as error:
            on_error(error)
        except RecursionError:
            on_error(too_deep(row.where))
        else:
            yield from rows


def too_deep(where: str) -> SurefootError:
    return SurefootError(f"{where}: the JSON is nested too deeply.")


def _rows(path: Path, on_error: OnError) -> Iterator[Row]:
    if {suffix.lower() for suffix in path.suffixes[-2:]} & {".csv", ".tsv", ".parquet"}:
        yield from map(_of_cells, read_table(path, _WANTED, on_error))
        return
    for row in read_rows(path, on_error, plain="text"):
        if row.where in (str(path), "standard input") and _is_header(row.fields["text"].lstrip().partition("\n")[0]):
            raise SurefootError(f"{row.where}, line 1: this is a table's header, so give a file named .csv or .tsv.")
        items = next((row.fields[name] for name in _LISTS if isinstance(row.fields.get(name), list)), None)
        if not items or row.fields.keys() & _HOLDERS:
            yield row
            continue
        for number, item in enumerate(items, 1):
            fields = {name.strip().lower(): value for name, value in item.items()} if isinstance(item, dict) else {}
            yield Row(f"{row.where}, item {number}", number, fields)


def _is_header(line: str) -> bool:
    names = [name.strip(' "\r') for name in re.split(r"[,;\t|]", line[:2000])]
    return (
        len(names) > 1
        and all(re.fullmatch(r"[\w.-]*( \w+)?", name) for name in names)
        and any(plain_name(name) in _WANTED for name in names)
    )


def _of_cells(row: Row) -> Row:
    """A blank cell is no value, and a list or an object may have been saved as text."""
    fields = {_COLUMNS.get(name, name): value for name, value in row.fields.items()}
    for name, value in fields.items():
        if isinstance(value, str) and name not in THINKING_FIELDS:
            fields[name] = None if not value.strip() else decoded(value) if name in _STRUCTURED else value
    if isinstance(probes := fields.get("probes"), str) and re.search(r"""["']at["']""", probes):
        fields["probes"] = [{"at": None}]  # cut short, as by a spreadsheet's limit on a cell, and so to be named
    return row._replace(fields=fields)


def read_traces(path: Path, on_error: OnError = fail) -> Iterator[Trace]:
    """A trace's id is its `id` field, or else its line or place in the file."""
    empty = True

    def report(error: SurefootError) -> None:
        nonlocal empty
        empty = False
        on_error(error)

    for row in trace_rows(path, report):
        try:
            text, request, probes = text_of(row), _request_of(row), _probes_of(row)
        except SurefootError as error:
            report(error)
            continue
        except RecursionError:
            report(too_deep(row.where))
            continue
        empty = False
        given = row.fields.get("id")
        record = row.fields if row.fields.get("format") == served.FORMAT else None
        raw = not any(row.fields.get(name) is text for name in THINKING_FIELDS)
        yield Trace(row.number if given is None else given, text, request, probes, record, row.where, raw, row.fields)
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
    messages = conversation_of(row) or messages_in(prompt)
    return request | {"messages": messages, "prompt": prompt if isinstance(prompt, str) and prompt else question}


def conversation_of(row: Row) -> list[dict[str, Any]]:
    return next(filter(None, (messages_in(row.fields.get(name)) for name in (*CONVERSATIONS, "input"))), [])


def messages_in(given: Any) -> list[dict[str, Any]]:
    """Without a data set's own reply. Empty if the field holds something else, which leaves the request unknown."""
    messages = turns_of(given)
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
        if text.strip() and (name in THINKING_FIELDS or not thinking or has_marker(text)):
            return text
    if wrong := [name for name in given if name not in texts]:
        raise SurefootError(f"{row.where}: '{wrong[0]}' must be a string, not {type(given[wrong[0]]).__name__}.")
    if not texts:
        raise SurefootError(f"{row.where}: there is no 'thinking' or 'text' to read.")
    return ""
