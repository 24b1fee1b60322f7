"""Tables whose quotes, names or size could be misread."""

import csv
import gzip
import tracemalloc

import pytest

from surefoot.errors import SurefootError
from surefoot.records import rows, tables

HEAD = "problem\tanswer\n"


def read(folder, name, text, **more):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return [row.fields for row in tables.read_table(folder / name, ("problem",), **more)]


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "cells",
    [
        [("A", "1"), ('"He said 5', "4"), ("B", "2"), ('It is 7"', "3")],
        [('"Five" is how many?', "5"), ('"Six"', "6")],
        [("A", '"1'), ("B", '2"')],
        [('"Never closed', "1"), ("B", "2")],
    ],
)
def test_a_tsv_with_stray_quotes_has_a_row_on_each_line(tmp_path, cells, ending):
    text = "Title\n" + HEAD + "".join(f"{problem}\t{answer}\n" for problem, answer in cells) + "\n"
    assert [tuple(each.values()) for each in read(tmp_path, "a.tsv", text.replace("\n", ending))] == cells


@pytest.mark.parametrize("cell", ['Say "5"', "One\ntwo", "a\tb", "def f():\n\treturn 1"])
def test_a_tsv_from_a_spreadsheet_is_unquoted(tmp_path, cell):
    quoted = '"' + cell.replace('"', '""') + '"'
    assert read(tmp_path, "a.tsv", f"{HEAD}{quoted}\t1\n") == [{"problem": cell, "answer": "1"}]
    assert read(tmp_path, "a.tsv", f"{HEAD}1\t{quoted}\n") == [{"problem": "1", "answer": cell}]


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("a.tsv", HEAD + 'A\n"He said 5\t4\nIt is 7"\t3\n', "line 3: a quotation mark"),
        ("a.tsv", '"problem"\t"answer"\n"A\t1\nB"\t"2"\n', "line 2: a quotation mark"),
        ("a.csv", "problem,answer,answer\nA,1,1\nB,2,3\n", "line 3: 'answer' is there twice"),
        ("a.csv", "problem,Final Answer,final_answer\nA,1,\n", "line 2: 'final_answer' is there twice"),
        ("a.jsonl", '{"problem": "A", "answer": 1, "answer": 2}', "line 1: 'answer' is there twice"),
        ("a.jsonl", '{"problem": "A", "answer": 1, "Answer": 2}', "line 1: 'Answer' is there twice"),
        ("a.json", '[\n{"problem": "A", "answer": 1, "answer": 2}]', "line 2: 'answer' is there twice"),
        ("a.json", '{"data": [{"problem": "A", "Problem": "B"}]}', "line 1, item 1: 'Problem' is there twice"),
    ],
)
def test_an_ambiguous_row_is_named(tmp_path, name, text, said):
    with pytest.raises(SurefootError, match=f"{name}, {said}"):
        read(tmp_path, name, text)


@pytest.mark.parametrize(
    "closing",
    [
        ",Total,42",
        "TOTAL,2,",
        'Grand total:,,"1,234.50"',
        ",Total: 2,",
        ",Sum,=SUM(C2:C3)",
        "Total,2,9\n,Average,45%\n,,",
    ],
)
def test_a_closing_total_is_named_and_not_read(tmp_path, closing):
    errors = []
    found = read(tmp_path, "a.csv", f"id,problem,answer\na,A,1\nb,B,2\n{closing}\n", on_error=errors.append)
    assert [each["problem"] for each in found] == ["A", "B"] and len(errors) == 1 + ("Average" in closing)
    assert "a.csv, line 4: this looks like a spreadsheet's total" in str(errors[0])


def test_a_subtotal_is_named_wherever_it_is(tmp_path):
    with pytest.raises(SurefootError, match="line 3: this looks like a spreadsheet's total"):
        read(tmp_path, "a.tsv", f"{HEAD}A\t1\nSubtotal\t1\nB\t2\n")


@pytest.mark.parametrize(
    "real",
    [
        "1,Total 3 and 4,7",
        "1,Total,Gesamt",
        "total,1+2,3",
        "sum,4,4",
        '1,"Sum: 1, 2",3',
        "1,Total,5\n2,Mean,4\n3,Cat,3",
    ],
)
def test_a_real_problem_is_not_taken_for_a_total(tmp_path, real):
    found = read(tmp_path, "a.csv", f"id,problem,answer\na,A,1\n{real}\n")
    assert [list(each.values()) for each in found[1:]] == list(csv.reader(real.splitlines()))


def test_only_the_ambiguous_row_is_lost(tmp_path):
    errors = []
    found = read(tmp_path, "a.csv", "problem,id,id,_id,,\nA,1,2,x,y,z\nB,3,3,x,y,z\n", on_error=errors.append)
    assert len(errors) == 1 and [(each["problem"], each["id"]) for each in found] == [("B", "3")]


def test_a_parquet_column_that_is_there_twice_is_named(tmp_path):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.table([["A"], [1], [2]], ["problem", "answer", "answer"]), tmp_path / "a")
    with pytest.raises(SurefootError, match="'answer' is there twice"):
        read(tmp_path, "a.parquet", (tmp_path / "a").read_bytes())


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [
        ("a.jsonl.gz", "", " "),
        ("a.jsonl.gz", "", " " * 999 + "\n"),
        ("a.jsonl.gz", "", "\n"),
        ("a.json.gz", "[", " "),
        ("a.csv.gz", "", " "),
        ("a.csv.gz", "problem,answer\n", " "),
        ("a.csv.gz", "problem,answer\n", '"a\n",'),
        ("a.tsv.gz", HEAD, " " * 999 + "\n"),
    ],
    ids=lambda value: repr(value[:12]),
)
def test_a_gzip_bomb_is_refused_in_little_memory(tmp_path, monkeypatch, name, start, filler):
    for module, limit in ((rows, "MAX_LINE"), (tables, "MAX_LINE"), (rows, "MAX_WHOLE"), (rows, "_MAX_BLANK")):
        monkeypatch.setattr(module, limit, 1 << 16)
    bomb = gzip.compress(start.encode()) + gzip.compress(filler.encode() * (1_000_000 // len(filler))) * 100
    tracemalloc.start()
    try:
        with pytest.raises(SurefootError, match="is over"):
            read(tmp_path, name, bomb)
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()
