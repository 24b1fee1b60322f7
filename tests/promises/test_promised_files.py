"""What users stored opens whole, and work that 0.1.0 left unfinished goes on.

`fixtures/0.1.0` was written by that release, against the scripted engines. Its runs were finished for one problem, and
interrupted in the first thought of the other. Its corpus was interrupted between the two probes of its second trace.
"""

import hashlib
import json
import shutil
import zipfile

import pytest
from bench import adder
from outside import FIXTURES, HERE, beside, cli, has_upgrade_step, json_in, lacks, rows_in, written
from parts import QUESTION, THOUGHT
from scripted import Scripted
from toy import Toy

import surefoot

OLD = FIXTURES / "0.1.0"
TURN = "<|im_start|>assistant\n"


def header_of(path):
    if path.is_dir():
        return json_in(path / f"{path.suffix[1:]}.json")
    if path.suffix == ".jsonl":
        return rows_in(path)[0]
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read("header.json"))


@pytest.mark.parametrize(
    ("name", "form", "version"),
    [
        ("v1.pool", "surefoot-pool", 1),
        ("v2.pool", "surefoot-pool", 2),
        ("v1.detector", "surefoot-detector", 1),
        ("v2.detector", "surefoot-detector", 2),
        ("v1.record.jsonl", "surefoot.record", 1),
        ("v1.run", "surefoot.run", 1),
        ("v1.corpus", "surefoot.corpus", 1),
        ("v1.audit.jsonl", "surefoot.audit", 1),
        ("v1.doubts", "surefoot-doubts", 1),
    ],
)
def test_each_version_of_each_format_has_a_fixture(name, form, version):
    header = header_of(FIXTURES / name)
    assert (header["format"], header["version"]) == (form, version)


def test_no_fixture_was_written_again():
    """A fixture that newer code has rewritten shows nothing. Add another beside it."""
    lines = (HERE / "released" / "fixtures.sha256").read_text().splitlines()
    expected = {name: digest for digest, name in map(str.split, lines)}
    assert {name: hashlib.sha256((FIXTURES / name).read_bytes()).hexdigest() for name in expected} == expected


@pytest.mark.parametrize(
    ("name", "counts", "vote"),
    [("v1.pool", (100, 30, 50), 0.7), ("v2.pool", (100, 30, 50), 0.7), ("0.1.0/no-text.pool", (60, 18, 30), 0.7333)],
)
def test_a_pool_keeps_its_units_and_its_votes_when_it_is_saved_again(name, counts, vote, tmp_path):
    """The figures are those that 0.1.0 gives."""
    surefoot.Pool.load(FIXTURES / name).save(tmp_path / "again.pool")
    old, new = header_of(FIXTURES / name), header_of(tmp_path / "again.pool")
    for key in ("tokenizer", "window", "credit", "ids", "models", "labellers", "texts"):
        assert new[key] == old[key], key
    assert (new["format"], new["version"]) == ("surefoot-pool", 2)
    for pool in (FIXTURES / name, tmp_path / "again.pool"):
        info = cli("pool", "info", pool, "--json").json
        assert (info["units"], info["necessary"], info["problems"]) == counts
        assert surefoot.replay(THOUGHT, preset="paper", pool=pool)[0].vote == pytest.approx(vote, abs=1e-4)


def test_a_record_of_the_release_is_shown_as_it_happened_and_can_be_decided_again():
    stored = rows_in(OLD / "record.jsonl")
    for row, shown in zip(stored, cli("replay", OLD / "record.jsonl", "--json").rows, strict=True):
        (decision,), (recheck,) = row["decisions"], shown["rechecks"]
        assert (shown["id"], shown["preset"], shown["simulated"]) == (row["id"], row["preset"], False)
        assert decision.items() <= recheck.items()
        assert row["thinking"][recheck["start"] : recheck["end"]] == decision["sentence"]
    again = cli("replay", OLD / "record.jsonl", "--json", "--simulate").rows
    assert [[each["action"] for each in row["rechecks"]] for row in again] == [["end"], ["end"]]


def test_a_record_of_the_release_is_collected(tmp_path):
    assert cli("collect", "--from", OLD / "record.jsonl", "--out", tmp_path).code == 0
    trace = rows_in(tmp_path / "traces.jsonl")[0]
    assert (trace["problem"], trace["model"], trace["finish"]) == (QUESTION, "toy", "steered")


@pytest.mark.parametrize("name", ["v1.run", "0.1.0/own-pool.run", "0.1.0/shipped-pool.run"])
def test_a_report_counts_all_that_a_run_holds(name, tmp_path):
    out = shutil.copytree(FIXTURES / name, tmp_path / "out")
    printed, stored = cli("report", out, "--json").json, rows_in(out / "rollouts.jsonl")
    assert printed["missing"] == (0 if name == "v1.run" else 3)
    assert printed["methods"].keys() == {each["method"] for each in stored}
    for method, figures in printed["methods"].items():
        own = [each for each in stored if each["method"] == method]
        tokens = sum(each["tokens"][kind] for each in own for kind in ("kept", "injected", "discarded", "probe"))
        right = sum(each["verdict"] == "correct" for each in own)
        assert (figures["n"], figures["right"], figures["tokens"]) == (len(own), right, tokens / len(own))


def resume(out, methods, *more):
    """Also returns, for each problem, what had been written in each prompt that the engine was sent."""
    toy = Toy()
    for _ in range(100):
        toy("")  # so that no new thought has the number of a stored one
    with beside(Scripted("vllm", toy)) as server:
        words = ("--benchmark", OLD / "toy.jsonl", "--engine", server.url, "--max-tokens", 2000, "--method", methods)
        ran = cli("eval", *words, "--out", out, *more)
    return ran, [[each.rpartition(TURN)[2] for each in server.prompts if f"number {n}?" in each] for n in range(2)]


def by_key(out):
    rollouts = rows_in(out / "rollouts.jsonl")
    found = {(each["id"], each["method"]): each for each in rollouts}
    assert len(found) == len(rollouts)
    return found


def what_happened(rollout):
    marks = [[mark[name] for name in ("start", "end", "action", "outcome")] for mark in rollout["marks"]]
    text = rollout["text"].replace("Take 103", "Take 101")
    return text, marks, [probe[:2] for probe in rollout["probes"]], rollout["injected"], rollout["verdict"]


def test_an_unfinished_run_goes_on_from_its_stored_legs(tmp_path):
    """Its finished rollouts are removed, so they have to come from the legs. The old reports are replaced unasked."""
    out = shutil.copytree(OLD / "own-pool.run", tmp_path / "out")
    before = by_key(out)
    (out / "rollouts.jsonl").unlink()
    ran, (finished, interrupted) = resume(out, "paper,deer", "--pool", FIXTURES / "v2.pool", "--tau", 0.5)
    assert ran.code == 0, ran.err
    assert finished == []

    after, stored = by_key(out), rows_in(OLD / "own-pool.run" / "branches" / "94b45c82441cddf5-0.jsonl")[0]["text"]
    assert len(after) == 6 and after["p1", "base"]["text"].startswith(stored)
    for (_, method), rollout in after.items():
        assert what_happened(rollout) == what_happened(before["p0", method]), method
        assert rollout["tokens"]["kept"] == before["p0", method]["tokens"]["kept"]
    # The rest of the base thought, what follows the signal, the probe, and the answer after it.
    assert len(interrupted) == 4 and [each for each in interrupted if stored.startswith(each)] == [stored]
    assert len((out / "rollouts.csv").read_text().splitlines()) == 7


def test_a_run_whose_shipped_pool_has_changed_goes_on_without_its_preset(tmp_path):
    out = shutil.copytree(OLD / "shipped-pool.run", tmp_path / "out")
    before = (out / "rollouts.jsonl").read_bytes()
    ran, prompts = resume(out, "paper,deer")
    assert ran.code == 1 and "--out" in ran.err and prompts == [[], []]
    assert has_upgrade_step("older run", "Use another `--out`")

    ran, (finished, interrupted) = resume(out, "deer")
    assert ran.code == 0, ran.err
    assert finished == [] and len(interrupted) == 3 and all("Take 103" in each for each in interrupted)
    assert (out / "rollouts.jsonl").read_bytes().startswith(before)
    assert by_key(out).keys() == {("p0", "paper")} | {(p, m) for p in ("p0", "p1") for m in ("base", "deer")}


def test_an_unfinished_corpus_goes_on_from_its_stored_probes(tmp_path):
    folder = shutil.copytree(OLD / "probed.corpus", tmp_path / "corpus")
    with beside(Scripted("vllm", adder)) as server:
        tally = cli("annotate", folder, "--engine", server.url, "--json").json
    assert [sum(f"Add {n} and" in each for each in server.prompts) for n in (10, 11, 12)] == [0, 1, 2]
    assert tally["outcomes"].items() >= {"unnecessary": 2, "necessary": 1}.items()
    for name in ("traces.jsonl", "labels.jsonl", "replies.jsonl"):
        assert (folder / name).read_bytes().startswith((OLD / "probed.corpus" / name).read_bytes())
    labels = {each["id"]: each for each in rows_in(folder / "labels.jsonl")}
    evidence = labels["sums-a7cd5dfbfbc7-0"]["rechecks"][0]["evidence"]
    assert evidence["before"][0] == "34" and evidence["after"] == ["34", 0.99]  # the engine now gives 0.999
    assert lacks(evidence, "signs changed") == []


def test_a_corpus_of_the_release_takes_more_problems_and_makes_none_twice(tmp_path):
    folder = shutil.copytree(OLD / "probed.corpus", tmp_path / "corpus")
    rows = ({"question": f"Add {n} and {2 * n + 1}.", "answer": 3 * n + 1} for n in range(10, 14))
    with beside(Scripted("vllm", adder)) as server:
        ran = cli(
            "collect", "--engine", server.url, "--problems", written(tmp_path / "sums.jsonl", rows), "--out", folder
        )
    assert ran.code == 0, ran.err
    assert [sum(f"Add {n} and" in each for each in server.prompts) for n in range(10, 14)] == [0, 0, 0, 1]
    assert len(rows_in(folder / "traces.jsonl")) == 4
