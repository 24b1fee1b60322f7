"""Problems and their reference answers, under the names and in the shapes that data sets give them."""

import json
import math
import re
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import chain, islice
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from msgspec.structs import replace

from surefoot.errors import SurefootError
from surefoot.records import choices, materials
from surefoot.records.cells import as_text, decoded, is_blank
from surefoot.records.rows import Row
from surefoot.records.runs import Problem
from surefoot.records.tables import Ambiguous, read_table
from surefoot.text.boxes import last_box
from surefoot.text.calls import calls_of

TASKS = ("math", "choice", "text", "tools", "json", "code")
HEAD = 1000
"""Rows from which a file's columns and task are chosen."""
MAX_PROBLEMS = 1_000_000
MAX_CHARACTERS = 1_000_000

# Each in order of preference.
_ID = ("id", "uniqueid", "problemid", "questionid", "problemidx", "uid")
_PROBLEM = ("problem", "question", "prompt", "query", "input")
_ANSWER = (
    *("answer", "finalanswer", "expectedanswer", "groundtruth", "reference", "target", "gold", "label"),
    *("correctanswer", "answerkey", "answerindex", "answeridx", "correctoption", "answers", "expected"),
)
_CALLS = ("expectedtoolcalls", "expectedcalls", "toolcalls")
_TOOLS, _SCHEMA, _TESTS = ("tools", "functions"), ("schema", "jsonschema"), ("tests", "testlist", "test")
_NO_ANSWER = "there is no 'answer'"
_WORDS = re.compile(r"(?=.*[^\W\d_]{2})(?!.*[\\=^$+*/{}]|\W*\d|.*####|.*\w\().*", re.DOTALL)


def first_of(row: Row, names: tuple[str, ...]) -> Any:
    values = (row.fields.get(name) for name in names)
    return next((value for value in values if value is not None and str(value).strip() not in ("", "[]")), None)


def id_of(row: Row) -> Any:
    """Its id, or else its line or place in the file."""
    given = first_of(row, _ID)
    return row.number if given is None else given


def _latex(value: Any) -> str:
    """The answer as bare LaTeX. Commas stay, since they may part several answers."""
    items = []
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, str) and re.fullmatch(r"-?[0-9]+(\.[0-9]+)?(E[-+]?[0-9]{1,2}|e[-+]?[0-9]{2})", item):
            item = Decimal(item)  # as spreadsheets and programs write it; "2e-1" is left to mean 2e − 1
        if isinstance(item, float) and math.isfinite(item):
            item = Decimal(repr(item))
        if isinstance(item, Decimal):
            item = f"{item.normalize():f}"
        if not isinstance(item, str | int):
            raise ValueError(f"the answer must be text or a number, not {str(item)[:40]}")
        items.append(_bare(str(item)))
    if not all(items):
        raise ValueError("the answer is empty")
    return ", ".join(items)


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


class Layout:
    """Which columns hold what, and the task. Both are chosen once, from a file's first rows."""

    def __init__(self, rows: list[Row], task: str | None = None, own: bool = False) -> None:
        """`own` is for a user's grader, which is given the whole row."""
        self._own, self._names = own, {name for row in rows for name in row.fields}
        filled = {name: value for row in rows for name, value in row.fields.items() if _is_filled(value)}
        self._options = choices.option_columns(filled)
        self._tools, self._schema, self._tests = (_first(names, filled) for names in (_TOOLS, _SCHEMA, _TESTS))
        self._problem = self.column(_PROBLEM)
        if not self.column(_ANSWER) and any(last_box(str(row.fields.get("solution"))) for row in rows):
            self._answer: str | None = "solution"
        else:
            self._answer = self.column(("correctanswer",) * choices.lists_wrong_answers(self._options) + _ANSWER)
        if not task and self._options[:1] == ["a"] and not self._answers_name_options(rows):
            self._options = []
        named = {str(row.fields["task"]).strip().lower() for row in rows if not is_blank(row.fields.get("task"))}
        self._by_row = bool(not task and named and named <= set(TASKS))
        signs = {
            "choice": self._options,
            "tools": self._tools,
            "json": self._schema and isinstance(decoded(filled[self._schema]), dict),
            "code": self._tests and "assert" in str(filled[self._tests]),
        }
        self._signs = [] if task else [name for name, sign in signs.items() if sign]
        answers = [as_text(value) for row in rows if not is_blank(value := row.fields.get(self._answer or ""))]
        worded = not self._answer or 2 * sum(bool(_WORDS.fullmatch(each)) for each in answers) > len(answers)
        self._task = task or next(iter(self._signs), "own" if own else "text" if worded else "math")
        self._ways = choices.ways_of(self._answered_options(rows))

    def column(self, names: tuple[str, ...]) -> str | None:
        return _first(names, self._names)

    def problem(self, row: Row, benchmark: str, name: str, asked: bool = True, need_answer: bool = True) -> Problem:
        """Without `asked`, the row is only to be graded, and needs no question."""
        try:
            task = self._task_of(row)
            parts = self._question(row, task) if asked else {"problem": ""}
            if task == "choice":
                parts |= self._choice(row, parts, need_answer)
            else:
                parts |= self._material(row, task, asked)
                try:
                    parts["answer"] = "" if task == "code" else self._reference(row, task)
                except (SurefootError, ValueError):
                    if need_answer:
                        raise
                    parts["answer"] = ""
            if self._own:
                parts["row"] = json.loads(json.dumps(row.fields, default=str))
        except (ValueError, RecursionError) as error:
            guessed = len(self._signs) == 1 and not self._by_row
            hint = f" Its columns make the task {self._task}, unless you give --task, or each row a 'task'." * guessed
            raise SurefootError(f"{row.where}: {error}.{hint}") from error
        for part in parts.values():
            _checked(as_text(part), row)
        return Problem(benchmark, name, task=task, **parts)

    def _answers_name_options(self, rows: list[Row]) -> bool:
        """Columns called a and b may as well be a problem's numbers."""
        named = [
            as_text(answer).strip("(). ").lower() in self._options
            or as_text(answer) in (as_text(row.fields.get(name)) for name in self._options)
            for row in rows
            if not is_blank(answer := row.fields.get(self._answer or ""))
        ]
        return len(self._options) > 3 or not named or 2 * sum(named) > len(named)

    def _answered_options(self, rows: list[Row]) -> Iterator[tuple[Any, choices.Options]]:
        for row in rows if self._options else ():
            with suppress(ValueError):  # it is named when its turn comes
                yield row.fields.get(self._answer or ""), choices.options_in(row.fields, self._options)

    def _task_of(self, row: Row) -> str:
        if not self._by_row:
            if len(self._signs) > 1:
                raise ValueError(f"the columns fit {' and '.join(self._signs)}, so give --task, or each row a 'task'")
            return self._task
        if (task := str(row.fields.get("task")).strip().lower()) not in TASKS:
            raise ValueError(f"the 'task' must be one of {', '.join(TASKS)}")
        return task

    def _problem_in(self, row: Row) -> str:
        """A file of several tasks may be several sets joined, each with its own name for the question."""
        return (_first(_PROBLEM, row.fields) if self._by_row else self._problem) or ""

    def _question(self, row: Row, task: str) -> dict[str, Any]:
        text, messages = row.fields.get(self._problem_in(row)), decoded(row.fields.get("messages"))
        if isinstance(text, list) and text and isinstance(text[0], dict):
            text, messages = None, text
        elif self._problem and not (self._by_row and is_blank(text)) and task != "tools":
            messages = None
        if _is_filled(messages):
            parts = {"messages": tuple(materials.messages_of(messages))}
            return parts | {"problem": next(each["content"] for each in messages[::-1] if each["role"] == "user")}
        if is_blank(text):
            raise ValueError("there is no 'problem' or 'question'")
        if not isinstance(text, str):
            raise ValueError("the problem must be text")
        return {"problem": text.replace("\r\n", "\n").strip()}

    def _value(self, row: Row, column: str | None) -> Any:
        """The row's answer. None if the file has no references."""
        late = _first(_ANSWER[: _ANSWER.index(column)] if column in _ANSWER else _ANSWER, row.fields)
        if late and late not in self._names:
            raise ValueError(f"the column '{late}' is new in this row, so give it to every row")
        value = row.fields.get(column or "")
        if column == "solution":
            value = last_box(str(value))
        if column and is_blank(value):
            raise ValueError(f"the answer must be given, not {value}" if str(value or "").strip() else _NO_ANSWER)
        if isinstance(value, Ambiguous):
            raise ValueError(
                f"the answer {value[:40]} may be one number or two, so write a decimal point, or a space "
                "after the comma"
            )
        return value

    def _reference(self, row: Row, task: str) -> str:
        column = (self.column(_CALLS) if task == "tools" else None) or self._answer
        if task == "json" and self._by_row and column not in row.fields:
            return ""
        if (value := self._value(row, column)) is None:
            return ""
        if task == "tools":
            return as_text(calls_of(decoded(value)))
        if task == "json":
            return materials.json_answer(value, decoded(row.fields.get(self._schema or "")))
        if value == [] or (isinstance(value, list) and any(map(is_blank, value))):
            raise ValueError(_NO_ANSWER)
        if task == "text" and isinstance(value, dict):
            raise ValueError("the answer must be text or a list of texts, or else give --task json")
        return _latex(value) if task == "math" else as_text(value)

    def _choice(self, row: Row, question: dict[str, Any], need_answer: bool) -> dict[str, Any]:
        if not self._options:
            raise ValueError("there are no 'choices' or 'options', and no columns A and B")
        text, place = question["problem"], None
        if choices.lists_wrong_answers(self._options):
            if not text or not self._answer:
                raise ValueError("the order of the options is not known without the question and its correct answer")
            options, place = choices.shuffled(text, self._value(row, self._answer), row.fields, self._options)
        else:
            labelled = choices.options_in(row.fields, self._options)
            options = list(labelled.values())
            with suppress(*() if need_answer else (ValueError,)):
                if (value := self._value(row, self._answer)) is not None:
                    place = choices.place_of(value, labelled, self._ways)
        listed = "\n".join(f"{letter}. {option}" for letter, option in zip(ascii_uppercase, options, strict=False))
        answer = "" if place is None else ascii_uppercase[place]
        parts = {"problem": f"{text}\n\n{listed}", "options": tuple(options), "answer": answer}
        return parts | ({"messages": followed_by(question["messages"], listed)} if "messages" in question else {})

    def _material(self, row: Row, task: str, asked: bool) -> dict[str, Any]:
        if task == "tools" and (asked or self._tools):
            return {"tools": materials.tools_of(row.fields.get(self._tools or ""))}
        if task == "json" and self._schema:
            return {"schema": materials.schema_of(row.fields.get(self._schema))}
        if task == "code" and self._tests:
            return materials.tests_of(row.fields, self._tests, row.fields.get(self._problem_in(row)))
        return {}


def _first(names: tuple[str, ...], among: Container[str]) -> str | None:
    return next((name for name in names if name in among), None)


def _is_filled(value: Any) -> bool:
    return not is_blank(value) and value not in ([], {}, "[]")


def followed_by(messages: Sequence[dict[str, Any]], text: str) -> tuple[dict[str, Any], ...]:
    """With `text` at the end of the user's last message."""
    last = max(n for n, each in enumerate(messages) if each["role"] == "user")
    content = f"{messages[last]['content']}\n\n{text}" if text else messages[last]["content"]
    return (*messages[:last], messages[last] | {"content": content}, *messages[last + 1 :])


def laid_out(rows: Iterator[Row], task: str | None = None, own: bool = False) -> Iterator[tuple[Layout, Row]]:
    head, fault = list[Row](), None
    try:
        head.extend(islice(rows, HEAD))
    except SurefootError as error:
        fault = error  # the rows before it still count
    layout = Layout(head, task, own)
    yield from ((layout, row) for row in chain(head, rows))
    if fault:
        raise fault


def read_problems(
    path: Path, benchmark: str, need_answer: bool = True, task: str | None = None, own: bool = False
) -> Iterator[Problem]:
    """Any fault stops the reading: a score on part of a set would pass for a score on all of it."""
    seen: dict[str, str] = {}
    for layout, row in laid_out(read_table(path, (*_PROBLEM, "messages")), task, own):
        problem = layout.problem(row, benchmark, "", need_answer=need_answer)
        given = first_of(row, _ID if problem.task == "math" else (*_ID, "taskid"))  # stored runs keep their ids
        name = _checked(str(len(seen) + 1 if given is None else given).strip(), row)
        if name in seen:
            raise SurefootError(f"{row.where}: the id {name[:60]!r} is already that of {seen[name]}.")
        if len(seen) == MAX_PROBLEMS:
            raise SurefootError(f"{path} has over {MAX_PROBLEMS:,} problems, which is the limit.")
        seen[name] = row.where.removeprefix(f"{path}, ")
        yield replace(problem, id=name)
    if not seen:
        raise SurefootError(f"{path} holds no problems.")
