"""Rows from any of the files that people keep problems in: JSON in its forms, CSV, TSV or Parquet."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from surefoot.errors import SurefootError, require_extra
from surefoot.records.cells import is_blank
from surefoot.records.rows import (
    ESCAPED,
    MAX_LINE,
    NOT_UTF8,
    OnError,
    Row,
    fail,
    lines_of,
    open_text,
    read_rows,
    row_of,
)

_TITLE_LINES = 20
_DELIMITERS, _NO_DELIMITER = ",;\t|", "\x1f"  # with one column, a comma is text
_NAME = re.compile(r'\s*(?:"[\w .#()-]*"|[\w.#-]*(?: [\w#()]+)?)\s*')
_TOTAL = re.compile(
    r"(?:(?i:(?:grand |sub-? ?)?totals?)|Sum|Average|Mean|Count|Totale|Totaal|Summe|Gesamt|Итого|合[计計]|总计)"
    r"\s*(?::\s*\d*)?"
)
_FIGURE = re.compile(r"[-(]?[$€£]?\d+(?:[.,/]\d+|\s\d{3})*(?:E[-+]\d+)?\)?\s?[%€]?|-|=[A-Z]+\(.*|#[A-Z/0]+[!?]")
_DECIMAL_COMMA = re.compile(r"-?[0-9][0-9.\s]*,[0-9]+")


class Ambiguous(str):
    """A cell such as 1,5 in a file with semicolons, which spreadsheets write where the comma is the decimal mark."""


def plain_name(name: str) -> str:
    """So that `Final Answer`, `finalAnswer` and `final_answer` are one name."""
    return re.sub(r"[\W_]+", "", name).lower()


def read_table(path: Path, wanted: tuple[str, ...], on_error: OnError = fail) -> Iterator[Row]:
    """Field names come out plain. A CSV file's header is its first line with one of the `wanted` names."""
    suffixes = {suffix.lower() for suffix in path.suffixes[-2:]}
    if ".parquet" in suffixes:
        rows = _parquet(path)
    elif suffixes & {".csv", ".tsv"}:
        rows = _without_totals(_csv(path, wanted, on_error), on_error)
    else:
        rows = read_rows(path, on_error)
    for row in rows:
        lists = [each for each in row.fields.values() if isinstance(each, list) and each and isinstance(each[0], dict)]
        if len(lists) == 1 and set(wanted).isdisjoint(map(plain_name, row.fields)):  # {"data": [...]}
            for number, item in enumerate(lists[0], 1):
                yield from _plain(
                    f"{row.where}, item {number}", number, item if isinstance(item, dict) else {}, on_error
                )
        else:
            yield from _plain(*row, on_error)


def _plain(where: str, number: int, fields: dict[str, Any], on_error: OnError) -> Iterator[Row]:
    """A database's own `_id` gives way to `id`."""
    pairs = (pair for pair in fields.items() if not (pair[0].startswith("_") and pair[0].lstrip("_") in fields))
    return row_of(where, number, pairs, plain_name, on_error)


def _csv(path: Path, wanted: tuple[str, ...], on_error: OnError) -> Iterator[Row]:
    with open_text(path, str(path)) as file:
        lines = lines_of(file, str(path))
        line, read, delimiter = _find_header(lines, wanted, path)
        literal = delimiter == "\t" and '"' not in read[0] and _quotes_are_text(path, line)
        records = _records(chain(read, lines), line, delimiter, literal, path)
        (_, header), number = next(records), 0
        for where, cells in records:
            if not any(map(str.strip, cells)) or cells == header:
                continue
            number += 1
            if any(map(ESCAPED.search, cells)):
                on_error(SurefootError(f"{where}: {NOT_UTF8}."))
            elif any(map(str.strip, cells[len(header) :])):
                on_error(SurefootError(f"{where}: more cells than the header has, so quote any {delimiter!r}."))
            elif delimiter == "\t" and any(map(_spans_rows, cells)):
                cause = "a quotation mark opens what may be one cell or several rows"
                on_error(SurefootError(f"{where}: {cause}, so save the file as CSV or JSON Lines."))
            else:
                if delimiter == ";":
                    cells = [Ambiguous(cell) if _DECIMAL_COMMA.fullmatch(cell.strip()) else cell for cell in cells]
                yield from row_of(where, number, zip(header, cells, strict=False), str.strip, on_error)


def _without_totals(rows: Iterator[Row], on_error: OnError) -> Iterator[Row]:
    """A total is a label with nothing but figures beside it. One that other rows follow may be a real row."""
    held = list[Row]()

    def name(row: Row) -> None:
        cause = "this looks like a spreadsheet's total"
        on_error(SurefootError(f"{row.where}: {cause}, so remove it, or if it is none, save the file as JSON Lines."))

    for row in rows:
        words = [
            cell for cell in map(str.strip, row.fields.values()) if not (is_blank(cell) or _FIGURE.fullmatch(cell))
        ]
        if not (len(words) == 1 and _TOTAL.fullmatch(words[0])):
            yield from (*held, row)
            held.clear()
        elif words[0].lower().startswith("sub"):
            name(row)
        else:
            held.append(row)
    for row in held:
        name(row)


def _records(
    lines: Iterator[str], line: int, delimiter: str, literal: bool, path: Path
) -> Iterator[tuple[str, list[str]]]:
    """Each row's place and cells. The first of `lines` is number `line`."""
    first, size = line, 0

    def limited() -> Iterator[str]:
        nonlocal size
        for text in lines:
            if (size := size + len(text)) > MAX_LINE:
                raise SurefootError(f"{path}, line {line}: the row is over {MAX_LINE >> 20} MB, which is the limit.")
            yield text

    csv.field_size_limit(MAX_LINE)
    quote = None if literal else '"'
    reader = csv.reader(limited(), delimiter=delimiter, quotechar=quote, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            yield f"{path}, line {line}", cells
            line, size = first + reader.line_num, 0
    except csv.Error as error:
        raise SurefootError(f"{path}, line {line}: not valid CSV ({error}).") from error


def _quotes_are_text(path: Path, header: int) -> bool:
    """Spreadsheets quote a TSV's cells, and most programs don't. Here every line is a row, and a quote is stray."""
    if not path.is_file():  # a pipe can't be read twice
        return False
    with open_text(path, str(path)) as file:
        tabs, stray = set[int](), False
        for line in islice(lines_of(file, str(path)), header - 1, None):
            if not line.isspace():
                if tabs and line.startswith("\t") and stray:  # indented text in a quoted cell
                    return False
                tabs.add(line.count("\t"))
                cells = (cell.strip() for cell in line.split("\t"))
                stray = stray or any(cell[:1] == '"' and not _quoted(cell) for cell in cells)
    return stray and len(tabs) == 1


def _quoted(cell: str) -> bool:
    return len(cell) > 1 and cell.endswith('"') and '"' not in cell[1:-1].replace('""', "")


def _spans_rows(cell: str) -> bool:
    """Whether it starts with what may be the rest of a row, or ends with what may be the start of another."""
    lines = cell.splitlines()
    return len(lines) > 1 and ("\t" in lines[0].lstrip() or "\t" in lines[-1].lstrip())


def _find_header(lines: Iterator[str], wanted: tuple[str, ...], path: Path) -> tuple[int, list[str], str]:
    """Its number, the lines that were read from it on, and its delimiter."""
    read, alone = list[str](), None
    for number, line in enumerate(islice(lines, _TITLE_LINES), 1):
        read.append(line)
        for delimiter in _DELIMITERS:
            cells = line.split(delimiter)
            names = [name for name in map(plain_name, cells) if name]
            # A name on its own is only a title if a line of nothing but names follows.
            if len(names) > 1 and set(names) & set(wanted) and (not alone or all(map(_NAME.fullmatch, cells))):
                return number, [line], delimiter
        if not alone and plain_name(line) in wanted:
            alone = number, next((each for each in _DELIMITERS if each in line), _NO_DELIMITER)
    if not alone:
        raise SurefootError(f"{path}, line 1: expected a header with a column '{wanted[0]}'.")
    return alone[0], read[alone[0] - 1 :], alone[1]


def _parquet(path: Path) -> Iterator[Row]:
    require_extra("Reading Parquet", "eval", "pyarrow")
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            if twice := [name for name, count in Counter(file.schema_arrow.names).items() if count > 1]:
                raise SurefootError(f"{path}: the column {twice[0][:40]!r} is there twice, so remove or rename one.")
            batches: Any = (batch.to_pylist() for batch in file.iter_batches(batch_size=256))
            for number, fields in enumerate(chain.from_iterable(batches), 1):
                yield Row(f"{path}, row {number}", number, fields)
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise SurefootError(f"Can't read {path} as Parquet: {str(error).rstrip('.')}.") from error
