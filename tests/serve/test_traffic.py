"""Savings as a share of all traffic, and what shadow says of traffic that can't be steered."""

import json

import pytest
from harness import CHAT, serving
from parts import tokens
from test_forwarding import eager
from test_operations import LONG

from surefoot.control.ledger import Ledger
from surefoot.serve.observe import savings
from surefoot.serve.observe.metrics import Metrics, savings_in
from surefoot.serve.observe.request_record import RequestRecord
from surefoot.serve.observe.usage import Usage

SSE, JSON = "text/event-stream", "application/json"
EVENT = b'data: {"choices":[{"delta":{"content":"\\"eval_count\\": 5"}}],"usage":null}\n\n'


async def entry_of(proxy, count):
    await proxy.logged(count=count)
    (entry,) = (await proxy.get("/surefoot/savings")).chunks[0]["models"]
    return entry


@pytest.mark.parametrize(
    ("path", "kind", "reply", "expected"),
    [
        (CHAT, SSE, EVENT * 3000, Ledger(0, 3000, estimated=True)),
        (CHAT, SSE, EVENT * 3000 + b'data: {"usage":{"prompt_tokens":3,"completion_tokens":7}}\n\n', Ledger(3, 7)),
        ("/v1/messages", SSE, b'data: {"input_tokens":3,"output_tokens":1}\n\ndata: {"output_tokens":7}', Ledger(3, 7)),
        ("/api/generate", JSON, b'{"prompt_eval_count": 3, "eval_count": 7}', Ledger(3, 7)),
        ("/anything", JSON, b'{"timings":{"prompt_n":3,"predicted_n":7}}', Ledger(3, 7)),
        ("/completion", JSON, b"\x1f\x8b", None),
        ("/v1/embeddings", JSON, b'{"usage":{"prompt_tokens":3,"completion_tokens":0}}', None),
    ],
    ids=lambda value: str(value)[:14],
)
def test_the_usage_of_a_forwarded_reply(path, kind, reply, expected):
    usage, record = Usage(kind), RequestRecord("POST", path)
    for start in range(0, len(reply), 13):
        usage.feed(reply[start : start + 13])
    usage.note(record)
    assert (record.tokens, record.generated) == (expected, path != "/v1/embeddings")


async def test_every_request_that_generates_counts():
    async with serving(upstream := eager("llama.cpp", LONG), shadow=True) as proxy:
        await proxy.ask()
        await proxy.ask(surefoot="off")
        for _ in range(7):
            await proxy.send("/completion", json={"prompt": upstream.render(proxy.body()), "stream": True})
        await proxy.send("/tokenize", json={"content": "How many?"})
        await proxy.get("/props")
        entry = await entry_of(proxy, 11)
    assert (entry["forwarded"], entry["forwarded_because"]) == (8, {"route": 7, "off": 1})
    whole = entry["all_traffic"]
    assert (whole["requests"], whole["tokens"], whole["estimated"]) == (9, 9 * len(tokens(LONG[""])), 0)
    assert whole["estimated_saving"] == pytest.approx(entry["estimated_saving"] / 9) and whole["estimated_saving"] > 0
    assert "all 9 requests" in entry["summary"]


def test_a_measured_saving_is_a_share_of_what_all_traffic_would_have_taken():
    metrics = Metrics()
    for model, status, kept in [("a", "steered", 50), ("a", "control", 100), ("b", "forwarded", 300)] * 10:
        given = {"status": status, "reason": "off", "model": model, "preset": "default", "generated": True}
        metrics.count(RequestRecord("POST", CHAT, result="ok", tokens=Ledger(0, kept), **given))
    one, other = savings.summarise(savings_in(metrics.registry))
    assert (one["measured_saving"], one["all_traffic"]["measured_saving"], one["forwarded"]) == (0.5, 0.1, 0)
    assert savings.sentence(other) == "b: no saving on 10 requests, which can't be steered (off: 10)."


@pytest.mark.parametrize("listed", [True, False])
async def test_shadow_gives_an_estimate_before_an_unknown_engine(listed):
    upstream = eager("unheard-of", LONG)
    upstream.broken = {} if listed else {"/v1/models": 404}
    async with serving(upstream, shadow=True) as proxy:
        assert (await proxy.ask()).said == ("shadow", "engine")
        entry = await entry_of(proxy, 1)
    assert entry["estimated_saving"] > 0.2 and "can't steer" in entry["summary"]
    assert [json.loads(data) for _, data, _ in upstream.requests if data] == [proxy.body()]


@pytest.mark.parametrize("kind", ["vllm", "llama.cpp"])
async def test_shadow_promises_nothing_where_steering_would_forward(kind):
    upstream = eager(kind, LONG)
    upstream.broken = dict.fromkeys(("/tokenize", "/apply-template"), 500)
    async with serving(upstream) as steering, serving(upstream.url, shadow=True) as proxy:
        assert (await steering.ask()).said == ("forwarded", "cannot_resume")
        assert (await proxy.ask(stream=True)).data == b"".join(upstream.legs[-1].sent)
        entry = await entry_of(proxy, 1)
    assert entry["estimated_saving"] is None and "can't be steered (cannot_resume: 1)" in entry["summary"]
