"""A tokenizer, as a logits processor needs it: quick for one token at a time."""

from collections.abc import Sequence
from typing import Any

_TAIL = 64


class Vocabulary:
    """Text is decoded and encoded after an anchor, since some tokenizers treat the start of a text differently."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.padding = getattr(tokenizer, "pad_token_id", None)
        self._anchor = self._encode("a")
        self._skip = len(self._decode(self._anchor))
        self._texts: dict[int, str] = {}
        self._ids: dict[str, list[int]] = {}

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    def _decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=False))

    def text(self, ids: Sequence[int]) -> str:
        if len(ids) != 1:
            return self._decode([*self._anchor, *ids])[self._skip :]
        if (text := self._texts.get(ids[0])) is None:
            text = self._texts[ids[0]] = self._decode([*self._anchor, *ids])[self._skip :]
        return text

    def ids(self, text: str) -> list[int]:
        """For the few texts that presets write."""
        if text not in self._ids:
            anchor = "." if text[:1].isspace() else "\n"
            before, both = self._encode(anchor), self._encode(anchor + text)
            self._ids[text] = both[len(before) :] if both[: len(before)] == before else self._encode(text)
        return self._ids[text]

    def tail(self, prompt: Sequence[int]) -> str:
        return self.whole(prompt[-_TAIL:])

    def whole(self, prompt: Sequence[int]) -> str:
        return self._decode([token for token in prompt if token >= 0])
