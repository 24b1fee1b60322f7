"""The Python API as its docs show it, and the examples of 0.1.0 as they were printed."""

import inspect
import json
import subprocess
import sys
import typing
from functools import partial

import pytest
from outside import FIXTURES, LEDGER, RELEASED, beside, has_upgrade_step, lacks
from parts import OUTPUT, QUESTION, RECHECK, SOLUTION, THOUGHT, policy_without, tokens, units
from scripted import CHATML, Scripted

import surefoot

NAMES = """Candidate Controller Decision Engine EngineError Event Failure Ledger Neighbour Outcome Pool Question Reply
    Sampling Steer SurefootError Text TrialAnswer Unit asolve connect replay solve"""
STEERING = {"preset": "default", "tau": None, "max_loss": None, "pool": None, "detector": None, "policy": None}
REQUEST = {"messages": None, "tools": False, "schema": None, "effort": None}
DEFAULTS = {
    "asolve": STEERING | {"engine": None, "model": None, "api_key": None, "compare": False, "on_event": None},
    "connect": {"engine": None, "model": None, "api_key": None, "window": 16384, "slots": 1},
    "replay": STEERING | REQUEST,
    "Controller": STEERING
    | REQUEST
    | {"prompt": "", "shadow": False, "strict": False, "can_cut": True, "defer": False},
    "Sampling": {"max_tokens": 8192, "temperature": 0.6, "top_p": 0.95, "top_k": 20, "seed": None},
    "Unit": dict.fromkeys(("after", "problem", "model", "labeller"), "")
    | dict.fromkeys(("position", "earlier", "since_answer"), 0)
    | {"answered": False, "chance": 1.0, "partial": False},
}
FIELDS = {
    "Text": "text part injected",
    "Candidate": "start end sentence",
    "Decision": "start end sentence recheck score p_unnecessary vote action reason familiar trial neighbours",
    "Steer": "keep text decision",
    "Outcome": "decision status",
}
CLOSING = " That is already settled, so I will give the final answer now.\n</think>\n\n"


def only(name, events):
    return [event for event in events if isinstance(event, getattr(surefoot, name))]


def until_steer(controller):
    events = []
    for token in tokens(OUTPUT):
        events += controller.feed(token)
        if only("Steer", events):
            break
    return events


def test_the_names():
    assert set(NAMES.split()) <= set(surefoot.__all__) and lacks(surefoot, f"{NAMES} __version__") == []
    assert issubclass(surefoot.EngineError, surefoot.SurefootError)
    assert set(typing.get_args(surefoot.Event)) >= {
        getattr(surefoot, name) for name in (*FIELDS, "Question", "Failure")
    }


@pytest.mark.parametrize("name", DEFAULTS)
def test_the_arguments_and_their_defaults(name):
    found = inspect.signature(getattr(surefoot, name)).parameters
    assert {key: found[key].default for key in DEFAULTS[name] if key in found} == DEFAULTS[name]


@pytest.mark.parametrize(("name", "field"), [("Failure", "message"), ("Question", "ask")])
def test_the_fields_of_the_rare_events(name, field):
    kind = getattr(surefoot, name)
    assert hasattr(kind, field) or field in inspect.signature(kind).parameters


def test_a_controller_and_its_events():
    controller = surefoot.Controller(prompt=CHATML.format(QUESTION), strict=True)
    events = until_steer(controller)
    assert isinstance(events[-1], surefoot.Steer)
    events += controller.accept() + controller.feed("19") + controller.close()
    assert {name: lacks(only(name, events)[0], fields) for name, fields in FIELDS.items()} == {n: [] for n in FIELDS}
    assert lacks(controller, "reply decline") == []

    (candidate,), (decision,), (steer,), (outcome,) = (only(name, events) for name in list(FIELDS)[1:])
    texts = only("Text", events)
    text = "".join(each.text for each in texts)
    assert text == f"<think>\n{SOLUTION}{RECHECK}{CLOSING}19"
    assert {each.part for each in texts} == {"markup", "thinking", "answer"}
    assert "".join(each.text for each in texts if each.injected) == steer.text == CLOSING
    assert text[candidate.start : candidate.end] == candidate.sentence == "So the answer is 19."
    assert text[decision.start : decision.end] == decision.sentence == RECHECK
    assert (decision.recheck, decision.action, decision.familiar, decision.trial) == (0, "end", True, None)
    assert (steer.keep, steer.decision, outcome.decision, outcome.status) == (
        decision.end,
        decision,
        decision,
        "applied",
    )
    assert len(decision.neighbours) == 30 and isinstance(decision.neighbours[0], surefoot.Neighbour)
    assert lacks(decision.neighbours[0], "id label score text") == []


def test_the_other_outcomes():
    def statuses(events):
        return [each.status for each in only("Outcome", events)]

    declining, late, shadow = (surefoot.Controller(messages=QUESTION, shadow=n == 2) for n in range(3))
    assert statuses(until_steer(declining) + declining.decline()) == ["declined"]
    assert set(statuses(late.feed(OUTPUT) + late.close())) == {"late"}
    assert statuses(until_steer(shadow) + shadow.close()) == ["shadow"]


def test_solve_and_its_reply():
    events, sampling = [], surefoot.Sampling(max_tokens=500, temperature=0.5, top_p=0.9, top_k=7, seed=3)
    with beside(Scripted("vllm", [OUTPUT, "19}", "She has 19.", " Yes.\n</think>\n\n19"], key="open")) as server:
        reply = surefoot.solve(
            [{"role": "user", "content": QUESTION}],
            **{"engine": server.url, "model": "toy", "api_key": "open", "sampling": sampling},
            **{"compare": True, "on_event": events.append, **STEERING},
        )
    sent = {"max_tokens": 500, "temperature": 0.5, "top_p": 0.9, "top_k": 7, "seed": 3}
    assert sent.items() <= server.completions[0].items()
    assert isinstance(reply, surefoot.Reply) and isinstance(reply.tokens, surefoot.Ledger)
    assert (reply.answer, reply.finish, reply.model, reply.preset) == ("She has 19.", "stop", "toy", "default")
    assert reply.text == "".join(each.text for each in only("Text", events)) and RECHECK in reply.thinking
    assert not reply.warnings and [each.status for each in reply.outcomes] == ["applied"]
    ledger, trial = reply.tokens, reply.decisions[0].trial
    assert (
        lacks(ledger, LEDGER) == [] and ledger.total == ledger.kept + ledger.injected + ledger.discarded + ledger.probe
    )
    assert reply.base.answer == "19" and reply.saved == reply.base.tokens.total - ledger.total
    assert isinstance(trial, surefoot.TrialAnswer)
    assert (trial.answer, trial.confidence) == ("19", pytest.approx(0.999, abs=1e-3))


async def test_an_open_engine_and_what_its_failure_holds():
    async with Scripted("vllm", [OUTPUT]) as server:
        server.fault = (0, 20, "error")
        async with surefoot.connect(server.url, "toy", api_key=None, window=16384, slots=1, notify=print) as engine:
            assert isinstance(engine, surefoot.Engine)
            with pytest.raises(surefoot.EngineError) as raised:
                await surefoot.asolve(QUESTION, engine=engine)
    assert raised.value.reply.text.startswith("<think>\nOkay, let's see.")


def test_a_pool_is_given_as_an_object_or_a_path(tmp_path):
    pool = surefoot.Pool.build(units(21, 9), keep_text=True, window=200, credit="Made up.")
    pool.save(str(tmp_path / "own.pool"))
    given = (pool, surefoot.Pool.load(str(tmp_path / "own.pool")), tmp_path / "own.pool", str(tmp_path / "own.pool"))
    first, *others = (surefoot.replay(THOUGHT, pool=each, detector=FIXTURES / "v1.detector") for each in given)
    assert others == [first] * 3 and first[0].neighbours[0].id.startswith("u0-") and first[0].neighbours[0].text


def example(name, url="", **names):
    exec((RELEASED / f"{name}.py.txt").read_text("utf-8").replace("http://127.0.0.1:8080", url), names)
    return names


def test_the_released_examples_that_ask_a_model(capsys, monkeypatch):
    with beside(Scripted("llama.cpp", ["<think>So 391.</think>391"])) as server:
        example("solve", server.url)
        example("connect", server.url)
        monkeypatch.setattr(surefoot, "solve", partial(surefoot.solve, engine=server.url))  # for the embedded model
        example("readme")
    assert capsys.readouterr().out == "391 10 0\n391\n391\n391 10\n"


def test_the_released_example_of_replay_runs_and_is_told_to_give_its_request(capsys):
    example("replay")
    assert capsys.readouterr().out.startswith("Let me double-check that. abstain ")
    assert has_upgrade_step("`replay()` its `messages`")


@pytest.mark.parametrize("prompt", [QUESTION, CHATML.format(QUESTION)])
def test_the_released_example_of_a_controller(prompt):
    output = example("drive")["steer"](
        prompt, lambda text: (each for each in tokens(OUTPUT if text == prompt else "19"))
    )
    assert output == f"<think>\n{SOLUTION}{RECHECK}{CLOSING}19"


def test_the_released_example_of_a_pool(tmp_path):
    rows = [{"id": u.id, "found_a_mistake": u.necessary, "onset": u.onset, "before": u.before} for u in units(21, 9)]
    example("build")["save_pool"](rows, tmp_path / "own.pool")
    assert surefoot.replay(THOUGHT, pool=tmp_path / "own.pool")[0].neighbours[0].text is None
    assert has_upgrade_step("`keep_text=True`")


# tests/live runs the plugins in their engines. Here those are stand-ins, in a process that can be thrown away.
PLUGINS = """
import inspect, json, os, sys
from types import SimpleNamespace as Space
from unittest.mock import MagicMock

for name in (
    "torch transformers vllm vllm.tokenizers vllm.v1.sample.logits_processor vllm.v1.worker.gpu.sample.logits_processor"
).split():
    sys.modules[name] = MagicMock(LogitsProcessor=type("LogitsProcessor", (), {}))
tokenizer = MagicMock()
tokenizer.encode = lambda text, **_: list(text.encode())
tokenizer.decode = lambda ids, **_: "" if isinstance(ids, MagicMock) else bytes(ids).decode()
tokenizer.apply_chat_template.return_value = {}
transformers = sys.modules["transformers"]
transformers.AutoTokenizer.from_pretrained.return_value = tokenizer
sys.modules["vllm.tokenizers"].cached_tokenizer_from_config.return_value = tokenizer

exec(sys.stdin.read())
(processor,) = model.generate.call_args.kwargs["logits_processor"]
found = {"applied": processor.applied, "is_one": isinstance(processor, transformers.LogitsProcessor), "errors": {}}
found["defaults"] = {name: each.default for name, each in list(inspect.signature(Surefoot).parameters.items())[1:]}

from surefoot.plugins.vllm import Surefoot

config = Space(speculative_config=None, model_config=Space(skip_tokenizer_init=False))
Surefoot(config, "cpu", False)
for name in ("PRESET", "TAU", "MAX_LOSS", "POOL", "DETECTOR", "POLICY", "RISK"):
    os.environ[f"SUREFOOT_{name}"] = "77"
    try:
        Surefoot(config, "cpu", False)
    except Exception as error:
        found["errors"][name] = str(error)
    del os.environ[f"SUREFOOT_{name}"]
prompt = tokenizer.encode(sys.argv[1])
own = sys.modules["surefoot.plugins.transformers"].Surefoot(tokenizer, policy=sys.argv[3])
os.environ["SUREFOOT_POLICY"] = sys.argv[3]
params = Space(extra_args=None, stop=None, max_tokens=None)
drivers = [Surefoot(config, "cpu", False)._driver(params, prompt)]
drivers.append(type(drivers[0])(own._steering, own._vocabulary, prompt))
for driver in drivers:
    driver.next(tokenizer.encode(sys.argv[2]))
found["reasons"] = [driver.decisions[0].reason for driver in drivers]
for wish in ("paper", "off", "nonsense"):
    try:
        Surefoot.validate_params(Space(extra_args={"surefoot": wish}))
    except ValueError as error:
        found["errors"][wish] = str(error)
print(json.dumps(found))
"""


def test_the_plugins_paths_arguments_and_variables(tmp_path):
    code = (RELEASED / "transformers.py.txt").read_text("utf-8")
    command = [sys.executable, "-c", PLUGINS, QUESTION, OUTPUT, policy_without("short", tmp_path / "own.policy")]
    ran = subprocess.run(command, input=code, capture_output=True, text=True, timeout=120)
    assert ran.returncode == 0, ran.stderr
    found = json.loads(ran.stdout.splitlines()[-1])
    assert found["is_one"] and found["applied"] == []
    assert found["defaults"].items() >= (STEERING | {"tools": None}).items()
    assert found["reasons"] == ["the policy was not fitted to such requests"] * 2
    assert "use SUREFOOT_MAX_LOSS" in found["errors"].pop("RISK")
    assert "nonsense" in found["errors"].pop("nonsense")
    assert {name: "77" in said for name, said in found["errors"].items()} == {name.upper(): True for name in STEERING}
