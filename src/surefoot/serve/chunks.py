"""Read a chunk of any engine's reply, on any of its routes, into one shape."""

from typing import Any, NamedTuple

import msgspec

from surefoot.serve.faults import Broken

THOUGHT_FIELDS = ("reasoning", "reasoning_content", "thinking")
COMMENT = ord(":")
"""The first byte of a payload that only keeps the connection alive."""
_NO_FINISH = ("abort", "error", "load", "unload")


class Delta(msgspec.Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    thinking: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    finish: str | None = None
    """Why the reply is over. Empty for a chunk that has only figures, such as the usage."""

    @property
    def thought(self) -> str:
        return self.reasoning or self.reasoning_content or self.thinking or ""


class _Choice(msgspec.Struct, gc=False):
    index: int = 0
    delta: Delta | None = None
    message: Delta | None = None
    text: str | None = None
    finish_reason: str | None = None


class _Chunk(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    error: Any = None
    # Ollama's own routes
    message: Delta | None = None
    response: str | None = None
    done: bool | None = None
    done_reason: str | None = None
    # llama.cpp's /completion
    content: str | None = None
    stop: bool | None = None
    stop_type: str | None = None


_decode = msgspec.json.Decoder(_Chunk).decode
_RUBBISH = "sent something that is not part of a reply"


def read(payload: bytes) -> Delta:
    """The first choice of a chunk, or of a whole reply."""
    try:
        chunk = _decode(payload)
    except (ValueError, RecursionError) as error:
        raise Broken(_RUBBISH) from error
    if chunk.error:
        # An engine may check a request only once its stream has begun, and give the status here.
        code = chunk.error.get("code") if isinstance(chunk.error, dict) else None
        raise Broken("failed in mid-reply", code if type(code) is int and 400 <= code < 600 else 502, chunk.error)
    if chunk.choices:
        choice = chunk.choices[0]
        delta = choice.delta or choice.message or Delta(choice.text)
        finish = choice.finish_reason or None
    elif chunk.done is not None:
        delta = chunk.message or Delta(chunk.response)
        finish = (chunk.done_reason or "stop") if chunk.done else None
    elif chunk.stop is not None:
        delta = Delta(chunk.content)
        finish = ("length" if chunk.stop_type == "limit" else "stop") if chunk.stop else None
    elif chunk.choices is not None:
        return Delta(finish="")
    else:
        raise Broken(_RUBBISH)
    if finish in _NO_FINISH:
        raise Broken("gave up the reply")
    delta.finish = finish
    return delta


def read_all(payload: bytes) -> list[tuple[int, Delta]]:
    """Every choice, with its index."""
    first, choices = read(payload), _decode(payload).choices
    if not choices:
        return [(0, first)]
    deltas = [choice.delta or choice.message or Delta(choice.text) for choice in choices]
    for choice, delta in zip(choices, deltas, strict=True):
        delta.finish = choice.finish_reason or None
    return [(choice.index, delta) for choice, delta in zip(choices, deltas, strict=True)]


class Counts(NamedTuple):
    prompt: int | None
    generated: int | None
    cached: int | None


def counts(last: dict[str, Any]) -> Counts:
    """The token counts in the last chunks of a reply, as far as they are there."""

    def first(*paths: str) -> int | None:
        for path in paths:
            value: Any = last
            for key in path.split("."):
                value = value.get(key) if isinstance(value, dict) else None
            if isinstance(value, int):
                return value
        return None

    return Counts(
        first("usage.prompt_tokens", "tokens_evaluated", "prompt_eval_count") or None,
        first("usage.completion_tokens", "tokens_predicted", "eval_count", "timings.predicted_n") or None,
        first("usage.prompt_tokens_details.cached_tokens", "timings.cache_n"),
    )


class Lines:
    """Cut server-sent events or JSON Lines into their payloads, wherever the network splits them."""

    LIMIT = 16 << 20  # the last line of a stream may repeat the whole prompt

    def __init__(self) -> None:
        self._rest = bytearray()
        self.done = False

    def feed(self, data: bytes) -> list[bytes]:
        """Empty `data` is the end. A comment comes out as it is, with its colon."""
        if data[:7] == b"data: {" and data.find(b"\n") == len(data) - 2 and data[-1] == 10 and not self._rest:
            return [data[6:-2]]  # the usual case: one whole event
        self._rest += data
        if data and b"\n" not in data:
            if len(self._rest) > self.LIMIT:
                raise Broken(f"sent a line of over {self.LIMIT >> 20} MB")
            return []
        lines = bytes(self._rest).split(b"\n")
        self._rest = bytearray(lines.pop() if data else b"")
        payloads = []
        for line in lines:
            line = line.removeprefix(b"data:").strip()
            if line == b"[DONE]":
                self.done = True
                break
            if line and not line.startswith((b"event:", b"id:", b"retry:")):
                payloads.append(line)
        self.done |= not data
        return payloads
