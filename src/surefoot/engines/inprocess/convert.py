"""Quantise a publisher's safetensors checkpoint to GGUF with numpy alone, a few rows at a time."""

import json
import math
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf.utility import LocalTensor, SafetensorsLocal
from numpy.typing import NDArray
from tqdm import tqdm

from surefoot.errors import SurefootError

# The converter knows these families only. The values are llama.cpp's names for their pre-tokenizers.
PRE_TOKENIZERS = {("smollm3", 128256): "llama-bpe", ("llama", 49152): "smollm"}
_VALUES_AT_ONCE = 1 << 18  # small enough to stay in the processor's cache


def check_supported(model: str, config: dict[str, Any]) -> None:
    if (config.get("model_type"), config.get("vocab_size")) not in PRE_TOKENIZERS:
        raise SurefootError(
            f"Can't convert {model}, which is not a SmolLM: name a GGUF of it, such as --model OWNER/REPO-GGUF:Q4_K_M, "
            "or use --engine transformers."
        )


def convert(model: str, folder: Path, target: Path) -> None:
    """Write the checkpoint in `folder` to `target` as Q4_0."""
    config = json.loads((folder / "config.json").read_bytes())
    check_supported(model, config)
    shards = map(SafetensorsLocal, sorted(folder.glob("*.safetensors")))
    tensors = {name: tensor for shard in shards for name, tensor in shard.tensors.items()}
    if not tensors:
        raise SurefootError(f"{model} has no safetensors weights to convert.")
    writer = gguf.GGUFWriter(target, config["model_type"])
    try:
        _describe_model(writer, model, config)
        _describe_tokenizer(writer, folder, config)
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
        for name, tensor in tensors.items():
            kind = _target_type(name, tensor)
            size = math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, kind))
            renamed = names.get_name(name, try_suffixes=(".weight",))
            writer.add_tensor_info(renamed, tensor.shape, np.dtype(np.float32), size, kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, tensor in tqdm(tensors.items(), "Quantising", unit=" tensors", mininterval=1, disable=None):
            writer.write_tensor_data(_quantise(name, tensor, config))
    finally:
        writer.close()


def _target_type(name: str, tensor: LocalTensor) -> Any:
    kinds = gguf.GGMLQuantizationType
    if len(tensor.shape) == 1:
        return kinds.F32
    # The embedding doubles as the output layer, which four bits would damage.
    return kinds.Q8_0 if "embed_tokens" in name or "lm_head" in name else kinds.Q4_0


def _quantise(name: str, tensor: LocalTensor, config: dict[str, Any]) -> NDArray[Any]:
    source, target = gguf.GGMLQuantizationType[tensor.dtype], _target_type(name, tensor)
    stored = np.asarray(tensor.mmap_bytes()).reshape(*tensor.shape[:-1], -1)
    if name.endswith(("q_proj.weight", "k_proj.weight")):
        # transformers rotates row i of a head with row i + half; llama.cpp rotates neighbours.
        head = config["hidden_size"] // config["num_attention_heads"]
        row = np.arange(len(stored))
        stored = stored[row - row % head + row % head // 2 + row % 2 * (head // 2)]
    step = max(1, _VALUES_AT_ONCE // tensor.shape[1]) if stored.ndim > 1 else len(stored)
    blocks = (stored[at : at + step] for at in range(0, len(stored), step))
    return np.concatenate([gguf.quantize(gguf.dequantize(block, source), target) for block in blocks])


def _describe_model(writer: Any, model: str, config: dict[str, Any]) -> None:
    writer.add_name(model)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    for key, add in {
        "hidden_size": writer.add_embedding_length,
        "intermediate_size": writer.add_feed_forward_length,
        "max_position_embeddings": writer.add_context_length,
        "num_attention_heads": writer.add_head_count,
        "num_hidden_layers": writer.add_block_count,
        "num_key_value_heads": writer.add_head_count_kv,
        "rms_norm_eps": writer.add_layer_norm_rms_eps,
    }.items():
        add(config[key])


def _describe_tokenizer(writer: Any, folder: Path, config: dict[str, Any]) -> None:
    writer.add_tokenizer_pre(PRE_TOKENIZERS[config["model_type"], config["vocab_size"]])
    writer.add_tokenizer_model("gpt2")
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    texts = [""] * config["vocab_size"]
    kinds = [gguf.TokenType.NORMAL] * len(texts)
    for text, number in tokenizer["model"]["vocab"].items():
        texts[number] = text
    for token in tokenizer["added_tokens"]:
        texts[token["id"]] = token["content"]
        kinds[token["id"]] = gguf.TokenType.CONTROL if token["special"] else gguf.TokenType.USER_DEFINED
    writer.add_token_list(texts)
    writer.add_token_types(kinds)
    writer.add_add_bos_token(False)
    # Merges, special token ids and the chat template.
    gguf.SpecialVocab(folder, load_merges=True, n_vocab=len(texts)).add_to_gguf(writer, quiet=True)
