"""Write one continuous reply, streamed or whole, in the shape that the upstream used."""

from abc import ABC, abstractmethod
from collections import defaultdict
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import msgspec

from surefoot.serve.ask import Ask, Body
from surefoot.serve.dialects.base import Dialect

_encode = msgspec.json.Encoder().encode
_OF_ONE_CHUNK = ("choices", "usage", "timings", "prompt_progress", "message", "done", "prompt_token_ids", "prompt_text")


@dataclass(slots=True)
class Ending:
    """How one choice ended."""

    finish: str
    prompt: int
    generated: int
    thinking: int | None
    """None if the thought had no field of its own."""
    stop: str | None
    last: Body
    """The upstream's last chunks, merged, if they have the shape of the client's route."""
    whole: bool
    """Whether they tell of the whole choice, so that their figures stand."""
    waited: float
    took: float


@dataclass(slots=True)
class _Draft:
    texts: dict[str, bytearray] = field(default_factory=lambda: defaultdict(bytearray))
    calls: dict[object, Body] = field(default_factory=dict)


class Wire(ABC):
    """Chunks go into `pending`. A reply that is not streamed is gathered, and returned by `whole`."""

    def __init__(self, ask: Ask, dialect: type[Dialect], pending: list[bytes]) -> None:
        self._ask, self.dialect, self._pending = ask, dialect, pending
        self.streams = ask.stream
        self._envelope: Body = {}
        self._choice: Body = {}
        self._greeted: set[int] = set()
        self._drafts: dict[int, _Draft] = defaultdict(_Draft)

    @property
    def greeted(self) -> bool:
        """Whether the client has been given the reply's id."""
        return bool(self._greeted)

    def comment(self, line: bytes) -> None:
        if self.streams:
            self._pending.append(line + b"\n\n")

    def learn(self, payload: bytes) -> None:
        """Take the id and the other constant fields from a leg's first chunk, unless the client has seen some."""
        if not self._greeted:
            first = msgspec.json.decode(payload)
            self._envelope = {name: value for name, value in first.items() if name not in _OF_ONE_CHUNK}
            self._choice = dict.fromkeys(name for name in (first.get("choices") or [{}])[0] if name != "delta")

    @abstractmethod
    def frame(self, payload: bytes) -> bytes: ...

    def echo(self, payload: bytes) -> None:
        """Pass on a chunk of the only choice as it came."""
        self._greeted.add(0)
        self._pending.append(self.frame(payload))

    def delta(self, index: int, delta: Body) -> None:
        if self.streams:
            if self._ask.n > 1 and not self._greeted:  # the official client has to meet the choices in order
                for choice in range(self._ask.n):
                    self._send(choice, {"content": ""})
            self._send(index, delta)
            return
        draft = self._drafts[index]
        for name, value in delta.items():
            if name != "tool_calls":
                draft.texts[name] += value.encode()
                continue
            for part in value:
                _merge(draft.calls.setdefault(part.get("index", object()), {}), part)

    def _send(self, index: int, delta: Body) -> None:
        self._pending.append(self.frame(_encode(self._chunk(index, delta))))
        self._greeted.add(index)

    @abstractmethod
    def _chunk(self, index: int, delta: Body) -> Body: ...

    @abstractmethod
    def end(self, endings: list[Ending], report: Body) -> None:
        """Close a stream."""

    @abstractmethod
    def whole(self, endings: list[Ending], report: Body) -> Body: ...

    def _message(self, index: int) -> Body:
        draft = self._drafts[index]
        message = {"role": "assistant", **self.dialect.blank_message}
        message |= {name: text.decode() for name, text in draft.texts.items()}
        calls = [{name: value for name, value in call.items() if name != "index"} for call in draft.calls.values()]
        return message | ({"tool_calls": calls} if calls else {})


def _merge(call: Body, part: Body) -> None:
    for name, value in part.items():
        if name == "function" and isinstance(value, dict):
            _merge(call.setdefault(name, {"name": "", "arguments": ""}), value)
        elif name in ("name", "arguments") and isinstance(value, str):
            call[name] += value
        elif value is not None and not call.get(name):
            call[name] = value


class Chat(Wire):
    def frame(self, payload: bytes) -> bytes:
        return b"data: %b\n\n" % payload

    def _chunk(self, index: int, delta: Body) -> Body:
        if index not in self._greeted:
            delta = {"role": "assistant", **delta}
        return {**self._envelope, "choices": [{**self._choice, "index": index, **self._part(delta)}]}

    def _part(self, delta: Body) -> Body:
        return {"delta": self.dialect.blank_delta | delta}

    def end(self, endings: list[Ending], report: Body) -> None:
        last = [self._chunk(index, {}) for index in range(len(endings))]
        for chunk, ending in zip(last, endings, strict=True):
            chunk["choices"][0] |= self._finish(ending)
        # llama.cpp's completions carry the usage unasked.
        unasked = self._ask.route == "completion" and "timings" in endings[0].last
        if self._ask.wants_usage and not unasked:
            last.append(self._envelope | {"choices": []})
        last[-1] |= self._figures(endings, self._ask.wants_usage or unasked) | {"surefoot": report}
        self._pending += [*(self.frame(_encode(chunk)) for chunk in last), self.frame(b"[DONE]")]

    def whole(self, endings: list[Ending], report: Body) -> Body:
        choices = [
            {"index": index, **self._body(index), **self.dialect.blank_choice, **self._finish(ending)}
            for index, ending in enumerate(endings)
        ]
        kind = "chat.completion" if self._ask.route == "chat" else "text_completion"
        return (
            self._envelope | {"object": kind, "choices": choices} | self._figures(endings, True) | {"surefoot": report}
        )

    def _body(self, index: int) -> Body:
        return {"message": self._message(index)}

    def _finish(self, ending: Ending) -> Body:
        finish: Body = {"finish_reason": ending.finish}
        if name := self.dialect.stop_field:
            finish[name] = ending.stop or (ending.last.get("choices") or [{}])[0].get(name)
        return finish

    def _figures(self, endings: list[Ending], with_usage: bool) -> Body:
        first = endings[0]
        figures = {
            name: value for name, value in first.last.items() if name not in ("id", "created", "object", "choices")
        }
        if not (first.whole and len(endings) == 1 and figures.get("usage")):
            # What was cached of the prompt is told at the end of a leg, and the first leg had none.
            generated = sum(ending.generated for ending in endings)
            usage: Body = {"prompt_tokens": first.prompt, "completion_tokens": generated}
            usage["total_tokens"] = first.prompt + generated
            if thinking := sum(ending.thinking or 0 for ending in endings):
                usage["completion_tokens_details"] = {"reasoning_tokens": thinking}
            if name := self.dialect.thinking_in_usage:
                usage[name] = thinking
            figures = {name: figures[name] for name in ("system_fingerprint",) if name in figures} | {"usage": usage}
            if self.dialect.has_timings:
                figures["timings"] = _timings("prompt", first.prompt, first.waited)
                figures["timings"] |= _timings("predicted", generated, first.took - first.waited)
        return figures if with_usage else {name: value for name, value in figures.items() if name != "usage"}


def _timings(name: str, tokens: int, seconds: float) -> dict[str, Any]:
    return {
        f"{name}_n": tokens,
        f"{name}_ms": seconds * 1000,
        f"{name}_per_token_ms": seconds * 1000 / max(tokens, 1),
        f"{name}_per_second": tokens / max(seconds, 1e-6),
    }


class Completion(Chat):
    def _part(self, delta: Body) -> Body:
        return {"text": delta.get("content", "")}

    def _body(self, index: int) -> Body:
        return {"text": self._drafts[index].texts["content"].decode(), "logprobs": None}


class OllamaChat(Wire):
    def frame(self, payload: bytes) -> bytes:
        return payload + b"\n"

    def _chunk(self, index: int, delta: Body) -> Body:
        message = self.dialect.blank_delta | delta
        return {
            "model": self._envelope.get("model"),
            "created_at": datetime.now(UTC),
            "message": message,
            "done": False,
        }

    def end(self, endings: list[Ending], report: Body) -> None:
        self._pending.append(self.frame(_encode(self.whole(endings, report))))

    def whole(self, endings: list[Ending], report: Body) -> Body:
        (ending,) = endings
        figures = ending.last
        if not ending.whole:
            figures = {
                "total_duration": int(ending.took * 1e9),
                "load_duration": 0,
                "prompt_eval_count": ending.prompt,
                "prompt_eval_duration": int(ending.waited * 1e9),
                "eval_count": ending.generated,
                "eval_duration": int((ending.took - ending.waited) * 1e9),
            }
        closing = {"done": True, "done_reason": ending.finish, "surefoot": report}
        return figures | self._chunk(0, self._message(0)) | closing


WIRES: dict[str, type[Wire]] = {"chat": Chat, "completion": Completion, "ollama": OllamaChat}
