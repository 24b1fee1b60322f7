"""The chat requests that every arm is sent."""

import random
from itertools import islice
from pathlib import Path
from string import ascii_lowercase

from surefoot.engines.base import Body
from surefoot.errors import SurefootError
from surefoot.records.runs import Problem
from surefoot.serve.workloads.files import asking, requests_in
from surefoot.serve.workloads.rows import is_asked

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


def read_requests(path: Path | None, most: int, max_tokens: int | None = None) -> list[Body]:
    """The first `most` of a file, as chats."""
    given = requests_in(path) if path else (asking(Problem("", "", text, ""), "") for text in BUNDLED)
    if not (requests := [each.as_chat().limited(max_tokens).body for each in islice(given, most)]):
        raise SurefootError(f"{path} has no requests.")
    return requests


def fresh(request: Body) -> Body:
    """With a random word before the user's first turn, so that no cache holds more of it than its system prompt."""
    messages, tag = list(request["messages"]), f"[{''.join(random.choices(ascii_lowercase, k=6))}]\n\n"
    at = next(n for n, each in enumerate(messages) if is_asked(each))
    given = messages[at]["content"]
    content = tag + given if isinstance(given, str) else [{"type": "text", "text": tag}, *given]
    messages[at] = messages[at] | {"content": content}
    return request | {"messages": messages}
