"""Replicas that are locked, down, hung or busy."""

import asyncio

import pytest
from harness import serving, until
from upstream import ANSWER, Upstream

KEY = {"Authorization": "Bearer sk-client"}


def prefer_first(proxy):
    """Returns how to undo it."""
    replica = proxy.proxy.fleet.replicas[1]
    replica.load += 1000
    return lambda: setattr(replica, "load", replica.load - 1000)


async def test_a_locked_replica_that_comes_late_is_found_with_a_clients_key():
    first, second = Upstream(key="sk-client"), Upstream(key="sk-client")
    async with serving(first, second, check_seconds=0.05) as proxy:
        replica = proxy.proxy.fleet.replicas[1]
        await second.die()
        await until(lambda: not replica.link.up)
        assert (await proxy.ask(headers=KEY)).said == ("steered", None)
        await second.start(second.port)
        await until(lambda: replica.link.up)
        await proxy.ask(headers=KEY)
        await first.die()
        assert (await proxy.ask(headers=KEY)).said == ("steered", None) and second.legs


async def test_one_clients_refusal_does_not_hide_the_models_from_the_others():
    async with serving(upstream := Upstream(key="sk-client"), check_seconds=0.05) as proxy:
        await proxy.ask(headers=KEY)
        upstream.broken["/v1/models"] = 400
        await asyncio.sleep(0.1)
        assert (await proxy.ask(headers=KEY, model="nobody")).status == 404
        assert (await proxy.ask(headers=KEY)).said == ("steered", None)


@pytest.mark.parametrize("known", [True, False])
async def test_a_dead_spare_does_not_hide_the_others_answer(known):
    busy, dead = Upstream(), Upstream()
    busy.faults["How many?"] = None, 0, 429
    async with serving(busy, dead, check_seconds=0.05 if known else 60) as proxy:
        await dead.die()
        await until(lambda: not (known and proxy.proxy.fleet.replicas[1].link.up))
        undo = prefer_first(proxy)
        got = await proxy.ask()
        undo()
    assert (got.status, got.headers["Retry-After"]) == (429, "7")


async def test_a_passing_fault_is_tried_again_rather_than_on_a_replica_that_is_down():
    well, hung = Upstream(), Upstream()
    well.faults["How many?"] = 0, 20, "dies"
    async with serving(well, hung, check_seconds=0.05) as proxy:
        hung.broken |= {"/v1/models": 503, "/tokenize": "stalls"}
        await until(lambda: not proxy.proxy.fleet.replicas[1].link.up)
        assert (await asyncio.wait_for(proxy.ask(), 10)).content.strip() == ANSWER


async def test_a_request_leaves_a_replica_that_hangs_while_it_renders(monkeypatch):
    monkeypatch.setattr("surefoot.serve.link.DOWN_SECONDS", 0.1)
    hung, well = Upstream(), Upstream()
    hung.broken["/tokenize"] = "stalls"
    async with serving(hung, well, check_seconds=0.05) as proxy:
        undo = prefer_first(proxy)
        asked = asyncio.create_task(proxy.ask())
        await until(lambda: any(path == "/tokenize" for path, *_ in hung.requests))
        hung.broken["/v1/models"] = 503
        assert (await asyncio.wait_for(asked, 10)).said == ("steered", None)
        undo()


async def test_a_stalled_tokenizer_costs_the_cut_and_not_the_reply(monkeypatch):
    monkeypatch.setattr("surefoot.serve.strand.PLAN_SECONDS", 0.2)
    upstream = Upstream()
    upstream.delay, upstream.pause = 0.002, 0.5
    async with serving(upstream) as proxy:
        asked = asyncio.create_task(proxy.ask())
        await until(lambda: upstream.legs)
        upstream.broken["/tokenize"] = "stalls"
        got = await asyncio.wait_for(asked, 10)
    assert (got.said, got.content.strip()) == (("watched", "busy"), ANSWER)


async def test_requests_do_not_queue_behind_a_stalled_probe(monkeypatch):
    monkeypatch.setattr("surefoot.serve.probes.PATIENCE", 0.1)
    upstream = Upstream()
    upstream.pause, upstream.broken["/v1/completions"] = 0, "stalls"
    async with serving(upstream, timeout=1) as proxy:
        replies = await asyncio.gather(*(proxy.ask() for _ in range(5)))
    assert sorted(got.status for got in replies) == [200] * 4 + [504]


async def test_a_request_that_is_refused_inside_the_stream_keeps_its_status():
    pair = [Upstream(), Upstream()]
    pair[0].faults = pair[1].faults = {"How many?": (None, 0, "invalid")}
    async with serving(*pair) as proxy:
        got = await proxy.ask()
    assert (got.status, got.errors[0]["message"], sum(len(each.legs) for each in pair)) == (400, "bad schema", 2)


async def test_browsers_get_their_preflight_and_the_merged_list():
    pair = [Upstream(key="sk-far"), Upstream(key="sk-far", models=["other"])]
    async with serving(*pair, own_key="sk-client", upstream_key="sk-far") as proxy:
        asked = await proxy.send("/v1/models", "OPTIONS", headers={"Access-Control-Request-Method": "GET"})
        assert "Authorization" not in pair[0].requests[-1][2]
        listed = await proxy.get("/v1/models", headers=KEY | {"Cookie": "x" * 7000})
        assert (await proxy.send("/v1/models", "OPTIONS", headers={"Cookie": "x" * 20000})).status == 401
    assert [got.headers["Access-Control-Allow-Origin"] for got in (asked, listed)] == ["*", "*"]
    assert len(listed.chunks[0]["data"]) == 2


@pytest.mark.parametrize(("kind", "said"), [("vllm", ("watched", "busy")), ("llama.cpp", ("steered", None))])
async def test_no_cut_is_made_behind_a_queue_unless_the_resume_can_skip_it(kind, said, monkeypatch):
    monkeypatch.setattr("surefoot.serve.payoff.FREE_SECONDS", 0.25)
    upstream = Upstream(kind)
    upstream.pause, upstream.faults["queued"] = 0.5, (0, 0, "stalls")
    async with serving(upstream) as proxy:
        queued = asyncio.create_task(proxy.ask("queued"))
        await until(lambda: upstream.fired)
        await asyncio.sleep(0.6)
        assert (await proxy.ask()).said == said
        queued.cancel()
