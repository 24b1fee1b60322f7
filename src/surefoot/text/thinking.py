"""Split a model's raw output into thinking, answer and markup, as it streams."""

import re
from dataclasses import dataclass
from typing import Literal

Part = Literal["thinking", "answer", "markup"]

_OPEN, _CLOSE = "<think>", "</think>"
_START, _CHANNEL, _MESSAGE, _END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
_HARMONY_ENDS = (_END, "<|return|>", "<|call|>")
_ANALYSIS = re.compile(r"(?:<\|start\|>assistant)?\s*<\|channel\|>\s*analysis\s*<\|message\|>")
_MAX_HEADER = 400

SPECIAL_TOKENS = (_OPEN, _CLOSE, _START, _CHANNEL, _MESSAGE, "<|constrain|>", _END)
"""What an engine must not strip from a completion."""


@dataclass(frozen=True, slots=True)
class Format:
    """How a family of models marks its thinking."""

    name: str
    opener: str
    closers: tuple[str, ...]
    ending: str
    """What the model itself writes to leave the thinking and begin the answer."""


TAGS = Format("think tags", _OPEN, (_CLOSE,), f"\n{_CLOSE}\n\n")  # SmolLM3, Qwen3, QwQ, DeepSeek-R1 and its distills
HARMONY = Format(  # gpt-oss
    "harmony channels",
    f"{_CHANNEL}analysis{_MESSAGE}",
    _HARMONY_ENDS,
    f"{_END}{_START}assistant{_CHANNEL}final{_MESSAGE}",
)


def left_open(prompt: str) -> Format | None:
    """The format of the thought that a rendered prompt ends in, if the template has opened one."""
    tail = prompt[-_MAX_HEADER:].rstrip()
    return next((format for format in (TAGS, HARMONY) if tail.endswith(format.opener)), None)


def left_closed(prompt: str) -> bool:
    """Whether a rendered prompt ends after a thought, which is how templates turn thinking off."""
    return prompt[-_MAX_HEADER:].rstrip().endswith((_CLOSE, f"{_CHANNEL}final{_MESSAGE}"))


def thought_and_answer(parts: list[tuple[Part, str]]) -> tuple[str, str]:
    """Of all that a Splitter gave."""
    thinking, answer = ("".join(text for part, text in parts if part == each) for each in ("thinking", "answer"))
    return thinking, answer.strip()


def _unfinished(text: str, markers: tuple[str, ...]) -> int:
    """Where the tail of `text` starts to look like one of `markers`, or its length."""
    at = text.rfind("<", -max(map(len, markers)))
    return at if at >= 0 and any(marker.startswith(text[at:]) for marker in markers) else len(text)


class Splitter:
    """Every character fed comes out once, in order. Only what may be the start of a marker is held."""

    def __init__(self, opened: Format | None = None) -> None:
        self.format = opened
        self._state: Literal["start", "header", Part] = "thinking" if opened else "start"
        self._held = ""
        self._steered = False

    @property
    def thinking(self) -> bool:
        return self._state == "thinking"

    @property
    def holding(self) -> bool:
        return bool(self._held)

    def rewind(self) -> None:
        """Forget held text, because the thought was cut before it."""
        self._held = ""
        self._steered = True

    def close(self) -> list[tuple[Part, str]]:
        held, self._held = self._held, ""
        state = self._state
        return [("answer" if state == "start" else "markup" if state == "header" else state, held)] if held else []

    def feed(self, text: str) -> list[tuple[Part, str]]:
        if self._state == "thinking" and not self._held and "<" not in text:
            return [("thinking", text)] if text else []
        parts: list[tuple[Part, str]] = []
        self._held += text
        while self._held:
            before, length = self._state, len(self._held)
            if before == "start":
                self._read_start(parts)
            elif before == "header":
                self._read_header(parts)
            else:
                self._read_body(before, parts)
            if self._state == before and len(self._held) == length:
                break
        return parts

    def _take(self, part: Part, length: int, parts: list[tuple[Part, str]]) -> None:
        if length:
            parts.append((part, self._held[:length]))
            self._held = self._held[length:]

    def _read_start(self, parts: list[tuple[Part, str]]) -> None:
        self._take("markup", len(self._held) - len(self._held.lstrip()), parts)
        if self._held.startswith(_OPEN):
            self._take("markup", len(_OPEN), parts)
            self.format, self._state = TAGS, "thinking"
        elif self._held.startswith((_CHANNEL, _START)):
            self.format, self._state = HARMONY, "header"
        elif not any(marker.startswith(self._held) for marker in (_OPEN, _CHANNEL, _START)):
            self._state = "answer"

    def _read_header(self, parts: list[tuple[Part, str]]) -> None:
        at = self._held.find(_MESSAGE, 0, _MAX_HEADER)
        if at >= 0:
            header = self._held[: at + len(_MESSAGE)]
            self._take("markup", len(header), parts)
            # A message with a recipient is a tool call, even on the analysis channel.
            self._state = "thinking" if _ANALYSIS.fullmatch(header) else "markup" if "to=" in header else "answer"
        elif len(self._held) >= _MAX_HEADER:
            self._state = "answer"

    def _read_body(self, part: Part, parts: list[tuple[Part, str]]) -> None:
        # A model whose thought was closed for it may close it again. That tag is not part of its answer.
        marked = part == "thinking" or self._steered or self.format is HARMONY
        closers = self.format.closers if self.format and marked else ()
        found = [(at, closer) for closer in closers if (at := self._held.find(closer)) >= 0]
        if not found:
            self._take(part, _unfinished(self._held, closers) if closers else len(self._held), parts)
            return
        at, closer = min(found)
        self._take(part, at, parts)
        self._take("markup", len(closer), parts)
        self._state = "header" if self.format is HARMONY else "answer"
