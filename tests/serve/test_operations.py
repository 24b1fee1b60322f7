"""Fleets, shadow and control groups, records, metrics, reloads, slow readers and draining."""

import asyncio
import json
import random
import stat
from pathlib import Path

import pytest
from click.testing import CliRunner
from harness import CHAT, Caller, serving, session, until
from parts import RECHECK, SOLUTION, tokens, units
from prometheus_client.parser import text_string_to_metric_families
from upstream import ANSWER, CALL, CHECK, CLOSING, KINDS, Upstream, script

from surefoot import Pool, replay
from surefoot.cli.replay import command as replay_command
from surefoot.presets import POOL
from surefoot.records.served import located
from surefoot.records.traces import read_traces
from surefoot.serve.models import Models
from surefoot.serve.observe import log as journal
from surefoot.serve.observe import savings
from surefoot.serve.settings import Settings
from surefoot.settle.ending import CLOSINGS

LONG = script() | {"": script()[""].replace(CHECK, CHECK * 10)}


async def metric(proxy, name, **labels):
    families = text_string_to_metric_families((await proxy.get("/metrics")).data.decode())
    samples = (sample for family in families for sample in family.samples if sample.name == f"surefoot_{name}")
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


async def test_models_have_their_own_presets_and_replicas():
    small, large, twin = Upstream(models=["small"]), Upstream("ollama", models=["large"]), Upstream(models=["small"])
    async with serving(small, large, twin, models={"large": {"preset": "paper"}, "small": {"tau": 0.5}}) as proxy:
        for name in ("large", "large:latest"):
            assert (await proxy.ask(model=name)).report["preset"] == "paper"
        replies = await asyncio.gather(*(proxy.ask(f"What is {number}?", model="small") for number in range(20)))
        listed = (await proxy.get("/v1/models")).chunks[0]["data"]
    assert {got.report["preset"] for got in replies} == {"default"}
    assert sorted(entry["id"] for entry in listed) == ["large:latest", "small"]
    assert len(small.legs) == len(twin.legs) == 20  # ten requests each, with both legs
    assert not {leg.question for leg in small.legs} & {leg.question for leg in twin.legs}


def test_a_max_loss_is_the_defaults_and_a_table_that_names_a_preset_goes_without():
    tables = {"a": {"preset": "paper"}, "b": {"preset": "careful"}, "c": {"tau": 0.9}}
    models = Models(Settings(upstream=("http://127.0.0.1:1",), steering={"max_loss": 0.2}, models=tables))
    assert [models.steering([name], None).max_loss for name in "bcd"] == [0.01, 0.2, 0.2]
    assert [models.steering(["d"], wish).max_loss for wish in ("eager", "careful")] == [0.04, 0.01]
    assert models.steering(["a"], None).preset.name == "paper"


async def test_a_model_can_be_left_alone_and_a_new_one_is_found():
    async with serving(upstream := Upstream(), models={"toy": {"preset": "off"}}, check_seconds=0.05) as proxy:
        assert (await proxy.ask()).said == ("forwarded", "off")
        upstream.models.append("new")
        await proxy.logged("upstream", 2)
        assert (await proxy.ask(model="new")).said == ("steered", None)


@pytest.mark.parametrize(("kind", "path"), [*((kind, CHAT) for kind in KINDS), ("ollama", "/api/chat")])
@pytest.mark.parametrize("fields", [None, ()])
async def test_shadow_changes_nothing_and_estimates_the_saving(kind, path, fields):
    upstream = Upstream(kind, LONG, fields=fields)
    upstream.pause = 0
    async with serving(upstream, shadow=True) as proxy:
        data = json.dumps(proxy.body(path=path, stream=True), indent=1).encode()
        got = await proxy.send(path, data=data)
        assert got.data == b"".join(upstream.legs[0].sent) and got.said == ("shadow", "shadow")
        assert next(sent for _, sent, _ in upstream.requests if sent) == data  # trials come only after it
        await proxy.ask(path=path, stream=False)
        assert [line["decisions"] for line in await proxy.logged(count=2)] == [["end:shadow"]] * 2
        (entry,) = (await proxy.get("/surefoot/savings")).chunks[0]["models"]
    real = 1 - len(tokens(f"<think>\n{SOLUTION}{RECHECK} {CLOSING}\n</think>\n\n{ANSWER}")) / len(tokens(LONG[""]))
    assert entry["estimated_saving"] == pytest.approx(real, abs=0.03) and "estimate" in entry["summary"]
    assert entry["shadow"] == {"requests": 2, "acted": 2, "acted_upper": 2, "tokens": 2 * len(tokens(LONG[""]))}


async def test_shadow_gives_what_the_text_alone_would_end_and_what_sure_probes_would():
    upstream = Upstream(texts=script(thought=SOLUTION, check=CHECK * 15))  # which has no recheck
    upstream.pause = 0
    async with serving(upstream, shadow=True) as proxy:
        await asyncio.gather(proxy.ask(), proxy.ask("How many? Then write a poem."))
        await proxy.logged(count=2)
        (entry,) = (await proxy.get("/surefoot/savings")).chunks[0]["models"]
    assert (entry["shadow"]["acted"], entry["shadow"]["acted_upper"], upstream.trials) == (0, 1, [])
    assert (
        entry["estimated_saving"] == 0 and entry["estimated_saving_upper"] > 0.2 and "0 to 1 of 2" in entry["summary"]
    )


async def test_shadow_credits_a_reply_that_is_only_a_call_less_its_own_closing(monkeypatch):
    upstream = Upstream(texts=script(CALL, check=CHECK * 10))
    upstream.pause = 0
    async with serving(upstream, shadow=True) as proxy:
        for count, closing in enumerate(("Go.", "Go on. " * 10 + "Go."), 1):
            monkeypatch.setitem(CLOSINGS, "call", closing)
            await proxy.ask(stream=True, tools=[{"type": "function", "function": {"name": "record"}}])
            lines = await proxy.logged(count=count)
    assert lines[0]["skippable"] - lines[1]["skippable"] == 30 and lines[0]["skippable_upper"] == lines[0]["skippable"]


@pytest.mark.parametrize("mode", ["probed", "inline", "loop", "shadow"])
async def test_a_record_places_what_is_decided_away_from_a_recheck(mode, tmp_path):
    """Each of these sentences has come before."""
    probed, record = mode in ("probed", "inline"), tmp_path / "record.jsonl"
    upstream = Upstream(texts=script(thought=SOLUTION, check=CHECK * 40), fields=() if mode == "inline" else None)
    upstream.pause, upstream.pause_after, upstream.logprob = 0.02 * (mode != "shadow"), "right.", -0.5
    async with serving(upstream, record=str(record), shadow=mode == "shadow") as proxy:
        await proxy.ask(reasoning_effort="low" if probed else "high")
        await proxy.logged()
    shown, again = (
        json.loads(CliRunner().invoke(replay_command, [str(record), "--json", *flags]).stdout)
        for flags in ((), ("--simulate",))
    )
    happened, simulated = (
        [(each["end"], each["action"]) for each in row["rechecks"] if each["action"] != "after_end"]
        for row in (shown, again)
    )
    assert happened[0][0] > len(SOLUTION + CHECK * 2) and {each["recheck"] for each in again["rechecks"]} == {-1}
    assert happened[0] == simulated[0] and happened[0][1] == ("keep" if probed else "end")
    assert shown["probes"][:1] == again["probes"][:1] and bool(shown["probes"]) == probed


def test_a_record_may_have_two_decisions_on_one_sentence():
    decisions = [{"sentence": "So.", "action": action, "start": 4} for action in ("keep", "end")]
    found = located({"version": 1, "thinking": "So. So.", "decisions": decisions}, "")
    assert [each["end"] for each in found] == [7, 7]


@pytest.mark.parametrize(
    ("steering", "wish", "used"),
    [
        ({"preset": "off"}, "eager", None),
        ({}, "eager", "default"),
        ({}, "balanced", "balanced"),
        ({}, "paper", "paper"),
        ({"max_loss": 0.1}, "eager", "eager"),
        ({"max_loss": 0.015}, "balanced", "default"),
        ({"max_loss": 0.015}, "careful", "careful"),
        ({"max_loss": 0.015}, "paper", "default"),
        ({"preset": "paper"}, "careful", "paper"),
        ({"preset": "careful"}, "default", "careful"),
        ({"preset": "eager"}, "careful", "careful"),
        ({"preset": "eager"}, "off", None),
    ],
)
async def test_a_client_can_only_ask_for_less_steering(steering, wish, used):
    upstream = Upstream()
    upstream.pause = 0.1
    async with serving(upstream, steering=steering) as proxy:
        for got in (await proxy.ask(surefoot=wish), await proxy.ask(headers={"X-Surefoot": wish})):
            assert got.report["preset"] == used if used else got.said == ("forwarded", "off")


async def test_the_estimate_tells_what_it_leaves_out_and_credits_no_reply_without_an_answer():
    upstream = Upstream(texts=LONG)
    upstream.pause = 0
    async with serving(upstream, shadow=True) as proxy:
        await asyncio.gather(proxy.ask(max_tokens=200), proxy.ask(logprobs=True), proxy.ask(surefoot="off"))
        await proxy.logged(count=3)
        (entry,) = (await proxy.get("/surefoot/savings")).chunks[0]["models"]
    assert (entry["forwarded"], entry["estimated_saving"]) == (2, 0) and "leaves out 2 requests" in entry["summary"]


async def test_a_control_group_measures_the_saving(monkeypatch):
    monkeypatch.setattr("surefoot.serve.dispatch.random", random.Random(0))
    upstream = Upstream(texts=LONG)
    upstream.pause = 1
    async with serving(upstream, control=0.4) as proxy:
        replies = await asyncio.gather(*(proxy.ask() for _ in range(50)), proxy.ask(logprobs=True))
        await proxy.logged(count=51)
        (entry,) = (await proxy.get("/surefoot/savings")).chunks[0]["models"]
    groups = {name: [got for got in replies if got.said[0] == name] for name in ("steered", "control")}
    assert all(got.thought.count(CHECK) == 10 for got in groups["control"])
    assert [entry[name]["requests"] for name in groups] == [len(group) for group in groups.values()]
    kinds = ("kept", "injected", "discarded", "probe")
    steered, control = (sum(got.report["tokens"][k] for got in g for k in kinds) / len(g) for g in groups.values())
    assert entry["measured_saving"] == pytest.approx(1 - steered / control) and entry["estimated_saving"] is None
    assert entry["interval"][0] < entry["measured_saving"] < entry["interval"][1]


def test_the_interval_covers_the_true_saving():
    rng, covered = random.Random(0), 0

    def group(scale, n):
        values = [scale * rng.lognormvariate(7, 0.7) for _ in range(n)]
        return {"requests": n, "tokens": sum(values), "squares": sum(value**2 for value in values)}

    for _ in range(1000):
        _, (low, high) = savings._measure(group(0.7, 200), group(1, 40))
        covered += low <= 0.3 <= high
    assert 925 <= covered <= 975 and savings._measure(group(0.7, 200), group(1, 9)) == (None, None)


@pytest.mark.parametrize("shadow", [True, False])
async def test_text_is_kept_only_in_a_record_which_replay_reads(tmp_path, shadow):
    (record := tmp_path / "record.jsonl").touch(0o600)
    record.write_text('{"thinking": "cut short by a cra')
    upstream = Upstream()
    upstream.pause = 0.3
    async with serving(upstream, shadow=shadow, record=str(record)) as proxy:
        got = await proxy.ask("How many secrets?", stream=True)
        (line,) = await proxy.logged()
        assert "secret" not in json.dumps(line) and "check" not in json.dumps(line)
    errors = []
    (trace,) = read_traces(record, errors.append)
    assert (trace.id, trace.text, len(errors)) == (f"{got.headers['X-Surefoot-Id']}-0", got.thought, 1)
    row = json.loads(record.read_text().splitlines()[1])
    assert (
        [decision.action for decision in replay(trace.text, messages=row["messages"])]
        == [d["action"] for d in row["decisions"]]
        == ["end"]
    )
    assert (row["answer"], row["messages"][0]["content"], len(row["injected"])) == (
        ANSWER,
        "How many secrets?",
        not shadow,
    )
    stored = json.loads((Path(__file__).parents[1] / "fixtures" / "v1.record.jsonl").read_text())
    assert row.keys() >= stored.keys()


def test_a_record_of_version_1_still_opens_and_a_new_one_is_private(tmp_path):
    (trace,) = read_traces(Path(__file__).parents[1] / "fixtures" / "v1.record.jsonl")
    assert [decision.action for decision in replay(trace.text, messages=trace.request["messages"])] == ["end"]
    journal.check_record(str(tmp_path / "new"))
    assert stat.S_IMODE((tmp_path / "new").stat().st_mode) == 0o600


async def test_a_record_that_cannot_be_written_fails_no_request(tmp_path):
    async with serving(Upstream(), record=str(tmp_path / "gone" / "record")) as proxy:
        assert (await proxy.ask()).said == ("steered", None)
        await proxy.logged("record_failed")
        assert await metric(proxy, "dropped_total", what="record") == 1
        (tmp_path / "gone").mkdir()
        await proxy.ask()
    assert len(list(read_traces(tmp_path / "gone" / "record"))) == 1


async def test_metrics():
    async with serving(Upstream("llama.cpp")) as proxy:
        got = await proxy.ask(model='made "up"\n')
        await proxy.ask(logprobs=True)
        await proxy.logged(count=2)
        assert await metric(proxy, "requests_total", model="toy", status="steered", result="ok") == 1
        assert await metric(proxy, "requests_total", status="forwarded", reason="logprobs") == 1
        assert await metric(proxy, "tokens_total", kind="injected") == got.report["tokens"]["injected"]
        assert await metric(proxy, "decisions_total", action="end", outcome="applied") == 1
        assert await metric(proxy, "resumed_prompt_tokens_total", cache="miss") == got.report["tokens"]["reread"] == 1
        assert [await metric(proxy, name) for name in ("resume_seconds_count", "open_requests", "upstream_up")] == [
            1,
            0,
            1,
        ]


async def test_a_pool_is_reloaded_and_a_damaged_one_is_not(tmp_path):
    path, upstream = tmp_path / "own.pool", Upstream()
    Pool.build(units(21, 9)).save(path)
    async with serving(upstream, models={"toy": {"pool": str(path), "tau": 0.8}}, check_seconds=0.05) as proxy:
        upstream.pause = 0.1
        assert (await proxy.ask()).said == ("watched", "nothing_to_skip")
        upstream.pause = 3
        (tmp_path / "next").write_bytes(POOL.read_bytes())
        (tmp_path / "next").replace(path)
        await proxy.logged("reloaded")
        assert (await proxy.ask()).said == ("steered", None)
        path.write_bytes(b"rubbish")
        assert "own.pool" in (await proxy.logged("reload_failed"))[0]["error"]
        assert (await proxy.ask()).said == ("steered", None)


@pytest.mark.parametrize("wish", ["default", "off"])
async def test_a_slow_reader_holds_its_upstream_back_and_a_dead_one_is_dropped(wish):
    upstream = Upstream(texts={"": "<think>\nSo.\n</think>\n\n" + "x"})
    async with serving(upstream, timeout=1.5) as proxy:
        await proxy.ask()
        upstream.split = lambda text: tokens(text) + ["word " * 2000] * 6000
        async with proxy.session.post(proxy.url + CHAT, json=proxy.body(stream=True, surefoot=wish)):
            (line,) = (await proxy.logged(count=2))[1:]
            assert line["result"] == "left" and len(upstream.legs[1].sent) < 2000


async def test_draining_lets_replies_finish_and_then_ends_them_with_an_error():
    upstream = Upstream()
    upstream.delay, upstream.faults = 0.003, {"How stuck?": (0, 30, "stalls")}
    async with upstream, session() as outside:
        async with serving(upstream.url, drain=1.5, idle=False) as proxy:
            caller = Caller(proxy.url, outside)
            asked = [
                asyncio.create_task(caller.ask(question, stream=True)) for question in ("How quick?", "How stuck?")
            ]
            await until(lambda: len(upstream.legs) == 2)
        quick, stuck = await asyncio.gather(*asked)
        await until(lambda: not upstream.open)
    assert quick.report["steered"] and quick.content.strip() == ANSWER
    assert (stuck.errors[0]["code"], stuck.finishes, stuck.done) == ("shutting_down", [], 0)
