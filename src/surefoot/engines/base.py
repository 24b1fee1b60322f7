"""The one interface that every engine sits behind."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Literal

from surefoot.control.request import Messages
from surefoot.errors import SurefootError

Finish = Literal["stop", "length"]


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


@dataclass(frozen=True, slots=True)
class Piece:
    """Some whole characters of a completion, and whatever the engine reported with them."""

    text: str
    tokens: int = 1
    """Tokens generated since the previous piece."""
    finish: Finish | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    """How many of the prompt's tokens came from the prefix cache."""
    logprobs: tuple[float, ...] = ()
    """Of its tokens, before temperature and truncation, if they were asked for."""


class Engine(ABC):
    """Renders a chat once, then continues raw text.

    Chat endpoints can't resume a thought, since templates strip or close it. So every leg is a raw completion.
    """

    kind: str
    model: str
    window: int | None = None
    """Tokens of prompt and output that fit, where the engine tells."""
    slots: int | None = None
    """How many requests `slot` lets in at once. None if the engine has a queue and a shared cache of its own."""
    window_advice = "Start the engine with a larger context."
    cache_advice = "Check that its prompt cache is on. Models with sliding-window or recurrent layers may not have one."

    @abstractmethod
    async def render(self, messages: Messages) -> str:
        """Apply the model's chat template, up to the start of the assistant's turn."""

    async def count(self, text: str) -> int | None:
        """Tokens in `text`, or None if this engine can't say."""
        tokens = await self.tokenize(text)
        return None if tokens is None else len(tokens)

    async def tokenize(self, text: str) -> list[int] | None:
        """The ids of `text`, or None if this engine has none to give. It then can't ban tokens either."""
        return None

    @abstractmethod
    def complete(self, prompt: str, sampling: Sampling, slot: int | None = None) -> AsyncGenerator[Piece, None]:
        """Stream a continuation with its special tokens kept. Closing the generator aborts it.

        The last piece has `finish` set, unless the engine broke off.
        """

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[int | None]:
        """Reserve the place where a request's prefix cache lives, for all of its legs."""
        yield None

    @abstractmethod
    async def close(self) -> None:
        """Release connections, processes and weights."""
