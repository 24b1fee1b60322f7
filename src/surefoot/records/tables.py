"""Rows from any of the files that people keep problems in: JSON in its forms, CSV, TSV or Parquet."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from surefoot.errors import SurefootError, require_extra
from surefoot.records.rows import ESCAPED, MAX_LINE, NOT_UTF8, OnError, Row, fail, open_text, read_rows

_TITLE_LINES = 20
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
        rows = _csv(path, wanted, on_error)
    else:
        rows = read_rows(path, on_error)
    for row in rows:
        fields = {plain_name(name): value for name, value in row.fields.items()}
        lists = [value for value in fields.values() if isinstance(value, list) and value and isinstance(value[0], dict)]
        if len(lists) == 1 and not fields.keys() & set(wanted):  # {"data": [...]}
            for number, item in enumerate(lists[0], 1):
                named = {plain_name(name): value for name, value in item.items()} if isinstance(item, dict) else {}
                yield Row(f"{row.where}, item {number}", number, named)
        else:
            yield row._replace(fields=fields)


def _csv(path: Path, wanted: tuple[str, ...], on_error: OnError) -> Iterator[Row]:
    csv.field_size_limit(MAX_LINE)
    with open_text(path, str(path)) as file:
        lines = iter(lambda: file.readline(MAX_LINE), "")
        head = list(islice(lines, _TITLE_LINES))
        skipped, delimiter = _find_header(head, wanted, path)
        reader = csv.reader(chain(head[skipped:], lines), delimiter=delimiter, skipinitialspace=True, strict=True)
        line, number = skipped + 1, 0
        try:
            header = next(reader)
            line = skipped + reader.line_num + 1
            for cells in reader:
                where, line = f"{path}, line {line}", skipped + reader.line_num + 1
                if not any(map(str.strip, cells)) or cells == header:
                    continue
                number += 1
                if any(map(ESCAPED.search, cells)):
                    on_error(SurefootError(f"{where}: {NOT_UTF8}."))
                elif any(map(str.strip, cells[len(header) :])):
                    on_error(SurefootError(f"{where}: more cells than the header has, so quote any {delimiter!r}."))
                else:
                    if delimiter == ";":
                        cells = [Ambiguous(cell) if _DECIMAL_COMMA.fullmatch(cell.strip()) else cell for cell in cells]
                    yield Row(where, number, dict(zip(header, cells, strict=False)))
        except csv.Error as error:
            raise SurefootError(f"{path}, line {line}: not valid CSV ({error}).") from error


def _find_header(head: list[str], wanted: tuple[str, ...], path: Path) -> tuple[int, str]:
    for number, line in enumerate(head):
        for delimiter in ",;\t|":
            names = [plain_name(name) for name in line.split(delimiter)]
            if sum(map(bool, names)) > 1 and set(names) & set(wanted):
                return number, delimiter
    other = "id" if wanted[0] == "label" else "answer"
    raise SurefootError(f"{path}, line 1: expected a header with a column '{wanted[0]}', and one for the {other}.")


def _parquet(path: Path) -> Iterator[Row]:
    require_extra("Reading Parquet", "eval", "pyarrow")
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            batches: Any = (batch.to_pylist() for batch in file.iter_batches(batch_size=256))
            for number, fields in enumerate(chain.from_iterable(batches), 1):
                yield Row(f"{path}, row {number}", number, fields)
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise SurefootError(f"Can't read {path} as Parquet: {str(error).rstrip('.')}.") from error
