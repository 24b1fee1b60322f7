"""The risk dial: its bound, what counts as lost, and the presets that go by it."""

import json
import random

import numpy as np
import pytest
from parts import QUESTION, THOUGHT, units
from processes import surefoot

from surefoot import Controller, Decision, Pool, SurefootError, Unit, replay
from surefoot.control.policies import EndWhenSure
from surefoot.control.policy import Thought
from surefoot.control.protocols import Estimate
from surefoot.control.request import Request
from surefoot.experience.fitting.calibration import Risks, problems_needed
from surefoot.experience.table import Table
from surefoot.presets import DATA, PRESETS, Steering, every_preset, granted
from surefoot.run.replay import always_sure, shadow_events
from surefoot.text.sentences import split

EXAMPLES = [json.loads(line)["text"] for line in (DATA / "examples.jsonl").read_text("utf-8").splitlines()]


def thought(name, *checks, **more):
    """Each check is its estimate, whether it is necessary, and whether an answer came before it."""
    made, since = [], 0
    for at, (p, necessary, answered) in enumerate(checks):
        fields = {"position": at, "earlier": at, "answered": answered, "since_answer": since, "problem": name} | more
        made.append((Unit(id=f"{name}:{at}", necessary=necessary, onset="Check.", before="", **fields), p))
        since += answered
    return made


def risks_of(*thoughts):
    made, estimates = zip(*(pair for each in thoughts for pair in each), strict=True)
    return Risks.of(Table.of(made, 300, keep_text=False), np.array(estimates))


def test_a_check_is_lost_by_its_own_estimate_or_by_an_earlier_ending():
    risks = risks_of(
        thought("skipped", (0.7, True, False)),
        thought("ended", (0.9, False, True), (0.1, True, True)),
        thought("signalled before", (0.99, False, False), (0.1, True, False)),
        thought("ended after", (0.1, True, True), (0.99, False, True)),
        thought("never wrong", (0.99, False, True)),
    )
    assert risks.problems == 4
    assert [risks.bound(tau) for tau in (0.4, 0.6, 0.7, 0.89, 0.9)] == pytest.approx([1, 0.6, 0.4, 0.4, 0.2])
    assert [risks.threshold(risk) for risk in (0.19, 0.2, 0.5)] == [None, 0.9, 0.7]
    assert (problems_needed(0.2), problems_needed(0.19), problems_needed(0.05)) == (4, 5, 19)


def test_a_problem_counts_once_however_many_checks_it_has():
    risks = risks_of(
        thought("long", *[(0.9, True, False)] * 9, (0.1, True, False)), thought("short", (0.1, True, False))
    )
    assert risks.bound(0.8) == pytest.approx((0.9 + 1) / 3)


def test_a_thought_that_names_no_problem_is_one():
    risks = risks_of(thought("a", (0.9, False, True), (0.1, True, True), (0.1, True, True), problem=""))
    assert (risks.problems, risks.bound(0.8), risks.bound(0.9)) == (1, 1, 0.5)


def test_a_check_that_is_missing_from_the_pool_may_have_ended_the_thought():
    others = thought("other", (0.9, False, True), (0.9, False, True), (0.9, False, True))
    assert risks_of(others, thought("thinned", (0.1, True, True))).bound(0.8) == 0.5
    assert risks_of(others, thought("thinned", (0.1, True, True), since_answer=1)).bound(0.8) == (0.75 + 1) / 2


def test_a_thought_that_could_have_been_cut_says_nothing_of_the_risk():
    assert risks_of(thought("a", (0.1, True, True), partial=True), thought("b", (0.9, True, True))).problems == 1


def action_if_sure(deciding):
    try:
        deciding.send(always_sure(next(deciding)))
    except StopIteration as done:
        return done.value.action


@pytest.mark.parametrize("risk", [0.1, 0.3])
def test_the_bound_holds_for_the_real_policy_on_new_problems_and_is_not_idle(risk):
    rng = random.Random(0)

    def problem(number):
        hard, answer_at = rng.random(), rng.randrange(4)
        needs = [rng.random() < 0.5 * hard for _ in range(rng.randrange(1, 7))]
        checks = [(rng.betavariate(3 if need else 6, 1.5), need, at >= answer_at) for at, need in enumerate(needs)]
        return thought(f"problem {number}", *checks)

    losses, asked, (onset,) = [], Request.of(QUESTION), split("Check.")
    for _ in range(40):
        tau = risks_of(*map(problem, range(70))).threshold(risk)
        for checks in map(problem, range(100)):
            policy = EndWhenSure(tau=tau, tau_alone=1, needs_answer=True, probes_left=99)
            lost, ended = [], False
            for unit, p in checks:
                so_far = Thought(asked, sentence=onset, candidate=onset if unit.answered else None)
                ended = ended or action_if_sure(policy.on_recheck(so_far, Estimate(p))) == "end"
                lost += [ended] * unit.necessary
            losses += [np.mean(lost)] if lost else []
    assert risk / 2 < np.mean(losses) <= risk


def test_less_risk_never_acts_sooner():
    def first_ends(answerer, **settings):
        decided = (shadow_events(text, Steering.of(**settings), Request.of(QUESTION), answerer) for text in EXAMPLES)
        return [next((e.start for e in each if isinstance(e, Decision) and e.action == "end"), 1e9) for each in decided]

    names = ("careful", "balanced", "eager")
    careful, balanced, eager = (first_ends(always_sure, preset=name) for name in names)
    assert all(a >= b >= c for a, b, c in zip(careful, balanced, eager, strict=True))
    assert first_ends(always_sure, risk=PRESETS["careful"].risk) == careful != eager
    assert all(first_ends(None, preset=name) == careful for name in (*names, "default"))  # where no probe can be made


def test_tau_is_a_floor_under_a_risk():
    assert [replay(THOUGHT, messages=QUESTION, risk=0.3, tau=tau)[0].action for tau in (0, 1)] == ["end", "keep"]
    assert Steering.of(risk=0.05, tau=0.1).threshold == Steering.of("careful").threshold > 0.9


@pytest.mark.parametrize(
    ("own", "risk", "allowed"),
    [
        ("off", None, set()),
        ("careful", None, {"careful"}),
        ("eager", None, {"careful", "balanced", "eager"}),
        ("default", 0.1, {"careful", "default"}),
        ("default", None, set(PRESETS) - {"eager"}),  # whose threshold is lower
        ("paper", None, {"paper"}),
    ],
)
def test_a_client_can_only_ask_for_less_steering(own, risk, allowed):
    steerings = every_preset(own, risk=risk)
    for name, wished in steerings.items():
        assert granted(steerings.get(own), wished) is (wished if name in allowed else steerings.get(own))
    assert granted(steerings.get(own), None) is None


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"risk": 0.95}, "0.05 keeps 95%"),
        ({"risk": 0}, "from 0.001"),
        ({"risk": float("nan")}, "from 0.001"),
        ({"risk": 0.002}, "499 problems"),
        ({"risk": 0.1, "preset": "careful"}, "careful has a risk of 0.05"),
        ({"risk": 0.1, "preset": "paper"}, "paper takes no risk"),
    ],
)
def test_a_risk_that_cannot_be_promised_is_refused(settings, message):
    with pytest.raises(SurefootError, match=message):
        Controller(**settings)


def test_a_small_pool_serves_the_default_and_promises_nothing(tmp_path):
    Pool.build(units(70, 20)).save(file := tmp_path / "small.pool")
    with pytest.raises(SurefootError, match=r"19 problems .* 10 do"):
        every_preset("careful", pool=file)
    steerings = every_preset(pool=file, risk=0.2)
    assert [steerings[name].risk for name in ("paper", "default", "careful")] == [None, 0.2, 0.05]
    assert steerings["default"].threshold < steerings["careful"].threshold == 1


async def test_the_flag_the_variable_and_the_file(tmp_path):
    async def action(*flags, **variables):
        _, out, _ = await surefoot(
            "replay", "-", "--json", "--question", QUESTION, *flags, stdin=THOUGHT, cwd=tmp_path, **variables
        )
        return json.loads(out)["rechecks"][0]["action"]

    (tmp_path / "surefoot.toml").write_text("risk = 0.01")
    assert [await action(), await action("--risk=0.3"), await action(SUREFOOT_RISK="0.3")] == ["keep", "end", "end"]
