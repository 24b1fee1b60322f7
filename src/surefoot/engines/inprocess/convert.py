"""Quantise a publisher's safetensors checkpoint to GGUF with numpy alone, a few rows at a time."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from surefoot.errors import SurefootError

# The converter knows these families only. The values are llama.cpp's names for their pre-tokenizers.
PRE_TOKENIZERS = {("smollm3", 128256): "llama-bpe", ("llama", 49152): "smollm"}
_STORAGE = {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}
_VALUES_AT_ONCE = 1 << 18  # small enough to stay in the processor's cache


@dataclass(frozen=True)
class _Tensor:
    name: str
    shard: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def read(self) -> NDArray[Any]:
        stored = np.fromfile(self.shard, _STORAGE[self.dtype], math.prod(self.shape), offset=self.offset)
        return stored.reshape(self.shape)

    def widen(self, stored: NDArray[Any]) -> NDArray[np.float32]:
        if self.dtype == "BF16":  # the upper half of a float32
            return (stored.astype(np.uint32) << 16).view(np.float32)
        return stored.astype(np.float32)

    @property
    def target(self) -> Any:
        kinds = gguf.GGMLQuantizationType
        if len(self.shape) == 1:
            return kinds.F32
        # The embedding doubles as the output layer, which four bits would damage.
        return kinds.Q8_0 if "embed_tokens" in self.name or "lm_head" in self.name else kinds.Q4_0


def check_supported(model: str, config: dict[str, Any]) -> None:
    if (config.get("model_type"), config.get("vocab_size")) not in PRE_TOKENIZERS:
        raise SurefootError(
            f"Can't convert {model}, which is not a SmolLM: name a GGUF of it, such as --model OWNER/REPO-GGUF:Q4_K_M, "
            "or use --engine transformers."
        )


def convert(model: str, folder: Path, target: Path) -> None:
    """Write the checkpoint in `folder` to `target` as Q4_0."""
    config = _read_json(folder / "config.json")
    check_supported(model, config)
    tensors = [tensor for shard in sorted(folder.glob("*.safetensors")) for tensor in _list_tensors(shard)]
    if not tensors:
        raise SurefootError(f"{model} has no safetensors weights to convert.")
    writer = gguf.GGUFWriter(target, config["model_type"])
    try:
        _describe_model(writer, model, config)
        _describe_tokenizer(writer, folder, config)
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
        for tensor in tensors:
            size = math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, tensor.target))
            name = names.get_name(tensor.name, try_suffixes=(".weight",))
            writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), size, tensor.target)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor in tqdm(tensors, "Quantising", unit=" tensors", mininterval=1):
            writer.write_tensor_data(_quantise(tensor, config))
    finally:
        writer.close()


def _read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def _list_tensors(shard: Path) -> list[_Tensor]:
    with shard.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    header.pop("__metadata__", None)
    return [
        _Tensor(name, shard, start + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"]))
        for name, entry in header.items()
    ]


def _quantise(tensor: _Tensor, config: dict[str, Any]) -> NDArray[Any]:
    stored = tensor.read()
    if stored.ndim == 1:
        return tensor.widen(stored)
    if tensor.name.endswith(("q_proj.weight", "k_proj.weight")):
        # transformers rotates row i of a head with row i + half; llama.cpp rotates neighbours.
        head = config["hidden_size"] // config["num_attention_heads"]
        row = np.arange(len(stored))
        stored = stored[row - row % head + row % head // 2 + row % 2 * (head // 2)]
    step = max(1, _VALUES_AT_ONCE // stored.shape[1])
    blocks = (stored[at : at + step] for at in range(0, len(stored), step))
    return np.concatenate([gguf.quantize(tensor.widen(block), tensor.target) for block in blocks])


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
    tokenizer = _read_json(folder / "tokenizer.json")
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
