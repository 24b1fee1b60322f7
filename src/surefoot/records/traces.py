"""Recorded traces, under the field names that engines and data sets use for them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from surefoot.errors import SurefootError
from surefoot.records.rows import OnError, Row, fail, read_rows

# In order of preference. A thought given under several names is read once.
THINKING_FIELDS = ("thinking", "reasoning", "reasoning_content", "reasoningcontent", "thought")
OUTPUT_FIELDS = ("text", "output", "completion", "generation", "response", "content")


class Trace(NamedTuple):
    id: Any
    text: str
    tools: bool


def read_traces(path: Path, on_error: OnError = fail) -> Iterator[Trace]:
    """A trace's id is its `id` field, or else its line or place in the file."""
    empty = True

    def report(error: SurefootError) -> None:
        nonlocal empty
        empty = False
        on_error(error)

    for row in read_rows(path, report, plain="text"):
        try:
            text = text_of(row)
        except SurefootError as error:
            report(error)
            continue
        empty = False
        given = row.fields.get("id")
        yield Trace(row.number if given is None else given, text, bool(row.fields.get("tools")))
    if empty:
        raise SurefootError(f"{'Standard input' if str(path) == '-' else path} holds no traces.")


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
