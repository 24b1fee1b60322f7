"""Mathematics stays mathematics, though other tasks are inferred from a file."""

import json

import pytest
from bench import run, write_rows

from surefoot.records.problems import read_problems


def verdicts(*rows):
    ran = run("grade", "-", "--json", "--workers", 1, stdin="".join(json.dumps(row) + "\n" for row in rows))
    assert ran.code == 0, ran.err
    return [json.loads(line)["verdict"] for line in ran.out.splitlines()]


@pytest.mark.parametrize(
    "cases",
    [
        [
            ("B", r"\boxed{B - A}", "wrong"),
            ("rs", r"\boxed{sr}", "correct"),
            ("5", r"[Reasoning] Add them. \boxed{5}", "correct"),
            ("7", r"\boxed{7} in <answer> </answer> tags", "correct"),
            ("1", r"\boxed{1}", "correct"),
        ],
        [
            *((word, rf"\boxed{{{word}}}", "correct") for word in ("yes", "even", "none", "odd")),
            (r"\frac{1}{2}", r"\boxed{0.5}", "correct"),
            ("1000", r"\boxed{1,000}", "correct"),
            ("1000", r"\boxed{100}", "wrong"),
        ],
    ],
    ids=["mostly values", "mostly words"],
)
def test_values_are_compared_as_values(cases):
    assert verdicts(*({"answer": a, "response": r} for a, r, _ in cases)) == [want for *_, want in cases]


@pytest.mark.parametrize(("answers", "task"), [(("5", "1"), "math"), (("A", "b"), "choice"), (("2", "0"), "choice")])
def test_columns_called_a_and_b_are_options_only_if_the_answers_name_them(answers, task, tmp_path):
    rows = [
        {"problem": "?", "a": a, "b": a + 1 + a // 2 * 4, "answer": each}
        for a, each in zip((2, 0), answers, strict=True)
    ]
    assert {each.task for each in read_problems(write_rows(tmp_path / "p.jsonl", rows), "p")} == {task}


def test_a_choice_keeps_its_answer_where_none_is_needed(tmp_path):
    rows = [{"question": "?", "choices": ["x", "y"], "answer": each} for each in ("B", "")]
    found = read_problems(write_rows(tmp_path / "p.jsonl", rows), "p", need_answer=False)
    assert [each.answer for each in found] == ["B", ""]
