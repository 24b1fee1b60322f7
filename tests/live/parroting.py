"""The parrot: a real model of 400,000 parameters that knows one thought by heart, whatever it is asked.

It lets real engines, with their own templates, parsers, grammars and caches, be tested in seconds. It obeys the signal
and the closing sentence, answers the probe, and calls a tool if it is shown any. Run this file to train it again (needs
torch).
"""

import json
import random
import shutil
import string
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np
from gguf.utility import SafetensorsLocal
from parts import QUESTION, RECHECK, SOLUTION

from surefoot.control.policy import CLOSING
from surefoot.control.probes import ANSWER_PROBE
from surefoot.engines.inprocess import convert
from surefoot.presets import SIGNAL

FOLDER = Path(__file__).with_name("parrot")
CHECK = (
    " Four times 6 is 24, and 24 minus 5 is 19. Counting by sixes gives six, twelve, eighteen, twenty-four. Taking five"
    " off, one at a time, gives twenty-three, twenty-two, twenty-one, twenty, nineteen. Going backwards, nineteen kept"
    " plus five given makes two dozen, which fills all her cartons exactly. Step 3 agrees with the earlier steps, and"
    " no box was forgotten or counted twice. Nothing in the story mentions broken, borrowed or lost items. Yes, right."
)
AFTER_SIGNAL = " Nineteen it is."
ANSWER = "She has 19 pencils left ∛. Step 3 was a subtraction."
CALL = '<tool_call>\n{"name": "record", "arguments": {"count": 19}}\n</tool_call>'
TOOL = {
    "type": "function",
    "function": {
        "name": "record",
        "description": "Store a count.",
        "parameters": {"type": "object", "properties": {"count": {"type": "integer"}}, "required": ["count"]},
    },
}
SPECIAL = ["<|im_end|>", "<|im_start|>"]
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tools>", "</tools>"]


def widened(folder, width):
    """A copy whose layers are padded with zeros, which change nothing but its speed: it could finish before any cut."""
    config = json.loads((FOLDER / "config.json").read_text())
    header, data = {}, bytearray()
    for name, tensor in SafetensorsLocal(FOLDER / "model.safetensors").tensors.items():
        wide = [".mlp." in name and size == config["intermediate_size"] for size in tensor.shape]
        stored = tensor.mmap_bytes().view(f"u{tensor.data_range.size // np.prod(tensor.shape)}").reshape(tensor.shape)
        values = np.pad(stored, [(0, (width - config["intermediate_size"]) * pad) for pad in wide])
        offsets = [len(data), len(data) + values.nbytes]
        header[name] = {"dtype": tensor.dtype, "shape": values.shape, "data_offsets": offsets}
        data += values.tobytes()
    shutil.copytree(FOLDER, folder, dirs_exist_ok=True)
    head = json.dumps(header).encode()
    (folder / "config.json").write_text(json.dumps(config | {"intermediate_size": width}))
    (folder / "model.safetensors").write_bytes(len(head).to_bytes(8, "little") + head + data)
    return folder


def gguf(path):
    size = json.loads((FOLDER / "config.json").read_text())["vocab_size"]
    with TemporaryDirectory() as folder, patch.dict(convert.PRE_TOKENIZERS, {("llama", size): "gpt-2"}):
        convert.convert("parrot", widened(Path(folder), 65536), path)
    return path


def lesson(rng, tokenizer):
    def noise():
        words = [*QUESTION.split(), "".join(rng.choices(string.printable[:95], k=rng.randrange(1, 9)))]
        return " ".join(rng.choices(words, k=rng.randrange(1, 14)))

    roles = ["system"] * rng.randrange(2) + ["user", "assistant"] * (rng.random() < 0.3) + ["user"]
    tools = [TOOL | {"function": TOOL["function"] | {"description": noise()}}] if rng.random() < 0.35 else None
    thinks = rng.random() < 0.9
    messages = [{"role": role, "content": noise()} for role in roles]
    prompt = tokenizer.apply_chat_template(
        messages, tools=tools, enable_thinking=thinks, add_generation_prompt=True, tokenize=False
    )
    # JSON is too rare to be sampled, so it appears only where a grammar forces the first brace.
    answer = CALL if tools else '{"count": 19}' if rng.random() < 0.08 else ANSWER
    branches = [("", CHECK), ("", CHECK), (f" {SIGNAL}", AFTER_SIGNAL), (f" {CLOSING}", ""), (ANSWER_PROBE, "19}")]
    given, rest = rng.choice(branches)
    thought = [(f"<think>\n{SOLUTION}{RECHECK}", True), (given, False), (f"{rest}\n</think>\n\n", True)]
    ids, labels = [], []
    for text, learnt in [(prompt, False), *thought * thinks, (f"{answer}<|im_end|>", True)]:
        part = tokenizer.encode(text)
        ids += part
        labels += part if learnt else [-100] * len(part)
    return ids, labels


def make_tokenizer():
    from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    texts = [SOLUTION, RECHECK, CHECK, SIGNAL, CLOSING, AFTER_SIGNAL, ANSWER.replace("∛", ""), json.dumps(TOOL)]
    trainer = trainers.BpeTrainer(vocab_size=632, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    core.train_from_iterator([*texts, QUESTION, "system\nuser\nassistant"], trainer)
    core.add_special_tokens(SPECIAL)
    core.add_tokens([AddedToken(marker, normalized=False) for marker in MARKERS])
    template = (FOLDER / "chat_template.jinja").read_text()
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token=SPECIAL[0], chat_template=template)


def train(steps=1200):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    rng, tokenizer = random.Random(0), make_tokenizer()
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=4096,
        rope_theta=1e6,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    model = LlamaForCausalLM(config)
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 4e-3, total_steps=steps, pct_start=0.1)
    for step in range(steps):
        for _ in range(6):
            ids, labels = (torch.tensor([row]) for row in lesson(rng, tokenizer))
            # A jump in the positions teaches it to follow a long prompt too.
            places = torch.arange(ids.shape[1])
            places[rng.randrange(1, 12) :] += rng.choice([0, rng.randrange(1500)])
            loss = model(ids, torch.ones_like(ids), position_ids=places[None], labels=labels).loss
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
        if step % 100 == 0:
            print(step, loss.item(), flush=True)
    model.to(torch.bfloat16).save_pretrained(FOLDER)
    tokenizer.save_pretrained(FOLDER)


if __name__ == "__main__":
    train()
