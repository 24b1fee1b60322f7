"""The statistics, the tables, and the page in a real browser."""

import asyncio
import csv
import io
import json
import os
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from parts import RECHECK
from processes import surefoot
from scripted import Scripted
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select
from toy import CHECKING, Toy, first, problems, run, stored

from surefoot.report import plots, statistics, traces
from surefoot.report.page import as_html
from surefoot.report.scores import Score, score
from surefoot.report.summary import Summary

BLANK = Score(**dict.fromkeys(Score._fields, 0))
HOSTILE = "</script><img src=x onerror=\"document.title='hacked'\"><!-- 😀 {{ 7 * 7 }}"


def pair(problem, tokens, right=(True, True), benchmark="set"):
    return tuple(
        BLANK._replace(benchmark=benchmark, id=problem, tokens=count, verdict="correct" if good else "wrong")
        for count, good in zip(tokens, right, strict=True)
    )


def test_the_change_is_of_summed_tokens_and_flips_are_counted_each_way():
    pairs = [pair(1, (100, 10), (True, False)), pair(2, (900, 990), (False, True)), pair(3, (1000, 500), (False, True))]
    found = statistics.compare(pairs)
    assert (found.tokens_change, found.gained, found.lost) == (-0.25, 2, 1)
    assert found.accuracy_change == pytest.approx(1 / 3) and statistics.compare(pairs[:1]).tokens_interval is None


def test_tokens_have_no_interval_on_too_few_problems():
    pairs = [pair(n, (1000, 500 + 50 * n)) for n in range(10)]
    assert statistics.compare(pairs).tokens_interval and statistics.compare(pairs[:9] * 16).tokens_interval is None


def test_samples_of_one_problem_do_not_narrow_the_interval():
    pairs = [pair(n, (1000, 500 + 50 * n), (True, n % 3 > 0)) for n in range(12)]
    once, often = statistics.compare(pairs), statistics.compare(pairs * 16)
    assert often.tokens_interval == pytest.approx(once.tokens_interval)
    assert often.accuracy_interval == pytest.approx(once.accuracy_interval, abs=0.02)


def test_a_run_with_no_flips_does_not_claim_that_accuracy_is_unchanged():
    low, high = statistics.compare([pair(n, (9, 5)) for n in range(24)] * 16).accuracy_interval
    assert low == pytest.approx(-high) and (1 + low) ** 24 == pytest.approx(0.025, abs=0.001)


@settings(max_examples=30)
@given(
    st.lists(st.tuples(st.integers(0, 5), st.integers(1, 999), st.booleans(), st.booleans()), min_size=2), st.randoms()
)
def test_the_order_in_which_rollouts_finished_changes_nothing(rows, random):
    pairs = [pair(problem, (500, tokens), right, problem % 2) for problem, tokens, *right in rows]
    found = statistics.compare(pairs)
    assert found == statistics.compare(random.sample(pairs, len(pairs)))
    if found.accuracy_interval:
        assert -1 <= found.accuracy_interval[0] <= found.accuracy_change <= found.accuracy_interval[1] <= 1


@pytest.mark.parametrize(("gap", "looped"), [(1, True), (2, True), (3, False)])
async def test_loops_and_rechecks_after_a_signal(gap, looped, tmp_path):
    again = " So 24 - 5 = 19.\n\n" * gap + RECHECK
    toy = Toy(RECHECK + again * 2 + " Yes.")

    def stubborn(prompt):
        return again + " Yes.\n</think>\n\n19" if 0 < prompt.count("next step.") < 3 else toy(prompt)

    async with Scripted("vllm", stubborn) as server:
        got = await first(server, tmp_path, "full-suppress:cooldown=0")
    base, steered = (score(got[name], 0) for name in ("base", "full-suppress:cooldown=0"))
    assert (base.rechecks, base.looped, base.signals) == (3, looped, 0)
    assert (steered.rechecks, steered.looped, steered.signals, steered.relapses) == (3, looped, 3, 2 * looped)


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    file = problems(folder, f"An easy one? {HOSTILE}", "What is tricky?", "What is next?", name="=cmd|<b>")

    async def make():
        async with Scripted("vllm", Toy(f"{CHECKING}\n\n{HOSTILE}"), models=("<i>toy\x1b[2J",)) as server:
            await run(server, file, "default,full-suppress,deer,paper,paper:tau=0.5,paper:tau=0.9")

    asyncio.run(make())
    return folder / "out"


async def test_every_form_has_the_same_figures_and_names_stay_text(out):
    assert (await surefoot("report", out))[0] == 0
    printed = {form: (await surefoot("report", out, "--format", form))[1] for form in ("text", "markdown", "csv")}
    default = json.loads((await surefoot("report", out, "--json"))[1])["methods"]["default"]
    rollouts = [each for key, each in stored(out).items() if key[2] == "default"]
    assert default["tokens"] == np.mean([each.tokens.total for each in rollouts]) and default["accuracy"] == 2 / 3
    change = f"−{-default['against_base']['tokens_change']:.1%}"
    for form in ("text", "markdown"):
        row = next(line for line in printed[form].splitlines() if line.strip("| ").startswith("default"))
        assert "66.7%" in row and "0/1" in row and change in row and "\x1b" not in printed[form]
    assert "\\<i\\>toy" in printed["markdown"] and "cmd\\|" in printed["markdown"]
    row = next(row for row in csv.DictReader(io.StringIO(printed["csv"])) if row["method"] == "default")
    assert (row["benchmark"], float(row["tokens"]), row["lost"]) == ("'=cmd|<b>", pytest.approx(default["tokens"]), "1")
    assert (out / "report.csv").read_text() == printed["csv"]
    assert (out / "report.md").read_text("utf-8") == printed["markdown"]
    assert (out / "rollouts.csv").read_text().count("\n") == 1 + 21


@pytest.mark.parametrize("form", ["markdown", "text"])
async def test_what_is_piped_is_utf_8_whatever_the_code_page(out, form):
    assert "−" in (await surefoot("report", out, "--format", form, PYTHONIOENCODING="cp1252"))[1]


async def test_a_folder_with_no_run_is_refused(tmp_path):
    code, _, err = await surefoot("report", tmp_path)
    assert code == 1 and "holds no run" in err


def test_spans_spell_each_rollout_and_flips_come_first_in_a_full_page(out, monkeypatch):
    summary, rollouts = Summary.of(out), stored(out)
    for sample in map(json.loads, traces.samples(summary)[0]):
        for name, shown in sample["rollouts"].items():
            rollout = rollouts[sample["id"], 0, name]
            assert "".join(text for _, text in shown["spans"] if isinstance(text, str)) == rollout.text
            assert sum(kind == "mark" for kind, _ in shown["spans"]) == len(rollout.marks)
    monkeypatch.setattr(traces, "MAX_BYTES", 1)
    assert [json.loads(each)["id"] for each in traces.samples(summary)[0]] == ["p1"]
    assert "1 of the 3 samples fit" in as_html(summary)


@pytest.fixture
def page(browser, out, tmp_path):
    (tmp_path / "alone.html").write_text(as_html(Summary.of(out)), "utf-8")
    browser.get((tmp_path / "alone.html").as_uri())
    yield browser
    assert browser.get_log("browser") == []


def texts(page, selector):
    return [each.get_attribute("textContent") for each in page.find_elements(By.CSS_SELECTOR, selector)]


def choose(page, **values):
    for name, value in values.items():
        Select(page.find_element(By.ID, name)).select_by_value(value)


def test_the_page_stands_alone_and_model_text_stays_text(page, out):
    assert "".join(texts(page, "#left .words")) == stored(out)["p0", 0, "base"].text
    assert HOSTILE in texts(page, "#problem")[0] and "hacked" not in page.title and not texts(page, "img, i, b")
    assert page.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert page.find_element(By.ID, "sides").value_of_css_property("display") == "grid"


def test_the_plot_puts_each_method_in_its_place_with_a_look_and_a_label_of_its_own(page):
    plot = page.find_element(By.CSS_SELECTOR, 'svg[aria-label="Accuracy against tokens"]')
    points = {
        each.get_attribute("textContent").strip().split(": ")[0]: each.find_element(By.TAG_NAME, "use")
        for each in plot.find_elements(By.CSS_SELECTOR, "[id^=point-]")
    }
    base, default = points["base"].rect, points["default"].rect
    assert len(points) == 7 and default["x"] < base["x"] and default["y"] > base["y"]
    assert len({each.value_of_css_property("stroke") for each in points.values()}) == 7
    assert texts(plot, "[id^=legend] text") == list(points) and len(texts(page, "svg")) == 3


@pytest.mark.filterwarnings("error:Glyph")
def test_a_plot_takes_any_name_as_text_and_is_the_same_each_time(out):
    summary, names = Summary.of(out), ["_own:Policy", "$\\nosuch{$ 思", HOSTILE, "a\x1bb"]
    summary.methods.update(dict.fromkeys(names, summary.methods["default"]))
    svg = plots.trade_off(summary)
    shown = [each.text for each in ElementTree.fromstring(svg).findall(".//{*}text")]
    assert shown[-4:] == [*names[:3], "a b"] and svg == plots.trade_off(summary)


async def test_without_matplotlib_there_are_still_the_tables(out, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['matplotlib'] = None")
    bare = {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    assert "| default |" in (await surefoot("report", out, "--format", "markdown", **bare))[1]
    for flags, status in (((), 0), (("--format", "html"), 1)):
        code, _, err = await surefoot("report", out, *flags, **bare)
        assert code == status and "needs the 'eval' extra" in err


def test_the_viewer_filters_flips_and_explains_a_decision(page, out):
    choose(page, filter="flipped")
    assert texts(page, "#count") == ["1 of 3"] and texts(page, "#sample option")[0].endswith("p1 (lost)")
    assert texts(page, "#sides h3") == ["base: correct (19)", "default: wrong (20)"]
    assert texts(page, "#right .onset") == [RECHECK] and "answer now" in texts(page, "#right .injected")[0]
    assert "".join(texts(page, "#left .shared")) == "".join(texts(page, "#right .shared")) != ""
    (mark,) = stored(out)["p1", 0, "default"].marks
    note = page.find_element(By.CSS_SELECTOR, "#right .mark")
    assert f"end · vote {mark.vote:.2f}" in note.text and mark.neighbours[0][0] not in note.text
    note.find_element(By.TAG_NAME, "summary").click()
    assert mark.neighbours[0][0] in note.text and mark.reason in note.text
    choose(page, method="deer")
    assert "confidence 0.999" in texts(page, "#right .probe")[0]
    choose(page, filter="gained")
    assert texts(page, "#problem") == ["No sample matches."] and not texts(page, ".trace")
    choose(page, filter="all")
    page.find_element(By.ID, "next").click()
    assert texts(page, "#problem")[0].startswith("What is tricky?")
