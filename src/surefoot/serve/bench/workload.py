"""The chat requests that every arm is sent."""

import random
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from string import ascii_lowercase
from typing import Any

from surefoot.engines.base import Body
from surefoot.errors import SurefootError
from surefoot.evaluate.rollout import chat_for
from surefoot.grading.tasks import INSTRUCTION
from surefoot.records.problems import read_problems
from surefoot.records.rows import Row, read_rows
from surefoot.records.runs import Problem

BUNDLED = (
    "A tank holds 540 litres. One tap fills it in 12 minutes and another in 18. How many minutes do both take?",
    "How many two-digit numbers are equal to four times the sum of their digits?",
    "A coat's price is raised by 25% and then cut by 30%, to 105 dollars. What did it cost at first?",
    "What is the remainder when $5^{40}$ is divided by 13?",
    "Two dice are thrown. How likely is it that their product is a multiple of 6?",
    "A rectangle has a perimeter of 46 cm and a diagonal of 17 cm. What is its area in square centimetres?",
    "Ivo reads 14 pages on Monday, and 6 more each day than the day before. How many has he read by Sunday night?",
    "In how many ways can five people sit in a row if two of them refuse to sit side by side?",
)
_NOT_SENT = ("id", "n")


def read_requests(path: Path | None, most: int) -> list[Body]:
    """The first `most` of a file of chat requests or of problems."""
    if path is None:
        return [_asking(Problem("", "", text, "")) for text in BUNDLED[:most]]
    if not path.is_file():  # it is read twice
        raise SurefootError(f"{path} is not a file.")
    if {".csv", ".tsv", ".parquet"}.isdisjoint(map(str.lower, path.suffixes)):
        first = next(read_rows(path), None)
        if first and "messages" in _body(first) and "answer" not in first.fields:
            return list(islice(_chats(path), most))
    problems = read_problems(path, path.name, need_answer=False)
    if not (requests := [_asking(each) for each in islice(problems, most)]):
        raise SurefootError(f"{path} has no requests.")
    return requests


def _asking(problem: Problem) -> Body:
    return {"messages": chat_for(problem, INSTRUCTION, None)} | ({"tools": problem.tools} if problem.tools else {})


def _body(row: Row) -> Body:
    """A line of a batch file has its request in `body`."""
    inner = row.fields.get("body")
    return inner if isinstance(inner, dict) else row.fields


def _chats(path: Path) -> Iterator[Body]:
    for row in read_rows(path):
        messages = (body := _body(row)).get("messages")
        if not (isinstance(messages, list) and all(isinstance(each, dict) for each in messages)):
            raise SurefootError(f"{row.where}: 'messages' must be a list of objects with 'role' and 'content'.")
        if not any(map(_is_asked, messages)):
            raise SurefootError(f"{row.where}: the messages must have a user's turn.")
        yield {name: value for name, value in body.items() if name not in _NOT_SENT}


def _is_asked(message: Any) -> bool:
    return message.get("role") == "user" and isinstance(message.get("content"), str | list)


def fresh(request: Body) -> Body:
    """With a random word before the user's first turn, so that no cache holds more of it than its system prompt."""
    messages, tag = list(request["messages"]), f"[{''.join(random.choices(ascii_lowercase, k=6))}]\n\n"
    at = next(n for n, each in enumerate(messages) if _is_asked(each))
    given = messages[at]["content"]
    content = tag + given if isinstance(given, str) else [{"type": "text", "text": tag}, *given]
    messages[at] = messages[at] | {"content": content}
    return request | {"messages": messages}
