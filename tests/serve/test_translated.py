"""Anthropic's messages and OpenAI's responses, which are steered as chats."""

import json

import anthropic
import openai
import pytest
from blocks import MESSAGES, RESPONSES
from harness import TRANSLATED, serving
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.responses import ResponseStreamEvent
from parts import QUESTION, RECHECK, SOLUTION, tokens
from pydantic import TypeAdapter
from test_faults import PLACES, check, sweep
from upstream import ANSWER, CALL, CHECK, KINDS, Upstream, script

from surefoot.control.policy import CLOSING
from surefoot.control.transcript import ToolCalls
from surefoot.engines.vllm import Vllm
from surefoot.errors import EngineError
from surefoot.run.capabilities import Unsteerable
from surefoot.serve.apis import STEERED
from surefoot.serve.apis.base import Ending
from surefoot.serve.errors import ProxyError
from surefoot.settle.ending import CLOSINGS

ENDED = f"{SOLUTION}{RECHECK} {CLOSING}"
SCHEMA = {"type": "object", "properties": {"count": {"type": "integer"}}}
TOOLS = {
    MESSAGES: [{"name": "record", "input_schema": SCHEMA}],
    RESPONSES: [{"type": "function", "name": "record", "parameters": SCHEMA, "description": None, "strict": None}],
}
each_api = pytest.mark.parametrize("path", TRANSLATED)
both_ways = pytest.mark.parametrize("stream", [True, False])


def chat_of(path, **fields):
    usual = {"messages": [{"role": "user", "content": "?"}], "max_tokens": 9} if path == MESSAGES else {"input": "?"}
    return STEERED[path].read(path, "", usual | fields)


@each_api
@both_ways
@pytest.mark.parametrize("kind", KINDS)
async def test_a_thought_is_ended_in_one_continuous_reply(path, stream, kind):
    async with serving(Upstream(kind)) as proxy:
        got = await proxy.ask(QUESTION, path, stream=stream)
    assert (got.thought.strip(), got.content.strip(), got.finishes) == (ENDED, ANSWER, ["stop"])
    assert got.report["steered"] and got.usages[0]["prompt_tokens"] == got.report["tokens"]["prompt"] > 0
    assert kind == "ollama" or got.usages[0]["completion_tokens"] == len(tokens(script(check=f" {CLOSING}")[""]))


@pytest.mark.parametrize("kind", ["vllm", "ollama"])
async def test_the_events_are_of_the_official_clients_types(kind):
    async with serving(Upstream(kind, script(ANSWER if kind == "ollama" else f"I will.\n{CALL}"))) as proxy:
        for path, events in ((RESPONSES, ResponseStreamEvent), (MESSAGES, anthropic.types.RawMessageStreamEvent)):
            got = await proxy.ask(QUESTION, path, stream=True, tools=TOOLS[path] * (kind != "ollama"))
            assert TypeAdapter(list[events]).validate_python(got.chunks) and len(got.calls) == (kind != "ollama")
            assert ("reasoning_summary_text.delta" in got.data.decode()) == ((kind, path) == ("ollama", RESPONSES))


async def turn_of_messages(proxy, history, stream):
    async with anthropic.AsyncAnthropic(base_url=proxy.url, api_key="k", max_retries=0) as client:
        fields = {"model": "toy", "max_tokens": 999, "messages": history, "tools": TOOLS[MESSAGES], "system": "Be."}
        if stream:
            async with client.messages.stream(**fields) as events:
                reply = await events.get_final_message()
        else:
            reply = await client.messages.create(**fields)
    result = {"type": "tool_result", "tool_use_id": reply.content[-1].id, "content": [{"type": "text", "text": "ok"}]}
    assert reply.stop_reason == "tool_use" and reply.content[0].signature and reply.usage.input_tokens
    return [{"role": "assistant", "content": reply.content}, {"role": "user", "content": [result]}]


async def turn_of_responses(proxy, history, stream):
    async with proxy.openai() as client:
        fields = {"model": "toy", "input": history, "tools": TOOLS[RESPONSES], "instructions": "Be."}
        if stream:
            async with client.responses.stream(**fields) as events:
                reply = await events.get_final_response()
        else:
            reply = await client.responses.create(**fields)
    return [*reply.output, {"type": "function_call_output", "call_id": reply.output[-1].call_id, "output": "ok"}]


@both_ways
@pytest.mark.parametrize("turn", [turn_of_messages, turn_of_responses])
async def test_a_reply_goes_back_as_history_and_each_turn_begins_as_the_last_did(turn, stream):
    history = [{"role": "user", "content": QUESTION}]
    async with serving(upstream := Upstream("vllm", script(CALL))) as proxy:
        for _ in range(3):
            history += await turn(proxy, history, stream)
        assert [line["status"] for line in await proxy.logged(count=3)] == ["steered"] * 3
    first, second, third = (leg.body for leg in upstream.legs if not leg.written)
    assert first["tools"] == [{"type": "function", "function": {"name": "record", "parameters": SCHEMA}}]
    assert first["messages"] == [{"role": "system", "content": "Be."}, history[0]] == second["messages"][:2]
    assert second["messages"] == third["messages"][:4]
    said, result = third["messages"][4:]
    (call,) = said["tool_calls"]
    assert said["reasoning"].strip() == said["reasoning_content"].strip() == f"{SOLUTION}{RECHECK} {CLOSINGS['call']}"
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == ("record", {"count": 19})
    assert result == {"role": "tool", "tool_call_id": call["id"], "content": "ok"}


@each_api
async def test_a_schema_a_limit_and_a_stop(path):
    wanted = {"format": {"type": "json_schema", "schema": SCHEMA, "name": "reply"}}
    names = (
        ("output_config", "max_tokens", "stop_sequences") if path == MESSAGES else ("text", "max_output_tokens", "stop")
    )
    async with serving(upstream := Upstream()) as proxy:
        shaped, short, stopped = [
            await proxy.ask(QUESTION, path, stream=True, **{name: value})
            for name, value in zip(names, (wanted, 20, ["Step 3"]), strict=True)
        ]
    assert shaped.report["steered"]
    assert upstream.legs[1].body["response_format"]["json_schema"] == {"name": "reply", "schema": SCHEMA}
    assert (short.finishes, short.usages[0]["completion_tokens"], short.content) == (["length"], 20, "")
    assert stopped.content.strip() == ANSWER.partition(" Step")[0]
    assert path == RESPONSES or (stopped.whole["stop_reason"], stopped.whole["stop_sequence"]) == (
        "stop_sequence",
        "Step 3",
    )


IMAGE = [{"role": "user", "content": [{"type": "image"}]}]
FORWARDED = [
    (RESPONSES, {"previous_response_id": "resp_1"}, "stored"),
    (RESPONSES, {"background": True}, "stored"),
    (RESPONSES, {"input": [{"type": "item_reference", "id": "x"}]}, "stored"),
    (RESPONSES, {"tools": [{"type": "web_search"}]}, "tools"),
    (RESPONSES, {"input": [{"type": "custom_tool_call_output"}]}, "tools"),
    (RESPONSES, {"input": IMAGE}, "media"),
    (RESPONSES, {"reasoning": {"effort": "none"}}, "thinking_off"),
    (RESPONSES, {"top_logprobs": 2}, "logprobs"),
    (RESPONSES, {"text": {"format": {"type": "grammar"}}}, "schema"),
    (RESPONSES, {"logit_bias": {"1": 2}}, "setting"),
    (MESSAGES, {"messages": IMAGE}, "media"),
    (MESSAGES, {"messages": [{"role": "assistant", "content": "So"}]}, "prefill"),
    (MESSAGES, {"thinking": {"type": "disabled"}}, "thinking_off"),
    (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools"),
    (MESSAGES, {"tools": TOOLS[MESSAGES] * 2, "tool_choice": {"type": "tool", "name": "record"}}, "tools"),
    (MESSAGES, {"max_tokens": None}, "setting"),
    (MESSAGES, {"output_config": {"task_budget": 5}}, "setting"),
    (MESSAGES, {"messages": [{"role": role, "content": "Hi"} for role in ("user", "system")]}, "setting"),
    (RESPONSES, {"reasoning": {"context": "all_turns"}}, "setting"),
    (MESSAGES, {"mcp_servers": [{}]}, "setting"),
]


async def test_what_would_lose_its_meaning_is_forwarded_as_it_came():
    async with serving(upstream := Upstream()) as proxy:
        for path, fields, reason in FORWARDED:
            got = await proxy.ask(QUESTION, path, **fields)
            assert (got.said, got.data) == (("forwarded", reason), upstream.native), fields
            assert (path, proxy.body(QUESTION, path, **fields)) == (
                upstream.requests[-1][0],
                json.loads(upstream.requests[-1][1]),
            )


async def test_a_server_that_stores_responses_still_does_unless_the_client_wants_none_stored():
    (upstream := Upstream()).stores = True
    async with serving(upstream) as proxy:
        kept, again, steered = [await proxy.ask(QUESTION, RESPONSES, **f) for f in ({}, {}, {"store": False})]
        assert kept.said == again.said == ("forwarded", "stored") and steered.report["steered"]
        assert (await proxy.get(f"{RESPONSES}/{kept.chunks[0]['id']}")).status == 200
    assert len(upstream.stored) == 3  # it was tried once


@pytest.mark.parametrize(("kind", "name"), [("llama.cpp", "thinking_budget_tokens"), ("vllm", "thinking_token_budget")])
async def test_a_budget_for_thinking_holds_since_the_thought_is_only_ever_ended(kind, name):
    (upstream := Upstream(kind)).pause, thinking = 0.3, {"type": "enabled", "budget_tokens": 1024}
    async with serving(upstream) as proxy:
        ended, left = [await proxy.ask(QUESTION, MESSAGES, thinking=thinking, surefoot=p) for p in (None, "paper")]
    assert ended.thought.strip() == ENDED and not upstream.trials and upstream.legs[0].body[name] == 1024
    assert (left.thought.strip(), left.report["reason"]) == (SOLUTION + RECHECK + CHECK, "setting")


@each_api
async def test_ollama_samples_as_its_own_route_would(path):
    describe = (upstream := Upstream("ollama"))._describe
    upstream._describe = lambda at, body: (
        {"parameters": "temperature  0.6"} if at == "/api/show" else describe(at, body)
    )
    async with serving(upstream) as proxy:
        await proxy.ask(QUESTION, path)
        await proxy.ask(QUESTION, path, temperature=0.1)
        assert (await proxy.ask(QUESTION, path, top_k=5)).said == ("forwarded", "setting")
    sampled = [leg.body.get("options", leg.body) for leg in upstream.legs]
    usual = 0.6 if path == MESSAGES else 1.0
    assert [(each.get("temperature", 1.0), each["top_p"]) for each in sampled] == [(usual, 0.9)] * 2 + [(0.1, 0.9)] * 2


def test_a_header_that_changes_with_every_request_is_kept_out_of_the_prompt_and_nothing_else_is():
    texts = ("x-anthropic-billing-header: cc_version=2.1; cch=a5145;", "Be kind.")
    for system in ([{"type": "text", "text": text} for text in texts], "".join(texts), "\n\n".join(texts)):
        assert chat_of(MESSAGES, system=system).upstream.body["messages"][0] == {"role": "system", "content": texts[1]}


def test_texts_that_came_apart_stay_apart():
    said = [{"role": "assistant", "content": text} for text in ("12", "34")]
    output = [{"type": "input_text", "text": text} for text in ("12", "34")]
    request = chat_of(RESPONSES, input=[*said, {"type": "function_call_output", "call_id": "a", "output": output}])
    assert [each["content"] for each in request.upstream.body["messages"]] == ["12\n34"] * 2


async def test_a_budget_that_the_engine_would_not_read_changes_nothing():
    async with serving(Upstream("sglang")) as proxy:
        got = await proxy.ask(QUESTION, MESSAGES, thinking={"type": "enabled", "budget_tokens": 1024}, surefoot="paper")
    assert got.report["steered"]


async def test_errors_are_each_apis_own():
    async with (
        serving(upstream := Upstream(), own_key="sesame") as proxy,
        anthropic.AsyncAnthropic(base_url=proxy.url, api_key="sesame", max_retries=0) as client,
    ):
        fields = {"model": "toy", "max_tokens": 99, "messages": [{"role": "user", "content": "full"}]}
        upstream.faults = {"full": (None, 0, 429)}
        for sender, changed, kind in (
            (client.with_options(api_key="wrong"), {}, "authentication_error"),
            (client, {"messages": "hi"}, "invalid_request_error"),
            (client, {}, "rate_limit_error"),
        ):
            with pytest.raises(anthropic.APIStatusError) as raised:
                await sender.messages.create(**fields | changed)
            assert (raised.value.body["type"], raised.value.body["error"]["type"]) == ("error", kind)
        assert (raised.value.body["error"]["message"], raised.value.response.headers["Retry-After"]) == ("no room", "7")
        async with proxy.openai("sesame") as other:
            with pytest.raises(openai.BadRequestError, match="'input' must be"):
                await other.responses.create(model="toy", input=5)
    assert not any("sesame" in str(headers) for *_, headers in upstream.requests)


async def test_the_official_clients_raise_on_a_stream_that_breaks(monkeypatch):
    monkeypatch.setattr("surefoot.serve.driver.PAUSES", (0.001,))
    (upstream := Upstream()).faults = {"?": (None, 4, "dies")}
    async with (
        serving(upstream) as proxy,
        proxy.openai() as one,
        anthropic.AsyncAnthropic(base_url=proxy.url, api_key="k") as other,
    ):
        for make, path, error in ((one.responses, RESPONSES, openai), (other.messages, MESSAGES, anthropic)):
            events = await make.create(**proxy.body("?", path), stream=True)
            with pytest.raises(error.APIError, match="upstream"):
                async for _ in events:
                    pass


@each_api
async def test_a_tool_call_is_whole_or_an_error_wherever_the_upstream_dies(path, monkeypatch):
    monkeypatch.setattr("surefoot.serve.driver.PAUSES", (0.001, 0.001))
    async with serving(upstream := Upstream("vllm", script(CALL))) as proxy:
        replies = await sweep(proxy, [upstream], "dies", PLACES[:-25:7] + PLACES[-25:], path, tools=TOOLS[path])
    wholes = [check(got, answer="") for got in replies.values()]
    assert any(wholes) and not all(wholes)
    for whole, got in zip(wholes, replies.values(), strict=True):
        assert got.calls == [("record", '{"count": 19}')] if whole else len(got.calls) <= 1


@each_api
@both_ways
async def test_shadow_mode_reads_the_engines_own_route(path, stream):
    (upstream := Upstream()).pause = 0
    async with serving(upstream) as writer, serving(upstream.url, shadow=True) as proxy:
        upstream.native = (await writer.ask("Think hard.", path, stream=stream)).data
        unstored = {"store": False} if path == RESPONSES else {}  # or the trial of storing would get that stream too
        body = proxy.body(QUESTION, path, stream=stream, **unstored)
        async with proxy.session.post(proxy.url + path, json=body) as response:
            assert await response.read() == upstream.native
        (line,) = await proxy.logged()
    assert line["tokens"]["kept"] == len(tokens(script()[""])) and line["tokens"]["prompt"] and line["skippable"] > 0


def written(path, parts, finish="tool_calls"):
    api = STEERED[path](chat_of(path), Vllm, [])
    for part in parts:
        api.write(0, [ToolCalls([part])], ())
    return api.whole([Ending(finish, 1, 1, None, None, {}, False, 0, 0)], {})


def test_calls_are_told_apart_by_index_or_by_id_and_may_come_in_pieces():
    parts = [
        {"index": 0, "id": "a", "function": {"name": "re"}},
        {"index": 0, "function": {"name": "cord", "arguments": '{"n"'}},
        {"index": 0, "function": {"arguments": ": 1}"}},
        {"index": 0, "id": "b", "function": {"name": "ping"}},
        {"index": 1, "function": {"name": "record", "arguments": '{"n": 2}'}},
    ]
    calls = written(MESSAGES, parts)["content"]
    assert [(each["name"], each["input"]) for each in calls] == [
        ("record", {"n": 1}),
        ("ping", {}),
        ("record", {"n": 2}),
    ]
    assert len({each["id"] for each in calls}) == 3


@each_api
def test_a_streamed_call_that_was_said_to_be_whole_does_not_grow(path):
    api = STEERED[path](chat_of(path, stream=True), Vllm, [])
    with pytest.raises(EngineError, match="went on with a tool call"):
        api.write(0, [ToolCalls([{"index": index, "function": {"arguments": "{"}} for index in (0, 1, 0)])], ())


def test_arguments_that_are_not_json_are_never_passed_off_as_none():
    parts = [{"index": 0, "function": {"name": "record", "arguments": '{"n'}}]
    assert written(MESSAGES, parts, "length")["stop_reason"] == "max_tokens"
    with pytest.raises(EngineError, match="not a JSON object"):
        written(MESSAGES, parts)


NAMES = [
    "type",
    "role",
    "content",
    "text",
    "name",
    "id",
    "input",
    "output",
    "call_id",
    "arguments",
    "format",
    "schema",
    "thinking",
    "effort",
    "summary",
]
WORDS = [
    "text",
    "user",
    "assistant",
    "tool_use",
    "tool_result",
    "reasoning",
    "function",
    "function_call",
    "json_schema",
    "thinking",
]
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 9) | st.sampled_from(WORDS),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(NAMES), inner, max_size=4),
    max_leaves=8,
)
FIELDS = [
    "messages",
    "input",
    "system",
    "tools",
    "tool_choice",
    "thinking",
    "reasoning",
    "text",
    "output_config",
    "max_tokens",
    "include",
    "stop",
]


@each_api
@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.dictionaries(st.sampled_from(FIELDS), JSON, max_size=2))
def test_any_body_is_refused_forwarded_or_made_a_chat(path, fields):
    usual = {"messages": [{"role": "user", "content": "?"}], "max_tokens": 9} if path == MESSAGES else {"input": "?"}
    try:
        STEERED[path].check(usual | fields)
        request = chat_of(path, **fields)
    except (ProxyError, Unsteerable):
        return
    assert all(isinstance(each["role"], str) for each in request.upstream.body["messages"])
