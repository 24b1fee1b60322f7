"""Where the engines' sources differ from each other in ways that a small model does not show."""

import json

import pytest
import sglang_source
from aiohttp import web
from harness import CHAT, serving
from upstream import ANSWER, CALL, TURN, Upstream, script

from surefoot.serve.ask import ROUTES, Ask
from surefoot.serve.dialects.base import Card, Prompt, Written
from surefoot.serve.dialects.llamacpp import LlamaCpp
from surefoot.serve.dialects.ollama import Ollama
from surefoot.serve.dialects.tokens import SGLang, Vllm
from surefoot.serve.faults import Unsteerable
from surefoot.text.thinking import HARMONY, TAGS

TEXT = "/v1/completions"
TOOLS = [{"type": "function", "function": {"name": "record", "parameters": {"type": "object"}}}]


def ask(path=CHAT, **fields):
    given = {"prompt": "?"} if path == TEXT else {"messages": [{"role": "user", "content": "?"}]}
    return Ask.of(ROUTES[path], path, "", {"model": "toy", **given, **fields})


def dialect(kind, path=CHAT, **fields):
    return kind(None, Card("toy"), ask(path, **fields), {})


@pytest.mark.parametrize(
    ("reason", "fields"),
    [
        ("logprobs", {"prompt_logprobs": 0}),
        ("setting", {"thinking_token_budget": 0}),
        ("setting", {"thinking_budget_tokens": 0}),
        ("setting", {"reasoning_budget_tokens": 0}),
        ("setting", {"custom_params": {"thinking_budget": 200}}),
        ("setting", {"return_cached_tokens_details": True}),
        ("setting", {"return_spec_tokens_details": True}),
        ("setting", {"return_input_ids_in_sglext": True}),
        ("setting", {"return_output_ids_in_sglext": True}),
        ("setting", {"chat_template_kwargs": {"force_nonempty_content": True}}),
        ("thinking_off", {"thinking": {"type": "disabled"}}),
        ("thinking_off", {"reasoning_effort": "off"}),
    ],
)
def test_settings_that_rule_out_steering(reason, fields):
    with pytest.raises(Unsteerable) as raised:
        ask(**fields)
    assert raised.value.reason == reason


def test_settings_at_their_defaults_do_not():
    ask(min_tokens=0, top_logprobs=0, prompt_logprobs=None, custom_params={}, thinking={"type": "enabled"})


@pytest.mark.parametrize(
    ("kind", "path", "fields", "limit"),
    [
        (LlamaCpp, CHAT, {"n_predict": 5, "max_completion_tokens": 6, "max_tokens": 7}, 5),
        (LlamaCpp, TEXT, {"n_predict": -1, "max_tokens": 7}, None),
        (Vllm, CHAT, {"n_predict": 5, "max_completion_tokens": 6, "max_tokens": 7}, 6),
        (Vllm, TEXT, {"max_completion_tokens": 600}, 16),
        (SGLang, CHAT, {"n_predict": -1, "max_tokens": 7}, 7),
        (SGLang, TEXT, {"max_completion_tokens": 6, "max_tokens": 7}, 7),
        (Ollama, CHAT, {"max_completion_tokens": 6}, None),
        (Ollama, CHAT, {"max_completion_tokens": 6, "max_tokens": 7}, 7),
        (Ollama, "/api/chat", {"options": {"num_predict": 5}, "max_tokens": 7}, 5),
    ],
)
def test_the_limit_is_the_one_that_the_engine_reads(kind, path, fields, limit):
    assert dialect(kind, path, **fields).limit == limit


def test_ollama_reads_the_type_of_a_format_in_any_case():
    ollama = dialect(Ollama, response_format={"type": "JSON_OBJECT"})
    assert ollama.resume(Prompt(TURN), Written("<think>", f"So.{TAGS.ending}", TAGS.ending), 9).body["format"] == "json"


@pytest.mark.parametrize(
    ("written", "over"),
    [
        (Written("<think>", "So."), False),
        (Written("<think>", f"So.{TAGS.ending}", TAGS.ending), True),
        (Written("<think>", f"So.{TAGS.ending}She has"), True),
    ],
)
def test_sglang_is_told_when_a_leg_begins_after_the_thought(written, over):
    body = dialect(SGLang, thinking={"type": "enabled"}).resume(Prompt(TURN), written, None).body
    assert (body.get("chat_template_kwargs", {}).get("enable_thinking") is False) == over != ("thinking" in body)


async def test_sglang_renders_a_chat_as_its_chat_route_does():
    async with serving(upstream := Upstream("sglang")) as proxy:
        assert (await proxy.ask(add_generation_prompt=True)).said == ("steered", None)
    assert not any(b"add_generation_prompt" in data for path, data, _ in upstream.requests if path == "/tokenize")


class GptOss(Upstream):
    """vLLM, whose /tokenize leaves out what the chat template has no place for."""

    def __init__(self):
        super().__init__("vllm", script(opener=HARMONY.opener, ending=HARMONY.ending), opens="<|start|>assistant")

    def _describe(self, path, body):
        if path == "/tokenize" and "messages" in body:
            body = body | {"messages": [message for message in body["messages"] if message["role"] != "system"]}
        return super()._describe(path, body)

    async def _generate(self, request, body):
        if body.get("return_token_ids") and (body["max_tokens"], body["stream"]) == (1, False):
            return web.json_response({"prompt_token_ids": self.ids(self.render(body))})
        return await super()._generate(request, body)


async def test_gpt_oss_on_vllm_is_resumed_from_the_prompt_of_the_chat_route():
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "How many?"}]
    async with serving(upstream := GptOss()) as proxy:
        got = await proxy.ask(messages=messages, surefoot="paper")
    first, second = upstream.legs
    assert upstream.text(second.body["prompt"]).startswith(upstream.render(first.body))
    assert (got.said, got.content) == (("steered", None), ANSWER)


async def test_the_sglang_dialect_uses_only_what_its_source_declares():
    source, declared = sglang_source.entrypoints()
    async with serving(plain := Upstream("sglang")) as proxy:
        replies = [await proxy.ask(), await proxy.ask(path=TEXT, prompt=TURN, max_tokens=900)]
    async with serving(calling := Upstream("sglang", script(CALL)), steering={"tau": 0.5}) as proxy:
        replies.append(await proxy.ask(tools=TOOLS))
    assert [got.said for got in replies] == [("steered", None)] * 3
    models = {
        "/v1/models": None,
        "/tokenize": "TokenizeRequest",
        "/detokenize": "DetokenizeRequest",
        CHAT: "ChatCompletionRequest",
        TEXT: "CompletionRequest",
    }
    routes, used = (source / "http_server.py").read_text("utf-8"), set()
    for path, data, _ in plain.requests + calling.requests:
        body = json.loads(data or "{}")
        assert f'"{path}"' in routes
        assert set(body) <= declared.get(models[path], set())
        assert set(body.get("stream_options", ())) <= declared["StreamOptions"]
        used |= {path, *body}
    assert {*models, "input_ids", "continue_final_message", "separate_reasoning"} <= used
    assert "tokens" in declared["TokenizeResponse"] and "text" in declared["DetokenizeResponse"]
    assert {"owned_by", "max_model_len", "parent"} <= declared["ModelCard"]
    assert {"prompt_tokens", "completion_tokens", "prompt_tokens_details"} <= declared["UsageInfo"]
    assert set(SGLang.blank_message) <= declared["ChatMessage"] & declared["DeltaMessage"]
    for choice in ("ChatCompletionResponseChoice", "ChatCompletionResponseStreamChoice", "CompletionResponseChoice"):
        assert {*SGLang.blank_choice, SGLang.stop_field, "finish_reason"} <= declared[choice]


async def test_sglang_adapters_usage_and_headers_that_ask_for_ids():
    upstream = Upstream("sglang", models=["toy", "toy:tuned"])
    describe, listed = upstream._describe, [{"id": "toy", "owned_by": "sglang"}, {"id": "tuned", "parent": "toy"}]
    upstream._describe = lambda path, body: {"data": listed} if path == "/v1/models" else describe(path, body)
    async with serving(upstream) as proxy:
        got = await proxy.ask(model="toy:tuned")
        assert got.report["steered"] and got.usages[0]["reasoning_tokens"] > 80
        assert [leg.body["model"] for leg in upstream.legs] == ["toy:tuned"] * 2
        upstream.pause = 0
        assert (await proxy.ask(headers={"X-Sglext-Return-Output-Ids": "1"})).said == ("forwarded", "setting")
