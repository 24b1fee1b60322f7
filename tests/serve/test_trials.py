"""The default's probes, through the proxy."""

import pytest
from harness import serving
from parts import RECHECK, UNSTATED, tokens
from upstream import AFTER_SIGNAL, ANSWER, CHECK, CLOSING, KINDS, Upstream, script

from surefoot.control.probing import ANSWER_PROBE
from surefoot.presets import ONWARD

THOUGHT = UNSTATED + RECHECK
every_kind = pytest.mark.parametrize("kind", KINDS)


def upstream_of(kind="vllm", logprob=-0.001):
    upstream = Upstream(kind, script(thought=THOUGHT) | {ANSWER_PROBE: "19} and so on"})
    upstream.logprob = logprob
    return upstream


def probes(upstream):
    return [leg for leg in upstream.legs if leg.written.endswith(ANSWER_PROBE)]


@every_kind
@pytest.mark.parametrize("stream", [True, False])
async def test_a_sure_answer_ends_the_thought_and_the_client_sees_no_probe(kind, stream):
    async with serving(upstream := upstream_of(kind)) as proxy:
        await proxy.ask()  # which pays for finding out whether the model can be resumed
        got = await proxy.ask(stream=stream)
    assert (got.thought.strip(), got.content.strip()) == (f"{THOUGHT} {CLOSING}", ANSWER)
    assert len(probes(upstream)) == 2 and probes(upstream)[1].written.endswith(RECHECK + ANSWER_PROBE)
    assert got.report["tokens"]["probe"] == pytest.approx(len(tokens(ANSWER_PROBE + "19}")), abs=kind == "ollama")


@every_kind
async def test_after_an_unsure_answer_the_reply_goes_on_whole(kind):
    upstream = upstream_of(kind, logprob=-1.0)
    upstream.pause = 0.4
    async with serving(upstream, steering={"tau": 0.965}) as proxy:  # too high for the signal, and not for a probe
        got = await proxy.ask(stream=True)
    assert (got.thought.strip(), got.content.strip(), got.finishes) == (THOUGHT + CHECK, ANSWER, ["stop"])
    assert len(probes(upstream)) == 1 and not got.report["steered"]
    assert len(upstream.legs) == (2 if kind in ("vllm", "sglang") else 3)  # only these run on beside the probe


@every_kind
@pytest.mark.parametrize("fault", ["dies", "rubbish", "error", 400, 503])
async def test_a_probe_that_fails_loses_nothing(kind, fault):
    upstream = upstream_of(kind)
    upstream.faults["How many?"] = (1, 1, fault)
    async with serving(upstream) as proxy:
        got = await proxy.ask(stream=True)
    assert upstream.fired and (got.thought.strip(), got.content.strip()) == (
        f"{THOUGHT} {ONWARD}{AFTER_SIGNAL}",
        ANSWER,
    )


async def test_an_engine_without_logprobs_is_probed_once():
    async with serving(upstream := upstream_of(logprob=None)) as proxy:
        replies = [await proxy.ask() for _ in range(3)]
    assert len(probes(upstream)) == 1 and all(ONWARD in got.thought for got in replies)


@pytest.mark.parametrize(
    ("options", "fields"), [({"control": 1.0}, {}), ({}, {"tools": [{"type": "function", "function": {"name": "f"}}]})]
)
async def test_a_thought_that_will_not_be_ended_is_not_probed(options, fields):
    upstream = upstream_of()
    upstream.pause = 0.3
    async with serving(upstream, **options) as proxy:
        got = await proxy.ask(**fields)
    assert RECHECK in got.thought and not probes(upstream)
