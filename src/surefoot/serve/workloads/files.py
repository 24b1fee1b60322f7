"""Read a file of requests, logs, prompts or problems."""

import json
import math
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import msgspec

from surefoot.errors import SurefootError
from surefoot.evaluate.rollout import chat_for
from surefoot.grading.tasks import INSTRUCTION
from surefoot.records.cells import is_blank
from surefoot.records.nesting import CONVERSATIONS
from surefoot.records.problems import HEAD, laid_out
from surefoot.records.rows import ESCAPED, MAX_WHOLE, NOT_UTF8, OnError, Row, fail, lines_of, open_text, read_rows
from surefoot.records.runs import Problem
from surefoot.records.tables import read_table
from surefoot.serve.workloads.bodies import CHAT, FileRequest
from surefoot.serve.workloads.rows import is_request, request_in

_COLUMNS = ("prompt", "problem", "question", "query", "input", "instruction", *CONVERSATIONS)
_SENT = (*_COLUMNS, "system", "tools")  # of a table's columns
_START = 1 << 16  # characters, which show a file's shape


def requests_in(path: Path, on_error: OnError = fail) -> Iterator[FileRequest]:
    """A row that is broken, or is not to be sent, goes to `on_error`."""
    if not path.is_file():  # it is read more than once
        raise SurefootError(f"{path} is not a file.")
    for request in _read(path, on_error):
        try:
            msgspec.json.encode(request.body)
        except (UnicodeError, RecursionError, OverflowError):
            on_error(SurefootError(f"{request.where}: it holds half of a Unicode character, or is nested too deeply."))
            continue
        if name := next((name for name, each in request.body.items() if not _is_finite(each)), None):
            on_error(SurefootError(f"{request.where}: {name!r:.60} holds a number that is not finite."))
        else:
            yield request


def _is_finite(value: object) -> bool:
    """NaN and infinity would be sent as null, which an engine takes for its default."""
    waiting = [value]
    while waiting:
        if isinstance(each := waiting.pop(), float) and not math.isfinite(each):
            return False
        waiting += each.values() if isinstance(each, dict) else each if isinstance(each, list) else ()
    return True


def _read(path: Path, on_error: OnError) -> Iterator[FileRequest]:
    suffixes = {suffix.lower() for suffix in path.suffixes[-2:]}
    if suffixes & {".csv", ".tsv", ".parquet"}:
        return _problems(path, on_error)
    with open_text(path, str(path)) as file:
        start = file.read(_START)
    if re.match(r'\s*\[\s*"', start):
        return _requests(_strings(path), on_error)
    if ".txt" in suffixes and not re.search(r'\A\s*\[\s*\{|^[ \t]*\{\s*"', start, re.MULTILINE):
        return _requests(_lines(path, quoted=False), on_error)
    if ".txt" not in suffixes and re.match(r'\s*"', start):
        return _requests(_lines(path, quoted=True), on_error)
    if any(map(is_request, islice(_rows(path, lambda _: None), HEAD))):
        return _requests(_rows(path, on_error), on_error)
    return _problems(path, on_error)


def _rows(path: Path, on_error: OnError) -> Iterator[Row]:
    """One object may list them all, as a batch for Anthropic does."""
    for row in read_rows(path, on_error):
        items = row.fields.get("requests") or row.fields.get("data")
        if isinstance(items, list) and all(isinstance(each, dict) for each in items) and not is_request(row):
            yield from (Row(f"{row.where} item {number}", number, each) for number, each in enumerate(items, 1))
        else:
            yield row


def _requests(rows: Iterator[Row], on_error: OnError) -> Iterator[FileRequest]:
    for row in rows:
        try:
            request = request_in(row)
        except ValueError as error:
            on_error(SurefootError(f"{row.where}: {error}."))
        except SurefootError as error:
            on_error(error)
        else:
            yield from filter(None, [request])


def _strings(path: Path) -> Iterator[Row]:
    with open_text(path, str(path)) as file:
        text = file.read(MAX_WHOLE + 1)
    if len(text) > MAX_WHOLE:
        raise SurefootError(f"{path} is over {MAX_WHOLE >> 20} MB: save it as JSON Lines, which may be any size.")
    try:
        prompts = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise SurefootError(f"{path}, line {getattr(error, 'lineno', 1)}: not a valid JSON array.") from error
    return (Row(f"{path}, item {number}", number, {"prompt": each}) for number, each in enumerate(prompts, 1))


def _lines(path: Path, quoted: bool) -> Iterator[Row]:
    """A prompt on each. Where some are parted by blank lines and some are not, one may span several."""
    last, gaps = 0, set[bool]()
    with open_text(path, str(path)) as file:
        for number, line in enumerate(lines_of(file, str(path)), 1):
            if not (prompt := line.strip().lstrip("\ufeff")):
                continue
            where = f"{path}, line {number}"
            if last and not quoted:
                gaps.add(number > last + 1)
            if len(gaps) > 1:
                raise SurefootError(f"{where}: a prompt may span several lines here, so save the file as JSON Lines.")
            if ESCAPED.search(prompt) or "\0" in prompt:
                raise SurefootError(f"{where}: {NOT_UTF8}.")
            try:
                yield Row(where, last := number, {"prompt": json.loads(prompt) if quoted else prompt})
            except (ValueError, RecursionError) as error:
                raise SurefootError(f"{where}: expected a JSON string, as on the first line.") from error


def _problems(path: Path, on_error: OnError) -> Iterator[FileRequest]:
    for layout, row in laid_out(read_table(path, _COLUMNS, on_error)):
        if "answer" not in row.fields and (row.fields.get("instruction") or any(map(row.fields.get, CONVERSATIONS))):
            kept = {name: each for name, each in row.fields.items() if name in _SENT and not is_blank(each)}
            yield from _requests(iter([row._replace(fields=kept)]), on_error)
            continue
        try:
            problem = layout.problem(row, path.name, "", need_answer=False)
        except SurefootError as error:
            on_error(error)
        else:
            system = row.fields.get("system") or row.fields.get("systemprompt")
            yield asking(problem, row.where, None if is_blank(system) else str(system))


def asking(problem: Problem, where: str, system: str | None = None) -> FileRequest:
    """A bare question is a prompt, and gets no instruction."""
    bare = problem.task == "text" and not problem.answer
    body = {"messages": chat_for(problem, "" if bare else INSTRUCTION, system)}
    return FileRequest(where, CHAT, body | ({"tools": problem.tools} if problem.tools else {}), instructed=not bare)
