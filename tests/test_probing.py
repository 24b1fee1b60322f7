"""Probes: where the default spends one, and what it makes of the reply."""

import math

import pytest
from parts import QUESTION, RECHECK, SOLUTION, UNSTATED, Keyword, Sure, actions, tokens
from scripted import KINDS, Scripted

from surefoot import Controller, Steer, TrialAnswer, asolve
from surefoot.control.controller import BaseController, Parts
from surefoot.control.probes import ANSWER_PROBE, FAILED, Probe, trial_answer
from surefoot.control.request import Request
from surefoot.presets import Steering
from surefoot.text.formats import TAGS

SURE = trial_answer("19}\n", (-0.001, -0.001, -0.9))
UNSURE = trial_answer("19}", (math.log(0.9), -0.001, -0.001))
STATED, BARE = "The answer is 19. Check it. So", "So 19. Check it. So"


def decide(thought, *replies, p=0.9, question=QUESTION, **settings):
    """The actions, and how many probes were asked for. The last reply repeats."""
    parts = Parts(Keyword(), Sure(p), Steering.of(**settings).policy(), Request.of(question))
    controller, replies = BaseController(parts, opened=TAGS, probes=True), list(replies)
    seen = events = controller.feed(thought)
    while events and isinstance(events[-1], Probe | Steer):
        if isinstance(events[-1], Steer):
            events = controller.decline()
        else:
            events = controller.reply(replies.pop(0) if replies[1:] else replies[0])
        seen = seen + events
    return actions(seen), sum(isinstance(event, Probe) for event in seen)


def chances(*each):
    return trial_answer("19}", (*map(math.log, each), -2.0))


@pytest.mark.parametrize("thought", [STATED, BARE])
@pytest.mark.parametrize(
    ("reply", "action"),
    [
        *((each, "end") for each in (SURE, chances(0.991), chances(0.985, 0.999))),
        *((each, "keep") for each in (UNSURE, chances(0.99), chances(0.97, 1.0))),
        *(
            (each, "keep")
            for each in (None, FAILED, trial_answer("19}", ()), trial_answer("}", (0,)), trial_answer("19", (0,)))
        ),
        (trial_answer("19}", (14.2, 11.0, 9.5)), "keep"),  # raw logits
    ],
)
def test_only_a_sure_and_whole_answer_ends_the_thought(thought, reply, action):
    assert decide(thought, reply) == ([action], 1)


def test_the_model_is_asked_however_sure_the_text_is():
    assert decide(STATED, UNSURE, p=0.999) == (["keep"], 1)


@pytest.mark.parametrize(
    ("thought", "settings"),
    [
        (STATED, {"p": 0.8}),
        (STATED, {"preset": "paper"}),
        (f"{STATED}</think>19", {}),
        (STATED, {"question": f"{QUESTION} And how many boxes?"}),
        (BARE, {"preset": "eager", "p": 0.999}),
        (f"First the sum, then I will draft a short note. {STATED}", {}),
    ],
    ids=["would be kept", "paper", "late", "open request", "no answer under a risk", "more to do"],
)
def test_no_probe_is_spent_where_it_could_change_nothing(thought, settings):
    found, probes = decide(thought, SURE, **settings)
    assert len(found) == 1 and found != ["end"] and probes == 0


@pytest.mark.parametrize("preset", ["careful", "balanced", "eager"])
def test_the_risk_presets_probe_too(preset):
    assert [decide(STATED, reply, p=0.999, preset=preset) for reply in (SURE, UNSURE)] == [(["end"], 1), (["keep"], 1)]


@pytest.mark.parametrize("preset", ["default", "careful", "balanced", "eager"])
@pytest.mark.parametrize("reply", [None, FAILED, trial_answer("19}", ())])
def test_without_a_probe_every_preset_is_careful(preset, reply):
    least = Steering.of("careful").threshold
    found = [
        decide(text, reply, p=p, preset=preset)[0] for text, p in ((STATED, least), (STATED, 0.999), (BARE, 0.999))
    ]
    assert found == [["keep"], ["end"], ["keep"]]


def test_the_text_alone_does_not_overrule_a_model_that_was_unsure():
    assert decide(f"{STATED} 19. {STATED}", UNSURE, None, p=0.999) == (["keep", "keep"], 2)


@pytest.mark.parametrize(("reply", "probes"), [(UNSURE, 8), (None, 8), (trial_answer("19}", ()), 1), (FAILED, 1)])
def test_probes_have_no_limit_but_stop_on_an_engine_without_logprobs(reply, probes):
    assert decide("Check it. Check again. Then 24 - 5 = 19.\n\n" * 8, reply)[1] == probes


def test_the_public_controller_never_asks_for_one():
    assert isinstance(Controller(messages=QUESTION).feed(f"<think>{SOLUTION}{RECHECK} So")[-1], Steer)
    assert actions(Controller(messages=QUESTION).feed(f"<think>{UNSTATED}{RECHECK} So")) == ["keep"]


@pytest.mark.parametrize("kind", KINDS)
async def test_solve_probes_after_the_onset_and_counts_it(kind):
    async with Scripted(kind, [f"<think>{UNSTATED}{RECHECK} Four times six", "19} and on and on", "19"]) as server:
        reply = await asolve(QUESTION, engine=server.url)
    assert server.prompts[1].endswith(RECHECK + ANSWER_PROBE) and server.prompts[2].endswith(TAGS.ending)
    assert reply.answer == "19" and "boxed" not in reply.text
    assert reply.decisions[0].trial == TrialAnswer("19", pytest.approx(0.999, abs=1e-4))
    assert reply.tokens.probe == len(tokens(ANSWER_PROBE + "19}")) or (kind == "ollama" and reply.tokens.probe > 3)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("fault", [400, 429, 503, "dies", "rubbish", "error", "stops"])
async def test_solve_goes_on_if_a_probe_fails(kind, fault):
    async with Scripted(kind, [f"<think>{UNSTATED}{RECHECK} Four", "19}", " 19.</think>19"]) as server:
        server.fault = (1, 0, fault)
        reply = await asolve(QUESTION, engine=server.url)
    assert reply.answer == "19" and "probe was refused" in reply.warnings[0] and "settled" not in reply.text
