"""A proxy in front of engines that are full, have ranks, or keep little in their caches."""

import asyncio
import json

import pytest
from harness import serving, until
from parts import RECHECK, UNSTATED
from upstream import ANSWER, Upstream, script

from surefoot.engines import connect
from surefoot.run.diagnose import diagnose
from surefoot.run.solve import asolve

OFF = {"X-Surefoot": "off"}


def engine(kind="vllm", room=None, ranks=1, gauges=True):
    """Only a probe lets its thought be ended."""
    upstream = Upstream(kind, script(thought=UNSTATED + RECHECK, check=" Four times 6 is"))
    upstream.room, upstream.ranks, upstream.gauges = room, ranks, gauges
    return upstream


async def stall(proxy, upstream, count=1, **fields):
    before, upstream.faults["stuck"] = len(upstream.fired), (None, 1, "stalls")
    tasks = [asyncio.create_task(proxy.ask("stuck", **fields)) for _ in range(count)]
    await until(lambda: len(upstream.fired) > before)
    return tasks


@pytest.mark.parametrize(("kind", "room"), [("vllm", 2), ("sglang", None), ("llama.cpp", None), ("ollama", 2)])
async def test_on_a_full_engine_every_probe_and_cut_is_made_and_none_is_queued(kind, room):
    async with serving(upstream := engine(kind, 2), room=room) as proxy:
        replies = await asyncio.gather(*(proxy.ask(f"How many, {name}?") for name in "abcdefgh"))
        assert sum(line.get("queued", 0) > 0 for line in await proxy.logged(count=8)) >= 6
    assert [(got.report["steered"], got.report["probes"]) for got in replies] == [(True, 1)] * 8
    assert not [leg for leg in upstream.queued if not leg.written] and max(leg.beside for leg in upstream.legs) <= 3


async def test_the_room_is_learned_from_the_gauges(monkeypatch):
    monkeypatch.setattr("surefoot.serve.admission.gauges.SECONDS", 0.02)
    async with serving(upstream := engine(room=2)) as proxy:
        stuck = await stall(proxy, upstream, 5, headers=OFF, stream=True)
        await until(lambda: [state.room for state in proxy.proxy.admission.states.values()] == [2])
        held = asyncio.create_task(proxy.ask())
        await until(lambda: len(proxy.proxy.admission.seats) == 6)
        metrics = (await proxy.get("/metrics")).data.decode()
        assert "surefoot_queued_requests 1.0" in metrics and upstream.waiting[0] == 3
        for task in stuck:
            task.cancel()
        assert (await held).content.strip() == ANSWER


def rooms(proxy):
    return [state.room for state in proxy.proxy.admission.states.values()]


async def test_the_room_is_learned_where_only_clients_have_the_key(monkeypatch):
    monkeypatch.setattr("surefoot.serve.admission.gauges.SECONDS", 0.02)
    upstream = engine(room=2)
    upstream.key = "theirs"
    async with serving(upstream, check_seconds=0.05, drain=0) as proxy:
        stuck = await stall(proxy, upstream, 5, headers=OFF | {"Authorization": "Bearer theirs"}, stream=True)
        await until(lambda: rooms(proxy) == [2], 3)
        for task in stuck:
            task.cancel()


async def test_gauges_that_fail_for_a_moment_do_not_let_the_queue_into_the_engine(monkeypatch):
    monkeypatch.setattr("surefoot.serve.admission.gauges.SECONDS", 0.02)
    async with serving(upstream := engine(room=2), drain=0) as proxy:
        stuck = await stall(proxy, upstream, 20, headers=OFF, stream=True)
        await until(lambda: rooms(proxy) == [2])
        sent, upstream.broken["/metrics"] = len(upstream.legs), 503
        upstream.requests.clear()
        await until(lambda: sum(path == "/metrics" for path, *_ in upstream.requests) >= 3, 3)
        assert len(upstream.legs) == sent < 20
        monkeypatch.setattr("surefoot.serve.admission.gauges.TRUSTED_SECONDS", 0)
        await until(lambda: len(upstream.legs) == 20)
        for task in stuck:
            task.cancel()


async def test_requests_that_wait_for_an_adapter_do_not_shrink_the_room(monkeypatch):
    monkeypatch.setattr("surefoot.serve.admission.gauges.SECONDS", 0.02)
    async with serving(upstream := engine(room=2), drain=0) as proxy:
        upstream.waits_for = "deferred"
        stuck = await stall(proxy, upstream, 5, headers=OFF, stream=True)
        await until(lambda: sum(path == "/metrics" for path, *_ in upstream.requests) >= 8)
        assert rooms(proxy)[0] > 5
        for task in stuck:
            task.cancel()


async def test_when_a_replica_dies_those_who_wait_ask_again_only_once(monkeypatch):
    upstreams = engine(), engine()
    async with serving(*upstreams, room=10, drain=0) as proxy:
        for each in upstreams:
            each.faults["stuck"] = None, 1, "stalls"
        stuck = [asyncio.create_task(proxy.ask("stuck", headers=OFF, stream=True)) for _ in range(70)]
        admission, sent = proxy.proxy.admission, []
        await until(lambda: len(admission.seats) == 70 and all(len(each.fired) == 10 for each in upstreams))
        monkeypatch.setattr(admission, "send", lambda message, send=admission.send: sent.append(send(message)))
        (dead := proxy.proxy.fleet.replicas[0]).http.up = False
        for seat in [seat for seat in admission.seats.values() if seat.held and seat.place[0] is dead]:
            seat.release()
        await until(lambda: not dead.load)
        assert 50 <= len(sent) < 100
        for task in stuck:
            task.cancel()


async def test_no_cut_goes_behind_a_queue_of_other_clients(monkeypatch):
    monkeypatch.setattr("surefoot.serve.admission.gauges.SECONDS", 0.02)
    monkeypatch.setattr("surefoot.serve.replicas.cut_cost.FREE_SECONDS", 0.25)
    upstream = Upstream()
    upstream.gauges, upstream.waiting[0], upstream.pause = True, 30, 0.3
    async with serving(upstream) as proxy:
        stuck = await stall(proxy, upstream)
        await until(lambda: any(state.wait for state in proxy.proxy.admission.states.values()))
        got = await proxy.ask()
        stuck[0].cancel()
    assert (got.said, got.content.strip(), upstream.trials) == (("watched", "busy"), ANSWER, [])


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages"])
@pytest.mark.parametrize("headers", [None, OFF], ids=["steered", "forwarded"])
async def test_overload_is_refused_at_once_and_other_routes_still_answer(path, headers):
    async with serving(upstream := engine(), room=1, queue=0) as proxy:
        stuck = await stall(proxy, upstream)
        got = await proxy.ask(path=path, headers=headers)
        assert (await proxy.send("/tokenize", json={"model": "toy", "prompt": "a"})).status == 200
        stuck[0].cancel()
    assert (got.status, got.headers["Retry-After"], got.said) == (429, "1", ("refused", "overloaded"))
    assert len(upstream.legs) == 1 and got.errors


async def test_a_request_that_waits_too_long_gets_a_503():
    upstream = engine()
    upstream.delay = 0.02
    async with serving(upstream, room=1, timeout=0.3) as proxy:
        slow = asyncio.create_task(proxy.ask(headers=OFF, stream=True))
        await until(lambda: upstream.legs)
        got = await proxy.ask(stream=True)
        slow.cancel()
    assert (got.status, got.headers["Retry-After"], len(upstream.legs)) == (503, "60", 1)


@pytest.mark.parametrize("headers", [None, OFF], ids=["steered", "forwarded"])
async def test_a_client_that_stops_reading_gives_up_its_seat(headers, monkeypatch):
    monkeypatch.setattr("surefoot.serve.client.STALL_SECONDS", 0.05)
    upstream = Upstream(texts=script(answer="x" * (15 << 20)))
    upstream.split = lambda text: [text[:8], *(text[at : at + 65536] for at in range(8, len(text), 65536))]
    upstream._continue = lambda written: upstream.texts[""]
    async with serving(upstream, room=1) as proxy:
        body = proxy.body(path="/v1/completions", prompt="Why?", stream=True, max_tokens=9999)
        async with proxy.session.post(proxy.url + "/v1/completions", json=body, headers=headers):
            assert (await asyncio.wait_for(proxy.ask(headers=OFF, max_tokens=1), 20)).status == 200


async def test_each_choice_waits_for_a_seat_of_its_own():
    async with serving(upstream := engine(room=2), room=2, queue=0) as proxy:
        got = await proxy.ask(n=5)
    assert len(got.report["cuts"]) == 5 and not [leg for leg in upstream.queued if not leg.written]


async def test_one_request_that_waits_for_its_first_token_does_not_change_the_others(monkeypatch):
    monkeypatch.setattr("surefoot.serve.replicas.cut_cost.FREE_SECONDS", 0.25)
    monkeypatch.setattr("surefoot.serve.replicas.cut_cost.CutCost.expected", lambda *_: (0, 0))
    upstream = engine(gauges=False)
    upstream.faults["slow"] = 0, 0, "stalls"
    async with serving(upstream) as proxy:
        slow = asyncio.create_task(proxy.ask("slow"))
        await until(lambda: upstream.fired)
        await asyncio.sleep(0.3)
        replies = await asyncio.gather(*(proxy.ask() for _ in range(8)))
        slow.cancel()
    assert [got.said for got in replies] == [("steered", None)] * 8


@pytest.mark.parametrize("kind", ["vllm", "sglang", "llama.cpp", "ollama"])
async def test_one_refused_probe_does_not_stop_the_others(kind):
    upstream = engine(kind)
    upstream.trial_fault, upstream.pause = (0, 400), 0.2
    async with serving(upstream) as proxy:
        assert not (await proxy.ask()).report["steered"] and upstream.fired
        upstream.trial_fault, upstream.pause = (None, None), 3
        assert (await proxy.ask()).report["steered"]


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
async def test_all_legs_of_a_reply_keep_to_one_rank(kind):
    async with serving(upstream := engine(kind, ranks=3)) as proxy:
        await asyncio.gather(*(proxy.ask(f"How many, {name}?") for name in "uvwxyz"))
        await proxy.ask("How many, then?", headers={"x-data-parallel-rank": "2"})
        async with connect(upstream.url) as own:
            await asyncio.gather(*(asolve(f"How many, {name}?", engine=own) for name in "abc"))
    ranks = {}
    for leg in upstream.legs + upstream.trials:
        ranks.setdefault(leg.question[10:11], []).append(leg.rank)
    assert all(len(each) == 3 and len(set(each)) == 1 for each in ranks.values()) and ranks["t"] == [2] * 3
    assert sorted(ranks[name][0] for name in "uvwxyz") == [0, 0, 1, 1, 2, 2]
    assert sorted(ranks[name][0] for name in "abc") == [0, 1, 2]


async def test_sglang_has_ended_a_leg_before_the_next_one_comes():
    async with serving(upstream := engine("sglang")) as proxy:
        assert (await proxy.ask()).report["steered"]
        assert upstream.aborts[upstream.legs[0].body["rid"]].is_set() and upstream.trials[0].beside == 0
        await proxy.ask(rid="a")
    assert not upstream.aborts["a"].is_set()


async def test_on_vllm_a_resume_goes_before_requests_of_its_own_priority():
    async with serving(upstream := engine()) as proxy:
        await proxy.ask(priority=5)
    assert [leg.headers.get("X-Vllm-Priority") for leg in upstream.legs + upstream.trials] == [None, "4", "4"]


@pytest.mark.parametrize("headers", [None, OFF], ids=["steered", "forwarded"])
async def test_a_conversation_stays_on_its_replica(headers):
    upstreams = [engine() for _ in range(4)]
    for each in upstreams:
        each.pause = 0
    async with serving(*upstreams) as proxy:
        messages = []
        for turn in range(6):
            messages.append({"role": "user", "content": f"How many, {turn}?"})
            messages.append((await proxy.ask(messages=messages, headers=headers)).chunks[0]["choices"][0]["message"])
    assert sum(bool(each.legs) for each in upstreams) == 1


async def test_resumes_that_read_the_thought_again_are_logged_with_the_flag(monkeypatch):
    monkeypatch.setattr("surefoot.serve.driver.FREE_TOKENS", 8)
    upstream = engine()
    upstream.cached = lambda *_: 0
    async with serving(upstream) as proxy:
        for _ in range(2):
            await proxy.ask()
        first, second = await proxy.logged(count=2)
    assert "warning" not in first and "--prefix-cache-retention-interval" in second["warning"]


@pytest.mark.parametrize(("kind", "flag"), [("vllm", "--prefix-cache-retention"), ("llama.cpp", "--swa-full")])
@pytest.mark.parametrize("checkpoints", [False, True])
async def test_doctor_names_the_flag_for_a_cache_of_checkpoints(kind, flag, checkpoints):
    async with engine(kind) as upstream, connect(upstream.url) as opened:
        upstream.cached = lambda read, leg: (
            0 if checkpoints and leg.body.get("max_tokens", 1) == 1 == leg.body.get("n_predict", 1) else read - 20
        )
        upstream._continue = lambda written: "<think>\nOne two three four five six seven."
        checks = {check.name: check async for check in diagnose(opened)}
    assert checks["cache"].status == "ok" and (flag in checks["rewind"].detail) == checkpoints, json.dumps(checks)
