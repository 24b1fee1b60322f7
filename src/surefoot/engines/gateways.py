"""Servers that start an engine for whichever model is asked for: llama.cpp's router, and llama-swap.

Any question about a model loads it, and may unload another. So none is asked until the model is about to be used.
"""

from dataclasses import replace
from functools import cache
from typing import Any, ClassVar
from urllib.parse import quote

from surefoot.control.legs import Delta, Prompt
from surefoot.engines.base import Body, Call, EngineRequest
from surefoot.engines.http import Exchange, Http
from surefoot.engines.samples import SampleCheck
from surefoot.engines.server import Card, ServerEngine
from surefoot.engines.stream import COMMENT, DeltaReader, HttpStream
from surefoot.errors import UnreachableError

_CHAT = "/v1/chat/completions"
_FILTERED = (_CHAT, "/v1/completions", "/completion")


class Gateway(Http):
    """The way to one model's engine. Its connections and its health are the gateway's own."""

    kind: ClassVar[str]

    def __init__(self, root: Http, model: str) -> None:
        self.root, self.model = root, model

    def __getattr__(self, name: str) -> Any:
        return getattr(self.root, name)

    @property
    def streamed(self) -> int:
        return self.root.streamed

    @streamed.setter
    def streamed(self, count: int) -> None:
        self.root.streamed = count

    def watch(self, exchange: Exchange) -> None:
        self.root.watch(exchange)

    def unreachable(self, cause: Exception) -> UnreachableError:
        return self.root.unreachable(cause)


class Router(Gateway):
    kind = "llama.cpp's router"

    def address(self, path: str, body: Any) -> tuple[str, Any]:
        if body is not None:
            return path, body | {"model": self.model}
        return f"{path}?model={quote(self.model, safe='')}" + "&autoload=false" * (path == "/slots"), None


class Swap(Gateway):
    kind = "llama-swap"
    served = ""
    """The engine's own name for the model."""

    def address(self, path: str, body: Any) -> tuple[str, Any]:
        return f"/upstream/{quote(self.model)}{path}", body and body | {"model": self.served}


class Swapped(ServerEngine):
    """Any engine behind llama-swap, whose filters change requests at its root, and not under /upstream.

    A client's legs go to the root, so that all are sampled alike. Probes and surefoot's own requests go round it.
    A chat can be rendered only there too, so one whose prompt or limit a filter would change is not steered.
    """

    http: Swap
    caveat = (
        "Only the proxy's clients get llama-swap's filters. "
        "A request for another model may unload this one at a cut, unless the two are in a group that doesn't swap."
    )

    def __init__(self, http: Swap, card: Card) -> None:
        super().__init__(http, card)
        self._front = type(self).__bases__[-1](http.root, card)
        self._unfiltered = SampleCheck(self._is_unfiltered)

    async def prompt_of(self, request: EngineRequest) -> Prompt:
        if request.route == "chat" and not await self._unfiltered.passes(request):
            raise self.http.fault(
                f"has a filter that changes the prompt or the token limit of {self.http.model}, so the proxy forwards "
                "such chats: move that setting into the model's own command, as with --chat-template-kwargs",
                400,
            )
        return await super().prompt_of(request)

    async def _is_unfiltered(self, request: EngineRequest, sample: Body) -> bool:
        # llama.cpp and vLLM each show their prompt for one of the last two. SGLang tells only its length.
        body = sample | {"model": self.http.model, "max_tokens": 1, "verbose": True, "return_token_ids": True}
        seen = []
        for engine in (self._front, self):
            reply = await engine._ask(request, _CHAT, body)
            with self.http.expecting("a chat's usage"):
                read, made = reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]
                seen.append((read, made > 1, reply.get("__verbose", {}).get("prompt"), reply.get("prompt_token_ids")))
                request.spent += made
        return seen[0] == seen[1]

    async def open(self, request: EngineRequest, call: Call) -> HttpStream:
        if request.sampling or call.leg.temperature is not None or call.path not in (request.path, *_FILTERED):
            return await super().open(request, call)
        stream = await self._front.open(request, replace(call, body=call.body | {"model": self.http.model}))
        return HttpStream(stream.exchange, _PastBanner)


@cache
def swapped(kind: type[ServerEngine]) -> type[ServerEngine]:
    return type(kind.__name__, (Swapped, kind), {})


class _PastBanner(DeltaReader):
    """While a model loads, llama-swap may send a message of its own as if it were thought, in chunks with no id."""

    _begun = False

    def usual(self, data: bytes) -> Delta | None:
        return super().usual(data) if self._begun else None

    def read(self, data: bytes) -> Delta:
        if not self._begun and b'"reasoning_content"' in data and b'"id"' not in data:
            data = b": loading"
        self._begun |= data[0] != COMMENT
        return super().read(data)
