"""The player: a real Llama model that recites SmolLM3's recorded replies, at any temperature, on any engine.

Its weights are worked out, not trained. Each marker (`<think>`, the end of a probe, `</think>`) starts a track. The one
attention layer tells which question was asked, which marker came last, and how many tokens ago. The feed-forward layer
has a neuron for each place on each track, which names the next token. So a resume goes on where it was, and a closed
thought is followed by the recorded answer. A probe gets an empty box until the thought has mentioned the answer, and
has passed the last probe of which SmolLM3 was unsure, if any was recorded. Then it gets the answer. A question that it
doesn't know gets the first reply. It takes no notice of the paper's signal.
"""

import json
import re
from pathlib import Path
from unittest.mock import patch

import gguf
import numpy as np
from safetensors.numpy import save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

from surefoot.control.policy import CLOSING
from surefoot.control.probes import ANSWER_PROBE
from surefoot.engines.inprocess import convert

ROOT = Path(__file__).parents[2]
THOUGHTS, SHORTEST, LONGEST, WINDOW = 8, 1000, 2500, 4096
BEGIN, END, PROBE = "<|begin|>", "<|im_end|>", ANSWER_PROBE[ANSWER_PROBE.rindex("**") :]
MARKERS = (BEGIN, "<think>", PROBE, "</think>")  # each outranks those before it
CLOCKS = (0, 7, 2, 5)  # the rotary frequencies that count from each marker, which reach 6,283, 19 and 628 tokens
WIDTH, HEADS, HEAD, THETA, VOCABULARY = 128, 32, 32, 1e8, 2048
RATES = THETA ** (-np.arange(HEAD // 2) / (HEAD // 2))
STILL = 11  # the first frequency that hardly turns within the window

# The residual stream. ONE is so large that normalising only divides by a constant.
ONE, IS_MARKER, IS_QUESTION, TRACK, QUESTION, TIME, NEXT = 0, 1, 5, 13, 17, 25, 64
LARGE, CERTAIN, SWING, GAIN, VETO = 4096.0, 20.0, 0.3, 80.0, 500.0
_COARSE = {"gate_proj": "F16", "up_proj": "Q4_0", "down_proj": "Q8_0"}  # for speed, where it does no harm


def recordings():
    """The mixed set's first long replies to mathematics of our own writing. None is chosen for its cuts."""
    problems = {row["id"]: row for row in _rows("benchmarks/data/mixed.jsonl") if row.get("task") == "math"}
    rollouts = list(_rows("benchmarks/results/mixed/rollouts.jsonl"))
    steered = [row for row in rollouts if row["method"] == "default"]
    doubts = {row["id"]: at for row in steered for at, _, said in row["probes"] if said.startswith("confidence 0.0")}
    rows = [
        problems[row["id"]] | {"text": _finished(row, problems[row["id"]]["answer"]), "doubt": doubts.get(row["id"], 0)}
        for row in rollouts
        if row["method"] == "base" and row["id"] in problems and row["tokens"]["total"] >= SHORTEST
    ]
    return sorted(rows, key=lambda row: row["id"])[:THOUGHTS]


def _finished(row, answer):
    """A thought that ran into the run's limit is closed after a paragraph, and given a line with the right answer."""
    if row["finish"] == "stop":
        return row["text"]
    thought = row["text"][: len(row["text"]) * LONGEST // row["tokens"]["total"]].rpartition("\n\n")[0]
    return f"{thought}\n</think>\n\nThe answer is $\\boxed{{{answer}}}$."


def _rows(name):
    return map(json.loads, (ROOT / name).read_text().splitlines())


def _key(row, rows):
    """Words that only this question has. They become one token."""
    words = row["problem"].split(" ")
    others = "".join(each["text"] + each["problem"] * (each is not row) for each in rows)
    keys = (" ".join(words[at : at + size]) for size in range(3, 40) for at in range(len(words)))
    return next((key for key in keys if key not in others), row["problem"])


def _tokenizer(rows, keys):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), vocab_size=VOCABULARY - 32, show_progress=False
    )
    # Runs of whitespace are left unmerged, or a text that stops at one would have other tokens than the whole.
    texts = [row[part] for row in rows for part in ("text", "problem")] + [CLOSING, ANSWER_PROBE, "user\nassistant"]
    core.train_from_iterator([" ".join(text.split()) for text in texts], trainer)
    core.add_special_tokens([END, "<|im_start|>", BEGIN])
    core.add_tokens([AddedToken(text, normalized=False) for text in (*MARKERS[1:], *keys)])
    core.add_special_tokens([f"<|unused{n}|>" for n in range(core.get_vocab_size(), VOCABULARY)])
    return core


def _attention():
    """A clock is a head that divides its attention between a marker and the first token, as the marker's key turns."""
    query, key, value = np.zeros((HEADS, HEAD, WIDTH)), np.zeros((HEAD, WIDTH)), np.zeros((HEAD, WIDTH))
    out = np.zeros((WIDTH, HEADS, HEAD))
    marks = len(MARKERS)
    for n in range(marks + THOUGHTS):
        key[STILL + min(n, marks), IS_MARKER + n] = value[n, IS_MARKER + n] = 1
    key[: max(CLOCKS), IS_MARKER + 1 : IS_MARKER + marks] = 1
    query[0, STILL : STILL + marks, ONE] = CERTAIN * np.arange(1, marks + 1)
    out[TRACK : TRACK + marks, 0, :marks] = np.eye(marks)
    query[1, [STILL, STILL + marks], ONE] = CERTAIN, 2 * CERTAIN
    out[QUESTION : QUESTION + THOUGHTS, 1, marks : marks + THOUGHTS], out[QUESTION, 1, 0] = np.eye(THOUGHTS), 1
    clocks = [(track, rate + half) for track, n in enumerate(CLOCKS) for half in (0, HEAD // 2) for rate in range(n)]
    for n, (track, turning) in enumerate(clocks):
        query[2 + n, [STILL, STILL + track, turning], ONE] = CERTAIN, CERTAIN, SWING
        out[TIME + n, 2 + n, [track, 0]] = np.array([1, -1]) / np.tanh(SWING / 2)
    return {"q": query.reshape(-1, WIDTH) * HEAD**0.5, "k": key, "v": value, "o": out.reshape(WIDTH, -1)}


def _gate(question, track):
    gate = np.zeros(WIDTH)
    gate[TRACK : TRACK + len(MARKERS)] = gate[QUESTION : QUESTION + THOUGHTS] = -VETO
    gate[[TRACK + track, QUESTION + question]] = 0
    return gate


def _neurons(row, question, core):
    """Each is a gate, and the token that follows while it is open."""
    thought, _, answer = row["text"].removeprefix("<think>").partition("</think>")
    thought = thought.partition(PROBE)[0] + PROBE if PROBE in thought else thought + "</think>"
    for track, text in enumerate(("<think>", thought, row["answer"] + "}\n</think>", answer + END)):
        rates, first, ids = RATES[: CLOCKS[track]], TIME + 2 * sum(CLOCKS[:track]), core.encode(text).ids
        assert not track or len(ids) < 2 * np.pi / rates[-1], f"{row['id']} is too long for its clock"
        for place, token in enumerate(ids):
            gate = _gate(question, track)
            gate[first : first + 2 * len(rates)] = [*np.cos(rates * place), *-np.sin(rates * place)]
            gate[ONE] = 0.25 - len(rates)  # any other place is short by 0.5 or more
            yield gate, token
    found = re.search(rf"(?<![\d.]){re.escape(row['answer'])}(?!\.?\d)", thought)
    sure = max(found.end(), row["doubt"] + 50) if found else len(thought)
    angle = RATES[CLOCKS[1] - 1] * len(core.encode(thought[:sure]).ids)
    early = _gate(question, MARKERS.index(PROBE))
    early[[TIME + CLOCKS[1] - 1, TIME + 2 * CLOCKS[1] - 1]] = 40 * np.sin(angle), 40 * np.cos(angle)
    yield early, core.token_to_id("}")


def _weights(rows, keys, core, padding):
    gates, tokens = zip(*(each for n, row in enumerate(rows) for each in _neurons(row, n, core)), strict=True)
    codes = np.zeros((VOCABULARY, WIDTH))
    codes[:, NEXT:] = np.random.default_rng(0).choice([-1, 1], (VOCABULARY, WIDTH - NEXT))
    embedding = np.zeros((VOCABULARY, WIDTH))
    embedding[:, ONE] = LARGE
    for n, text in enumerate((*MARKERS, *keys)):
        embedding[core.token_to_id(text), IS_MARKER + n] = 1
    norm = np.full(WIDTH, LARGE / WIDTH**0.5)
    norm[ONE] /= LARGE
    idle = ((0, padding + -(len(gates) + padding) % 256), (0, 0))
    gate, down = np.pad(GAIN * np.array(gates), idle), np.pad(codes[list(tokens)] * 4 / GAIN, idle).T
    up = np.zeros_like(gate)
    up[:, ONE] = 1
    layer = {f"self_attn.{name}_proj": each for name, each in _attention().items()}
    layer |= {"mlp.gate_proj": gate, "mlp.up_proj": up, "mlp.down_proj": down}
    layer |= {"input_layernorm": norm, "post_attention_layernorm": norm}
    named = {f"model.layers.0.{name}": each for name, each in layer.items()}
    named |= {"model.embed_tokens": embedding, "model.norm": norm, "lm_head": codes * 2}
    return {f"{name}.weight": np.ascontiguousarray(each, np.float32) for name, each in named.items()}


def build(folder, padding=0, thoughts=THOUGHTS):
    """Write the checkpoint, player.gguf and problems.jsonl. `padding` is idle neurons, which only slow it down."""
    rows = recordings()[:thoughts]
    keys = [_key(row, rows) for row in rows]
    core = _tokenizer(rows, keys)
    weights = _weights(rows, keys, core, padding)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": WIDTH,
        "intermediate_size": len(weights["model.layers.0.mlp.up_proj.weight"]),
        "num_hidden_layers": 1,
        "num_attention_heads": HEADS,
        "num_key_value_heads": 1,
        "head_dim": HEAD,
        "rope_theta": THETA,
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": WINDOW,
        "vocab_size": VOCABULARY,
        "tie_word_embeddings": False,
        "bos_token_id": None,
        "eos_token_id": core.token_to_id(END),
    }
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights, folder / "model.safetensors")
    core.save(str(folder / "tokenizer.json"))
    files = {
        "config.json": json.dumps(config),
        "tokenizer_config.json": json.dumps({"eos_token": END, "tokenizer_class": "PreTrainedTokenizerFast"}),
        "chat_template.jinja": BEGIN + (ROOT / "tests/live/parrot/chat_template.jinja").read_text(),
        "problems.jsonl": "".join(json.dumps({n: row[n] for n in ("id", "problem", "answer")}) + "\n" for row in rows),
    }
    for name, text in files.items():
        (folder / name).write_text(text)
    _write_gguf(folder, config, weights)
    return folder


def _write_gguf(folder, config, weights):
    """`convert` would round too much, and can't write heads that are wider in all than the model."""
    writer = gguf.GGUFWriter(folder / "player.gguf", "llama")
    with patch.dict(convert.PRE_TOKENIZERS, {("llama", VOCABULARY): "gpt-2"}):
        convert._describe_tokenizer(writer, folder, config)
    convert._describe_model(writer, "player", config)
    del writer.kv_data[0]["llama.rope.dimension_count"], writer.kv_data[0]["general.file_type"]
    for add in (writer.add_rope_dimension_count, writer.add_key_length, writer.add_value_length):
        add(HEAD)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1)
    for name, tensor in weights.items():
        turned = name.endswith(("q_proj.weight", "k_proj.weight"))  # llama.cpp rotates neighbours
        laid = tensor.reshape(-1, 2, HEAD // 2, WIDTH).swapaxes(1, 2).reshape(tensor.shape) if turned else tensor
        kind = gguf.GGMLQuantizationType[_COARSE.get(name.split(".")[-2], "F32")]
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), gguf.quantize(laid, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
