"""What the APIs share that are steered on their own routes. A reply has the shape that its upstream used."""

from abc import abstractmethod
from collections import defaultdict
from dataclasses import dataclass, field
from typing import ClassVar

import msgspec

from surefoot.control.request import Request
from surefoot.engines.base import Body, EngineRequest
from surefoot.engines.server import ServerEngine
from surefoot.run.capabilities import Unsteerable
from surefoot.serve.apis.base import MOST_CHOICES, Api, ClientRequest, encode
from surefoot.serve.apis.calls import Calls
from surefoot.serve.apis.screening import screen_chat, screen_settings, typed
from surefoot.serve.errors import ProxyError

_OF_ONE_CHUNK = ("choices", "usage", "timings", "prompt_progress", "message", "done", "prompt_token_ids", "prompt_text")


@dataclass(slots=True)
class _Draft:
    texts: dict[str, bytearray] = field(default_factory=lambda: defaultdict(bytearray))
    calls: Calls = field(default_factory=Calls)


class Chunked(Api):
    frame: ClassVar[bytes]
    """A chunk of a stream, with %b for its JSON."""

    @classmethod
    def read(cls, path: str, query: str, body: Body) -> ClientRequest:
        screen_settings(body)
        asked = cls._screen(body)
        stops, limits, body = cls._take_limits(body)
        n, stream = (
            typed(body.get("n", body.get("n_cmpl")), int, 1),
            typed(body.get("stream"), bool, cls.streams_unasked),
        )
        streaming = typed(body.get("stream_options"), dict, {})
        if 0 in limits.values() or not 1 <= n <= MOST_CHOICES or body.get("best_of") not in (None, n):
            raise Unsteerable("setting")
        if streaming.get("continuous_usage_stats") or (streaming and not stream):
            raise Unsteerable("setting")
        tools = cls.route != "completion" and bool(body.get("tools") or any(m.get("tools") for m in body["messages"]))
        constrained = (
            typed(body.get("response_format"), dict, {}).get("type", "text") != "text"
            or any(body.get(name) not in (None, "") for name in ("format", "json_schema", "structured_outputs"))
            or (tools and body.get("tool_choice") not in (None, "auto", "none"))
        )
        upstream = EngineRequest(route=cls.route, path=path, query=query and f"?{query}", body=body, limits=limits)
        upstream.tools, upstream.constrained, usage = tools, constrained, bool(streaming.get("include_usage"))
        return ClientRequest(upstream=upstream, asked=asked, stream=stream, wants_usage=usage, stops=stops, n=n)

    @classmethod
    def _screen(cls, body: Body) -> Request:
        screen_chat(body)
        return Request.of_body(body | {"prompt": None})

    @classmethod
    @abstractmethod
    def _take_limits(cls, body: Body) -> tuple[tuple[str, ...], dict[str, int], Body]:
        """Its stop strings, its token limits by field, and the body without those strings."""

    def __init__(self, request: ClientRequest, engine: type[ServerEngine], pending: list[bytes]) -> None:
        super().__init__(request, engine, pending)
        self._envelope: Body = {}
        self._choice: Body = {}
        self._drafts: dict[int, _Draft] = defaultdict(_Draft)

    def fail(self, error: ProxyError) -> None:
        self._pending.append(self.frame % encode(self.error(error)))

    def learn(self, chunk: bytes) -> None:
        if not self.greeted:
            first = msgspec.json.decode(chunk)
            self._envelope = {name: value for name, value in first.items() if name not in _OF_ONE_CHUNK}
            self._choice = dict.fromkeys(name for name in (first.get("choices") or [{}])[0] if name != "delta")

    def relay(self, chunk: bytes) -> bool:
        self.greeted.add(0)
        self._pending.append(self.frame % chunk)
        return True

    def _delta(self, index: int, delta: Body) -> None:
        if self._request.stream:
            if self._request.n > 1 and not self.greeted:  # the official client has to meet the choices in order
                for choice in range(self._request.n):
                    self._send(choice, {"content": ""})
            self._send(index, delta)
            return
        draft = self._drafts[index]
        draft.calls.add(delta.pop("tool_calls", []), self._engine.splits_calls)
        for name, text in delta.items():
            draft.texts[name] += text.encode()

    def _send(self, index: int, delta: Body) -> None:
        self._pending.append(self.frame % encode(self._chunk(index, delta)))
        self.greeted.add(index)

    @abstractmethod
    def _chunk(self, index: int, delta: Body) -> Body: ...

    def _message(self, index: int) -> Body:
        draft = self._drafts[index]
        message = {"role": "assistant", **self._engine.blank_message}
        message |= {name: text.decode() for name, text in draft.texts.items()}
        calls = draft.calls.whole()
        return message | ({"tool_calls": calls} if calls else {})
