import csv
import io

import pytest
from bench import rows_of, run, write_corpus, write_rows
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import cohen_kappa_score

from surefoot.learn.labels.agreement import UNITS, Agreement

TABLE_4 = {"corrective": (47, 1, 1, 5), "confirmatory": (1, 369, 17, 41), "rethink": (0, 4, 471, 43)}


def test_the_papers_table_4(tmp_path):
    names = [*TABLE_4, "unable"]
    pairs = [(a, b) for a, row in TABLE_4.items() for b, count in zip(names, row, strict=True) for _ in range(count)]
    human = write_rows(tmp_path / "a.jsonl", [{"id": n, "label": a} for n, (a, _) in enumerate(pairs)])
    lines = [f"{n}.0; {b.upper()} " for n, (_, b) in reversed(list(enumerate(pairs)))]
    (tmp_path / "b.csv").write_text("\ufeffMy labels\r\nID;Label\r\n" + "\r\n".join([*lines, ";", "1000;x", "1001;"]))
    found = run("agree", human, tmp_path / "b.csv", "--json").json
    assert (found["n"], found["agreement"], round(found["kappa"], 2), found["only_second"]) == (1000, 0.887, 0.81, 1)
    assert found["confusion"]["confirmatory"]["rethink"] == 17 and found["first"]["rethink"] == 518
    shown = run("agree", human, tmp_path / "b.csv")
    assert "88.7%, κ 0.81" in shown.out and "374 (37.4%)" in shown.out and "1 rows have no label" in shown.err


def test_labels_that_are_spelled_differently_get_no_kappa(tmp_path):
    words, digits = (
        write_rows(tmp_path / f"{labels[0]}.jsonl", [{"id": n, "label": each} for n, each in enumerate(labels)])
        for labels in (("yes", "no"), (1, 0))
    )
    ran = run("agree", words, digits, "--json")
    assert (ran.code, ran.out) == (1, "") and "no label in common" in ran.err


def test_a_skipped_row_takes_no_label_from_another_column(tmp_path):
    (tmp_path / "a.csv").write_text("id,outcome,label\n1,x,y\n2,y,\n3,y,#N/A\n")
    other = write_rows(tmp_path / "b.jsonl", [{"id": n, "label": "y"} for n in (1, 2, 3)])
    assert run("agree", tmp_path / "a.csv", other, "--json").json["n"] == 1


@settings(max_examples=50)
@given(st.lists(st.tuples(*[st.sampled_from("abc")] * 2), min_size=1, max_size=30))
def test_kappa_is_scikit_learns(pairs):
    first, second = zip(*pairs, strict=True)
    kappa = Agreement.of(dict(enumerate(first)), dict(enumerate(second))).kappa
    assert kappa == (None if len({*first, *second}) == 1 else pytest.approx(cohen_kappa_score(first, second)))


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([{"id": 1, "label": "a"}, {"id": "1", "label": "b"}], "line 2: the id '1' has another label"),
        ([{"id": 1, "label": "a"}, {"label": "b"}], "line 2: there is no 'id'"),
        ([{"id": 1, "lable": "a"}], "line 1: there is no 'label'"),
        ([{"id": 1, "label": ["a"]}], "line 1: an id or a label must be"),
        ([{"id": 2, "label": "a"}], "no labelled id in common"),
        ([], "holds no labels"),
    ],
)
def test_bad_files(rows, cause, tmp_path):
    ran = run(
        "agree", write_rows(tmp_path / "a.jsonl", [{"id": 1, "label": 0}]), write_rows(tmp_path / "b.jsonl", rows)
    )
    assert ran.code == 1 and cause in ran.err


@pytest.mark.parametrize("unit", UNITS)
def test_a_blind_sample_comes_back_from_a_spreadsheet(unit, tmp_path):
    def truth(text):
        kind = "corrective" if "can't" in text else "confirmatory" if "Let me" in text else None
        outcome = {"corrective": "Necessary", "confirmatory": "unnecessary"}.get(kind)
        return {"outcome": outcome, "kind": kind}.get(unit, "yes" if kind else "no")

    sheet = tmp_path / "sheet.csv"
    assert run("agree", write_corpus(tmp_path, 30), "--export", sheet, "--size", 20, "--unit", unit).code == 0
    assert "is there already" in run("agree", tmp_path, "--export", sheet).err
    rows = list(csv.DictReader(io.StringIO(sheet.read_text("utf-8-sig"))))
    assert len(rows) == 20 and not any(row["label"] or "toy" in str(row) for row in rows)

    def save(labels):
        with sheet.open("w", encoding="utf-16", newline="") as file:
            writer = csv.DictWriter(file, rows[0], delimiter="\t")
            writer.writeheader()
            writer.writerows(row | {"label": label} for row, label in zip(rows, labels, strict=True))

    save([truth(row["text"]) for row in rows[:-1]] + [""])
    found = run("agree", sheet, tmp_path, "--json").json
    assert (found["n"], found["agreement"]) == (19, 1)
    save(["neccesary"] * 20)
    assert "sheet.csv, line 2: the label must be one of" in run("agree", sheet, tmp_path).err


def test_a_sheet_runs_no_formula(tmp_path):
    write_rows(tmp_path / "traces.jsonl", [{"id": "t", "thinking": "=cmd(). Let me check. @x"}])
    check = {"onsets": [[8, 21]], "end": 24, "outcome": "necessary"}
    write_rows(tmp_path / "labels.jsonl", [{"id": "t", "rechecks": [check]}])
    run("agree", tmp_path, "--export", tmp_path / "s.csv")
    assert ",'=cmd(). ," in (tmp_path / "s.csv").read_text("utf-8")


def test_two_labellers_of_the_same_traces(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        write_corpus(tmp_path / name, 9)
    labels = rows_of(tmp_path / "b" / "labels.jsonl")
    labels[0]["rechecks"][-1]["outcome"] = "unnecessary"
    del labels[1]["rechecks"][-1]
    write_rows(tmp_path / "b" / "labels.jsonl", labels)
    outcomes, onsets = (
        run("agree", tmp_path / "a", tmp_path / "b", "--unit", u, "--json").json for u in ("outcome", "onset")
    )
    assert outcomes["confusion"]["necessary"] == {"necessary": 2, "unnecessary": 1} and outcomes["only_first"] == 1
    assert onsets["confusion"]["yes"]["no"] == 1 and onsets["confusion"]["no"]["yes"] == 0
