"""Problem files as they are really saved, and the named sets."""

import csv
import gzip
import json

import pyarrow
import pyarrow.parquet
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from processes import surefoot
from scripted import Scripted
from toy import Toy, problems

from surefoot import SurefootError
from surefoot.evaluate import benchmarks
from surefoot.records.problems import read_problems

ROWS = [
    {"id": 0, "problem": 'Is "x, y"\nequal to 7?', "answer": "025"},
    {"id": "b", "problem": "Où?", "answer": "1,-2"},
]
LINES = "\n".join(map(json.dumps, ROWS))
CSV = 'id,problem,answer\n0,"Is ""x, y""\nequal to 7?",025\nb,Où?,"1,-2"\n'
FILES = {
    "a.jsonl": LINES.encode(),
    "windows.jsonl": ("\n" + LINES + "\n\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "names.jsonl": LINES.replace('"problem"', '"Question"').replace('"answer"', '"finalAnswer"').encode(),
    "a.jsonl.gz": gzip.compress(LINES.encode()),
    "array.json": json.dumps(ROWS, indent=2).encode(),
    "wrapped.json": json.dumps({"name": "mine", "data": ROWS}, indent=2).encode(),
    "a.csv": CSV.encode(),
    "excel.CSV": ("My problems,,\n,,\n" + CSV + ",,\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "semicolons.csv": 'ID; Problem ;Final Answer\n0;"Is ""x, y""\nequal to 7?";025\nb;Où?;1,-2\n'.encode(),
    "unicode.tsv": 'id\tproblem\tanswer\n0\t"Is ""x, y""\nequal to 7?"\t025\nb\tOù?\t1,-2\n'.encode("utf-16"),
}


def read(path):
    return [(each.id, each.problem, each.answer) for each in read_problems(path, "set")]


@pytest.mark.parametrize("name", [*FILES, "a.parquet"])
def test_every_form_reads_the_same(name, tmp_path):
    if name in FILES:
        (tmp_path / name).write_bytes(FILES[name])
    else:
        pyarrow.parquet.write_table(
            pyarrow.Table.from_pylist([r | {"id": str(r["id"])} for r in ROWS]), tmp_path / name
        )
    assert read(tmp_path / name) == [(str(row["id"]), row["problem"], row["answer"]) for row in ROWS]


@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
@pytest.mark.parametrize(("before", "after"), [([], []), ([], ["", ""]), ([""], [])])
@pytest.mark.parametrize("delimiter", ",;\t")
def test_one_column_reads_as_json_lines_do(name, before, after, delimiter, tmp_path):
    asked = ["Which is a verb: cat, input, or red?", 'Is "x; y"\nequal to 1,000?', "1,5", *map(str, range(30))]
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"question": each}) for each in asked))
    with (tmp_path / name).open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows(
            [*before, each, *after] for each in ["Mine", "Question", *asked]
        )
    assert list(read_problems(tmp_path / name, "set")) == list(read_problems(tmp_path / "a.jsonl", "set"))


def test_a_title_that_is_a_columns_name_is_no_header(tmp_path):
    (tmp_path / "a.csv").write_text("Problem\n\nID,Question,Final Answer\nx,Why?,7\n")
    assert read(tmp_path / "a.csv") == [("x", "Why?", "7")]


@pytest.mark.parametrize(
    ("fields", "answer"),
    [
        ({"answer": 27.0}, "27"),
        ({"answer": -1.0}, "-1"),
        ({"answer": 100.0}, "100"),
        ({"answer": 1e-7}, "0.0000001"),
        ({"answer": 0}, "0"),
        ({"final_answer": ["$69$,$84$"], "solution": ["So 1."]}, "69,84"),
        ({"final_answer": ["$221,$8$"]}, "221,8"),
        ({"final_answer": ["$n=2$."]}, "n=2"),
        ({"answer": r"\$18.90"}, r"\$18.90"),
        ({"answer": r"\(x+1\)"}, "x+1"),
        ({"answer": r"\(1\), \(2\)"}, "1, 2"),
        ({"answer": r"$\boxed{1}$ and $\boxed{2}$"}, "1, 2"),
        ({"answer": r"\begin{pmatrix} 1 \\(2) \end{pmatrix}"}, r"\begin{pmatrix} 1 \\(2) \end{pmatrix}"),
        ({"answer": "6.72E-05"}, "0.0000672"),
        ({"answer": "2e-1"}, "2e-1"),
        ({"answer": "58,500"}, "58,500"),
        ({"answer": "She pays $1,000 + 450.\n#### 1,450"}, "1450"),
        ({"solution": r"So it is $\boxed{\frac{1}{2}}$."}, r"\frac{1}{2}"),
    ],
)
def test_answers_in_the_shapes_of_the_real_sets(fields, answer, tmp_path):
    (tmp_path / "a.jsonl").write_text("\n" + json.dumps({"question": "?", **fields}))
    assert read(tmp_path / "a.jsonl") == [("1", "?", answer)]


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.jsonl", b"", "holds no problems"),
        ("a.jsonl", LINES.encode() + b"\n{oops", "line 3: not valid JSON"),
        ("a.jsonl", b'{"problem": "?"}\n{"problem": "?", "answer": 1}', "line 1: there is no 'answer'"),
        ("a.jsonl", b'{"problem": " ", "answer": 1}', "line 1: there is no 'problem'"),
        ("a.jsonl", b'{"problem": "?", "answer": NaN}', "line 1: the answer must be"),
        ("a.jsonl", b'{"problem": "\\ud800", "answer": 1}', "line 1: the text holds half"),
        ("a.jsonl", (LINES + "\n" + LINES).encode(), "line 3: the id '0' is already that of line 1"),
        ("a.csv", b"a,b\n1,2\n", "expected a header"),
        ("a.csv", CSV.encode() + b"c,One, two,3\n", "line 5: more cells"),
        ("a.csv", CSV.encode() + b'c,"Open,3\nd,e,4\n', "line 5: not valid CSV"),
        ("a.csv", CSV.encode("cp1252"), "line 4: the text is not UTF-8"),
        ("a.csv", b"problem;answer\nHalf of 3?;1,5\n", "line 2: the answer 1,5 may be one number or two"),
        ("a.parquet", b"PAR1", "as Parquet"),
    ],
)
def test_a_fault_names_its_place_and_cause(name, data, cause, tmp_path):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(SurefootError, match=cause) as raised:
        read(tmp_path / name)
    assert name in str(raised.value)


def test_the_papers_sets_come_with_its_numbers_of_samples(tmp_path):
    for name in ("AIME_2024", "aime25", "amc23", "MATH-500"):
        problems(tmp_path, count=3, name=name)
    (tmp_path / "olympiadbench").mkdir()
    problems(tmp_path / "olympiadbench", count=3, name="test")
    chosen = benchmarks.load(["table1", "aime24"], tmp_path, 2, None, print)
    assert [(each.name, each.samples, len(each.problems), each.size) for each in chosen] == [
        (name, samples, 2, 3)
        for name, samples in [("aime24", 16), ("aime25", 16), ("amc23", 4), ("math500", 1), ("olympiadbench", 1)]
    ]
    with pytest.raises(SurefootError, match=r"no gsm8k\.jsonl"):
        benchmarks.load(["gsm8k"], tmp_path, None, None, print)


async def test_a_named_set_is_fetched_from_a_hub_and_a_refusal_says_what_to_do(tmp_path):
    rows = [{"question": "How many pencils?", "answer": "4 * 6 - 5 = 19\n#### 19"}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "set.parquet")

    async def serve(request):
        if request.path != "/datasets/openai/gsm8k/resolve/refs/convert/parquet/main/test/0000.parquet":
            raise web.HTTPForbidden
        return web.Response(
            body=(tmp_path / "set.parquet").read_bytes(), headers={"ETag": '"1"', "X-Repo-Commit": "a" * 40}
        )

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", serve)
    async with TestServer(app) as hub, Scripted("vllm", Toy()) as server:
        variables = {"HF_ENDPOINT": str(hub.make_url("")), "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "0"}
        command = ("eval", "--engine", server.url, "--out", tmp_path / "out", "--json", "--benchmark")
        code, out, _ = await surefoot(*command, "gsm8k", **variables)
        assert code == 0 and json.loads(out)["benchmarks"]["gsm8k"]["default"]["accuracy"] == 1
        code, _, err = await surefoot(*command, "amc23", **variables)
        assert code == 1 and "Give --data a folder that holds amc23.jsonl" in err
