"""A researcher's own policy: the example in docs/policies.md, in every command, and what a wrong one is told."""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest
from bench import arun, run
from harness import serving
from parts import QUESTION, RECHECK, SOLUTION, only, text_of, tokens
from toy import first
from upstream import ANSWER, CHECK, CLOSING, Upstream, script

from surefoot import Controller, Decision, End, Failure, Policy, Probe, Signal, SurefootError, asolve, replay

PAGE = (Path(__file__).parents[1] / "docs" / "policies.md").read_text("utf-8")
EXAMPLE, COMMANDS = re.findall(r"```\w+\n(.*?)```", PAGE, re.DOTALL)
THOUGHT = f"{SOLUTION}{RECHECK}{CHECK}\n\n{SOLUTION}{RECHECK}"


@pytest.fixture(autouse=True)
def twice(tmp_path, monkeypatch):
    (tmp_path / "twice.py").write_text(EXAMPLE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("surefoot.serve.replicas.cut_cost.FREE_SECONDS", 100)
    yield
    sys.modules.pop("twice", None)


def model(pause=0.0):
    upstream = Upstream(texts=script(thought=THOUGHT))
    upstream.pause = pause
    return upstream


async def documented(command, url, *more):
    line = next(line for line in COMMANDS.splitlines() if line.split()[1] == command)
    words = shlex.split(line.replace("http://127.0.0.1:8000", url).replace("math500", "toy.jsonl"))[1:]
    return (await arun(*words, *more, "--json")).json


async def test_the_example_in_solve():
    async with model() as upstream:
        reply = await documented("solve", "", "--engine", upstream.url)
    assert (reply["preset"], reply["thinking"]) == ("twice:Twice", f"{THOUGHT} {CLOSING}")
    assert [each["action"] for each in reply["rechecks"]] == ["keep", "end"] and len(EXAMPLE.splitlines()) <= 20


async def test_the_example_in_eval_with_an_argument_and_once_it_has_been_edited(tmp_path):
    Path("toy.jsonl").write_text(json.dumps({"problem": QUESTION, "answer": 19}))
    async with model() as upstream:
        upstream.logprob = -0.05
        methods = (await documented("eval", upstream.url))["methods"]
        assert methods["twice:Twice"]["tokens"] != methods["twice:Twice:sure=0.99"]["tokens"]
        got = await first(upstream, tmp_path, "twice:Twice,twice:Twice:sure=0.99")
        assert [CLOSING in each.text for _, each in sorted(got.items())] == [False, True, False]
        Path("twice.py").write_text(EXAMPLE.replace("0.9", "0.5"))
        with pytest.raises(SurefootError, match="source"):
            await first(upstream, tmp_path, "twice:Twice")


async def test_the_example_in_replay():
    ends = [found.end() for found in re.finditer(re.escape(RECHECK), THOUGHT)]
    probes = [{"at": at, "answer": "19", "confidence": 0.95} for at in ends]
    Path("traces.jsonl").write_text(json.dumps({"thinking": THOUGHT + CHECK, "probes": probes}))
    assert (await documented("replay", ""))["ended_at"] == ends[1]


async def test_the_example_in_the_proxy_where_a_client_can_only_turn_it_off():
    async with serving(model(0.3), steering={"policy": "twice:Twice"}) as proxy:
        for wish in ({}, {"surefoot": "paper"}, {"surefoot": "careful"}):
            got = await proxy.ask(**wish)
            assert (got.thought.strip(), got.content.strip()) == (f"{THOUGHT} {CLOSING}", ANSWER)
            assert got.report["preset"] == "twice:Twice"
        assert (await proxy.ask(surefoot="off")).said == ("forwarded", "off")


async def test_a_client_cannot_name_a_policy():
    async with serving(model()) as proxy:
        assert (await proxy.ask(surefoot="twice:Twice")).status == 400
        assert (await proxy.ask(headers={"X-Surefoot": "twice:Twice"})).status == 400
    assert "twice" not in sys.modules


async def test_a_models_table_may_name_one_over_the_general_max_loss_or_undo_it():
    for general, own, name in (
        ({"max_loss": 0.03}, {"policy": "twice:Twice"}, "twice:Twice"),
        ({"policy": "twice:Twice"}, {"preset": "paper"}, "paper"),
    ):
        async with serving(model(), steering=general, models={"toy": own}) as proxy:
            assert (await proxy.ask()).report["preset"] == name


def test_a_file_that_lies_in_the_folder_cannot_name_one():
    Path("surefoot.toml").write_text('policy = "twice:Twice"')
    ran = run("replay")
    assert ran.code == 1 and "only a file that you name" in ran.err and "twice" not in sys.modules


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"policy": "twice"}, "module:Name"),
        ({"policy": "twice.py"}, "module:Name"),
        ({"policy": "thrice:Twice"}, "No module named 'thrice'"),
        ({"policy": "twice:Thrice"}, "no attribute 'Thrice'"),
        ({"policy": "twice:Twice:surely=1"}, "surely"),
        ({"policy": "twice:Twice:file=own.policy"}, "argument 'file'"),
        ({"policy": "collections:Counter"}, "not a subclass"),
        ({"policy": type("Typo", (Policy,), {"on_rechek": print})}, "the hooks are"),
        ({"policy": Policy()}, "give its class"),
        ({"policy": Policy, "max_loss": 0.1}, "its own thresholds"),
    ],
)
def test_a_wrong_name_gets_a_sentence(settings, cause):
    with pytest.raises(SurefootError, match=cause):
        replay("So.", **settings)


def test_it_sees_the_request_and_the_thought_so_far():
    seen = []

    class Looking(Policy):
        def on_sentence(self, thought):
            seen.append((thought.request.turns[-1].text, thought.text, thought.rechecks, bool(thought.candidate)))

    replay(f"{SOLUTION}{RECHECK} So.", messages=QUESTION, policy=Looking)
    assert seen[0] == (QUESTION, "Okay, let's see.", 0, False)
    assert seen[-2] == (QUESTION, SOLUTION + RECHECK, 1, True)


class Brief(Policy):
    def on_text(self, thought):
        return End("enough", answer="Nineteen.") if thought.tokens >= 20 else None


async def test_an_ending_in_mid_sentence_with_its_own_answer():
    async with model() as upstream:
        solved = await asolve(QUESTION, engine=upstream.url, policy=Brief)
    assert solved.text.startswith("".join(tokens(f"<think>\n{THOUGHT}")[:20]) + f" {CLOSING}")
    upstream = model()
    upstream.delay = 0.01
    async with serving(upstream, steering={"policy": Brief}) as proxy:
        got = await proxy.ask(stream=True)
    assert (got.content.strip(), got.finishes, len(upstream.legs)) == (solved.answer, ["stop"], 1)
    assert got.usages[0]["completion_tokens"] == len(tokens(f"<think>\n{got.thought.strip()}\n</think>\n\nNineteen."))
    assert [each.end for each in replay(THOUGHT, policy=Brief) if each.action == "end"] == [pytest.approx(80, abs=5)]


async def test_a_probes_own_function_that_fails_costs_the_client_nothing():
    class Bad(Policy):
        def on_recheck(self, thought, estimate):
            yield Probe(enough=lambda text: text.split()[9] == "yes")

    async with serving(model(0.2), steering={"policy": Bad}) as proxy:
        got = await proxy.ask(stream=True)
    assert (got.content.strip(), got.report["reason"]) == (ANSWER, "failure")


async def test_a_record_has_the_place_of_a_move_that_was_made_at_no_recheck(tmp_path):
    async with serving(model(), steering={"policy": Brief}, shadow=True, record=str(tmp_path / "record")) as proxy:
        await proxy.ask()
        await proxy.logged()
    assert run("replay", tmp_path / "record", "--json").json["rechecks"][0]["end"] == pytest.approx(80, abs=5)


def test_the_proxy_cannot_learn_under_one():
    assert "leave out one" in run("serve", "--upstream", "127.0.0.1:9", "--learn", "x", "--policy", "twice:Twice").err


def _yields(value):
    yield value


@pytest.mark.parametrize(
    ("hook", "cause"),
    [
        (lambda *_: 1 / 0, "ZeroDivisionError"),
        (lambda *_: "end", "must return a Keep"),
        (lambda *_: _yields(End()), "only a Probe or a function"),
        (lambda *_: Signal("No.", at=0), "`at` must lie in the sentence"),
        (lambda *_: Signal(None), "must be text"),
        (lambda *_: _yields(Probe(max_tokens=0)), "max_tokens"),
        (lambda *_: _yields(Probe(enough="}")), "a function of the text"),
        (lambda *_: _yields(Probe(at=10**6)), "must lie in the thought"),
        (lambda *given: End(given), "must be text"),
    ],
)
def test_a_policy_that_misbehaves_loses_no_text(hook, cause):
    steered, output = Controller(policy=type("Bad", (Policy,), {"on_recheck": hook})), f"<think>{THOUGHT} So.</think>19"
    events = [event for piece in tokens(output) for event in steered.feed(piece)] + steered.close()
    assert text_of(events) == output and cause in only(Failure, events)[0].message and not only(Decision, events)
