"""What the engines behind HTTP share."""

from abc import abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, NamedTuple
from urllib.parse import quote

from surefoot.control.legs import Delta, Leg, Prompt
from surefoot.control.request import Messages
from surefoot.engines.base import Body, Call, Engine, EngineRequest, Sampling, ServerRules, Tools
from surefoot.engines.http import Exchange, Headers, Http
from surefoot.engines.stream import HttpStream
from surefoot.errors import RefusedError
from surefoot.text.formats import Format

LIMIT_FIELDS = ("n_predict", "max_completion_tokens", "max_tokens")  # the first that is given counts
UNTOLD = (400, 404, 405, 422, 501)
"""The refusals of a question about the server that any client would get."""
GREETING = [{"role": "user", "content": "Hi"}]
"""The chat in a question about the server."""
# What a raw completion is not to be sent. The rest of a chat request is sampling, and goes along.
_CHAT_ONLY = (
    *("messages", "tools", "tool_choice", "parallel_tool_calls", "response_format", "logprobs", "top_logprobs"),
    *("chat_template", "chat_template_kwargs", "documents", "reasoning_effort", "reasoning_format", "reasoning"),
    *("json_schema", "structured_outputs"),
)
_IDS = ("request_id", "rid")  # a second request with the same one would be refused
_ID_HEADERS = ("x-request-id", "x-override-rid")
_ONCE = ("n", "n_cmpl", "best_of", *_IDS)
_NOT_FOR_PROBES = ("logit_bias", "post_sampling_probs", "samplers")


@dataclass(slots=True)
class Card:
    """A model, as its server lists it."""

    name: str
    window: int | None = None
    extra: dict[str, Any] = field(default_factory=dict)
    weights: str = ""
    """All that the engine tells of which model it is, beside its name."""


class Load(NamedTuple):
    """The requests of one data-parallel rank, from all clients."""

    running: int
    waiting: int
    room: int | None = None


class ServerEngine(Engine):
    routes: ClassVar[tuple[str, ...]] = ("chat", "completion")
    has_choices: ClassVar[bool] = True
    has_logprobs: ClassVar[bool] = True
    caveat: ClassVar[str] = ""
    """For `doctor`: what steering lacks here, if anything does."""
    trims: ClassVar[bool] = False
    """Whether its parser drops the whitespace between the thought and the answer."""
    completion_limit: ClassVar[int | None] = None
    no_penalties: ClassVar[Body] = {"presence_penalty": 0.0, "frequency_penalty": 0.0}
    """For probes. They are spelled out, since a server may have defaults of its own."""
    resume_advice: ClassVar[str | None] = None
    """For when its chat route is found not to go on from an open thought."""
    budget_field: ClassVar[str | None] = None
    """Where its chat route takes a limit on thinking."""
    # The shape of its replies, which the proxy's keep.
    has_timings: ClassVar[bool] = False
    splits_calls: ClassVar[bool] = True
    stop_field: ClassVar[str | None] = None
    thinking_in_usage: ClassVar[str | None] = None
    blank_delta: ClassVar[Body] = {}
    blank_message: ClassVar[Body] = {"content": ""}
    blank_choice: ClassVar[Body] = {}
    summarises: ClassVar[Literal["never", "if asked", "always"]] = "never"
    """When its responses route gives the thought as a summary."""

    def __init__(self, http: Http, card: Card) -> None:
        self.http, self.card, self.model, self.window = http, card, card.name, card.window

    async def prepare(self, notify: Callable[[str], None]) -> None:
        """Get ready for surefoot's own requests."""

    @classmethod
    async def loads(cls, http: Http, headers: Headers | None = None) -> list[Load]:
        """One for each rank, in their order. Empty if it doesn't tell."""
        return []

    async def close(self) -> None:
        await self.http.close()

    async def _render(self, messages: Messages, switches: Body, tools: Tools) -> str:
        body: Body = {"model": self.card.name, "messages": list(messages)}
        body |= {"chat_template_kwargs": switches} if switches else {}
        body |= {"tools": list(tools)} if tools else {}
        return (await self._render_chat(EngineRequest(body=body))).text

    async def prompt_of(self, request: EngineRequest) -> Prompt:
        if request.route != "completion":
            return await self._render_chat(request)
        prompt = request.body["prompt"]
        return Prompt(prompt if isinstance(prompt, str) else prompt[0])

    @abstractmethod
    async def _render_chat(self, request: EngineRequest) -> Prompt: ...

    async def request(self, prompt: str, sampling: Sampling, slot: int | None = None) -> EngineRequest:
        shared = {name: getattr(sampling, name) for name in ("temperature", "top_p", "top_k", "seed")}
        request = await super().request(prompt, sampling, slot)
        request.body = self._own_body(shared, sampling)
        return request

    @abstractmethod
    def _own_body(self, shared: Body, sampling: Sampling) -> Body:
        """All of `sampling` but its limit, of which `shared` is what every engine calls the same."""

    async def complete(self, prompt: str, sampling: Sampling, slot: int | None = None) -> AsyncGenerator[Delta, None]:
        request, probing = await self.request(prompt, sampling, slot), sampling.logprobs
        leg = Leg(limit=sampling.max_tokens, temperature=sampling.temperature if probing else None, logprobs=probing)
        call = self.call(request, leg)
        assert call
        async with aclosing((await self.open(request, call)).deltas()) as deltas:
            async for delta in deltas:
                yield delta

    def limit(self, request: EngineRequest) -> int | None:
        """For all legs together: the client's or the server's, whichever the first leg is held to."""
        asked, own = self._asked_limit(request), request.rules.limit
        if asked is None or asked < 0:
            asked = self.completion_limit if request.route == "completion" else None
        return own if asked is None or (own and request.rules.capped and own < asked) else asked

    def _asked_limit(self, request: EngineRequest) -> int | None:
        return next((request.limits[name] for name in self._limit_fields(request) if name in request.limits), None)

    def _limit_fields(self, request: EngineRequest) -> tuple[str, ...]:
        """Those that the engine reads on this route. The first that is given counts."""
        return LIMIT_FIELDS

    @abstractmethod
    async def find_rules(self, request: EngineRequest) -> ServerRules:
        """Nothing of the request but its key goes into these questions."""

    async def _limit_rules(self, granted: Callable[[Body], Awaitable[int | None]]) -> ServerRules:
        """`granted` tells the limit that a request with some further fields would get."""
        limit = await granted({})
        return ServerRules(limit, capped=limit is not None and await granted({"max_tokens": limit + 1}) == limit)

    async def stores_responses(self, request: EngineRequest) -> bool:
        """No route tells, and it is often a flag's doing, so one is made and asked for again."""
        body = {"model": self.card.name, "input": GREETING, "max_output_tokens": 16, "store": True}
        made = await self._enquire(request, "/v1/responses", body)
        with self.http.expecting("a response"):
            request.spent += (made.get("usage") or {}).get("output_tokens", 0)
            path = made.get("id") and f"/v1/responses/{quote(made['id'], safe='')}"
            return bool(path) and (await self._enquire(request, path)).get("id") == made["id"]

    async def usual_sampling(self, request: EngineRequest) -> Body:
        """What a translated request's own route samples by unasked, if the chat route goes by something else."""
        return {}

    def forwards(self, request: EngineRequest) -> str | None:
        """Why a client's request can't be steered here, if that is plain from the request."""
        return "engine" if request.route not in self.routes else None

    def uses_chat_route(self, request: EngineRequest) -> bool:
        """Whether resuming relies on a feature of the chat route, which some releases ignore without a word."""
        return request.route == "chat" and bool(request.structured)

    def may_hide(self, format: Format) -> bool:
        """Whether its raw text might lack these markers."""
        return False

    async def unlocks(self) -> str | None:
        """How the operator could have more requests steered, if there is a way."""
        return None

    def call(self, request: EngineRequest, leg: Leg) -> Call | None:
        if request.sampling:
            return self.sampled(self.bare(request, leg))
        if request.prefills and not leg.first:
            return self.prefilled(request, leg) if leg.written.ended else None
        call = self.first(request, leg) if leg.first else self.resume(request, leg)
        return call and self.sampled(call)

    def first(self, request: EngineRequest, leg: Leg) -> Call:
        """The client's own request, for one choice, as a stream."""
        ids = {name: request.body[name] for name in _IDS if name in request.body and not request.choice}
        budget = {self.budget_field: request.budget} if self.budget_field and request.budget is not None else {}
        return Call(leg, request.path, self._streamed(request, ()) | ids | budget, raw=False)

    def shortened(self, request: EngineRequest, leg: Leg) -> Call:
        """The client's request, for a few tokens."""
        return Call(leg, request.path, self._again(request, leg.limit), raw=False)

    @abstractmethod
    def resume(self, request: EngineRequest, leg: Leg) -> Call | None:
        """Go on with a client's request."""

    def prefilled(self, request: EngineRequest, leg: Leg) -> Call | None:
        """The client's chat, with the ended thought as a last message. `keeps` tells what the template makes of it."""
        return None

    async def afterword(self, request: EngineRequest, output: str) -> Body:
        """What the engine adds at the end of a reply that it has made in one piece, for one that it has not."""
        return {}

    @abstractmethod
    def bare(self, request: EngineRequest, leg: Leg) -> Call:
        """A raw completion, with no tool parser or grammar."""

    def sampled(self, call: Call) -> Call:
        """With a probe's own sampling, if it is one. A penalty would steer it off the answer that it repeats."""
        if call.leg.temperature is None:
            return call
        body = {name: value for name, value in call.body.items() if name not in _NOT_FOR_PROBES}
        asking = {"/completion": {"n_probs": 1}, "/v1/completions": {"logprobs": 1}}.get(call.path, {"logprobs": True})
        plain = self.no_penalties | {"temperature": call.leg.temperature}
        body |= {"options": body["options"] | plain} if call.path.startswith("/api/") else plain
        return replace(call, body=body | asking if call.leg.logprobs else body)

    async def open(self, request: EngineRequest, call: Call) -> HttpStream:
        exchange, first = Exchange(self.http, can_move=request.can_move), call.leg.first
        headers = request.headers if first and not request.choice else _later(request)
        if routing := self._routing(request, call):
            named = {name.lower() for name in routing}
            kept = (headers or self.http.headers).items()
            headers = {name: value for name, value in kept if name.lower() not in named} | routing
        try:
            await exchange.send(call.path + request.query * first, call.body, headers)
        except BaseException:
            exchange.close()
            raise
        return HttpStream(exchange)

    def _routing(self, request: EngineRequest, call: Call) -> dict[str, str]:
        """Headers that say where and how soon a leg is to run."""
        return {}

    def _streamed(self, request: EngineRequest, dropped: tuple[str, ...]) -> Body:
        body = {name: value for name, value in request.body.items() if name not in _ONCE and name not in dropped}
        if request.choice and type(seed := body.get("seed")) is int and seed >= 0:
            body["seed"] = seed + request.choice  # as the engines do for their own choices
        return body | {"stream": True, "stream_options": (body.get("stream_options") or {}) | {"include_usage": True}}

    def _again(self, request: EngineRequest, limit: int | None, *, chat: bool = True, **fields: Any) -> Body:
        body = self._streamed(request, LIMIT_FIELDS if chat else LIMIT_FIELDS + _CHAT_ONLY)
        return body | fields | ({} if limit is None else {"max_tokens": limit})

    async def _ask(
        self, request: EngineRequest | None, path: str, body: Any = None, seconds: float | None = None
    ) -> Any:
        can_move = request.can_move if request else bool
        return await self.http.ask(
            path, body, _later(request) if request else None, patience=seconds, can_move=can_move
        )

    async def _enquire(self, request: EngineRequest, path: str, body: Any = None) -> Any:
        """A question that not every release answers. One that doesn't gives an empty object."""
        try:
            return await self._ask(request, path, body) or {}
        except RefusedError as refusal:
            if refusal.status not in UNTOLD:
                raise
        return {}


def _later(request: EngineRequest) -> Headers | None:
    """The headers of any request but the client's own."""
    headers = request.headers
    return headers and {name: each for name, each in headers.items() if name.lower() not in _ID_HEADERS}
