"""What each method of `eval` does to a scripted model, and what a run prints and stores."""

import csv
import io
import re
from types import SimpleNamespace as Space

import pytest
from outside import LEDGER, METHODS, beside, cli, golden, json_in, lacks, rows_in, written
from scripted import Scripted
from toy import CHECKING, Toy

PROBLEMS = {
    "easy": "How many pencils are left?",
    "tricky": "How many tricky pencils are left?",
    "unsure": "How many faint pencils are left?",
    "long": "How many tricky pencils are left in the drawer?",
}
AGAIN = "\n\nLet me verify that again. 24 - 5 = 19. It holds. Yes. Good. So the answer is 19.\n\nWait, 19 + 5 = 24. "
OTHERS = (
    *("nowait", "random", "careful", "balanced", "eager", "default:probes=0", "default:max_loss=0.05"),
    *("paper:tau=0.9:cooldown=0", "full-suppress:signal=onward", "deer:threshold=0.9:share=0.6"),
    *("dynasor:window=3:every=64", "budget:tokens=50", "deer-late", "skip-sure"),
)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, short, long = tmp_path_factory.mktemp("eval"), Toy(), Toy(CHECKING + AGAIN * 4)
    file = written(folder / "toy.jsonl", ({"id": key, "problem": each, "answer": 19} for key, each in PROBLEMS.items()))
    with beside(Scripted("vllm", lambda prompt: (long if "drawer" in prompt else short)(prompt))) as server:
        server.logprob = lambda prompt, token: -0.5 if "faint" in prompt else -0.001
        words = ("eval", "--benchmark", file, "--engine", server.url, "--out", folder / "out", "--max-tokens", 640)
        printed = cli(*words, "--method", ",".join(METHODS + OTHERS), "--experiment", "tau,signals", "--json").json
    return Space(out=folder / "out", printed=printed, rollouts=rows_in(folder / "out" / "rollouts.jsonl"))


@pytest.fixture(scope="module")
def done(run):
    found = {
        f"{each['method']} {each['id']}": {
            "text": re.sub(r"Take \d{3}", "Take 000", each["text"]),  # the number tells only the order of the requests
            "marks": [[mark[name] for name in ("start", "end", "action", "outcome")] for mark in each["marks"]],
            "probes": [probe[0] for probe in each["probes"]],
            "injected": each["injected"],
        }
        for each in run.rollouts
        if each["method"] in METHODS
    }
    return found, golden("methods", dict(sorted(found.items())))


@pytest.mark.parametrize("method", METHODS)
def test_what_a_method_does(method, done):
    found, expected = done
    for problem in PROBLEMS:
        assert found[f"{method} {problem}"] == expected[f"{method} {problem}"], problem


def test_the_other_methods_parameters_and_experiments_run(run):
    described = run.printed["parameters"].values()
    assert {each["n"] for each in run.printed["methods"].values()} == {len(PROBLEMS)}
    assert {"nowait", "random", "careful", "balanced", "eager"} <= run.printed["methods"].keys()
    assert {each["tau"] for each in described if each["kind"] == "paper"} == {0.5, 0.6, 0.7, 0.8, 0.9, 0.95}
    assert {(each["signal"], each["cooldown"]) for each in described if each["kind"] == "full-suppress"} >= {
        ("strong", 0),
        ("strong", 3),
        ("weak", 0),
        ("weak", 3),
        ("onward", 3),
    }
    for given in ({"threshold": 0.9, "share": 0.6}, {"window": 3, "every": 64}, {"tokens": 50}, {"max_loss": 0.05}):
        assert any(given.items() <= each.items() for each in described), given


def test_the_keys_that_eval_and_report_print(run):
    assert cli("report", run.out, "--json").json == run.printed
    assert lacks(run.printed, "methods benchmarks settings parameters left_out missing notes") == []
    assert run.printed["version"] == 1
    names = """n problems right no_answer grader_errors accuracy capped looped relapsed tokens thinking_tokens
        injected_tokens probe_tokens discarded_tokens reread_tokens seconds rechecks interventions against_base"""
    paired = "n gained lost accuracy_change tokens_change accuracy_interval tokens_interval"
    for figures in (run.printed["methods"]["default"], run.printed["benchmarks"]["toy"]["default"]):
        assert lacks(figures, names) + lacks(figures["against_base"], paired) == []


def test_the_files_of_a_run(run):
    names = "run.json rollouts.jsonl problems.jsonl branches .surefoot-written.jsonl"
    reports = "report.html report.md report.csv rollouts.csv"
    assert lacks({path.name: path for path in run.out.iterdir()}, f"{names} {reports}") == []
    manifest = json_in(run.out / "run.json")
    assert (manifest["format"], manifest["version"]) == ("surefoot.run", 1)
    assert manifest["settings"]["model"] == "toy" and manifest["settings"]["max_tokens"] == 640
    assert manifest["methods"]["default"]["pool"] and manifest["methods"]["default"]["policy"]
    assert manifest["benchmarks"]["toy"]["digest"]
    fields = "benchmark id sample method text verdict given finish seconds warnings retries left_out marks probes"
    for rollout in run.rollouts:
        assert lacks(rollout, f"{fields} injected") + lacks(rollout["tokens"], LEDGER) == []


def test_the_forms_of_a_report(run):
    def table(form):
        return list(csv.DictReader(io.StringIO(cli("report", run.out, "--format", form).out)))

    assert lacks(table("csv")[0], "benchmark method n accuracy tokens problems right") == []
    assert lacks(table("rollouts")[0], "benchmark id sample method verdict tokens") == []
    assert len(table("rollouts")) == len(run.rollouts)
    assert "| deer |" in cli("report", run.out, "--format", "markdown").out
    assert PROBLEMS["easy"] in cli("report", run.out, "--format", "html").out
