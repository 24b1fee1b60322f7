"""The proxy's guard, before an engine whose answer changes whenever its thought is cut."""

import pytest
from fickle import ADMIN, CUT, WHOLE, Fickle, audited, bearer, events, metric, order
from harness import serving
from parts import QUESTION

from surefoot.jobs.judge import JudgeSettings
from surefoot.presets import Steering
from surefoot.serve.state.guards import standings

MATHS, SHORT = "What is $4 \\cdot 6 - 5$?", {"model": "toy", "kind": "short"}
ENOUGH = 12  # audits for a step, when every answer changes


@pytest.fixture(autouse=True)
def repeats_count(monkeypatch):
    monkeypatch.setattr("surefoot.serve.state.repeats.SECONDS", 0)


@pytest.fixture
def steered_with(monkeypatch):
    """The preset and max_loss of each reply's policy."""
    used, policy = [], Steering.policy
    monkeypatch.setattr(Steering, "policy", lambda of: (used.append((of.preset.name, of.max_loss)), policy(of))[1])
    return used


async def until_it_steps(proxy):
    before = len((await proxy.shown())["history"])
    for _ in range(ENOUGH):
        assert (await audited(proxy, QUESTION)).content.strip() == CUT
        if len(history := (await proxy.shown())["history"]) > before:
            return history[0]
    pytest.fail("The guard did not step.")


async def test_it_tightens_twice_and_stops_and_each_step_is_told_and_can_be_undone(steered_with):
    upstream = Fickle(models=["toy", "other"])
    async with serving(upstream, audit=1, admin_key=ADMIN, steering={"max_loss": 0.08}) as proxy:
        steps = []
        for max_loss, state in ((0.08, 1), (0.04, 1), (0.02, 2)):
            steered_with.clear()
            steps.append(await until_it_steps(proxy))
            assert set(steered_with) == {("default", max_loss)} and len(steered_with) > 5
            assert await metric(proxy, "guard_state", **SHORT) == state
        assert [each["now"] for each in steps] == ["max_loss 0.04", "max_loss 0.02", "off"]
        logged = await proxy.logged("guard", 3)
        assert [(each["now"], each["name"], each["kind"]) for each in logged][2] == ("off", "toy", "short")
        assert logged[0]["why"] == steps[0]["why"] and "over 8.0% of answers" in steps[0]["why"]

        upstream.pause = 0
        for stream in (False, True):
            got = await proxy.ask(QUESTION, stream=stream, surefoot="careful" if stream else None)
            assert (got.said, got.content.strip(), got.reports) == (("forwarded", "guard"), WHOLE, [])
        upstream.pause = 3
        await audited(proxy, MATHS)
        await audited(proxy, QUESTION, model="other")
        shown, made = await proxy.shown(), len(events(proxy, "audit")) - 2
        assert [(each["name"], each["count"]) for each in shown["reasons"]] == [("guard", 2)]
        assert await metric(proxy, "audits_total", **SHORT, outcome="changed") == made
        assert await metric(proxy, "guard_steps_total", **SHORT) == 3
        assert await metric(proxy, "guard_limit", **SHORT) == 0.08
        assert await metric(proxy, "changed_beyond_noise", **SHORT, bound="value") == pytest.approx(made / (made + 2))
        assert await metric(proxy, "saved_share", bound="value") == shown["saving"]["value"] < 0
        spent = [await metric(proxy, "audit_tokens_total", model=name) for name in ("toy", "other")]
        assert sum(spent) == shown["total"]["audit_tokens"] == sum(each["tokens"] for each in events(proxy, "audit"))

        for body, max_loss in (({"change": steps[2]["change"]}, 0.02), ({**SHORT, "clear": True}, 0.08)):
            assert (await order(proxy, "undo" if "change" in body else "controls", **body)).status == 200
            await audited(proxy, QUESTION)
            assert steered_with[-1] == ("default", max_loss)
        assert (await proxy.shown())["guards"][-1]["audits"] == 1


@pytest.mark.parametrize("own", ["wish", "control"])
async def test_what_a_client_has_for_itself_is_no_evidence_and_no_way_round_a_step(own, steered_with):
    async with serving(Fickle(), audit=1, admin_key=ADMIN, steering={"max_loss": 0.04}) as proxy:
        if own == "control":
            await order(proxy, preset="paper", key="sk-odd")
        fields = {"headers": bearer("sk-odd"), "surefoot": "paper" if own == "wish" else None}
        for _ in range(ENOUGH):
            await audited(proxy, QUESTION, **fields)
        shown = await proxy.shown()
        assert (shown["total"]["changed"], shown["guards"], steered_with[-1][0]) == (ENOUGH, [], "paper")
        await until_it_steps(proxy)
        assert (await audited(proxy, QUESTION, **fields)).report["preset"] == "default"
        assert steered_with[-1] == ("default", 0.02)


@pytest.mark.parametrize(("cut", "guard", "counted"), [(WHOLE, True, [ENOUGH]), (CUT, False, [])])
async def test_no_step_is_taken_if_no_answer_changes_or_there_is_no_guard(cut, guard, counted):
    async with serving(Fickle(cut), audit=1, guard=guard) as proxy:
        for _ in range(ENOUGH):
            await audited(proxy, QUESTION)
        shown = await proxy.shown()
    assert ([each["audits"] for each in shown["guards"]], shown["history"]) == (counted, [])
    assert shown["total"]["changed" if cut == CUT else "same"] == ENOUGH


async def test_a_dropped_audit_is_counted_with_its_cause_and_moves_no_guard():
    upstream = Fickle()
    upstream.faults[QUESTION] = 2, 3, "dies"
    async with serving(upstream, audit=1) as proxy:
        await audited(proxy, QUESTION)
        shown = await proxy.shown()
        assert await metric(proxy, "audits_dropped_total", model="toy", cause="error") == 1
    assert [(each["name"], each["count"]) for each in shown["dropped"]] == [("error", 1)]
    assert (shown["total"]["audits"], shown["guards"][0]["audits"]) == (0, 0) and shown["total"]["audit_tokens"] > 0


async def test_a_tightened_guard_holds_when_the_operator_turns_to_a_preset_with_no_max_loss():
    async with serving(upstream := Fickle(), audit=1, admin_key=ADMIN) as proxy:
        await audited(proxy, QUESTION)
        await order(proxy, **SHORT, max_loss=0.01)
        await order(proxy, preset="paper")
        upstream.pause = 0
        assert (await proxy.ask(QUESTION)).said == ("forwarded", "guard")


async def test_a_request_that_is_sent_again_and_again_is_evidence_once_in_a_while(monkeypatch):
    monkeypatch.setattr("surefoot.serve.state.repeats.SECONDS", 600)
    async with serving(Fickle(), audit=1) as proxy:
        for _ in range(ENOUGH):
            await audited(proxy, QUESTION)
        await audited(proxy, f"{QUESTION} ")
        shown = await proxy.shown()
        assert (shown["history"], shown["guards"][0]["audits"], shown["total"]["changed"]) == ([], 2, ENOUGH + 1)
        (standing,) = await proxy.proxy.store.read(standings)
        assert (standing.answers, standing.cut) == (2, 2)  # or repeats would raise the share that is cut
        monkeypatch.setattr("surefoot.serve.state.repeats.SECONDS", 0)
        await audited(proxy, QUESTION)
        assert (await proxy.shown())["guards"][0]["audits"] == 3


async def test_the_log_tells_once_that_the_judge_has_reached_its_cap():
    async with Fickle() as judging:
        judge = JudgeSettings(url=judging.url, model="toy", price=(1, 1), max_cost=0)
        async with serving(Fickle("Some are left, as I see it.", "A few, it seems."), audit=1, judge=judge) as proxy:
            for _ in range(2):
                await audited(proxy, QUESTION)
            assert [each.get("how") for each in events(proxy, "audit")] == ["judge failed"] * 2
            assert ["raise --max-cost" in each["warning"] for each in events(proxy, "judge_capped")] == [True]
