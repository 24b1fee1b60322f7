"""The default's probes, through the proxy."""

import pytest
from harness import serving
from parts import RECHECK, SOLUTION, UNSTATED, tokens
from upstream import ANSWER, CHECK, CLOSING, KINDS, TURN, Upstream, script

from surefoot.control.probes import ANSWER_PROBE
from surefoot.serve.apis.completions import Completions

THOUGHT = UNSTATED + RECHECK
every_kind = pytest.mark.parametrize("kind", KINDS)


def upstream_of(kind="vllm", logprob=-0.001, thought=THOUGHT, pause=0.4):
    upstream = Upstream(kind, script(thought=thought))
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
    assert got.report["tokens"]["probe"] == pytest.approx(len(tokens(ANSWER_PROBE + "19}")), abs=kind == "ollama")


@every_kind
@pytest.mark.parametrize("thought", [THOUGHT, SOLUTION + RECHECK], ids=["bare", "stated"])
async def test_after_an_unsure_answer_the_reply_goes_on_whole(kind, thought):
    async with serving(upstream := upstream_of(kind, -0.02, thought)) as proxy:
        got = await proxy.ask(stream=True)
    assert (got.thought.strip(), got.content.strip(), got.finishes) == (thought + CHECK, ANSWER, ["stop"])
    assert len(upstream.trials) == 1 and not got.report["steered"]
    assert len(upstream.legs) == (1 if kind in ("vllm", "sglang") else 2)  # only these run on beside the probe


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
    ("options", "fields"),
    [
        ({"control": 1.0}, {}),
        ({}, {"tools": [{"type": "function", "function": {"name": "f"}}]}),
        ({}, {"question": "How many? Then write an email to her teacher."}),
        ({}, {"reasoning_effort": "high"}),
        ({}, {"response_format": {"type": "json_object"}}),
        ({}, {"path": "/v1/completions", "max_tokens": 500, "prompt": f"<tools>f</tools>How many?{TURN}"}),
    ],
    ids=["control", "tools", "two parts", "effort", "schema", "tools in a prompt"],
)
async def test_a_thought_that_will_not_be_ended_is_not_probed(options, fields):
    async with serving(upstream := upstream_of(thought=SOLUTION + RECHECK), **options) as proxy:
        got = await proxy.ask(**fields)
    assert RECHECK + CHECK in got.thought + got.content and not upstream.trials
    assert got.said == (("control", "control") if options else ("watched", "open_request"))


@every_kind
@pytest.mark.parametrize("added", ["Always add a haiku.", "<tools>f</tools>"])
async def test_what_the_server_adds_to_the_prompt_is_part_of_the_request(kind, added):
    upstream = upstream_of(kind)
    render = upstream.render
    upstream.render = lambda body: f"<|im_start|>system\n{added}<|im_end|>\n{render(body)}"
    async with serving(upstream) as proxy:
        assert (await proxy.ask()).said == ("watched", "open_request") and not upstream.trials


@pytest.mark.parametrize("messages", [["a"], 5, [{"role": "user", "content": "Prove it."}]])
def test_a_completion_is_read_by_its_prompt_alone(messages):
    request = Completions.read("/v1/completions", "", {"prompt": "How many?", "messages": messages})
    assert request.asked.turns == (("user", "How many?"),)
