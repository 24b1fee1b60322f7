"""What clients and operators read from the proxy: headers, reports, savings, logs, metrics and records."""

import asyncio
import json
import shutil
import signal
import sys
from contextlib import asynccontextmanager
from importlib.resources import files

import pytest
from harness import Caller, serving, session, until
from openai import OpenAI
from outside import FIXTURES, LEDGER, RELEASED, lacks, rows_in
from parts import QUESTION, RECHECK
from prometheus_client.parser import text_string_to_metric_families
from upstream import ANSWER, Upstream

METRICS = {
    "requests_total": "model status reason result",
    "request_seconds_count": "model status",
    "open_requests": "",
    "tokens_total": "model kind",
    "decisions_total": "model action outcome",
    "resume_seconds_count": "model",
    "upstream_up": "upstream",
    "savings_total": "model preset group sum",
}


async def samples_of(proxy):
    families = text_string_to_metric_families((await proxy.get("/metrics")).data.decode())
    return [sample for family in families for sample in family.samples]


def labels_of(samples, name):
    return {frozenset(each.labels) for each in samples if each.name == f"surefoot_{name}"}


async def savings_of(proxy):
    found = json.loads((await proxy.get("/surefoot/savings")).data)
    (entry,) = found["models"]
    return entry


@pytest.mark.parametrize("stream", [False, True])
async def test_a_steered_reply_and_its_line_in_the_log(stream):
    async with serving(Upstream()) as proxy:
        got = await proxy.ask(QUESTION, stream=stream)
        (line,) = await proxy.logged()
    assert got.said == ("watched" if stream else "steered", None) and got.content.strip() == ANSWER
    report, (cut,) = got.report, got.report["cuts"]
    assert (report["steered"], report["reason"], report["preset"]) == (True, None, "default")
    assert lacks(report["tokens"], LEDGER) == []
    assert (cut["choice"], cut["action"], cut["after"]) == (0, "end", RECHECK)
    assert cut["injected"].startswith(" That is already")
    assert got.usages[0]["completion_tokens"] == report["tokens"]["kept"] + report["tokens"]["injected"]
    assert lacks(line, "time event") == [] and line["id"] == got.headers["X-Surefoot-Id"]
    assert (line["status"], line["result"], line["decisions"]) == ("steered", "ok", ["end:applied"])
    assert line["tokens"] == report["tokens"]


@pytest.mark.parametrize(
    ("asked", "said"),
    [
        ({"surefoot": "off"}, ("forwarded", "off")),
        ({"surefoot": False}, ("forwarded", "off")),
        ({"headers": {"X-Surefoot": "off"}}, ("forwarded", "off")),
        ({"logprobs": True}, ("forwarded", "logprobs")),
        ({"question": "Prove that 19 is prime, and explain why."}, ("watched", "nothing_to_skip")),
        ({"reasoning_effort": "high"}, ("watched", "open_request")),
    ],
)
async def test_the_reason_is_in_the_headers_and_the_log(asked, said):
    upstream = Upstream()
    upstream.pause = 0
    async with serving(upstream) as proxy:
        got = await proxy.ask(**{"question": QUESTION} | asked)
        (line,) = await proxy.logged()
    assert got.said == (line["status"], line["reason"]) == said and got.content.strip() == ANSWER


async def test_the_released_example_of_opting_out():
    upstream = Upstream()
    async with serving(upstream) as proxy:
        with OpenAI(base_url=f"{proxy.url}/v1", api_key="none", max_retries=0) as client:
            names = {"client": client, "model": "toy", "messages": [{"role": "user", "content": QUESTION}]}
            reply = await asyncio.to_thread(eval, (RELEASED / "client.py.txt").read_text("utf-8"), names)
        (line,) = await proxy.logged()
    assert (reply.choices[0].message.content.strip(), line["reason"]) == (ANSWER, "off")
    assert "X-Surefoot" not in upstream.legs[0].headers


@pytest.mark.parametrize(
    ("group", "options"), [("steered", {}), ("shadow", {"shadow": True}), ("control", {"control": 1.0})]
)
async def test_the_keys_of_the_savings(group, options):
    upstream = Upstream()
    upstream.pause *= group == "steered"
    async with serving(upstream, **options) as proxy:
        assert (await proxy.ask(QUESTION)).said[0] == group
        await proxy.logged()
        entry = await savings_of(proxy)
    names = "model preset summary forwarded estimated_saving estimated_saving_upper measured_saving interval"
    assert lacks(entry, names) + lacks(entry["shadow"], "acted_upper") == []
    for name in ("shadow", "steered", "control"):
        assert lacks(entry[name], "acted tokens") == [] and entry[name]["requests"] == (name == group)


async def test_the_metrics_and_their_labels():
    async with serving(Upstream()) as proxy:
        await proxy.ask(QUESTION)
        await proxy.logged()
        samples, page = await samples_of(proxy), (await proxy.get("/metrics")).data.decode()
        assert (await proxy.get("/health")).status == 200
    assert {name: labels_of(samples, name) for name in METRICS} == {
        name: {frozenset(labels.split())} for name, labels in METRICS.items()
    }
    kinds = {each.labels["kind"] for each in samples if each.name == "surefoot_tokens_total"}
    assert kinds >= {"prompt", "kept", "injected", "discarded", "probe"}
    for name in ("resumed_prompt_tokens", "failovers", "reloads", "dropped"):
        assert f"# TYPE surefoot_{name}_total counter" in page


async def test_the_labels_of_a_failover_and_of_a_dropped_record(tmp_path):
    upstream = Upstream("llama.cpp")
    upstream.faults[QUESTION] = (0, 20, "dies")
    async with serving(upstream, record=str(tmp_path / "gone" / "record.jsonl")) as proxy:
        assert (await proxy.ask(QUESTION)).content.strip() == ANSWER
        await proxy.logged("record_failed")
        samples = await samples_of(proxy)
    for name, labels in (
        ("failovers", {"model"}),
        ("dropped", {"what"}),
        ("resumed_prompt_tokens", {"model", "cache"}),
    ):
        assert labels_of(samples, f"{name}_total") == {frozenset(labels)}, name


@asynccontextmanager
async def command(folder, *flags):
    with (folder / "log").open("wb") as log:
        words = (sys.executable, "-m", "surefoot", "serve", "--port", "0", *flags)
        process = await asyncio.create_subprocess_exec(*words, stderr=log, cwd=folder)
    try:
        async with session() as http:
            caller = Caller("", http)
            caller.log_file = folder / "log"
            await until(lambda: "listening" in caller.log_file.read_text(), 60)
            caller.url = (await caller.logged("listening"))[0]["url"]
            yield caller, process
    finally:
        if process.returncode is None:
            process.terminate()
        await process.wait()


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGHUP")
async def test_the_command_with_its_keys_a_record_and_a_reload(tmp_path, monkeypatch):
    monkeypatch.setenv("SUREFOOT_SERVE_KEY", "front")
    monkeypatch.setenv("SUREFOOT_API_KEY", "back")
    shutil.copy(files("surefoot") / "data" / "maths-2.pool", tmp_path / "own.pool")
    (tmp_path / "own.toml").write_text(
        'record = "record.jsonl"\npreset = "off"\n[models.toy]\npreset = "default"\npool = "own.pool"'
    )
    key = {"Authorization": "Bearer front"}
    async with (
        Upstream(key="back") as upstream,
        command(tmp_path, "--upstream", upstream.url, "--config", "own.toml") as (proxy, process),
    ):
        refused, got = await proxy.ask(QUESTION), await proxy.ask(QUESTION, headers=key)
        shutil.copy(FIXTURES / "v2.pool", tmp_path / "new.pool").replace(tmp_path / "own.pool")
        process.send_signal(signal.SIGHUP)
        await proxy.logged("reloaded")
        assert "surefoot_reloads_total{result=" in (await proxy.get("/metrics", headers=key)).data.decode()
    assert (refused.status, *refused.said) == (401, "refused", refused.errors[0]["code"])

    (row,) = rows_in(tmp_path / "record.jsonl")
    assert (row["format"], row["version"], row["id"]) == ("surefoot.record", 1, got.headers["X-Surefoot-Id"] + "-0")
    assert (row["status"], row["preset"], row["answer"]) == ("steered", "default", ANSWER)
    assert lacks(row, "time model messages tools schema effort thinking finish injected") == []
    assert lacks(row["decisions"][0], "start sentence p_unnecessary familiar action reason outcome trial") == []
    assert row["tokens"] == got.report["tokens"]
