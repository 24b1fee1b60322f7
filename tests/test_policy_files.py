"""A fitted policy's file, in place of the shipped one. The plugins' are tried with their other settings."""

import json
from pathlib import Path

import pytest
from bench import arun, run
from parts import OUTPUT, QUESTION, THOUGHT, feed_all, only, policy_without
from scripted import Scripted
from toy import Toy, problems, stored

from surefoot import Controller, Decision, SurefootError, replay
from surefoot.detect.detector import StackedDetector
from surefoot.evaluate.evaluation import digest_of
from surefoot.presets import DETECTOR as SHIPPED

DETECTOR = Path(__file__).parent / "fixtures" / "v1.detector"
UNFITTED = "the policy was not fitted to such requests"


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    """It has no rules for QUESTION, and a detector of its own."""
    path = tmp_path_factory.mktemp("policy") / "own.policy"
    return policy_without("short", path, detector=StackedDetector.load(DETECTOR))


@pytest.fixture(scope="module")
def scores():
    """Of the recheck, by the file's detector and by the shipped one."""
    found = [replay(THOUGHT, detector=each)[0].score for each in (DETECTOR, None)]
    assert found[0] != pytest.approx(found[1])
    return [pytest.approx(each) for each in found]


def replayed(*flags):
    return run("replay", "-", "--question", QUESTION, *flags, stdin=THOUGHT)


@pytest.mark.parametrize("spelled", [str, Path])
def test_a_controller(own, scores, spelled):
    decision, *_ = only(Decision, feed_all(Controller(policy=spelled(own), messages=QUESTION), [OUTPUT]))
    assert (decision.reason, decision.score) == (UNFITTED, scores[0])


def test_a_detector_that_is_given_comes_before_the_files(own, scores):
    assert replay(THOUGHT, policy=own, detector=SHIPPED)[0].score == scores[1]


@pytest.mark.parametrize("flags", [(), ("--preset", "eager"), ("--method", "default"), ("--method", "careful")])
def test_replay(own, scores, flags):
    recheck, *_ = replayed("--json", "--policy", own, *flags).json["rechecks"]
    assert (recheck["reason"], recheck["score"]) == (UNFITTED, scores[0])


def test_replay_gives_it_to_no_other_method(own, scores):
    rows = map(json.loads, replayed("--json", "--policy", own, "--method", "paper,default").out.splitlines())
    assert [row["rechecks"][0]["score"] for row in rows] == scores[::-1]
    summaries = (replayed("--json", "--summary", *flags).json for flags in (["--policy", own], []))
    assert [each["methods"]["default"]["groups"][0]["saved"]["value"] > 0 for each in summaries] == [False, True]


async def test_solve(own, scores):
    async with Scripted("vllm", [OUTPUT]) as server:
        reply = (await arun("solve", QUESTION, "--engine", server.url, "--policy", own, "--json")).json
    recheck = reply["rechecks"][0]
    assert (reply["text"], recheck["reason"], recheck["score"]) == (OUTPUT, UNFITTED, scores[0])


async def test_eval_records_its_digest_and_goes_on_with_no_other(tmp_path):
    file, out = policy_without("short", tmp_path / "own.policy"), tmp_path / "out"
    async with Scripted("vllm", Toy()) as server:
        words = ("eval", "--benchmark", problems(tmp_path), "--engine", server.url, "--out", out, "--json")
        printed = (await arun(*words, "--policy", file)).json
        assert printed["parameters"]["default"]["policy"] == digest_of(file) and "own.policy" in str(printed["notes"])
        assert {mark.reason for mark in stored(out)["p0", 0, "default"].marks} == {UNFITTED}
        assert (await arun(*words, "--policy", file)).code == 0
        policy_without("code", file)
        for flags in (["--policy", file], []):
            assert "holds a run with default's policy" in (await arun(*words, *flags)).err
        assert (await arun(*words, "--method", "ftm")).code == 0


@pytest.mark.parametrize(
    ("flags", "cause"), [(("--preset", "paper"), "no use for a policy file"), (("--method", "deer"), "add default")]
)
def test_it_is_not_passed_over_in_silence(own, flags, cause):
    assert cause in replayed("--policy", own, *flags).err


@pytest.mark.parametrize(("content", "cause"), [(None, "Can't read the policy"), (b"junk", "damaged")])
def test_a_bad_file_gets_a_sentence(content, cause, tmp_path):
    if content:
        (tmp_path / "own.policy").write_bytes(content)
    with pytest.raises(SurefootError, match=cause):
        Controller(policy=tmp_path / "own.policy")
