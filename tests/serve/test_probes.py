"""The default's probes, through the proxy."""

import pytest
from harness import serving
from parts import RECHECK, SOLUTION, UNSTATED, tokens
from upstream import ANSWER, CLOSING, KINDS, TURN, Upstream, script

from surefoot.control.probes import ANSWER_PROBE
from surefoot.control.scope import need_of
from surefoot.serve.apis.completions import Completions
from surefoot.settle.ending import CLOSINGS

THOUGHT = UNSTATED + RECHECK
CHECK = " Four times 6 is"
"""Nothing in it lets the text alone end the thought."""
every_kind = pytest.mark.parametrize("kind", KINDS)


def upstream_of(kind="vllm", logprob=-0.001, thought=THOUGHT, pause=0.4):
    upstream = Upstream(kind, script(thought=thought, check=CHECK))
    upstream.logprob, upstream.pause = logprob, pause
    return upstream


@every_kind
@pytest.mark.parametrize("stream", [True, False])
async def test_a_sure_answer_ends_the_thought_and_the_client_sees_no_probe(kind, stream):
    async with serving(upstream := upstream_of(kind, pause=3)) as proxy:
        await proxy.ask()  # which pays for finding out whether the model can be resumed
        got = await proxy.ask(stream=stream)
    assert (got.thought.strip(), got.content.strip()) == (f"{THOUGHT} {CLOSING}", ANSWER)
    assert len(upstream.trials) == 2 and upstream.trials[1].written.endswith(RECHECK + ANSWER_PROBE)
    assert got.report["tokens"]["probe"] == pytest.approx(
        len(tokens(ANSWER_PROBE + "19}\n</think>")), abs=4 * (kind == "ollama")
    )


@every_kind
async def test_a_model_that_thinks_on_after_its_box_is_not_sure(kind):
    upstream = upstream_of(kind)
    upstream.texts[ANSWER_PROBE] = "19} and then there is the next part"
    async with serving(upstream) as proxy:
        got = await proxy.ask()
    assert (got.thought.strip(), len(upstream.trials)) == (THOUGHT + CHECK, 1)


@every_kind
@pytest.mark.parametrize("thought", [THOUGHT, SOLUTION + RECHECK], ids=["bare", "stated"])
async def test_after_an_unsure_answer_the_reply_goes_on_whole(kind, thought):
    async with serving(upstream := upstream_of(kind, -0.02, thought)) as proxy:
        got = await proxy.ask(stream=True)
    assert (got.thought.strip(), got.content.strip(), got.finishes) == (thought + CHECK, ANSWER, ["stop"])
    assert len(upstream.trials) == 1 and not got.report["steered"]
    assert len(upstream.legs) == (1 if kind == "vllm" else 2)  # only that runs on beside the probe


@every_kind
@pytest.mark.parametrize("fault", ["dies", "rubbish", "error", 400, 503])
async def test_a_probe_that_fails_loses_nothing(kind, fault):
    upstream = upstream_of(kind)
    upstream.trial_fault = (1, fault)
    async with serving(upstream) as proxy:
        got = await proxy.ask(stream=True)
    assert upstream.fired and (got.thought.strip(), got.content.strip()) == (THOUGHT + CHECK, ANSWER)


@pytest.mark.parametrize("logprob", [None, 12.5], ids=["none", "logits"])
@pytest.mark.parametrize(("thought", "ends"), [(THOUGHT, False), (SOLUTION + RECHECK, True)], ids=["bare", "stated"])
async def test_an_engine_without_logprobs_is_probed_once_and_then_the_text_decides(logprob, thought, ends):
    async with serving(upstream := upstream_of("vllm", logprob, thought, 3 if ends else 0.3)) as proxy:
        replies = [await proxy.ask() for _ in range(3)]
    assert len(upstream.trials) == 1 and [CLOSING in got.thought for got in replies] == [ends] * 3


@pytest.mark.parametrize(
    ("options", "fields", "reason"),
    [
        ({"control": 1.0}, {}, "control"),
        ({}, {"reasoning_effort": "high"}, "open_request"),
        ({}, {"question": "Think hard: how many?"}, "open_request"),
        ({}, {"question": " "}, "open_request"),
        ({}, {"question": "How many? Then write an email to her teacher."}, "nothing_to_skip"),
        ({}, {"response_format": {"type": "json_object"}}, "nothing_to_skip"),
        ({}, {"tools": [{"type": "function", "function": {"name": "f"}}]}, "nothing_to_skip"),
        (
            {},
            {"path": "/v1/completions", "max_tokens": 500, "prompt": f"<tools>f</tools>Why?{TURN}"},
            "nothing_to_skip",
        ),
    ],
    ids=["control", "effort", "effort in words", "unknown", "two parts", "schema", "tools", "tools in a prompt"],
)
async def test_a_probe_is_made_only_where_it_speaks_for_the_request(options, fields, reason, monkeypatch):
    readings = []
    for module in ("settle.watch", "settle.ending"):
        monkeypatch.setattr(f"surefoot.{module}.need_of", lambda request: readings.append(1) or need_of(request))
    async with serving(upstream := upstream_of(pause=0.2), **options) as proxy:
        got = await proxy.ask(**fields)
    assert RECHECK + CHECK in got.thought + got.content and not upstream.trials
    assert got.said == ("control" if options else "watched", reason) and len(readings) == 1


@every_kind
@pytest.mark.parametrize("lead", ["", "It is so. " * 2500], ids=["short", "long"])
@pytest.mark.parametrize(("added", "reason"), [("Reasoning: high", "open_request"), ("<tools>f</tools>", None)])
async def test_what_the_server_adds_to_the_prompt_is_part_of_the_request(kind, lead, added, reason):
    upstream = upstream_of(kind, thought=SOLUTION + RECHECK, pause=0.2 if reason else 3)
    upstream.window, render = 65536, upstream.render
    upstream.render = lambda body: f"<|im_start|>system\n{added}<|im_end|>\n{render(body)}"
    async with serving(upstream) as proxy:
        got = await proxy.ask(f"{lead}How many?")
    assert (got.said[1], CLOSINGS["call"] in got.thought, upstream.trials) == (reason, not reason, [])


@pytest.mark.parametrize("messages", [["a"], 5, [{"role": "user", "content": "Prove it."}]])
def test_a_completion_is_read_by_its_prompt_alone(messages):
    request = Completions.read("/v1/completions", "", {"prompt": "How many?", "messages": messages})
    assert request.asked.turns == (("user", "How many?"),)
