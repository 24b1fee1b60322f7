import asyncio
import threading
from dataclasses import replace
from pathlib import Path

import pytest
from bench import rows_of, run, write_corpus, write_rows
from harness import serving
from upstream import Upstream

from surefoot import SurefootError, replay
from surefoot.detect.detector import StackedDetector
from surefoot.learn.labels.signs import SIGNS
from surefoot.learn.sources.corpus import read_corpus
from surefoot.learn.train.recipes import RECIPES, divide, paper_like
from surefoot.learn.train.training import train
from surefoot.presets import SIGNAL
from surefoot.records import archive

ROOT = Path(__file__).parents[2]
FIXTURE = ROOT / "tests" / "fixtures" / "v2.detector"
TEXT = "We need the total of 7 and 8. Maybe a table would be easier. So the total is 15. Let me double-check that."
QUICK = ("--learning-rate", 0.01, "--epochs", 12)


def onsets(detector, text=TEXT):
    return [each.sentence for each in replay(text, detector=detector)]


def test_the_linear_recipe_is_tested_on_other_problems(folder, tmp_path):
    found = run("detector", "train", folder, "--out", tmp_path / "d", "--json").json
    assert (
        found["f1"]["value"] == 1
        and found["problems"] == 12
        and onsets(tmp_path / "d") == ["Let me double-check that."]
    )
    with archive.read(tmp_path / "d", "detector", 2) as (header, _):
        assert "encoder" not in header and header["version"] == 2
    assert run("detector", "score", folder, "--detector", tmp_path / "d", "--json").json["problems"] == 120


def test_labels_without_rethinks_or_answers_will_do_and_too_few_are_refused(tmp_path):
    labels = rows_of(write_corpus(tmp_path, 40) / "labels.jsonl")
    write_rows(tmp_path / "labels.jsonl", [{"id": each["id"], "rechecks": each["rechecks"]} for each in labels])
    assert run("detector", "train", tmp_path, "--out", tmp_path / "d", "--json").json["recall"]["value"] == 1
    write_rows(tmp_path / "labels.jsonl", labels[:9])
    assert "at least 10 problems" in run("detector", "train", tmp_path, "--out", tmp_path / "e").err


def test_a_detector_is_not_scored_on_a_detectors_own_onsets(tmp_path):
    labels = rows_of(write_corpus(tmp_path, 40) / "labels.jsonl")
    write_rows(tmp_path / "labels.jsonl", [each | {"labeller": SIGNS} for each in labels])
    found = run("detector", "train", tmp_path, "--out", tmp_path / "d", "--json").json
    assert (found["problems"], found["f1"]["value"]) == (0, None) and onsets(tmp_path / "d")
    assert "by a judge" in run("detector", "score", tmp_path).err
    write_rows(tmp_path / "labels.jsonl", [each | {"labeller": SIGNS} for each in labels[5:]] + labels[:5])
    assert run("detector", "score", tmp_path, "--json").json["problems"] == 5


def test_a_file_with_the_name_of_the_checkpoint_is_left_alone(folder, encoder, tmp_path):
    (mine := tmp_path / "d.checkpoint").write_text("mine")
    words = ("detector", "train", folder, "--out", tmp_path / "d", "--overwrite")
    assert "is not surefoot's checkpoint" in run(*words, "--recipe", "roberta", "--encoder", encoder).err
    assert run(*words).code == 0 and mine.read_text() == "mine"


def test_the_score_counts_misses_and_false_alarms(tmp_path):
    thinking = "So x is 3. Let me double-check that. It is 3. So y is 4. Let me verify that. Fine."
    checks = [{"onsets": [span], "end": span[1], "outcome": "unnecessary"} for span in ([11, 36], [46, 56])]
    write_rows(tmp_path / "traces.jsonl", [{"id": 1, "thinking": thinking}])
    write_rows(tmp_path / "labels.jsonl", [{"id": 1, "rechecks": checks}])
    found = run("detector", "score", tmp_path, "--json").json
    assert [found[name]["value"] for name in ("precision", "recall", "f1", "accuracy")] == [0.5, 0.5, 0.5, 4 / 6]


def test_instances_are_built_like_the_papers(folder):
    splits = divide(read_corpus(folder))
    problems = [{each.problem_id for each in split} for split in splits]
    assert list(map(len, problems)) == [96, 12, 12] and len(set.union(*problems)) == 120
    for trace in splits[0]:
        trace.rejected = trace.rethinks
    drawn = paper_like(splits[0], 200, 0, seed=0)
    assert len(drawn) == 200 and sum(label for _, label in drawn) == 50
    assert sum(text.startswith("Maybe") for (_, text), _ in drawn) == 75


@pytest.mark.parametrize("recipe", ["roberta", "roberta --bare", "roberta-context"])
def test_an_encoder_learns_and_works_as_any_detector(recipe, folder, encoder, tmp_path):
    words = ("detector", "train", folder, "--recipe", *recipe.split(), "--encoder", encoder, *QUICK, "--json")
    found = run(*words, "--out", tmp_path / "d").json
    assert found["f1"]["value"] > 0.95 and [path.name for path in tmp_path.iterdir()] == ["d"]
    assert list(found["paper_like"]) == ([] if "context" in recipe else ["validation", "test"])
    assert onsets(tmp_path / "d") == ["Let me double-check that."]
    assert run("detector", "score", folder, "--detector", tmp_path / "d", "--json").json["f1"]["value"] > 0.95


def test_training_that_is_stopped_goes_on_to_the_same_weights(folder, encoder, tmp_path, monkeypatch):
    from surefoot.learn.train import finetune

    traces, recipe = read_corpus(folder)[:20], replace(RECIPES["roberta"], encoder=str(encoder), learning_rate=0.01)
    train(traces, recipe, tmp_path / "unused").detector.save(tmp_path / "unbroken")
    save, saved = finetune._save, []

    def save_and_stop(path, key, step, *rest):
        save(path, key, step, *rest)
        saved.append(step)
        if step == 4:
            raise KeyboardInterrupt

    monkeypatch.setattr(finetune, "CHECKPOINT_SECONDS", -1)
    monkeypatch.setattr(finetune, "_save", save_and_stop)
    with pytest.raises(KeyboardInterrupt):
        train(traces, recipe, tmp_path / "checkpoint")
    with pytest.raises(SurefootError, match="unfinished training on other data"):
        train(traces, replace(recipe, seed=1), tmp_path / "checkpoint")
    train(traces, recipe, tmp_path / "checkpoint").detector.save(tmp_path / "resumed")
    assert saved[:6] == [1, 2, 3, 4, 5, 6]
    assert (tmp_path / "resumed").read_bytes() == (tmp_path / "unbroken").read_bytes()


def test_a_detector_of_version_2_opens_and_a_damaged_one_is_refused(tmp_path):
    pytest.importorskip("transformers")
    assert onsets(FIXTURE) == ["Let me double-check that."]
    with archive.read(FIXTURE, "detector", 2) as (header, arrays):
        header["encoder"]["config"]["vocab_size"] = 10**11
    archive.write(tmp_path / "d", "detector", 2, header, arrays)
    with pytest.raises(SurefootError, match="damaged"):
        StackedDetector.load(tmp_path / "d")


async def test_an_encoder_holds_up_no_other_stream_of_the_proxy(monkeypatch):
    pytest.importorskip("transformers")
    from surefoot.detect.encoder import Encoder

    threads, asked, go_on = set(), threading.Event(), threading.Event()

    def chances(self, questions):
        threads.add(threading.current_thread())
        asked.set()
        assert go_on.wait(60)
        return [float("double-check" in text) for _, text in questions]

    monkeypatch.setattr(Encoder, "chances", chances)
    monkeypatch.setattr("surefoot.serve.replicas.cut_cost.FREE_SECONDS", 100)
    async with serving(Upstream(), steering={"detector": str(FIXTURE), "tau": 0}) as caller:
        steered = asyncio.create_task(caller.ask(stream=True, surefoot="paper"))
        await asyncio.to_thread(asked.wait, 60)
        other = await caller.ask(stream=True, headers={"X-Surefoot": "off"})
        assert other.content and not steered.done()
        go_on.set()
        assert (await steered).content and SIGNAL in (await caller.ask(surefoot="paper")).thought
    assert threads and threading.current_thread() not in threads
