"""Problems and their reference answers, under the names and in the shapes that data sets give them."""

import math
import re
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

from surefoot.errors import SurefootError
from surefoot.records.rows import Row
from surefoot.records.runs import Problem
from surefoot.records.tables import Ambiguous, read_table
from surefoot.text.boxes import last_box

MAX_PROBLEMS = 1_000_000
MAX_CHARACTERS = 1_000_000

# Each in order of preference.
_ID = ("id", "uniqueid", "problemid", "questionid", "problemidx", "uid")
_PROBLEM = ("problem", "question", "prompt", "query", "input")
_ANSWER = ("answer", "finalanswer", "expectedanswer", "groundtruth", "reference", "target", "gold", "label")


def first_of(row: Row, names: tuple[str, ...]) -> Any:
    values = (row.fields.get(name) for name in names)
    return next((value for value in values if value is not None and str(value).strip() not in ("", "[]")), None)


def id_of(row: Row) -> Any:
    """Its id, or else its line or place in the file."""
    given = first_of(row, _ID)
    return row.number if given is None else given


def reference_of(row: Row) -> str:
    """The answer as bare LaTeX. Commas stay, since they may part several answers."""
    value = first_of(row, _ANSWER)
    if value is None and isinstance(solution := row.fields.get("solution"), str):
        value = last_box(solution) or None
    if value is None:
        raise SurefootError(f"{row.where}: there is no 'answer'.")
    if isinstance(value, Ambiguous):
        raise SurefootError(
            f"{row.where}: the answer {value[:40]} may be one number or two, so write a decimal point, or a space "
            "after the comma."
        )
    items = []
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, str) and re.fullmatch(r"-?[0-9]+(\.[0-9]+)?(E[-+]?[0-9]{1,2}|e[-+]?[0-9]{2})", item):
            item = Decimal(item)  # as spreadsheets and programs write it; "2e-1" is left to mean 2e − 1
        if isinstance(item, float) and math.isfinite(item):
            item = Decimal(repr(item))
        if isinstance(item, Decimal):
            item = f"{item.normalize():f}"
        if not isinstance(item, str | int):
            raise SurefootError(f"{row.where}: the answer must be text or a number, not {str(item)[:40]}.")
        items.append(_bare(str(item)))
    if not all(items):
        raise SurefootError(f"{row.where}: the answer is empty.")
    return _checked(", ".join(items), row)


def _bare(text: str) -> str:
    if "####" in text:  # GSM8K, whose commas are only ever for thousands
        return text.rpartition("####")[2].replace(",", "").strip()
    if len(boxes := re.split(r"(?=\\boxed)", text)) > 1:
        text = ", ".join(dict.fromkeys(filter(None, map(last_box, boxes))))
    text = re.sub(r"(?<!\\)(?:\$|\\[()\[\]])", "", text).strip()
    return text if text.endswith(("..", "\\right.")) else text.removesuffix(".").strip()


def _checked(text: str, row: Row) -> str:
    if len(text) > MAX_CHARACTERS:
        raise SurefootError(f"{row.where}: a field is over {MAX_CHARACTERS:,} characters, which is the limit.")
    if text != text.encode(errors="replace").decode():
        raise SurefootError(f"{row.where}: the text holds half of a Unicode character.")
    return text


def read_problems(path: Path, benchmark: str, need_answer: bool = True) -> Iterator[Problem]:
    """Any fault stops the reading: a score on part of a set would pass for a score on all of it."""
    seen: dict[str, str] = {}
    for row in read_table(path, _PROBLEM):
        text = first_of(row, _PROBLEM)
        if not isinstance(text, str):
            cause = "there is no 'problem' or 'question'" if text is None else "the problem must be text"
            raise SurefootError(f"{row.where}: {cause}.")
        given = first_of(row, _ID)
        name = _checked(str(len(seen) + 1 if given is None else given).strip(), row)
        if name in seen:
            raise SurefootError(f"{row.where}: the id {name[:60]!r} is already that of {seen[name]}.")
        if len(seen) == MAX_PROBLEMS:
            raise SurefootError(f"{path} has over {MAX_PROBLEMS:,} problems, which is the limit.")
        seen[name] = row.where.removeprefix(f"{path}, ")
        try:
            answer = reference_of(row)
        except SurefootError:
            if need_answer:
                raise
            answer = ""
        yield Problem(benchmark, name, _checked(text.replace("\r\n", "\n").strip(), row), answer)
    if not seen:
        raise SurefootError(f"{path} holds no problems.")
