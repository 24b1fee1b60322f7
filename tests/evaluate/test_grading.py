import json
import time

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from processes import surefoot

from surefoot.grading.grader import Grader
from surefoot.text.boxes import last_box
from surefoot.text.splitter import answer_of

HANGS = "9^{9^{9^{9}}} - 1"
CASES = [
    (r"\boxed{\frac{3}{8}}", "0.375", "correct"),
    (r"\boxed{56} and so \boxed{56}", "56", "correct"),
    (r"\boxed{56} and so \boxed{56}", "5656", "wrong"),
    (r"\boxed{12}, no, \boxed{15}", "15", "correct"),
    (r"\boxed{12}, no, \boxed{15}", "12", "wrong"),
    (r"\boxed{4}", "004", "correct"),
    (r"\boxed{004}", "4", "correct"),
    (r"\boxed{007} \boxed{007}", "7", "correct"),
    (r"\boxed{25.}", "25", "correct"),
    (r"\boxed{70\,000}", "70000", "correct"),
    (r"\boxed{0.0000672}", ".0000672", "correct"),
    (r"\boxed{6.72 \times 10^{-5}}", ".0000672", "correct"),
    (r"\boxed{0.0000673}", ".0000672", "wrong"),
    (r"\boxed{52_{8}}", "52_8", "correct"),
    (r"\boxed{52_9}", "52_8", "wrong"),
    (r"\boxed{3}", r"\frac{{{ ?? \foo", "grader_error"),
    (r"\boxed{27}", "27.0", "correct"),
    (r"\boxed{58500}", "58,500", "correct"),
    (r"\boxed{10080}", r"10,\!080", "correct"),
    (r"\boxed{84, 69}", "69,84", "correct"),
    (r"\boxed{69}", "69,84", "wrong"),
    (r"\boxed{6984}", "69,84", "wrong"),
    (r"\boxed{-2, 1}", "1,-2", "correct"),
    (r"\boxed{18.9}", r"\$18.90", "correct"),
    (r"\boxed{90}", r"90^\circ", "correct"),
    (r"\boxed{864}", r"864 \mbox{ inches}^2", "correct"),
    (r"\boxed{Evelyn}", r"\text{Evelyn}", "correct"),
    (r"\boxed{C}", r"\text{(C)}", "correct"),
    (r"\boxed{(3, \pi/2)}", r"\left( 3, \frac{\pi}{2} \right)", "correct"),
    (r"\boxed{(\pi/2, 3)}", r"\left( 3, \frac{\pi}{2} \right)", "wrong"),
    (r"\boxed{\{2, 1\}}", r"\{1,2\}", "correct"),
    (r"\boxed{7}. I put it in \boxed{}.", "7", "correct"),
    (r"\boxed{12}, no, \boxed{1", "12", "no_answer"),
    ("So the answer is 42.", "42", "correct"),
    ("I can't tell.", "42", "no_answer"),
    ("", "42", "no_answer"),
    (r"<think>It is \boxed{42}", "42", "no_answer"),
    (r"<think>It is \boxed{42}</think>", "42", "no_answer"),
    (r"<think>It is \boxed{42}</think>\boxed{41}", "42", "wrong"),
    (r"It is \boxed{41}</think>\boxed{42}", "42", "correct"),
    (r"<think>a</think>The <think> tag aside, \boxed{42}", "42", "correct"),
    (r"<think>\boxed{41}</think>\boxed{42}, and </think> ends a thought.", "42", "correct"),
    (r"\boxed{41}</think>\boxed{42}, and </think> ends a thought.", "42", "correct"),
    (r"[THINK]It is \boxed{42}", "42", "no_answer"),
    (r"[THINK]\boxed{42}[/THINK]\boxed{41}", "42", "wrong"),
    (r"\boxed{41}[/THINK]It is 42.", "42", "correct"),
    ("<|channel>thought\nIt is \\boxed{42}", "42", "no_answer"),
    ("<|channel>thought\n\\boxed{41}<channel|>It is 42.", "42", "correct"),
    (r"\boxed{42}<|end|>", "42", "correct"),
    (r"<|channel|>analysis<|message|>\boxed{42}", "42", "no_answer"),
    (r"<|channel|>analysis<|message|>\boxed{1}<|end|><|start|>assistant<|channel|>final<|message|>42", "42", "correct"),
]


@pytest.fixture(scope="module")
def grader():
    with Grader(seconds=60) as opened:
        yield opened


@pytest.mark.parametrize(("response", "reference", "verdict"), CASES)
def test_verdicts(grader, response, reference, verdict):
    assert grader.grade(answer_of(response), reference).result().verdict == verdict


def test_an_answer_that_was_cut_short_counts_only_with_a_box(grader):
    assert grader.grade("First, 42 apples", "42", complete=False).result().verdict == "no_answer"
    assert grader.grade(r"\boxed{42} Now to", "42", complete=False).result().verdict == "correct"


def test_an_answer_that_hangs_is_an_error_of_its_own_and_leaves_no_process():
    before = set(psutil.Process().children())
    with Grader(seconds=3) as grader:
        hung, fine = grader.grade(rf"\boxed{{{HANGS}}}", "7"), grader.grade(r"\boxed{14/2}", "7")
        assert (hung.result().verdict, fine.result().verdict) == ("grader_error", "correct")
        grader.grade(rf"\boxed{{{HANGS}}}", "7")
        time.sleep(0.1)
    assert set(psutil.Process().children()) <= before


@given(
    st.text("\\{}boxed 1$", max_size=30),
    st.recursive(st.sampled_from(["1", r"\{", "x"]), lambda s: s.map("{{{}}}2".format)),
)
def test_the_last_box_is_found_whatever_came_before(noise, content):
    assert last_box(f"{noise} \\boxed{{{content}}}.") == content


async def test_the_command_gives_the_same_verdicts_in_order_with_any_number_of_workers():
    rows = [json.dumps({"ID": n, "Response": case[0], "answer": case[1]}) for n, case in enumerate(CASES)]
    for workers in (1, 3):
        code, out, err = await surefoot("grade", "-", "--json", "--workers", workers, stdin="\r\n".join(rows))
        assert code == 0 and not err
        assert list(map(json.loads, out.splitlines())) == [{"id": n, "verdict": c[2]} for n, c in enumerate(CASES)]


@pytest.mark.parametrize(
    ("others", "flags", "verdict"),
    [
        ([r"So.</think>\boxed{7}"] * 2, (), "no_answer"),
        ([r"So.</think>\boxed{7}"] * 2, ("--no-opened",), "correct"),
        ([r"<think>So.</think>\boxed{7}"] * 2, (), "correct"),
        ([r"So.</think>\boxed{7}"] + [r"\boxed{7}"] * 20, (), "correct"),
    ],
)
async def test_the_other_responses_tell_whether_one_with_no_tags_is_an_open_thought(others, flags, verdict):
    rows = [{"response": response, "answer": 7} for response in (r"Maybe \boxed{7}. Wait", *others)]
    _, out, _ = await surefoot("grade", "-", "--json", "--workers", 1, *flags, stdin=json.dumps(rows))
    assert [json.loads(line)["verdict"] for line in out.splitlines()] == [verdict] + ["correct"] * len(others)


async def test_a_thought_that_the_template_opened_must_close_too():
    rows = [{"response": r"Maybe \boxed{7}. Wait", "answer": 7} | more for more in ({}, {"finish_reason": "length"})]
    for flags, verdicts in {(): ["correct", "no_answer"], ("--opened",): ["no_answer", "no_answer"]}.items():
        _, out, _ = await surefoot("grade", "-", "--json", *flags, stdin=json.dumps(rows))
        assert [json.loads(line)["verdict"] for line in out.splitlines()] == verdicts


async def test_the_command_reads_past_a_broken_row(tmp_path):
    (tmp_path / "a.csv").write_text("id;response;answer\n\x1b[2Ja;\\boxed{1};1\nb;\\boxed{1};\nc;;2\n")
    code, out, err = await surefoot("grade", tmp_path / "a.csv")
    assert code == 1 and "a.csv, line 3: there is no 'answer'" in err
    assert "\x1b" not in out and "50.0% of 2 right: 1 correct, 0 wrong, 1 no answer" in out
