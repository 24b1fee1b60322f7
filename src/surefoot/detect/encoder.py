"""A fine-tuned text encoder, such as the paper's RoBERTa, that says whether a sentence starts a recheck."""

import json
import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from tokenizers import Tokenizer

from surefoot.detect.features import EncoderInput
from surefoot.errors import SurefootError
from surefoot.records.archive import Arrays, require

FAMILIES = ("roberta", "xlm-roberta", "bert", "distilbert")
_MOST_TOKENS = 256
_BATCH = 64
_DOUBT = 0.02  # of the linear detector, whose veto is a chance of 0
_PREFIX = "encoder."


@dataclass
class Encoder:
    network: Any
    tokenizer: Any
    context: int
    """Characters before a sentence that are read with it."""
    weight: float | None
    """Its say against the linear detector's, which also spares it the plain sentences. None if it decides alone."""
    threshold: float = 0.5
    _turn: threading.Lock = field(default_factory=threading.Lock)

    def __post_init__(self) -> None:
        self.tokenizer.no_padding()
        self.tokenizer.enable_truncation(_MOST_TOKENS, direction="left")
        self.tokenizer.encode_special_tokens = True  # a "</s>" in a thought is text

    def encode(self, questions: Sequence[EncoderInput]) -> list[list[int]]:
        if self.context:
            return [self.tokenizer.encode(_sound(before), _sound(text)).ids for before, text in questions]
        return [self.tokenizer.encode(_sound(text)).ids for _, text in questions]

    def logits(self, rows: Sequence[list[int]]) -> Any:
        width, device = max(map(len, rows)), self.network.device
        padding = self.network.config.pad_token_id or 0
        ids = torch.tensor([row + [padding] * (width - len(row)) for row in rows], device=device)
        mask = torch.arange(width, device=device) < torch.tensor([[len(row)] for row in rows], device=device)
        with torch.autocast("cuda", torch.bfloat16, enabled=device.type == "cuda"):
            return self.network(input_ids=ids, attention_mask=mask.long()).logits.float()

    def chances(self, questions: Sequence[EncoderInput]) -> NDArray[Any]:
        # One caller at a time, since each pass uses every core.
        with self._turn, torch.inference_mode():
            rows, chances = self.encode(questions), np.zeros(len(questions))
            order = np.argsort([-len(row) for row in rows], kind="stable")
            while len(order):  # longest first, with rows so alike in length that little is padding
                alike = sum(5 * len(rows[i]) >= 4 * len(rows[order[0]]) for i in order[:_BATCH])
                batch, order = order[:alike], order[alike:]
                chances[batch] = self.logits([rows[i] for i in batch]).softmax(-1)[:, 1].cpu().numpy()
        return chances

    def blend(self, own: Any, linear: Any) -> Any:
        if self.weight is None:
            return own
        own, linear = np.clip(own, 1e-4, 1 - 1e-4), np.clip(linear, _DOUBT, 1 - _DOUBT)
        odds = (own / (1 - own)) ** self.weight * (linear / (1 - linear)) ** (1 - self.weight)
        return odds / (1 + odds)

    def pack(self) -> tuple[dict[str, Any], Arrays]:
        config = {name: value for name, value in self.network.config.to_dict().items() if not name.startswith("_")}
        header = {"context": self.context, "weight": self.weight, "threshold": self.threshold}
        weights = {_PREFIX + name: value.cpu().half().numpy() for name, value in self.network.state_dict().items()}
        return header | {"config": config, "tokenizer": json.loads(self.tokenizer.to_str())}, weights

    @classmethod
    def unpack(cls, header: dict[str, Any], arrays: Arrays) -> "Encoder":
        config = header["config"]
        require(config["model_type"] in FAMILIES)
        # Numbers and the activation's name are all that these families need. A name of code or a kernel is not read.
        plain = {name: value for name, value in config.items() if isinstance(value, int | float) or "act" in name}
        weights = {
            name.removeprefix(_PREFIX): torch.from_numpy(array.astype(np.float32))
            for name, array in arrays.items()
            if name.startswith(_PREFIX)
        }
        try:
            shape = transformers.AutoConfig.for_model(config["model_type"], **plain)
            with torch.device("meta"):  # so that a damaged header can't ask for more memory than its weights fill
                wanted = transformers.AutoModelForSequenceClassification.from_config(shape).state_dict()
            require({name: each.shape for name, each in wanted.items()} == {n: w.shape for n, w in weights.items()})
            network = transformers.AutoModelForSequenceClassification.from_config(shape)
            network.load_state_dict(weights)
            tokenizer = Tokenizer.from_str(json.dumps(header["tokenizer"]))
        except Exception as error:  # tokenizers raises nothing narrower
            raise ValueError("inconsistent encoder") from error
        network = on_device(network.eval(), "cpu")
        weight = None if header["weight"] is None else float(header["weight"])
        return cls(network, tokenizer, int(header["context"]), weight, float(header["threshold"]))


def on_device(network: Any, usual: str) -> Any:
    device = os.environ.get("SUREFOOT_DEVICE") or usual
    try:
        return network.to(device)
    except (RuntimeError, AssertionError) as error:
        raise SurefootError(f"The detector can't use the device {device!r}: {str(error).splitlines()[0]}") from error


def _sound(text: str) -> str:
    return text.encode(errors="replace").decode()
