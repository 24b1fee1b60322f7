"""Every server adapter, against scripted servers. tests/live runs them against real ones."""

import asyncio
import socket

import pytest
import sglang_source
from parts import OUTPUT, QUESTION, RECHECK, SOLUTION, THOUGHT, tokens
from scripted import CHATML, KINDS, Scripted

from surefoot import EngineError, Sampling, SurefootError, asolve, connect
from surefoot.control.policy import CLOSING
from surefoot.control.probes import ANSWER_PROBE
from surefoot.run.diagnose import diagnose

TAG_END, HARMONY_END = "\n</think>\n\n", "<|end|><|start|>assistant<|channel|>final<|message|>"
# How each family's published template ends, what the model then writes to open its thought, and how it leaves it.
FAMILIES = {
    "SmolLM3, Qwen3": (CHATML, "<think>\n", TAG_END),
    "QwQ": (CHATML + "<think>\n", "", TAG_END),
    "R1 distills": ("<｜begin▁of▁sentence｜><｜User｜>{}<｜Assistant｜><think>\n", "", TAG_END),
    "gpt-oss": ("<|start|>user<|message|>{}<|end|><|start|>assistant", "<|channel|>analysis<|message|>", HARMONY_END),
}
every_kind = pytest.mark.parametrize("kind", KINDS)


@every_kind
@pytest.mark.parametrize("family", FAMILIES)
async def test_each_family_is_steered_on_each_engine(kind, family):
    template, opening, ending = FAMILIES[family]
    async with Scripted(kind, [opening + THOUGHT + ending + "no", "19}", "19"], template=template) as server:
        reply = await asolve("How many?", engine=server.url)
    kept = f"{opening}{SOLUTION}{RECHECK} {CLOSING}{ending}"
    # Byte for byte, the newline after the tag included, or the prefix cache would miss.
    probe = f"{opening}{SOLUTION}{RECHECK}{ANSWER_PROBE}"
    assert server.prompts == [template.format("How many?") + written for written in ("", probe, kept)]
    assert (reply.text, reply.answer, reply.finish) == (kept + "19", "19", "stop")
    assert reply.thinking == f"{SOLUTION}{RECHECK} {CLOSING}"


@every_kind
async def test_a_character_split_over_network_reads_arrives_whole(kind):
    async with Scripted(kind, ["<think>∛8</think>二"]) as server:
        server.bytewise = True
        reply = await asolve("?", engine=server.url)
    assert (reply.thinking, reply.answer) == ("∛8", "二")


@every_kind
async def test_sampling_settings_reach_every_leg(kind):
    async with Scripted(kind, [OUTPUT, "19}", "19"]) as server:
        await asolve(
            QUESTION, engine=server.url + "/v1/", sampling=Sampling(temperature=0.3, top_p=0.5, top_k=0, seed=7)
        )
    sent = [body.get("options", body) for body in server.completions]
    assert [(body["temperature"], body["top_p"], body["seed"]) for body in sent] == [(t, 0.5, 7) for t in (0.3, 0, 0.3)]


@pytest.mark.parametrize(("kind", "name"), [("vllm", "maths"), ("sglang", "toy:maths")])
async def test_a_lora_adapter_is_asked_for_by_the_name_that_selects_it(kind, name):
    async with Scripted(kind, [OUTPUT, "19}", "19"]) as server:
        server.adapters = ("maths",)
        await asolve(QUESTION, engine=server.url, model="maths")
    assert [body["model"] for body in server.completions] == [name] * 3


async def test_sglang_is_asked_for_no_more_than_it_has_room_for():
    async with Scripted("sglang", [OUTPUT, "19}", "19"], window=4096) as server:
        server.reserved = 8
        assert (await asolve(QUESTION, engine=server.url)).answer == "19"


async def test_llama_cpp_requests_keep_to_a_free_slot_of_their_own():
    async with Scripted("llama.cpp", [OUTPUT, OUTPUT, "19}"]) as server, connect(server.url) as engine:
        await asyncio.gather(*(asolve(f"Which is {name}?", engine=engine) for name in ("first", "second")))
    slots = [[body["id_slot"] for body in server.completions if name in body["prompt"]] for name in ("first", "second")]
    assert sorted(slots) == [[1] * 3, [2] * 3]


@every_kind
async def test_a_cut_is_skipped_if_the_thought_would_not_fit_the_window(kind):
    window = len(tokens(CHATML.format(QUESTION) + f"<think>\n{SOLUTION}{RECHECK}")) + 12
    async with Scripted(
        kind, lambda prompt: OUTPUT[len(prompt.partition("assistant\n")[2]) :], window=window
    ) as server:
        reply = await asolve(QUESTION, engine=server.url)
    assert [outcome.status for outcome in reply.outcomes] == ["declined"]
    assert not any(CLOSING in prompt or ANSWER_PROBE in prompt for prompt in server.prompts)
    assert OUTPUT.startswith(reply.text) and reply.finish == "length"
    assert f"window of {window} tokens is full" in reply.warnings[0]
    assert ("OLLAMA_CONTEXT_LENGTH" in reply.warnings[0]) == (kind == "ollama")


@every_kind
async def test_a_prompt_beyond_the_window_is_refused(kind):
    async with Scripted(kind, [OUTPUT], window=50) as server:
        with pytest.raises(EngineError, match="window holds only 50"):
            await asolve("word " * 100, engine=server.url)
    assert not server.prompts


async def test_ollama_dropping_the_start_of_a_prompt_is_flagged():
    async with Scripted("ollama", [OUTPUT, "19}", "19"]) as server:
        server.reads_only = 20
        reply = await asolve(QUESTION, engine=server.url)
    assert "may have dropped the start" in reply.warnings[0]
    assert reply.tokens.estimated and reply.tokens.reread is None
    assert all(body["truncate"] is body["shift"] is False for body in server.completions)


@every_kind
async def test_another_model_is_never_swapped_in(kind):
    async with Scripted(kind, [OUTPUT]) as server:
        with pytest.raises(EngineError, match="Qwen/Qwen3-8B"):
            await asolve("?", engine=server.url, model="Qwen/Qwen3-8B")


@pytest.mark.parametrize(
    ("wanted", "served", "fits"),
    [
        ("HuggingFaceTB/SmolLM3-3B", "SmolLM3-Q4_K_M.gguf", True),
        ("qwen3:8b", "Qwen3-8B-Q8_0.gguf", True),
        ("qwen3:32b", "Qwen3-0.6B-Q8_0.gguf", False),
        ("Qwen/Qwen3-8B", "Qwen3.5-8B.gguf", False),
        ("Qwen/Qwen3-8B", "Qwen_Qwen3-8B-IQ4_XS.gguf", True),
        ("HuggingFaceTB/SmolLM3-3B", "HuggingFaceTB--SmolLM3-3B-Q4_0.gguf", True),
        ("Qwen/Qwen3-30B-A3B-GGUF:Q8_0", "qwen3-30b-a3b.BF16-00001-of-00002.gguf", True),
        ("Qwen/Qwen3-8B", "Qwen3-VL-8B-Q8_0.gguf", False),
        ("deepseek-ai/DeepSeek-R1-Distill-Qwen-7B", "deepseek-math-7b-rl.Q8_0.gguf", False),
    ],
)
async def test_llama_cpp_answers_to_any_name_so_its_file_is_compared(wanted, served, fits):
    said = []
    async with Scripted("llama.cpp", [], models=(served,)) as server:
        try:
            async with connect(server.url, wanted, notify=said.append):
                assert fits
        except EngineError as error:
            assert not fits
            said.append(str(error))
    assert served in said[0]


@pytest.mark.parametrize("kind", ["ollama", "vllm"])
async def test_one_of_several_models_must_be_named(kind):
    async with Scripted(kind, ["4"], models=("a:latest", "b:latest")) as server:
        with pytest.raises(EngineError, match="one of a:latest, b:latest"):
            await asolve("?", engine=server.url)
        await asolve("?", engine=server.url, model="b")
    assert server.completions[0]["model"] == "b:latest"


async def test_the_key_is_sent_and_never_shown():
    async with Scripted("vllm", ["4"], key="right") as server:
        assert (await asolve("?", engine=server.url, api_key="right")).answer == "4"
        for url, key in ((server.url, "s3cret"), (server.url.replace("//", "//me:s3cret@"), None)):
            with pytest.raises(EngineError, match="SUREFOOT_API_KEY") as caught:
                async with connect(url, api_key=key):
                    pass
            assert "s3cret" not in str(caught.value)


async def test_what_is_no_engine_gets_a_sentence():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(EngineError, match="Can't reach"):
            await asolve("?", engine=f"127.0.0.1:{unused.getsockname()[1]}")
    async with Scripted("other", []) as server:
        with pytest.raises(EngineError, match=r"is not llama\.cpp"):
            await asolve("?", engine=server.url)
    for url in ("ftp://127.0.0.1", "http://", "http://127.0.0.1:port", "vllm"):
        with pytest.raises(SurefootError, match="a URL such as"):
            await asolve("?", engine=url)


@pytest.mark.parametrize("kind", ["llama.cpp", "vllm", "sglang"])
@pytest.mark.parametrize(("caches", "status"), [(True, "ok"), (False, "warn")])
async def test_doctor_tells_whether_resuming_hits_the_cache(kind, caches, status):
    async with Scripted(kind, [OUTPUT]) as server, connect(server.url) as engine:
        server.caches = caches
        checks = {check.name: check.status async for check in diagnose(engine)}
    assert ("rewind" in checks) == (status == "ok" and kind != "ollama")  # which tells no cached tokens
    checks.pop("rewind", None)
    assert checks == {"engine": "ok", "window": "ok", "thinking": "ok", "resume": "ok", "cache": status}


async def test_sglang_requests_and_replies_use_only_what_its_source_declares():
    source, declared = sglang_source.entrypoints()
    async with Scripted("sglang", [OUTPUT, "19}", "19"]) as server:
        await asolve("?", engine=server.url, sampling=Sampling(logprobs=True, banned=(1,)))
    models = {
        "/tokenize": "TokenizeRequest",
        "/detokenize": "DetokenizeRequest",
        "/v1/completions": "CompletionRequest",
    }
    routes = (source / "http_server.py").read_text("utf-8")
    for path, body in server.requests:
        assert f'"{path}"' in routes
        assert set(body) <= declared.get(models.get(path), set())
    assert set(server.completions[0]["stream_options"]) <= declared["StreamOptions"]
    assert "tokens" in declared["TokenizeResponse"] and "text" in declared["DetokenizeResponse"]
    assert {"owned_by", "max_model_len", "parent"} <= declared["ModelCard"]
    assert '"max_req_input_len":' in (source.parent / "managers" / "scheduler.py").read_text("utf-8")
    assert {"prompt_tokens", "completion_tokens", "prompt_tokens_details"} <= declared["UsageInfo"]
