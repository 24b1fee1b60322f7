"""The one interface that every engine sits behind."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from surefoot.control.legs import Delta, Leg, Prompt
from surefoot.control.request import Messages
from surefoot.engines.stream import GeneratorStream, Stream
from surefoot.errors import SurefootError
from surefoot.text.formats import switches_for

Tools = Sequence[dict[str, Any]]
Body = dict[str, Any]
Ids = Sequence[int]


@dataclass(frozen=True, slots=True, kw_only=True)
class Sampling:
    """How to sample. The defaults suit reasoning models, which loop under greedy decoding."""

    max_tokens: int = 8192
    temperature: float = 0.6
    top_p: float = 0.95
    top_k: int = 20
    seed: int | None = None
    logprobs: bool = False
    """Ask for each token's log-probability. An engine that has none leaves them out."""
    banned: tuple[int, ...] = ()
    """Ids, from `Engine.tokenize`, of tokens that are never to be sampled."""

    def __post_init__(self) -> None:
        if self.max_tokens < 1:
            raise SurefootError(f"max_tokens must be at least 1, not {self.max_tokens}.")
        if not 0 <= self.temperature < float("inf"):
            raise SurefootError(f"temperature must be 0 or more, not {self.temperature}.")
        if not 0 < self.top_p <= 1:
            raise SurefootError(f"top_p must be above 0 and at most 1, not {self.top_p}.")
        if self.top_k < 0:
            raise SurefootError(f"top_k must be 0 (off) or more, not {self.top_k}.")
        if self.seed is not None and not 0 <= self.seed < 2**31:
            raise SurefootError(f"seed must be from 0 to {2**31 - 1}, not {self.seed}.")


class ServerRules(NamedTuple):
    """What a server imposes on each request by itself, and so would impose afresh on each leg."""

    limit: int | None = None
    """The tokens that a request gets if it gives no limit."""
    capped: bool = False
    """Whether it can't ask for more."""
    must_think: bool = False
    """Whether it may not end before it has closed a thought."""


@dataclass(kw_only=True)
class EngineRequest:
    """One reply, as an engine needs to know it for all of its legs: a client's request, or surefoot's own."""

    route: Literal["chat", "completion", "ollama"] = "chat"
    path: str = ""
    query: str = ""
    body: Body = field(default_factory=dict)
    headers: Mapping[str, str] | None = None
    """A client's. Without them, the engine's own key is sent."""
    sampling: Sampling | None = None
    """Set for surefoot's own, whose first leg is raw text like the others."""
    limits: dict[str, int] = field(default_factory=dict)
    """By field, since no engine reads them all."""
    tools: bool = False
    constrained: bool = False
    """Whether a grammar holds the answer: for a schema, or for a call that must be made."""
    translated: str = ""
    """The client's own path, if this chat was made from a request of another API."""
    budget: int | None = None
    """Tokens of thinking. Only the first leg is held to it, so the thought may be ended, but not otherwise resumed."""
    stored: bool = False
    """Whether the client may want the reply again by its id, if the server keeps any."""
    reads_prompt: bool = True
    """Whether the start of a client's rendered chat is wanted as text, and not only its end."""
    choice: int = 0
    prompt: Prompt = field(default_factory=Prompt)
    rules: ServerRules = ServerRules()  # noqa: RUF009 - it is a tuple
    slot: int | None = None
    """Where its cache lives: a slot of llama.cpp's, or a data-parallel rank."""
    mark: int | None = None
    """By which its slot can be found."""
    can_move: Callable[[], bool] = bool
    spent: int = 0
    """Tokens generated to find out what the engine can do."""
    spare: bool = False
    """Whether no one waits for it."""
    prefills: bool = False
    """Whether a thought goes back as a chat's last message. Templates close that, so only endings can be made."""
    hides_markers: bool = False
    """Whether raw text lacks the model's markers, so that only the answer can be had that way."""
    advice: str | None = None
    """What the operator could do to have more of such requests steered."""

    @property
    def structured(self) -> str | None:
        """Why the engine has to parse or constrain the answer, as a reason for the client."""
        return "tools" if self.tools else "schema" if self.constrained else None


@dataclass(frozen=True, slots=True)
class Call:
    """A leg, as it is sent."""

    leg: Leg
    path: str = ""
    body: Body = field(default_factory=dict)
    raw: bool = True
    """Whether its reply is bare text with the markers in it, from another route than the client's."""
    overlap: float = 0.0
    """Seconds for which the leg before it may stay open, so that a refusal loses nothing."""
    queues: bool = True


class Engine(ABC):
    """One model on one engine. It renders a chat once, and every resumed leg goes on from that.

    A server overrides `call` and `open`. An engine that only continues text overrides `complete`.
    """

    kind: str
    model: str
    window: int | None = None
    """Tokens of prompt and output that fit, where the engine tells."""
    slots: int | None = None
    """How many requests `slot` lets in at once. None if the engine has a queue and a shared cache of its own."""
    shares_cache = False
    """Whether a request can use what one that is still running has cached, or at least its prompt."""
    window_advice = "Start the engine with a larger context."
    cache_advice = "Check that its prompt cache is on. Models with sliding-window or recurrent layers may not have one."
    rewind_advice = "No setting of this engine is known to help."
    """For a model whose cache keeps only a few places to go on from."""
    caches_when_over = False
    """Whether what a leg has generated is cached only once that leg has ended."""

    async def render(self, messages: Messages, tools: Tools = ()) -> str:
        """Apply the model's chat template, up to the start of the assistant's turn, with thinking on."""
        prompt = await self._render(messages, {}, tools)
        if switches := switches_for(prompt):
            return await self._render(messages, switches, tools)
        return prompt

    @abstractmethod
    async def _render(self, messages: Messages, switches: Body, tools: Tools) -> str: ...

    async def tokenize(self, text: str, request: EngineRequest | None = None, start: bool = False) -> Ids | None:
        """None if the engine can't, and then it can't ban tokens either. `start` is for a prompt, which gets a BOS."""
        return None

    async def request(self, prompt: str, sampling: Sampling, slot: int | None = None) -> EngineRequest:
        """For a prompt that `render` made."""
        return EngineRequest(prompt=Prompt(prompt), sampling=sampling, slot=slot)

    async def locate(self, request: EngineRequest) -> None:  # noqa: B027
        """Find out where the running leg is, if the next one has to be sent there."""

    async def window_for(self, request: EngineRequest) -> int | None:
        return self.window

    def call(self, request: EngineRequest, leg: Leg) -> Call | None:
        """None if the answer would not come out as the client asked for it."""
        return Call(leg)

    async def keeps(self, request: EngineRequest, call: Call) -> bool:
        """Whether the model would be given the very text that the leg goes on from."""
        return True

    async def open(self, request: EngineRequest, call: Call) -> Stream:
        leg, sampling = call.leg, request.sampling
        assert sampling and leg.limit
        if leg.temperature is not None:
            sampling = replace(sampling, temperature=leg.temperature, logprobs=leg.logprobs)
        prompt = request.prompt.text + leg.written.whole
        return GeneratorStream(self.complete(prompt, replace(sampling, max_tokens=leg.limit), request.slot))

    @abstractmethod
    def complete(self, prompt: str, sampling: Sampling, slot: int | None = None) -> AsyncGenerator[Delta, None]:
        """Stream a continuation with its special tokens kept. Closing the generator aborts it.

        Some delta has `finish` set, unless the engine broke off.
        """

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[int | None]:
        """Reserve the place where a request's prefix cache lives, for all of its legs."""
        yield None

    @abstractmethod
    async def close(self) -> None:
        """Release connections, processes and weights."""
