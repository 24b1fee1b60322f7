"""What the proxy needs from an engine."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import msgspec

from surefoot.serve.ask import LIMIT_FIELDS, Ask, Body
from surefoot.serve.faults import Refused
from surefoot.serve.link import Headers, Leg, Link, never

# What a raw completion is not to be sent. The rest of a chat request is sampling, and goes along.
_CHAT_ONLY = (
    *("messages", "tools", "tool_choice", "parallel_tool_calls", "response_format", "logprobs", "top_logprobs"),
    *("chat_template", "chat_template_kwargs", "documents", "reasoning_effort", "reasoning_format", "reasoning"),
)
_ONCE = ("n", "n_cmpl", "best_of", "request_id", "rid")  # a second request with the same id would be refused
UNTOLD = (400, 404, 405, 422, 501)
"""The refusals of a question about the server that any client would get."""
GREETING = [{"role": "user", "content": "Hi"}]
"""The chat in a question about the server."""


@dataclass(slots=True)
class Prompt:
    text: str
    """Where there are ids, it may be only the end."""
    ids: Sequence[int] | None = None
    tokens: int | None = None


class Written(NamedTuple):
    """The output that a resumed leg goes on from."""

    opening: str = ""
    """The marker that the engine's parser took off."""
    text: str = ""
    ended: str = ""
    """The marker with which the proxy closed the thought, at the end of `text`."""
    ids: Sequence[int] = ()


@dataclass(frozen=True, slots=True)
class Order:
    """A request to send."""

    path: str
    body: Body
    raw: bool = False
    """Whether its reply is bare text with the markers in it, whatever the first leg's was."""
    overlap: float = 0.0
    """Seconds for which the leg before it stays open, so that a refusal loses nothing. With 0 that is closed first."""
    queues: bool = True
    first: bool = False


@dataclass(slots=True)
class Card:
    """A model, as its replica lists it."""

    name: str
    window: int | None = None
    extra: dict[str, Any] = field(default_factory=dict)
    weights: str = ""
    """All that the engine tells of which model it is, beside its name."""
    tails: dict[tuple[int, ...], str] = field(default_factory=dict, compare=False)
    """The text of prompts' last tokens, until the next health check brings a new card."""


class Rules(NamedTuple):
    """What a server imposes on each request by itself, and so would impose afresh on each leg."""

    limit: int | None = None
    """The tokens that a request gets if it gives no limit."""
    capped: bool = False
    """Whether it can't ask for more."""
    must_think: bool = False
    """Whether it may not end before it has closed a thought."""


class Dialect(ABC):
    """One choice of one request, on one replica."""

    name: ClassVar[str]
    routes: ClassVar[tuple[str, ...]] = ("chat", "completion")
    has_choices: ClassVar[bool] = True
    has_timings: ClassVar[bool] = False
    calls_tools: ClassVar[bool] = True
    """Whether a resumed leg can be parsed for tool calls."""
    shares_cache: ClassVar[bool] = False
    """Whether a request can use the cache of one that is still running."""
    trims: ClassVar[bool] = False
    """Whether its parser drops the whitespace between the thought and the answer."""
    completion_limit: ClassVar[int | None] = None
    stop_field: ClassVar[str | None] = None
    thinking_in_usage: ClassVar[str | None] = None
    """A field of its own for the thought's tokens."""
    blank_delta: ClassVar[Body] = {}
    blank_message: ClassVar[Body] = {"content": ""}
    blank_choice: ClassVar[Body] = {}

    def __init__(self, link: Link, card: Card, ask: Ask, headers: Headers, index: int = 0) -> None:
        self._link, self._card, self._ask = link, card, ask
        self._first_headers = headers
        self._headers = {name: value for name, value in headers.items() if name.lower() != "x-request-id"}
        self.probe_tokens = 0
        self.rules = Rules()
        self.can_move: Callable[[], bool] = never
        self._body = {name: value for name, value in ask.body.items() if name not in _ONCE}
        if index and type(seed := self._body.get("seed")) is int and seed >= 0:
            self._body["seed"] = seed + index  # as the engines do for their own choices
        self._index = index

    @property
    def limit(self) -> int | None:
        """For all legs together: the client's or the server's, whichever the first leg is held to."""
        asked, own = self._asked_limit, self.rules.limit
        if asked is None or asked < 0:
            asked = self.completion_limit if self._ask.route == "completion" else None
        return own if asked is None or (own and self.rules.capped and own < asked) else asked

    @property
    def _asked_limit(self) -> int | None:
        return next((self._ask.limits[name] for name in self._limit_fields() if name in self._ask.limits), None)

    @abstractmethod
    async def find_rules(self) -> Rules:
        """Nothing of the request but its key goes into these questions."""

    async def _limit_rules(self, granted: Callable[[Body], Awaitable[int | None]]) -> Rules:
        """`granted` tells the limit that a request with some further fields would get."""
        limit = await granted({})
        return Rules(limit, capped=limit is not None and await granted({"max_tokens": limit + 1}) == limit)

    def _limit_fields(self) -> tuple[str, ...]:
        """Those that the engine reads on this route. The first that is given counts."""
        return LIMIT_FIELDS

    def first(self) -> Order:
        """The client's own request, for one choice, as a stream."""
        ids = (
            {} if self._index else {key: self._ask.body[key] for key in ("request_id", "rid") if key in self._ask.body}
        )
        usage = (self._body.get("stream_options") or {}) | {"include_usage": True}
        return Order(self._ask.path, self._body | ids | {"stream": True, "stream_options": usage}, first=True)

    def leg(self) -> Leg:
        return Leg(self._link, can_move=self.can_move)

    async def send(self, leg: Leg, order: Order) -> None:
        headers = self._first_headers if order.first and not self._index else self._headers
        await leg.open("POST", order.path + self._ask.query * order.first, headers, msgspec.json.encode(order.body))
        await leg.check()

    async def render(self) -> Prompt:
        if self._ask.route == "completion":
            prompt = self._body["prompt"]
            return Prompt(prompt if isinstance(prompt, str) else prompt[0])
        return await self._render_chat()

    @abstractmethod
    async def _render_chat(self) -> Prompt: ...

    @abstractmethod
    async def tokenize(self, text: str, start: bool = False) -> Sequence[int] | None:
        """None if the engine can't. `start` is for a prompt, which gets the model's BOS."""

    async def window(self) -> int | None:
        return self._card.window

    async def locate(self) -> None:  # noqa: B027
        """Find out where the running leg is, if the next one has to be sent there."""

    def uses_chat_route(self) -> bool:
        """Whether resuming relies on a feature of the chat route, which some releases ignore without a word."""
        return self._ask.route == "chat" and bool(self._ask.structured)

    @abstractmethod
    def resume(self, prompt: Prompt, written: Written, limit: int | None) -> Order | None:
        """None if the answer would not come out as the client asked for it."""

    @abstractmethod
    def bare(self, prompt: Prompt, written: Written, limit: int | None) -> Order:
        """A raw completion of a chat, with no tool parser or grammar."""

    def greedy(self, order: Order) -> Order:
        return replace(order, body=order.body | {"temperature": 0})

    def shortened(self, limit: int) -> Order:
        """The client's request, for a few tokens."""
        return Order(self._ask.path, self._again(limit))

    def _again(self, limit: int | None, *, chat: bool = True, **fields: Any) -> Body:
        dropped = (*LIMIT_FIELDS, *(() if chat else _CHAT_ONLY))
        body = {name: value for name, value in self._body.items() if name not in dropped}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        return body | fields | ({} if limit is None else {"max_tokens": limit})

    async def _call(self, path: str, body: Any = None, seconds: float | None = None) -> Any:
        return await self._link.call(path, self._headers, body, seconds, self.can_move)

    async def _enquire(self, path: str, body: Any = None) -> Any:
        """A call that not every release answers. One that doesn't gives an empty object."""
        try:
            return await self._call(path, body) or {}
        except Refused as refusal:
            if refusal.status not in UNTOLD:
                raise
        return {}
