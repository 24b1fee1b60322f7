"""Audits in the background of a proxy."""

import asyncio

import pytest
from harness import CHAT, serving, until
from parts import RECHECK, SOLUTION
from upstream import CALL, CHECK, KINDS, Upstream, script

from surefoot.serve.app import Proxy

TOOLS = {"tools": [{"type": "function", "function": {"name": "record"}}]}
STEERED, UNSTEERED = "It is \\boxed{19}.", "It is \\boxed{21}."


@pytest.fixture
def audits(monkeypatch):
    done, note = [], Proxy._note_audit
    monkeypatch.setattr(Proxy, "_note_audit", lambda proxy, audit: (note(proxy, audit), done.append(audit)))
    return done


def engine(kind="vllm", steered=STEERED, unsteered=STEERED, **options):
    upstream = Upstream(kind, script(steered) | {"": script(unsteered)[""]}, **options)
    upstream.pause = 0.3
    return upstream


async def steered(proxy, upstream, **fields):
    """Only the client's own leg needs to pause for its cut."""
    upstream.pause, before = 3, len(upstream.legs)
    asked = asyncio.create_task(proxy.ask(**fields))
    await until(lambda: len(upstream.legs) > before + 1)
    upstream.pause = 0
    return await asked


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("fields", [None, ()], ids=["filed", "inline"])
async def test_the_model_finishes_unsteered_from_the_first_cut(kind, fields, audits):
    async with serving(upstream := engine(kind, fields=fields), audit=1) as proxy:
        got = await steered(proxy, upstream, seed=3, stream=True)
        await until(lambda: audits)
    (done,), finish = audits, upstream.legs[-1]
    assert finish.written == f"<think>\n{SOLUTION}{RECHECK}" and "seed" not in finish.body.get("options", finish.body)
    assert (done.audit.outcome, done.steered.text, done.unsteered[0].text) == ("same", STEERED, STEERED)
    assert done.thought.strip() == SOLUTION + RECHECK + CHECK and CHECK not in got.thought + got.content
    assert done.spent == len(finish.sent) - (1 if kind in ("llama.cpp", "ollama") else 3) - (kind == "sglang")
    assert done.audit.unsteered_tokens > done.spent and done.record.kind == "short"


@pytest.mark.parametrize("path", [CHAT, "/v1/messages", "/v1/responses"])
async def test_a_change_is_checked_against_the_models_own_noise(path, audits):
    async with serving(upstream := engine(unsteered=UNSTEERED), audit=1) as proxy:
        got = await steered(proxy, upstream, path=path)
        await until(lambda: audits)
    assert (audits[0].audit.outcome, audits[0].audit.excess, len(audits[0].unsteered)) == ("changed", 1, 3)
    assert got.content.strip() == STEERED


@pytest.mark.parametrize("kind", ["vllm", "llama.cpp", "ollama"])
@pytest.mark.parametrize(("count", "outcome"), [("19", "same"), ("21", "changed")])
async def test_tool_calls_are_compared_also_where_the_reply_must_be_made_afresh(kind, count, outcome, audits):
    async with serving(upstream := engine(kind, CALL, CALL.replace("19", count)), audit=1) as proxy:
        await steered(proxy, upstream, **TOOLS)
        await until(lambda: audits)
    assert audits[0].audit.outcome == outcome and audits[0].unsteered[0].calls[0]["function"]["name"] == "record"
    assert bool(upstream.legs[-1].written) == (kind != "ollama")


@pytest.mark.parametrize("room", [1, 4])
async def test_an_audit_gives_its_seat_to_a_client_and_then_goes_on(room, audits):
    upstream = engine()
    upstream.faults["How many?"] = 2, 3, "stalls"
    async with serving(upstream, audit=1, room=room) as proxy:
        await steered(proxy, upstream)
        await until(lambda: upstream.fired)
        assert (await asyncio.wait_for(proxy.ask("Who?", headers={"X-Surefoot": "off"}), 10)).status == 200
        await until(lambda: audits)
    first, second = upstream.legs[2], upstream.legs[-1]
    assert audits[0].audit.outcome == "same" and len(second.written) > len(first.written)
    assert audits[0].spent == len(first.sent) + len(second.sent) - 3


@pytest.mark.parametrize("limit", [None, "IDLE_PATIENCE", "_SMALL_BACKLOG"])
async def test_an_audit_waits_a_while_for_a_lone_client_to_finish(limit, audits, monkeypatch):
    if limit:
        monkeypatch.setattr(f"surefoot.serve.auditing.auditor.{limit}", 0)
    upstream = engine()
    upstream.faults["Who?"] = 0, 3, "stalls"
    async with serving(upstream, audit=1, room=4) as proxy:
        other = asyncio.create_task(proxy.ask("Who?", headers={"X-Surefoot": "off"}, stream=True))
        await until(lambda: upstream.fired)
        await steered(proxy, upstream)
        if not limit:
            await asyncio.sleep(0.5)
            assert not audits
            other.cancel()
        await until(lambda: audits)
        other.cancel()
    assert audits[0].audit.outcome == "same"


async def test_an_audit_that_has_lost_its_work_to_a_client_then_runs_beside_it(audits):
    upstream = engine("ollama", CALL, CALL)
    upstream.faults |= {"How many?": (2, 3, "stalls"), "Who?": (0, 3, "stalls")}
    async with serving(upstream, audit=1, room=4) as proxy:
        await steered(proxy, upstream, **TOOLS)
        await until(lambda: upstream.fired)
        other = asyncio.create_task(proxy.ask("Who?", headers={"X-Surefoot": "off"}, stream=True))
        await until(lambda: audits)
        assert not other.done() and audits[0].audit.outcome == "same"
        other.cancel()


@pytest.mark.parametrize("cause", ["error", "shutdown", "backlog", "busy"])
async def test_an_audit_that_is_dropped_says_why(cause, audits, monkeypatch):
    upstream = engine()
    upstream.faults["How many?"] = 2, 3, {"error": "dies"}.get(cause, "stalls")
    monkeypatch.setattr("surefoot.serve.auditing.auditor.MOST_AUDITS", 9 * (cause != "backlog"))
    monkeypatch.setattr("surefoot.serve.auditing.auditor.PATIENCE", 0.01 if cause == "busy" else 60)
    monkeypatch.setattr("surefoot.serve.auditing.auditor._SMALL_BACKLOG", 0)
    async with serving(upstream, audit=1, room=1) as proxy:
        await steered(proxy, upstream)
        await until(lambda: audits or upstream.fired)
        if cause == "busy":
            upstream.delay = 0.001
            await proxy.ask("Who?", headers={"X-Surefoot": "off"}, stream=True)
        elif cause == "shutdown":
            await proxy.proxy.auditor.close()
        await until(lambda: audits)
    assert [(each.dropped, each.audit, each.spent > 0) for each in audits] == [(cause, None, cause != "backlog")]


async def test_only_a_reply_that_was_cut_is_audited(audits):
    async with serving(upstream := engine(), audit=1) as proxy:
        upstream.pause = 0
        await proxy.ask(reasoning_effort="high")
        await proxy.ask(headers={"X-Surefoot": "off"})
    assert (audits, len(upstream.legs)) == ([], 2)
