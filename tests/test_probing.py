"""Probes: where the default spends one, and what it makes of the reply."""

import math

import pytest
from parts import RECHECK, SOLUTION, UNSTATED, actions, tokens
from scripted import KINDS, Scripted

from surefoot import Controller, Steer, asolve
from surefoot.control.controller import BaseController
from surefoot.control.events import FAILED, Probe, Probed
from surefoot.control.probing import ANSWER_PROBE
from surefoot.control.protocols import Reading
from surefoot.presets import Steering
from surefoot.text.thinking import TAGS

SURE = Probed("19}\n", (-0.001, -0.001, -0.9))
UNSURE = Probed("19}", (math.log(0.9), -0.001, -0.001))


def decide(thought, reply=SURE, **settings):
    """The actions, and how many probes were asked for."""
    steering = Steering.of(**settings)
    controller = BaseController(*steering.parts(), opened=TAGS, prober=steering.prober())
    seen = events = controller.feed(thought)
    while events and isinstance(events[-1], Probe | Steer):
        events = controller.reply(reply) if isinstance(events[-1], Probe) else controller.decline()
        seen = seen + events
    return actions(seen), sum(isinstance(event, Probe) for event in seen)


@pytest.mark.parametrize(
    ("reply", "action"),
    [
        (SURE, "end"),
        *((each, "suppress") for each in (UNSURE, None, Probed("19}"), Probed("}", (0,)), Probed("19", (0,)))),
    ],
)
def test_only_a_sure_and_whole_answer_ends_the_thought(reply, action):
    assert decide(f"{UNSTATED}{RECHECK} So", reply) == ([action], 1)


@pytest.mark.parametrize(
    ("thought", "settings"),
    [
        (f"{SOLUTION}{RECHECK} So", {}),
        (f"{UNSTATED}{RECHECK} So", {"tau": 1}),
        (f"{UNSTATED}{RECHECK} So", {"preset": "default-1"}),
        (f"{UNSTATED}{RECHECK} So</think>19", {}),
        (f"Part (a) first. {UNSTATED}{RECHECK} So", {}),
        (f"Okay, we need 4 * x + 6 = y. {RECHECK} So", {}),
    ],
    ids=["answered", "would be kept", "older preset", "late", "several parts", "far from an answer"],
)
def test_no_probe_is_spent_where_it_could_change_nothing(thought, settings):
    found, probes = decide(thought, **settings)
    assert len(found) == 1 and probes == 0


@pytest.mark.parametrize(("reply", "probes"), [(UNSURE, 3), (Probed("19}"), 1), (FAILED, 1)])
def test_probes_are_few_and_stop_on_an_engine_without_logprobs(monkeypatch, reply, probes):
    monkeypatch.setattr("surefoot.detect.stacked.Reading", lambda score, onset, *_: Reading(score, onset, None, 0.5))
    assert decide(f"{UNSTATED}{RECHECK} Then 24 - 5 = 19.\n\n" * 8, reply)[1] == probes


def test_the_public_controller_never_asks_for_one():
    assert isinstance(Controller().feed(f"<think>{UNSTATED}{RECHECK} So")[-1], Steer)


@pytest.mark.parametrize("kind", KINDS)
async def test_solve_probes_after_the_onset_and_counts_it(kind):
    async with Scripted(kind, [f"<think>{UNSTATED}{RECHECK} Four times six", "19} and on and on", "19"]) as server:
        reply = await asolve("?", engine=server.url)
    assert server.prompts[1].endswith(RECHECK + ANSWER_PROBE) and server.prompts[2].endswith(TAGS.ending)
    assert reply.answer == "19" and "boxed" not in reply.text and "a probe" in reply.decisions[0].reason
    assert reply.tokens.probe == len(tokens(ANSWER_PROBE + "19}")) or (kind == "ollama" and reply.tokens.probe > 3)


async def test_solve_goes_on_if_the_engine_refuses_a_probe():
    async with Scripted("vllm", [f"<think>{UNSTATED}{RECHECK} Four", "", " 19.</think>19"]) as server:
        server.fault = (1, 0, 400)
        reply = await asolve("?", engine=server.url)
    assert reply.answer == "19" and "probe was refused" in reply.warnings[0]
