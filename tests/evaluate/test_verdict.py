"""The verdict, and simulations of the intervals and the sample size that it rests on."""

import csv
import io
import json

import numpy as np
import pytest
from processes import surefoot
from selenium.webdriver.common.by import By

from surefoot.records import journal
from surefoot.records.runs import Benchmark, Folder, Manifest, Problem, Rollout, Tokens
from surefoot.report import intervals, tables
from surefoot.report.page import as_html
from surefoot.report.summary import Summary

SETTINGS = {"model": "toy\x1b[2J", "engine": "vLLM", "max_tokens": 2000, "temperature": 0.6, "fork": True}
SPENT = {"base": 1000, "cut": 600, "other": 900}


@pytest.fixture
def random(monkeypatch):
    monkeypatch.setattr(intervals, "DRAWS", 400)
    return np.random.default_rng(0)


@pytest.mark.parametrize("n", [10, 30, 50, 150])
@pytest.mark.parametrize(
    ("spread", "cut", "kept"), [(0.6, 0.15, (0.2, 0.9)), (1, 0.15, (0.1, 0.5)), (0.6, 1, (0.4, 1)), (1, 1, (0.05, 0.3))]
)
def test_token_intervals_cover_the_truth_either_way_round(random, n, spread, cut, kept):
    truth, covered = 1 - cut * (1 - np.mean(kept)), []
    for _ in range(400):
        before = random.lognormal(7, spread, n)
        after = before * np.where(random.random(n) < cut, random.uniform(*kept, n), 1)
        (low, high), (least, most) = intervals.of_change(after, before), intervals.of_change(before, after)
        covered.append((low <= truth - 1 <= high, least <= 1 / truth - 1 <= most))
    assert np.mean(covered, axis=0).min() >= 0.93


@pytest.mark.parametrize(("n", "samples"), [(10, 1), (50, 1), (300, 1), (30, 16)])
@pytest.mark.parametrize(("lost", "gained"), [(0.02, 0), (0.1, 0.05), (0.9, 0)])
def test_accuracy_intervals_cover_the_truth_when_a_problems_samples_flip_together(random, n, samples, lost, gained):
    covered = []
    for _ in range(200):
        counts, flips = (
            random.choice([1.0, samples], n),
            random.choice([-1, 1, 0], n, p=[lost, gained, 1 - lost - gained]),
        )
        low, high = intervals.of_mean(flips * counts, counts, -1)
        covered.append(low <= gained - lost <= high)
    assert np.mean(covered) >= 0.93


@pytest.mark.parametrize(("lost", "gained"), [(0, 0), (2, 2), (5, 0), (10, 6), (1, 0)])
def test_so_many_problems_do_settle_it_and_a_third_of_them_do_not(random, lost, gained):
    seen = np.repeat([-1.0, 1, 0], [lost, gained, 100 - lost - gained])

    def settles(n):
        ends = (intervals.of_mean(random.choice(seen, n), np.ones(n), -1) for _ in range(100))
        return np.mean([low >= -0.02 or high < 0 for low, high in ends])

    needed = intervals.problems_to_settle(seen, np.ones(100), 0.02)
    assert settles(needed) >= 0.75 > settles(needed // 3)


def stored(folder, *rows):
    """A row is a benchmark, a task, a problem's text, and each method's verdict or whether it agrees with base."""
    run, problems, rollouts = Folder(folder), [], []
    for number, (benchmark, task, text, results) in enumerate(rows):
        problems.append(Problem(benchmark, str(number), text, "", task))
        for method, result in results.items():
            graded, spent = isinstance(result, str), SPENT[method]
            own = {"verdict": result} if graded else {"verdict": "no_reference", "same_as_base": result}
            own |= dict.fromkeys(("sample", "seconds", "left_out", "retries"), 0) | {"given": "", "text": "So."}
            own |= {name: [] for name in ("warnings", "marks", "probes", "injected")}
            tokens = Tokens(9, spent, 0, 0, 0, 0, False, spent, spent)
            own |= {"benchmark": benchmark, "id": str(number), "method": method, "task": task}
            rollouts.append(Rollout(tokens=tokens, finish="stop", **own))
    methods, benchmarks = {name: {} for name in SPENT}, {row[0]: Benchmark("", 1) for row in rows}
    run.save(Manifest(surefoot="0", settings=SETTINGS, methods=methods, benchmarks=benchmarks))
    journal.append(run.problems_file, *problems)
    journal.append(run.rollouts_file, *rollouts)
    return Summary.of(folder)


def alike(n, cut="correct", base="correct", benchmark="set", task="math", **more):
    return [(benchmark, task, f"{benchmark} {task} {cut} {i}", {"base": base, "cut": cut, **more}) for i in range(n)]


@pytest.mark.parametrize(
    ("rows", "said"),
    [
        (alike(1), "too few to say what it would save on others. It lost 0 right answers"),
        (alike(1), "One problem can't rule out any loss."),
        (alike(24), "40.0% fewer tokens than base on 24 problems: expect a saving of"),
        (alike(24), "about 350 more problems would probably show a loss or rule out one of 1 point."),
        (alike(360), "can't rule out a loss of 1 point"),
        (alike(400), "rules out a loss of more than 0.9 points"),
        (alike(10, "wrong"), "less accurate than base, by up to 100 points"),
        (alike(10, base="wrong"), "more accurate than base"),
        (alike(400) + alike(10, task="code"), "On the task code alone, a loss of 30."),
        (alike(9, base="wrong") + alike(9, "wrong", task="code"), "less accurate on the task code."),
        (alike(3, True, None), "a loss of accuracy can't be ruled out"),
        (alike(3, True, None), "in 3 of 3 rollouts. There is no second base run"),
        (alike(3, None, None), "3 rollouts with no reference could not be compared"),
    ],
)
def test_the_verdict(tmp_path, rows, said):
    assert said in stored(tmp_path, *rows).verdicts["cut"]


def test_no_interval_is_of_no_width(tmp_path):
    pair = stored(tmp_path, *alike(10, "wrong")).methods["cut"].against_base
    assert pair.accuracy_interval == pytest.approx((-1, 1 - 2 * 0.025**0.1), abs=0.01)
    low, high = intervals.of_change(np.full(12, 900.0), np.full(12, 900.0))
    assert low < -0.1 and high > 0.1
    low, high = intervals.of_change(np.full(12, 90.0), np.full(12, 900.0))
    assert low < -0.9 < high


def test_a_problem_that_is_there_many_times_counts_once(tmp_path):
    rows = [(f"set{n % 2}", task, text + " " * n, each) for n in range(16) for _, task, text, each in alike(5)]
    summary = stored(tmp_path, *rows)
    pair = summary.methods["cut"].against_base
    assert summary.methods["cut"].problems == pair.problems == 5 and pair.tokens_interval is None
    assert pair.accuracy_interval == pytest.approx((-0.52, 0.52), abs=0.01)
    assert "the 80 count as 5 problems" in " ".join(summary.notes)


def test_a_benchmark_called_all_is_told_from_the_total(tmp_path):
    summary = stored(tmp_path, *alike(2, benchmark="all"), *alike(3, benchmark="all (benchmark)"))
    rows = [row for row in csv.DictReader(io.StringIO(tables.as_csv(summary))) if row["method"] == "cut"]
    expected = [("all (benchmark) (benchmark)", "2"), ("all (benchmark)", "3"), ("all", "5")]
    assert [(row["benchmark"], row["n"]) for row in rows] == expected
    assert [(row[0], row[2]) for row in tables.tables(summary)[0].rows[1::2]] == expected


@pytest.fixture
def mixed(tmp_path):
    chat = {"benchmark": "<b>\x1b[2J\x9b", "task": "text", "other": True}
    graded = alike(10, other="correct") + alike(2, "wrong", other="correct")
    return stored(tmp_path, *graded, *alike(6, True, True, **chat), *alike(2, False, True, **chat))


async def test_every_form_has_the_verdict_and_no_control_character(mixed):
    assert "same as base's in 6 of 8 rollouts, and two base runs agreed in 8 of 8." in mixed.verdicts["cut"]
    for form in ("text", "markdown", "csv", "html"):
        out = (await surefoot("report", mixed.folder.path, "--format", form))[1]
        assert mixed.verdicts["cut"] in " ".join(out.replace("&#39;", "'").split()) and not {"\x1b", "\x9b"} & set(out)
        assert form == "csv" or out.index("It used 40.0%") < out.index("Pass@1")


def test_rollouts_with_no_reference_count_in_tokens_and_agreement_alone(mixed):
    found = mixed.as_json()
    cut, text = found["methods"]["cut"], found["tasks"]["text"]["cut"]
    assert (cut["n"], cut["graded"], cut["accuracy"], cut["agreement"]) == (20, 12, 10 / 12, 0.75)
    assert (cut["against_base"]["accuracy_change"], cut["against_base"]["problems"]) == (-2 / 12, 20)
    assert cut["agreement_interval"] == pytest.approx((0.349, 0.968), abs=0.01)  # Clopper and Pearson's
    assert text["accuracy"] is text["against_base"]["accuracy_change"] is None
    assert text["against_base"]["tokens_change"] == -0.4
    rows = list(csv.DictReader(io.StringIO(tables.as_csv(mixed))))
    assert [(row["benchmark"], row["accuracy"]) for row in rows if row["task"] == "text"] == [("", "")] * 3


async def test_any_method_can_be_set_against_any_other(mixed):
    assert [(each["method"], each["against"], each["gained"]) for each in mixed.as_json()["pairs"]] == [
        ("other", "cut", 2)
    ]
    out = (await surefoot("report", mixed.folder.path, "--against", "other", "--format", "pairs"))[1]
    base, cut = csv.DictReader(io.StringIO(out))
    assert (base["method"], cut["against"], cut["lost"], cut["tokens_change"]) == ("base", "other", "2", "-0.33333")
    for flags, said in ((("--against", "deer"), "it has base, cut, other"), (("--margin", "nan"), "--margin must be")):
        code, _, err = await surefoot("report", mixed.folder.path, *flags)
        assert code == 1 and said in err


async def test_a_wider_margin_needs_fewer_problems(tmp_path):
    stored(tmp_path, *alike(24))
    found = json.loads((await surefoot("report", tmp_path, "--json", "--margin", "5"))[1])
    assert "about 50 more problems" in found["verdicts"]["cut"] and found["margin"] == 0.05


def test_a_page_of_a_run_with_no_reference_at_all(browser, tmp_path):
    summary = stored(tmp_path, *alike(2, True, True), *alike(1, False, True))
    (tmp_path / "page.html").write_text(as_html(summary), "utf-8")
    browser.get((tmp_path / "page.html").as_uri())
    assert browser.find_element(By.CSS_SELECTOR, "#verdict dd").text == summary.verdicts["cut"]
    assert "66.7% (" in browser.find_element(By.TAG_NAME, "body").text
    browser.find_element(By.CSS_SELECTOR, "option[value=changed]").click()
    assert browser.find_element(By.ID, "count").text == "1 of 3" and browser.get_log("browser") == []
