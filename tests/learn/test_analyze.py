import csv
import io

import pytest
from bench import run, write_rows

HOSTILE = '=<img src=x onerror="document.title=1">'
STEPS = ["one two", "check three", "four five", "rethink six", "oops seven"]


def write(folder, **changes):
    """Of two problems for each model. The weak one's check finds a mistake."""
    thinking = "\n\n".join(STEPS)
    check, rethink, oops = ([thinking.index(step), thinking.index(step) + len(step)] for step in STEPS[1:2] + STEPS[3:])
    traces, labels = [], []
    for model, outcome in (("strong", "unnecessary"), (HOSTILE, "necessary")):
        for problem, dataset in (("p", "easy"), ("q", "hard")):
            name = f"{model}{problem}"
            traces.append({"id": name, "problem_id": problem, "model": model, "dataset": dataset, "thinking": thinking})
            rechecks = [{"onsets": [check], "end": rethink[0], "outcome": outcome}]
            marks = {"rethinks": [rethink], "corrections": [oops] * (problem == "q")}
            labels.append({"id": name, "rechecks": rechecks, **marks, **changes})
    traces.append({"id": "chosen", "thinking": thinking})
    labels.append({"id": "chosen", "rechecks": rechecks, "selection": "admits-mistake"})
    write_rows(folder / "traces.jsonl", traces)
    write_rows(folder / "labels.jsonl", labels)
    return folder


def values(group, *names):
    return [group[name]["value"] for name in names]


def test_shares_by_model_and_data_set(tmp_path):
    found = run("analyze", write(tmp_path), "--json").json
    overall, strong = found["overall"], next(each for each in found["models"] if each["model"] == "strong")
    assert (overall["traces"], overall["problems"], len(found["pairs"])) == (4, 2, 4)
    assert values(overall, "reflective", "rethink", "corrective", "confirmatory", "unclassified") == [
        0.5,
        0.4,
        0.4,
        0.2,
        0,
    ]
    assert values(strong, "only_confirm", "confirmatory_tokens") == [1, 0.4]
    assert overall["reflective"]["interval"] == pytest.approx([0.4, 0.6])
    assert found["pairs"][0]["reflective"]["interval"] is None and "chosen for their content: 1" in str(found["notes"])


def test_a_judges_steps_are_taken_as_they_are_and_what_was_not_labelled_is_not_zero(tmp_path):
    judged = run("analyze", write(tmp_path, steps=[[0, 7, "unclassified"], [9, 20, "unparsed"]]), "--json").json
    assert values(judged["overall"], "reflective", "unclassified") == [0.25, 1]
    unjudged = run("analyze", write(tmp_path, rethinks=None), "--json", "--html", tmp_path / "a.html").json
    assert values(unjudged["overall"], "reflective", "rethink", "only_confirm") == [None, None, 0.5]


def test_no_trace_counts_twice(tmp_path):
    assert "both label the trace" in run("analyze", write(tmp_path), tmp_path).err


def test_names_stay_text(tmp_path):
    rows = list(csv.DictReader(io.StringIO(run("analyze", write(tmp_path), "--format", "csv").out)))
    assert len(rows) == 9 and "'" + HOSTILE in {row["model"] for row in rows}
    assert "=\\<img" in run("analyze", tmp_path, "--format", "markdown").out
    assert "50% (40 to 60)" in run("analyze", tmp_path).out


def test_the_figures_in_a_browser(browser, tmp_path):
    run("analyze", write(tmp_path), "--html", tmp_path / "a.html", "--feature", "strong")
    browser.get((tmp_path / "a.html").as_uri())
    labels = [each.get_attribute("aria-label") for each in browser.find_elements("css selector", "svg")]
    assert sorted(label[:8] for label in labels) == ["Figure 2"] * 2 + ["Figure 3"] + ["Figure 8"] * 2
    bars = browser.find_elements("css selector", '[aria-label="Figure 3: strong"] [id^=bar] path')
    bars = [bar for bar in bars if bar.rect["width"] > 1]
    assert [round(6 * bar.rect["width"] / (2 * bars[0].rect["width"])) for bar in bars] == [3, 3, 2, 2, 2]
    assert len({bar.value_of_css_property("fill") for bar in bars}) == 3
    assert browser.title == "surefoot analysis" and not browser.find_elements("css selector", "img")
