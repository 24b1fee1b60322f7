"""What vLLM and SGLang share: both render a chat to token ids, and take ids back."""

from abc import abstractmethod
from array import array
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import ClassVar

from surefoot.control.legs import Leg, Prompt
from surefoot.engines.base import Body, Call, EngineRequest, Ids, Sampling
from surefoot.engines.http import Http
from surefoot.engines.server import Card, ServerEngine
from surefoot.errors import EngineError

RANK = "X-Data-Parallel-Rank"
_TAIL = 8  # tokens that show whether the template has opened or closed the thinking
_HEAD = 4096  # tokens that show what it has put before a client's messages
_MOST_TAILS = 1024


class TokenIdEngine(ServerEngine):
    completion_limit = 16
    shares_cache = True
    no_penalties: ClassVar[Body] = ServerEngine.no_penalties | {"repetition_penalty": 1.0}
    overlap: ClassVar[float]
    _keep_markers: ClassVar[Body] = {"skip_special_tokens": False}
    _detokenize: ClassVar[Body] = {}
    _text_field: ClassVar[str]

    def __init__(self, http: Http, card: Card) -> None:
        super().__init__(http, card)
        self._tails: dict[tuple[int, ...], str] = {}
        self._ranks: list[int] = []  # how many of surefoot's own requests each has

    async def prepare(self, notify: Callable[[str], None]) -> None:
        with suppress(EngineError):
            self._ranks = [0] * len(await self.loads(self.http))

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[int | None]:
        if len(self._ranks) < 2:
            yield None
            return
        self._ranks[rank := self._ranks.index(min(self._ranks))] += 1
        try:
            yield rank
        finally:
            self._ranks[rank] -= 1

    def _routing(self, request: EngineRequest, call: Call) -> dict[str, str]:
        return {} if request.slot is None else {RANK: str(request.slot)}

    def _limit_fields(self, request: EngineRequest) -> tuple[str, ...]:
        return ("max_completion_tokens", "max_tokens") if request.route == "chat" else ("max_tokens",)

    @abstractmethod
    def _chat_to_render(self, body: Body) -> Body: ...

    async def _render_chat(self, request: EngineRequest) -> Prompt:
        ids = await self._tokenize(request, self._chat_to_render(request.body))
        head = len(ids) if not request.headers else _HEAD * request.reads_prompt
        wanted = (*ids[:-_TAIL][:head], *ids[-_TAIL:])
        if (text := self._tails.get(wanted)) is None:
            text = await self._text_of(request, wanted)
            if len(self._tails) < _MOST_TAILS and not head:
                self._tails[wanted] = text
        return Prompt(text, ids)

    async def _text_of(self, request: EngineRequest, ids: Ids) -> str:
        reply = await self._ask(request, "/detokenize", {"model": self.card.name, "tokens": ids} | self._detokenize)
        with self.http.expecting("a prompt"):
            return str(reply[self._text_field] + "")

    async def tokenize(self, text: str, request: EngineRequest | None = None, start: bool = False) -> Ids:
        special = bool(start and request and request.body.get("add_special_tokens", True))
        return await self._tokenize(request, {"prompt": text, "add_special_tokens": special})

    async def _tokenize(self, request: EngineRequest | None, body: Body) -> Ids:
        reply = await self._ask(request, "/tokenize", body | {"model": self.card.name})
        with self.http.expecting("tokens"):
            return array("i", reply["tokens"])

    async def request(self, prompt: str, sampling: Sampling, slot: int | None = None) -> EngineRequest:
        request = await super().request(prompt, sampling, slot)
        request.prompt.ids = await self.tokenize(prompt)  # the rendered text has its BOS already
        return request

    def _own_body(self, shared: Body, sampling: Sampling) -> Body:
        body = shared | {"model": self.card.name, "top_k": sampling.top_k or -1}
        body["stream_options"] = {"continuous_usage_stats": True}
        # That is the least that the route takes.
        return body | ({"logit_bias": dict.fromkeys(sampling.banned, -100)} if sampling.banned else {})

    def resume(self, request: EngineRequest, leg: Leg) -> Call | None:
        if request.route != "completion":
            return self._resume_chat(request, leg)
        body = self._again(request, leg.limit, prompt=request.prompt.text + leg.written.text)
        return Call(leg, request.path, body, raw=False, overlap=self.overlap)

    @abstractmethod
    def _resume_chat(self, request: EngineRequest, leg: Leg) -> Call | None: ...

    def bare(self, request: EngineRequest, leg: Leg) -> Call:
        ids = self._ids(request, leg)
        body = self._again(request, self._room(ids, leg.limit), chat=False, prompt=ids, **self._keep_markers)
        return Call(leg, "/v1/completions", body, overlap=self.overlap)

    def _room(self, ids: Ids, limit: int | None) -> int:
        """A limit that the window has no room for is refused, and the server's own may be such. No limit means 16."""
        room = self.window - len(ids) if self.window else limit or 32768
        return min(room, limit or room)

    @staticmethod
    def _ids(request: EngineRequest, leg: Leg) -> list[int]:
        return [*(request.prompt.ids or ()), *leg.written.ids]
