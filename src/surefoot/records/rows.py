"""Read rows of JSON as people save them: gzipped or not, in lines or an array, with any BOM and line ending."""

import gzip
import io
import json
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, TextIO

from surefoot.errors import SurefootError

MAX_LINE = 16 << 20
MAX_WHOLE = 256 << 20
"""Characters in a file that must be read whole: a JSON array, or plain text."""
_MAX_BLANK = 1_000_000  # lines in a row
_GAP = re.compile(r"[\s,]*")
ESCAPED = re.compile("[\udc80-\udcff]")
NOT_UTF8 = "the text is not UTF-8, so save the file as UTF-8"

OnError = Callable[[SurefootError], None]


class Row(NamedTuple):
    where: str
    number: int
    """Its line, or its place in an array. Counts from 1."""
    fields: dict[str, Any]
    """Keys are trimmed and in lower case."""


def fail(error: SurefootError) -> NoReturn:
    raise error


def named(pairs: Iterable[tuple[str, Any]], plain: Callable[[str], str]) -> dict[str, Any]:
    """Fields by their `plain` names. A name that is there twice is refused, unless its values are the same."""
    fields: dict[str, Any] = {}
    for name, value in pairs:
        first = fields.setdefault(key := plain(name), value)
        if key and first is not value and first != value:
            raise SurefootError(f"{name.strip()[:40]!r} is there twice with different values, so remove or rename one")
    return fields


def _object(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    return fields if len(fields := dict(pairs)) == len(pairs) else named(pairs, str)


_DECODER = json.JSONDecoder(strict=False, object_pairs_hook=_object)


def read_rows(path: Path, on_error: OnError = fail, plain: str | None = None) -> Iterator[Row]:
    """Yield the objects in `path` ("-" is standard input). A broken line goes to `on_error`, and reading goes on.

    If `plain` names a field, a file that isn't JSON becomes one row with its whole text in that field.
    """
    name = "standard input" if str(path) == "-" else str(path)
    with open_text(path, name) as file:
        head = _read_head(file)
        start = "".join(head).lstrip()
        named_json = bool({".json", ".jsonl", ".ndjson"} & {suffix.lower() for suffix in path.suffixes})
        if "\0" in start:
            raise SurefootError(f"{name} is not a text file.")
        if re.match(r"\[\s*(\{\s*[\"}]|\]\s*$)|\{[ \t\r]*\n\s*\"", start) or (named_json and start[:1] == "["):
            yield from _document(_read_rest(head, file, name), name, on_error)
        elif plain and start and not named_json and not re.search(r'^\s*\{\s*"', start, re.MULTILINE):
            yield Row(name, 1, {plain: _valid(_read_rest(head, file, name), name)})
        else:
            yield from _lines(lines_of(file, name, head, on_error), name, on_error)


def lines_of(file: TextIO, name: str, head: Iterable[str] = (), on_error: OnError = fail) -> Iterator[str]:
    """The lines in `head`, and then the file's. A small gzip may hold an endless line, or endless blank ones.

    A line that is too long goes to `on_error`, and comes out empty.
    """
    blank = size = 0
    pieces = chain(head, iter(lambda: file.readline(MAX_LINE + 1), ""))
    for number, line in enumerate(pieces, 1):
        if (length := len(line)) > MAX_LINE:
            error = SurefootError(f"{name}, line {number}: the line is over {MAX_LINE >> 20} MB, which is the limit.")
            if line.isspace():
                raise error
            on_error(error)
            while line and not line.endswith(("\n", "\r")):
                if (length := length + len(line := next(pieces, ""))) > MAX_WHOLE:
                    raise SurefootError(
                        f"{name}, line {number}: nothing is read past {MAX_WHOLE >> 20} MB of one line."
                    )
            line = ""
        blank, size = (blank + 1, size + len(line)) if line.isspace() else (0, 0)
        if blank > _MAX_BLANK or size > MAX_LINE:
            raise SurefootError(f"{name}, line {number - blank + 1}: the blank space from here on is over the limit.")
        yield line


def read_stdin(most: int) -> str:
    """Up to so many characters of plain text."""
    with open_text(Path("-"), "standard input") as file:
        return _valid(file.read(most), "standard input")


def _valid(text: str, name: str) -> str:
    if bad := ESCAPED.search(text):
        raise SurefootError(f"{name}, line {text.count(chr(10), 0, bad.start()) + 1}: {NOT_UTF8}.")
    return text


@contextmanager
def open_text(path: Path, name: str) -> Iterator[TextIO]:
    try:
        with ExitStack() as stack:
            raw: Any = sys.stdin.buffer if str(path) == "-" else stack.enter_context(path.open("rb"))
            if not hasattr(raw, "peek"):
                raw = io.BufferedReader(raw)
            if raw.peek(2).startswith(b"\x1f\x8b"):
                raw = stack.enter_context(gzip.open(raw))
            # Line endings stay, since offsets index the text as given. A bad byte is escaped, to name its line.
            text = io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)), "surrogateescape", newline="")
            stack.callback(text.detach)
            yield text
    except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError) as error:
        raise SurefootError(f"{name} is damaged or cut short.") from error
    except OSError as error:
        raise SurefootError(f"Can't read {name}: {error.strerror}.") from error


def _read_head(file: TextIO) -> list[str]:
    """Up to the third line that isn't blank: enough to tell the file's shape."""
    head: list[str] = []
    filled = size = 0
    while filled < 3 and len(head) < 10_000 and size <= MAX_LINE and (line := file.readline(MAX_LINE + 1)):
        head.append(line)
        filled, size = filled + (not line.isspace()), size + len(line)
    return head


def _read_rest(head: list[str], file: TextIO, name: str) -> str:
    parts, size = [], 0
    for part in chain(head, iter(lambda: file.read(1 << 20), "")):
        if (size := size + len(part)) > MAX_WHOLE:
            raise SurefootError(f"{name} is over {MAX_WHOLE >> 20} MB: save it as JSON Lines, which may be any size.")
        parts.append(part)
    return "".join(parts)


def _lines(lines: Iterator[str], name: str, on_error: OnError) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        where = f"{name}, line {number}"
        if line := line.strip().lstrip("\ufeff").removesuffix(","):  # joined files keep their BOMs
            try:
                value = _DECODER.decode(line)
            except (ValueError, RecursionError, SurefootError) as error:
                on_error(SurefootError(f"{where}: {_not_json(error)}."))
            else:
                yield from _row(value, line, where, number, on_error)


def _document(text: str, name: str, on_error: OnError) -> Iterator[Row]:
    """An array, or objects spread over several lines. Nothing after a fault can be trusted, so one ends it."""
    at = len(text) - len(text.lstrip())
    array = text[at] == "["
    at, counted, line, number = at + array, 0, 1, 0
    while (gap := _GAP.match(text, at)) and (start := gap.end()) < len(text):
        line, counted, number = line + text.count("\n", counted, start), start, number + 1
        if array and text[start] == "]":
            at, array = start + 1, False
            continue
        try:
            value, at = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError, SurefootError) as error:
            raise SurefootError(f"{name}, line {getattr(error, 'lineno', line)}: {_not_json(error)}.") from error
        yield from _row(value, text[start:at], f"{name}, line {line}", number, on_error)
    if array:
        raise SurefootError(f"{name}, line {text.count(chr(10)) + 1}: the array is never closed.")


def _row(value: Any, source: str, where: str, number: int, on_error: OnError) -> Iterator[Row]:
    if not source.isascii() and ESCAPED.search(source):
        on_error(SurefootError(f"{where}: {NOT_UTF8}."))
    elif not isinstance(value, dict):
        on_error(SurefootError(f'{where}: expected a JSON object, such as {{"thinking": "..."}}.'))
    else:
        yield from row_of(where, number, value.items(), lambda name: name.strip().lower(), on_error)


def row_of(
    where: str, number: int, pairs: Iterable[tuple[str, Any]], plain: Callable[[str], str], on_error: OnError
) -> Iterator[Row]:
    """The row, or nothing if it is ambiguous."""
    try:
        fields = named(pairs, plain)
    except SurefootError as error:
        on_error(SurefootError(f"{where}: {error}."))
    else:
        yield Row(where, number, fields)


def _not_json(error: Exception) -> str:
    if isinstance(error, SurefootError):
        return str(error)
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON ({error.msg.removesuffix(' at').lower()} at column {error.colno})"
    return "the JSON is nested too deeply, or holds too long a number"
