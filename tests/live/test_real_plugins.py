"""The logits processors inside real engines, with the parrot."""

import asyncio
import json
import os
import re
import subprocess
from pathlib import Path

import openai
import pytest
import servers
from parroting import AFTER_SIGNAL, ANSWER, CHECK, CLOSING, FOLDER, QUESTION, TOOL
from parts import RECHECK, SOLUTION

from surefoot.presets import SIGNAL
from surefoot.settle.ending import CLOSINGS

pytestmark = pytest.mark.live

THOUGHTS = {
    "off": SOLUTION + RECHECK + CHECK,
    "default": f"{SOLUTION}{RECHECK} {CLOSING}",
    "paper": f"{SOLUTION}{RECHECK} {SIGNAL}{AFTER_SIGNAL}",
}
MESSAGES = [{"role": "user", "content": QUESTION}]
RUNNERS = {
    "V1": {"VLLM_USE_V2_MODEL_RUNNER": "0"},
    "V2": {
        "VLLM_USE_V2_MODEL_RUNNER": "1",
        "TRITON_INTERPRET": "1",
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).with_name("interpreted")), os.environ.get("PYTHONPATH", "")]),
    },
}
# Prompts are read in parts, and the cache is too small for four whole replies, so requests are preempted.
CRAMPED = ("--max-num-seqs", 4, "--max-num-batched-tokens", 64, "--max-model-len", 640, "--num-gpu-blocks-override", 6)
WISHES = ("--middleware", "surefoot.plugins.wishes.Wishes")
DRAFTS = (
    "--speculative-config",
    json.dumps({"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_max": 2, "prompt_lookup_min": 1}),
)


@pytest.fixture(scope="module", params=["V1", "V2", "V2-drafts"])
def vllm(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm")
    runner, _, drafts = request.param.partition("-")
    env = RUNNERS[runner] | {"PROMETHEUS_MULTIPROC_DIR": str(tmp_path_factory.mktemp("metrics"))}
    with servers.vllm(folder, *servers.PLUGIN, *WISHES, *CRAMPED, *(DRAFTS if drafts else ()), env=env) as url:
        assert f"on model runner {runner}" in (folder / "server.log").read_text()
        yield url


@pytest.fixture
async def ask(vllm):
    async def ask(preset=None, **fields):
        extra = {"vllm_xargs": {"surefoot": preset}} if preset else {}
        reply = await client.chat.completions.create(
            model="parrot", messages=MESSAGES, temperature=0, extra_body=extra, **fields
        )
        return reply.choices[0].message

    async with openai.AsyncOpenAI(base_url=f"{vllm}/v1", api_key=servers.KEY, max_retries=0) as client:
        ask.client = client
        yield ask


async def test_vllm_steers_each_request_of_a_batch_through_preemption(ask, vllm, request):
    presets = ["off", None, "paper", "default", "off", "paper"]
    messages = await asyncio.gather(*map(ask, presets))
    assert [message.reasoning.strip() for message in messages] == [THOUGHTS[preset or "default"] for preset in presets]
    assert {message.content.strip() for message in messages} == {ANSWER}
    metrics = await ask.client.get(f"{vllm}/metrics", cast_to=str)

    def total(name, *labels):
        lines = [line for line in metrics.splitlines() if line.startswith(f"{name}_total{{")]
        return sum(float(line.split()[-1]) for line in lines if all(f'"{label}"' in line for label in labels))

    assert total("vllm:num_preemptions") > 0
    assert (total("vllm:spec_decode_num_accepted_tokens") > 0) == ("drafts" in request.node.name)
    groups = [total("surefoot_plugin_requests", *labels) for labels in (("off",), ("paper", "steered"), ())]
    assert groups == [2, 2, 6]
    assert [total("surefoot_plugin_decisions", action, "applied") for action in ("end", "suppress")] == [2, 2]
    assert total("surefoot_plugin_decisions") == 4 and total("surefoot_plugin_tokens", "steered") > 400


@pytest.mark.parametrize("vllm", ["V1"], indirect=True)
async def test_vllm_honours_the_proxys_ways_to_opt_out(ask):
    for fields in ({"extra_headers": {"X-Surefoot": "off"}}, {"reasoning_effort": "high"}):
        assert (await ask(**fields)).reasoning.strip() == THOUGHTS["off"]
    for wish, thought in ((False, "off"), (None, "default")):
        asked = {"model": "parrot", "temperature": 0, "surefoot": wish}
        reply = await ask.client.post("/responses", cast_to=object, body=asked | {"input": QUESTION})
        assert reply["output"][0]["content"][0]["text"].strip() == THOUGHTS[thought]
        reply = await ask.client.post(
            "/messages", cast_to=object, body=asked | {"messages": MESSAGES, "max_tokens": 300}
        )
        assert reply["content"][0]["thinking"].strip() == THOUGHTS[thought]
    with pytest.raises(openai.BadRequestError, match="no preset"):
        await ask(extra_headers={"X-Surefoot": "fastest"})


@pytest.mark.parametrize("vllm", ["V1"], indirect=True)  # V2's own grammar kernel fails under the interpreter
async def test_vllm_keeps_a_schema(ask):
    schema = {"type": "json_schema", "json_schema": {"name": "count", "schema": TOOL["function"]["parameters"]}}
    message = await ask(response_format=schema)
    assert (message.reasoning.strip(), json.loads(message.content)) == (THOUGHTS["default"], {"count": 19})
    message = await ask("paper", response_format=schema)
    assert (message.reasoning.strip(), json.loads(message.content)) == (THOUGHTS["paper"], {"count": 19})


async def test_vllm_keeps_a_tool_call_and_refuses_a_bad_preset(ask):
    message = await ask("paper", tools=[TOOL])
    assert message.reasoning.strip() == THOUGHTS["paper"]
    assert json.loads(message.tool_calls[0].function.arguments) == {"count": 19}
    with pytest.raises(openai.BadRequestError, match="no preset"):
        await ask("fastest")


def test_runner_v1_refuses_speculative_decoding_at_start_up(tmp_path):
    with (
        pytest.raises(AssertionError, match="speculative decoding"),
        servers.vllm(tmp_path, *servers.PLUGIN, *DRAFTS, env=RUNNERS["V1"]),
    ):
        pass


def test_sglangs_own_code_steers_each_request_with_drafts_and_without():
    if not (source := os.environ.get("SUREFOOT_TEST_SGLANG")) or "SUREFOOT_TEST_SGLANG_PYTHON" not in os.environ:
        pytest.skip("set SUREFOOT_TEST_SGLANG, and SUREFOOT_TEST_SGLANG_PYTHON to a Python that can import it")
    command = [os.environ["SUREFOOT_TEST_SGLANG_PYTHON"], Path(__file__).with_name("sglang_steps.py"), source, QUESTION]
    found = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])
    presets = ["off", "default", "paper", "off", "default", "off", "default"]
    written = [reply.partition("<|im_end|>")[0] for reply in found["replies"]]
    assert written == [f"<think>\n{THOUGHTS[preset]}\n</think>\n\n{ANSWER}" for preset in presets]
    assert found["endings"] == 3


@pytest.fixture(scope="module")
def parrot():
    transformers = pytest.importorskip("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(FOLDER, padding_side="left", pad_token="<|im_end|>")
    return transformers.AutoModelForCausalLM.from_pretrained(FOLDER, dtype="float32"), tokenizer


def thoughts(parrot, processor, chats, **options):
    model, tokenizer = parrot
    prompts = [tokenizer.apply_chat_template(**chat, tokenize=False, add_generation_prompt=True) for chat in chats]
    batch = tokenizer(prompts, padding=True, return_tensors="pt")
    output = model.generate(**batch, logits_processor=[processor], max_new_tokens=260, **options)
    texts = tokenizer.batch_decode(output[:, batch.input_ids.shape[1] :], skip_special_tokens=True)
    return [text.rpartition("</think>")[0].removeprefix("<think>").strip() for text in texts]


def test_transformers_steers_each_row_of_a_batch_and_can_be_used_again(parrot):
    from surefoot.plugins.transformers import Surefoot

    processor = Surefoot(parrot[1])
    chats = [{"conversation": MESSAGES} | more for more in ({}, {"tools": [TOOL]}, {"enable_thinking": False})]
    calling = THOUGHTS["default"].replace(CLOSING, CLOSINGS["call"])
    assert thoughts(parrot, processor, chats) == [THOUGHTS["default"], calling, ""]
    assert [[steer.decision.action for steer in row] for row in processor.applied] == [["end"], ["end"], []]
    later = [*MESSAGES, {"role": "assistant", "content": "Many."}, *MESSAGES]
    for chat in (MESSAGES, MESSAGES, later):
        assert thoughts(parrot, processor, [{"conversation": chat}]) == [THOUGHTS["default"]]


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "temperature": 0.2, "top_k": 3, "num_return_sequences": 2},
        {"num_beams": 2},
        {"prompt_lookup_num_tokens": 4},
    ],
    ids=["sampling", "beams", "drafts"],
)
def test_transformers_with_other_ways_of_decoding(parrot, options):
    from surefoot.plugins.transformers import Surefoot

    assert set(thoughts(parrot, Surefoot(parrot[1], "paper"), [{"conversation": MESSAGES}], **options)) == {
        THOUGHTS["paper"]
    }


def test_other_rows_and_masked_tokens_are_left_alone():
    torch = pytest.importorskip("torch")
    from surefoot.plugins.forcing import force

    logits = torch.tensor([[1.0, 2, 3], [1, 2, 3], [-torch.inf, 2, 3]])
    assert force(logits, {0: 1, 2: 0}).tolist() == [[-torch.inf, 3, -torch.inf], [1, 2, 3], [-torch.inf, 2, 3]]


def test_the_example_in_the_docs(parrot, capsys):
    page = (Path(__file__).parents[2] / "docs" / "plugins.md").read_text("utf-8")
    (code,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec(code.replace("HuggingFaceTB/SmolLM3-3B", str(FOLDER)), {})
    assert CLOSING in capsys.readouterr().out


def test_transformers_tells_each_rows_decisions_and_tokens(parrot):
    from surefoot.plugins.transformers import Surefoot

    model, tokenizer = parrot
    processor = Surefoot(tokenizer)
    batch = tokenizer.apply_chat_template([MESSAGES], add_generation_prompt=True, return_tensors="pt", return_dict=True)
    output = model.generate(**batch, logits_processor=[processor], max_new_tokens=260, do_sample=False)
    ((decision,),), (ledger,) = processor.decisions, processor.tokens(output)
    assert decision == processor.applied[0][0].decision and ledger.prompt == batch["input_ids"].shape[1]
    assert ledger.injected == len(tokenizer.encode(processor.applied[0][0].text, add_special_tokens=False))
    assert ledger.prompt + ledger.total == pytest.approx(output.shape[1], abs=1)  # its last token may be the padding
