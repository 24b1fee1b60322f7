"""Replicas that are locked, down, hung or busy, or that are not alike."""

import asyncio

import pytest
from harness import serving, until
from upstream import ANSWER, KINDS, Upstream

from surefoot.engines.gateways import Router
from surefoot.engines.http import Http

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
        await until(lambda: not replica.http.up)
        assert (await proxy.ask(headers=KEY)).said == ("steered", None)
        await second.start(second.port)
        await until(lambda: replica.http.up)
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
        await until(lambda: not (known and proxy.proxy.fleet.replicas[1].http.up))
        undo = prefer_first(proxy)
        got = await proxy.ask()
        undo()
    assert (got.status, got.headers["Retry-After"]) == (429, "7")


async def test_a_passing_fault_is_tried_again_rather_than_on_a_replica_that_is_down():
    well, hung = Upstream(), Upstream()
    well.faults["How many?"] = 0, 20, "dies"
    async with serving(well, hung, check_seconds=0.05) as proxy:
        hung.broken |= {"/v1/models": 503, "/tokenize": "stalls"}
        await until(lambda: not proxy.proxy.fleet.replicas[1].http.up)
        assert (await asyncio.wait_for(proxy.ask(), 10)).content.strip() == ANSWER


async def test_a_replica_that_is_late_with_its_health_check_is_up_for_as_long_as_it_streams(monkeypatch):
    monkeypatch.setattr("surefoot.engines.http.CHECK_SECONDS", 0.1)
    monkeypatch.setattr("surefoot.engines.http.CONNECT_SECONDS", 1)
    upstream = Upstream()
    upstream.delay, upstream.pause = 0.05, 0
    async with serving(upstream, check_seconds=0.05) as proxy:
        http = proxy.proxy.fleet.replicas[0].http
        await until(lambda: http.up)
        asked = asyncio.create_task(proxy.ask(stream=True))
        await until(lambda: upstream.legs and http.streamed)
        upstream.broken["/v1/models"], before = "stalls", len(upstream.requests)
        await until(lambda: sum(path == "/v1/models" for path, *_ in upstream.requests[before:]) > 2)
        assert (await proxy.get("/health")).status == 200
        upstream.delay = 0
        assert (await asked).content.strip() == ANSWER
        await until(lambda: not http.up)


@pytest.mark.parametrize(
    ("cause", "tokens", "up"), [(TimeoutError(), 1, True), (TimeoutError(), 0, False), (OSError(), 1, False)]
)
async def test_a_connection_that_fails_means_down_unless_it_is_late_and_others_stream(cause, tokens, up):
    http = Http("http://127.0.0.1:1")
    Router(http, "model").streamed += tokens
    http.unreachable(cause)
    await http.close()
    assert http.up is up


async def test_a_request_leaves_a_replica_that_hangs_while_it_renders(monkeypatch):
    monkeypatch.setattr("surefoot.engines.http.DOWN_SECONDS", 0.1)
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
    monkeypatch.setattr("surefoot.run.driver.PLAN_SECONDS", 0.2)
    upstream = Upstream()
    upstream.delay, upstream.pause = 0.002, 0.5
    async with serving(upstream) as proxy:
        asked = asyncio.create_task(proxy.ask())
        await until(lambda: upstream.legs)
        upstream.broken["/tokenize"] = "stalls"
        got = await asyncio.wait_for(asked, 10)
    assert (got.said, got.content.strip()) == (("watched", "busy"), ANSWER)


async def test_a_request_leaves_a_new_replica_whose_trials_are_slow_and_is_steered(monkeypatch):
    monkeypatch.setattr("surefoot.run.capabilities.PATIENCE", 0.1)
    new, old = Upstream(), Upstream()
    new.broken["/v1/completions"] = "stalls"
    async with serving(new, old) as proxy:
        replica = proxy.proxy.fleet.replicas[0]
        with replica.busy():
            assert (await proxy.ask()).said == ("steered", None) and old.legs
        undo = prefer_first(proxy)
        first = asyncio.create_task(proxy.ask())
        await until(lambda: any(path == "/v1/completions" for path, *_ in new.requests))
        assert (await proxy.ask()).said == ("steered", None) and not new.legs
        first.cancel()
        undo()


async def test_requests_do_not_queue_behind_a_stalled_probe(monkeypatch):
    monkeypatch.setattr("surefoot.run.capabilities.PATIENCE", 0.1)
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


def model(kind, name, weights):
    upstream = Upstream(kind, models=[name])
    upstream.weights, upstream.pause = weights, 0
    return upstream


async def answering(proxy, upstreams, name):
    """The upstreams that requests for a model go to, when each in turn has the least load."""
    found = set()
    for replica in proxy.proxy.fleet.replicas:
        replica.load -= 1000
        before = [len(each.legs) for each in upstreams]
        await proxy.ask(model=name, headers={"X-Surefoot": "off"})
        replica.load += 1000
        found |= {number for number, each in enumerate(upstreams) if len(each.legs) > before[number]}
    return found


async def listed(proxy):
    return [entry["id"] for entry in (await proxy.get("/v1/models")).chunks[0]["data"]]


@pytest.mark.parametrize(
    "files",
    [[("model.gguf", 1), ("model.gguf", 2)], [("/a/model.gguf", 1), ("/b/model.gguf", 1)]],
    ids=["sizes", "paths"],
)
async def test_llamacpp_servers_whose_files_share_a_name_are_told_apart(files):
    upstreams = [model("llama.cpp", *file) for file in files * 2]
    async with serving(*upstreams) as proxy:
        assert await listed(proxy) == [files[0][0], "model.gguf@2"]
        for name, expected in (("model.gguf", {0, 2}), (files[0][0], {0, 2}), ("model.gguf@2", {1, 3})):
            assert await answering(proxy, upstreams, name) == expected
        assert await answering(proxy, upstreams, files[1][0]) == ({0, 2} if files[1][0] == "model.gguf" else {1, 3})
        upstreams[1].pause = upstreams[3].pause = 3
        assert (await proxy.ask(model="model.gguf@2", surefoot="paper")).report["steered"]
        assert (await proxy.logged(count=18))[-1]["model"] == "model.gguf@2"


@pytest.mark.parametrize("kind", KINDS)
async def test_another_model_of_the_same_name_is_not_a_spare(kind):
    pair = [model(kind, "toy", weights) for weights in ("org/one", "org/two")]
    async with serving(*pair, check_seconds=0.05) as proxy:
        assert await answering(proxy, pair, "toy") == {0}
        assert (await proxy.logged("not_a_replica"))[0]["upstream"] == pair[1].url
        await pair[0].die()
        await until(lambda: not proxy.proxy.fleet.replicas[0].http.up)
        assert (await proxy.ask()).status == 502 and not pair[1].legs


async def test_the_same_weights_in_other_places_or_engines_are_replicas():
    paths = "Org/Toy-8B", "/mnt/toy-8b/", "/cache/hub/models--Org--Toy-8B/snapshots/0a1b"
    upstreams = [*(model("vllm", "toy", path) for path in paths), model("llama.cpp", "toy", 1)]
    async with serving(*upstreams) as proxy:
        assert await answering(proxy, upstreams, "toy") == {0, 1, 2, 3}


async def test_a_stored_response_is_found_on_its_replica_by_any_worker():
    pair = [Upstream(key="sk-client"), Upstream(key="sk-client")]
    pair[0].stores = pair[1].stores = True
    async with serving(*pair) as one, serving(*(each.url for each in pair)) as other:

        async def send(proxy, method, path="", **body):
            return await proxy.send(f"/v1/responses{path}", method, json=body or None, headers=KEY)

        one.proxy.fleet.replicas[0].load += 1000
        first = (await send(one, "POST", model="toy", input="?")).chunks[0]["id"]
        one.proxy.fleet.replicas[0].load -= 1000
        undo = prefer_first(other)
        for named in ({"model": "toy"}, {}):
            assert (await send(other, "POST", previous_response_id=first, **named)).status == 200
        assert [len(each.stored) for each in pair] == [0, 4]  # one of them showed the proxy that it stores
        for method, rest in (("GET", ""), ("GET", "/input_items"), ("POST", "/cancel"), ("DELETE", "")):
            assert (await send(other, method, f"/{first}{rest}")).status == 200
        assert (await send(other, "GET", f"/{first}")).errors == [{"message": "no such response"}]
        undo()


async def test_a_stored_response_waits_for_no_other_replica_and_is_not_called_lost_with_its_own():
    hung, keeper = Upstream(), Upstream()
    hung.broken["/v1/responses/resp_1"], keeper.stored["resp_1"] = "stalls", {"id": "resp_1"}
    async with serving(hung, keeper) as proxy:
        assert (await asyncio.wait_for(proxy.get("/v1/responses/resp_1"), 5)).status == 200
        hung.broken.clear()
        await keeper.die()
        assert (await proxy.get("/v1/responses/resp_1")).status == 502


async def test_upstreams_come_and_go_with_their_file(tmp_path):
    async with Upstream() as old, Upstream() as new:
        (file := tmp_path / "upstreams").write_text(f"# GPUs\r\n{old.url}  # the first\r\n", "utf-16")
        old.room, old.faults["stuck"] = 1, (0, 5, "stalls")
        async with serving(upstream_file=str(file), room=1, check_seconds=0.02) as proxy:
            stuck = asyncio.create_task(proxy.ask("stuck"))
            await until(lambda: old.fired)
            waiting = asyncio.create_task(proxy.ask())
            await until(lambda: len(proxy.proxy.admission.seats) == 2)
            file.write_text(f"{old.url}\nnot a URL\n")
            assert f"{file}, line 2" in (await proxy.logged("reload_failed"))[0]["error"]
            file.write_text(new.url)
            assert (await waiting).said == ("steered", None) and not stuck.done()
            assert (await proxy.logged("upstream_removed"))[0]["upstream"] == old.url
            await old.die()
            assert (await stuck).content.strip() == ANSWER
