"""`surefoot bench`: what it sends, what it counts, and what it makes of that."""

import asyncio
import json
from contextlib import asynccontextmanager
from xml.dom import minidom

import pytest
from click.testing import CliRunner
from parts import QUESTION, tokens
from processes import surefoot
from upstream import ANSWER, Upstream, script

from surefoot.cli import bench
from surefoot.engines import connect
from surefoot.errors import SurefootError
from surefoot.jobs.progress import Progress
from surefoot.serve.bench import arms, load
from surefoot.serve.bench.figures import summarise
from surefoot.serve.bench.load import LoadPlan, TimedReply
from surefoot.serve.bench.workload import fresh, read_requests

CHAT = {"messages": [{"role": "user", "content": QUESTION}]}


@asynccontextmanager
async def direct(**options):
    async with Upstream(**options) as upstream, connect(upstream.url) as engine:
        upstream.pause = 0
        async with arms.opened(engine, upstream.url, {}, 300) as opened:
            yield upstream, opened


class Patient(Upstream):
    """Of five arms, it leaves the third and the fifth all the time that they need to break off a first leg."""

    async def _stream(self, request, leg, *more):
        firsts = [each for each in self.legs if QUESTION in each.question and not each.written]
        self.pause = 30 * (not leg.written and len(firsts) % 5 in (3, 0))
        return await super()._stream(request, leg, *more)


def written(tmp_path, *rows):
    (file := tmp_path / "requests.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


async def test_every_arm_runs_through_real_proxies_which_ignore_those_in_service(tmp_path):
    file = written(tmp_path, CHAT | {"top_p": 0.5, "max_completion_tokens": 5})
    async with Patient("llama.cpp", key="sk-toy") as upstream:
        flags = ("--clients=1", "--requests=1", "--budget=300", "--overhead", "--json", "--plot", tmp_path / "p.svg")
        own = {"SUREFOOT_API_KEY": "sk-toy", "SUREFOOT_MAX_TOKENS": "900"}
        own |= {"SUREFOOT_RECORD": "kept.jsonl", "SUREFOOT_SHADOW": "1"}
        status, out, err = await surefoot("bench", file, "--engine", upstream.url, *flags, cwd=tmp_path, **own)
    assert status == 0, err
    result, whole = json.loads(out), len(tokens(script()[""]))
    by_arm = {each["arm"]: each for each in result["results"]}
    assert (result["version"], result["room"]) == (1, 256) and result["complete"] and "10 of 10 measured replies" in err
    assert {arm: (each["cuts"], each["probe_tokens"] > 0) for arm, each in by_arm.items()} == {
        "direct": (0, False),
        "budget": (0, False),
        "steered": (1, True),
        "watched": (0, False),
        "probed": (0, True),
    }
    assert by_arm["direct"]["tokens"] == by_arm["watched"]["tokens"] == whole < by_arm["probed"]["tokens"]
    assert by_arm["probed"]["probe_tokens"] == by_arm["steered"]["probe_tokens"]
    firsts = [leg for leg in upstream.legs if QUESTION in leg.question and not leg.written]
    assert len({leg.question for leg in firsts}) == 10 and {leg.body["top_p"] for leg in firsts} == {0.5}
    assert sum(leg.body.get("thinking_budget_tokens") == 300 for leg in firsts) == 2
    assert not (tmp_path / "kept.jsonl").exists()
    labels = {text.firstChild.data for text in minidom.parse(str(tmp_path / "p.svg")).getElementsByTagName("text")}
    assert {*by_arm, "Replies an hour", "Wait for the answer, p95, s"} <= labels


@pytest.mark.parametrize("fields", [None, ()], ids=["parsed", "inline"])
async def test_the_wait_is_for_the_answer_and_not_for_the_thought(monkeypatch, fields):
    clock = iter(range(10_000))
    monkeypatch.setattr(load, "perf_counter", lambda: next(clock))  # a tick for each chunk
    async with direct(fields=fields) as (_, (arm, _)):
        reply = await load.ask(arm, CHAT, TimedReply(0))
        stopped = await load.ask(arm, CHAT | {"max_tokens": 20}, TimedReply(0))
    assert reply.answered and 0 <= reply.seconds - reply.wait - len(tokens(ANSWER)) <= 3
    assert reply.awaited == pytest.approx(reply.tokens - len(tokens(ANSWER)), rel=0.1)
    assert (stopped.answered, stopped.tokens, stopped.wait) == (False, 20, stopped.seconds - 1)


async def test_a_refusal_is_sent_again_and_a_broken_reply_is_an_error(monkeypatch):
    monkeypatch.setattr("surefoot.engines.http._retry_after", lambda _: 0.001)
    async with direct() as (upstream, (arm, _)):
        upstream.faults[QUESTION] = (0, None, 429)
        refused = await load.ask(arm, CHAT, TimedReply(0))
        upstream.faults[QUESTION] = (None, 5, "stops")
        broken = await load.ask(arm, CHAT, TimedReply(0))
    assert (refused.refusals, refused.error, refused.answered) == (1, None, True)
    assert "broke off" in broken.error


async def test_it_gives_up_on_an_engine_that_keeps_failing():
    async with direct() as (upstream, (arm, _)):
        upstream.broken["/v1/chat/completions"] = 500
        plan = LoadPlan([CHAT], 100, [2], 1)
        with pytest.raises(SurefootError, match="first request of the arm 'direct' failed"):
            await plan.run([arm], Progress())
        with pytest.raises(SurefootError, match="23 requests on end"):
            await plan._take(plan.stints([arm])[0], Progress())


@pytest.mark.parametrize("stop", [KeyboardInterrupt, SurefootError])
async def test_a_run_that_is_cut_short_reports_the_rounds_that_every_arm_finished(monkeypatch, stop):
    turns = iter(range(5))

    async def take(*_):
        if next(turns, None) is None:
            raise stop
        return [TimedReply(0, seconds=2, wait=1, tokens=10)]

    monkeypatch.setattr(LoadPlan, "_take", take)
    monkeypatch.setattr(arms, "proxy_flags", lambda *_: {})
    monkeypatch.setattr("signal.signal", lambda *_: None)  # which only the main thread may call
    async with Upstream() as upstream:
        upstream.pause = 0
        flags = ["--engine", upstream.url, "--clients=2", "--budget=300", "--json"]
        ran = await asyncio.to_thread(CliRunner().invoke, bench.command, flags)
    result = json.loads(ran.stdout)
    assert ran.exit_code and not result["complete"] and "cut short" in ran.stderr
    assert {each["arm"]: each["requests"] for each in result["results"]} == {"direct": 2, "budget": 2}


async def test_neither_the_ramp_nor_the_drain_is_measured(monkeypatch):
    """An engine with room for 2 takes a tick for each reply, so it makes 2 a tick, and each of 8 clients waits 4."""
    queue, now = [], 0

    async def ask(_arm, _request, reply):
        queue.append(done := asyncio.Event())
        start = now
        await done.wait()
        reply.seconds = now - start
        return reply

    monkeypatch.setattr(load, "ask", ask)
    plan = LoadPlan([CHAT] * 3, 3, [8], 1)
    taking = asyncio.create_task(plan._take(plan.stints([arms.Arm("direct", None, {})])[0], Progress()))
    while not taking.done():
        if len(queue) == 8:
            now += 1
            queue.pop(0).set(), queue.pop(0).set()
        await asyncio.sleep(0)
    (entry,) = summarise({8: {"direct": [taking.result()]}})
    assert sorted(each.request for each in taking.result()) == [0, 0, 1, 1, 2, 2]
    assert (entry["replies_an_hour"], entry["seconds"]) == (2 * 3600, {"p50": 4, "p95": 4})


def test_arms_take_turns_on_the_same_requests():
    three = [arms.Arm(name, None, {}) for name in ("direct", "steered", "watched")]
    turns = [(t.clients, t.arm.name[0], *t.measured) for t in LoadPlan([CHAT] * 2, 2, [1, 4], 2).stints(three)]
    assert turns[:6] == [(1, "d", 0), (1, "s", 0), (1, "w", 0), (1, "s", 1), (1, "w", 1), (1, "d", 1)]
    assert turns[6:] == [(4, "d", 0, 1), (4, "s", 0, 1), (4, "s", 1, 0), (4, "d", 1, 0)]


def rounds(*seconds, tokens, **more):
    figures = {"tokens": tokens, "shown": tokens, "awaited": tokens - 100, "answered": True} | more
    return [[TimedReply(0, each, each - 1, **figures)] for each in seconds]


def test_the_share_of_the_gain_and_its_interval(capsys):
    base = rounds(10, 10, 10, tokens=1000)
    idle = {"direct": base, "steered": rounds(5, 5, 5, tokens=500, cuts=1, probes=2)}
    idle["probed"] = rounds(11, 11, 11, tokens=1000)
    busy = {"direct": base, "steered": rounds(7, 8, 9, tokens=500, cuts=1, probes=1), "budget": base}
    entries = summarise({1: idle, 4: busy})
    _, alone, probed, _, crowded, budget = (each.get("against_direct") for each in entries)
    assert alone["share_in_replies"] == alone["share_in_wait"] == {"value": 1, "interval": (1, 1)}
    assert probed["time_a_token"]["value"] == pytest.approx(1.1)
    assert crowded["share_in_replies"]["value"] == pytest.approx(0.25)
    # The waits fall by 3, 2 and 1 of the 5 seconds implied, so this is Student's interval for their mean.
    assert crowded["share_in_wait"]["interval"] == pytest.approx((0.4 - 0.4968, 0.4 + 0.4968), abs=1e-3)
    assert budget["share_in_replies"] == {"value": None, "interval": None}
    assert (entries[4]["replies_an_hour"], entries[4]["of_idle"]) == (1800, {"cuts": 1, "probes": 0.5})
    bench._show({"model": "toy", "engine": "vLLM", "distinct_requests": 1, "results": entries})
    table = " ".join(capsys.readouterr().out.split())
    assert "4 steered 3 1,800 7.00 / 7.90 8.00 / 8.90 500 0 1.00 (100%) 1.00 (50%) 0 0" in table
    assert "40% (-10% to 90%)" in table and "does not check answers" in table


def test_a_failure_takes_time_and_gives_no_reply():
    failed = [[TimedReply(0, 10, error="no")]]
    _, some, _, none = summarise(
        {
            1: {"direct": rounds(10, 10, tokens=900), "steered": rounds(10, tokens=500) + failed},
            2: {"direct": rounds(10, tokens=900), "steered": failed},
        }
    )
    assert (some["replies_an_hour"], some["tokens"], some["errors"], some["first_error"]) == (180, 500, 1, "no")
    assert (none["replies_an_hour"], none["wait"]["p50"], none["against_direct"]["tokens"]["value"]) == (0, None, None)


def test_a_file_holds_chats_batch_lines_or_problems(tmp_path):
    system = {"role": "system", "content": "Be brief."}
    parts = {"messages": [system, {"role": "user", "content": [{"type": "text", "text": "Why?"}]}]}
    file = written(tmp_path, CHAT | {"id": 7, "n": 3, "seed": 1}, {"custom_id": "a", "body": parts}, {"messages": 3})
    assert read_requests(file, 2) == [CHAT | {"seed": 1}, parts]
    with pytest.raises(SurefootError, match="line 3: 'messages' must be a list"):
        read_requests(file, 3)
    one, other = fresh(parts)["messages"], fresh(parts)["messages"]
    assert one[0] == system and one[1] != other[1] and one[1]["content"][1:] == parts["messages"][1]["content"]
    (asked,) = read_requests(written(tmp_path, {"question": "What is 2 + 2?", "answer": 4}), 5)
    assert asked == {"messages": [{"role": "user", "content": "What is 2 + 2?\n\nPut the final answer in \\boxed{}."}]}


@pytest.mark.parametrize(
    ("kind", "flags", "said"),
    [
        ("vllm", [], "give --room"),
        ("ollama", ["--clients=1", "--budget=9"], "no thinking budget"),
        ("vllm", ["--clients=1,0"], "not '0'"),
        ("vllm", ["--clients=1", "--serve=--workers 0"], "proxy did not start: workers must be from 1"),
    ],
)
async def test_what_can_not_be_measured_is_refused_before_any_load(monkeypatch, kind, flags, said):
    monkeypatch.setattr(bench.signal, "signal", lambda *_: None)  # it runs on a thread here
    async with Upstream(kind) as upstream:
        result = await asyncio.to_thread(CliRunner().invoke, bench.command, ["--engine", upstream.url, *flags])
    assert said in str(result.exception) and not upstream.legs
