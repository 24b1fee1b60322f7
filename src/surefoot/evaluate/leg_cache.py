"""All that a model has written for one sample of one problem: the legs that its methods share, on disk as they grow.

A leg is what the model wrote after some text. A method that asks for a leg that is already there reads it, and the
engine is only asked for what lies beyond. That one rule makes a method fork from the base rollout at its first
intervention, lets two methods share their text until they decide differently, and resumes a killed run in mid-thought.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import AbstractAsyncContextManager, aclosing
from dataclasses import dataclass, field, replace
from hashlib import blake2b
from os.path import commonprefix
from pathlib import Path

from msgspec import Struct

from surefoot.control.legs import Delta
from surefoot.control.request import Messages
from surefoot.engines.base import Body, Engine, EngineRequest, Ids, Sampling, Tools
from surefoot.records import atomic, journal

SAVE_SECONDS = 2.0
_BATCH = 32  # pieces by which other readers trail the one that pulls a stream; waking all for each would cost more

Read = tuple[int | None, int | None]
"""Tokens in a stream's prompt, and how many of them were cached."""


class Stretch(Struct, omit_defaults=True):
    """A line of the file: the next pieces of a leg."""

    leg: str
    text: str
    sizes: list[int]
    tokens: list[int]
    ms: list[int]
    finish: str | None = None
    logprobs: list[tuple[float, ...]] = []
    read: Read = (None, None)
    reopened: dict[int, Read] = {}
    start: int | None = None
    """How many pieces come before it, which shows whether a line is missing. The first release left it out."""


@dataclass
class StoredLeg:
    key: str
    texts: list[str] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    ms: list[int] = field(default_factory=list)
    """How long each piece took to come."""
    logprobs: list[tuple[float, ...]] = field(default_factory=list)
    finish: str | None = None
    read: Read = (None, None)
    reopened: dict[int, Read] = field(default_factory=dict)
    """The same for each later stream, by the piece that it began with."""
    saved: int = 0
    readers: int = 0
    stream: AsyncGenerator[None, None] | None = None
    leader: "CachedEngine | None" = None
    """The reader that pulls the stream."""
    news: asyncio.Event = field(default_factory=asyncio.Event)

    def wake_readers(self) -> None:
        self.news.set()
        self.news.clear()

    def stretch(self, start: int) -> Stretch:
        """Its pieces from `start` on."""
        texts, last = self.texts[start:], max((each for each in self.reopened if each <= start), default=0)
        return Stretch(
            *(self.key, "".join(texts), list(map(len, texts)), self.tokens[start:], self.ms[start:]),
            *(self.finish, self.logprobs[start:], self.read),
            {each: read for each, read in self.reopened.items() if each >= last},
            start,
        )


class LegCache:
    """`permit` is held for as long as a stream is open. `count` hears of the tokens that the engine really made."""

    def __init__(
        self,
        path: Path,
        engine: Engine,
        slot: int | None,
        prompt: str,
        permit: Callable[[], AbstractAsyncContextManager[object]],
        count: Callable[[int], None],
    ) -> None:
        self.engine, self.prompt = engine, prompt
        self._path, self._slot, self._permit, self._count = path, slot, permit, count
        self._places: dict[str, tuple[StoredLeg, int]] = {}  # where legs start, and where a reader has left one
        self._growing: dict[str, StoredLeg] = {}
        self._saved_at = time.monotonic()
        broken = False
        for _, stretch in journal.read(path, Stretch, repair=True):
            leg, at = self.find(stretch.leg)[0], 0
            if stretch.start not in (None, len(leg.texts)) or sum(stretch.sizes) != len(stretch.text):
                broken = True  # the leg is made again from where it breaks off
                continue
            for size in stretch.sizes:
                leg.texts.append(stretch.text[at : at + size])
                at += size
            leg.tokens += stretch.tokens
            leg.ms += stretch.ms
            leg.logprobs += stretch.logprobs
            leg.reopened |= stretch.reopened
            leg.finish, leg.read, leg.saved = stretch.finish, stretch.read, len(leg.texts)
        if broken:
            self.compact()

    def find(self, key: str) -> tuple[StoredLeg, int]:
        return self._places.get(key) or self._places.setdefault(key, (StoredLeg(key), 0))

    def bookmark(self, key: str, leg: StoredLeg, index: int) -> None:
        self._places.setdefault(key, (leg, index))

    def save(self) -> None:
        if self._growing:
            journal.append(self._path, *(leg.stretch(leg.saved) for leg in self._growing.values()))
        for leg in self._growing.values():
            leg.saved = len(leg.texts)
        self._growing.clear()
        self._saved_at = time.monotonic()

    def forget(self, leg: StoredLeg) -> None:
        """Drop a leg that was made from a truncated prompt, so that it is made again once the engine has room."""
        self._places = {key: place for key, place in self._places.items() if place[0] is not leg}
        self._growing.pop(leg.key, None)
        self.compact()

    def compact(self) -> None:
        """Write the file again with a line for each leg, which makes it several times smaller."""
        legs = {leg.key: leg for leg, _ in self._places.values() if leg.texts}
        atomic.write(self._path, journal.lines(leg.stretch(0) for leg in legs.values()))

    async def grow(self, leg: StoredLeg, prompt: str, sampling: Sampling, warm: str) -> AsyncGenerator[None, None]:
        """Add a piece at each step. `warm` is first put into the cache, off the clock."""
        start = len(leg.texts)
        if sampling.seed is not None:  # or every leg would draw the same random numbers
            sampling = replace(sampling, seed=(sampling.seed + 7919 * (len(prompt) - len(self.prompt))) % 2**31)
        async with self._permit():
            if warm:
                async for _ in self.engine.complete(warm, Sampling(max_tokens=1), self._slot):
                    pass
            last = time.monotonic()
            async with aclosing(self.engine.complete(prompt, sampling, self._slot)) as pieces:
                async for piece in pieces:
                    now = time.monotonic()
                    leg.texts.append(piece.content)
                    leg.tokens.append(piece.tokens)
                    leg.ms.append(round(now * 1000) - round(last * 1000))
                    if sampling.logprobs:
                        leg.logprobs.append(piece.logprobs)
                    if start:
                        leg.reopened[start] = piece.prompt_tokens, piece.cached_tokens
                    else:
                        leg.read = piece.prompt_tokens, piece.cached_tokens
                    leg.finish, last = piece.finish or leg.finish, now
                    self._growing[leg.key] = leg
                    self._count(piece.tokens)
                    if now - self._saved_at > SAVE_SECONDS:
                        self.save()
                    if not leg.finish:  # what follows the last token comes at once, and has the cache's report
                        yield


class CachedEngine(Engine):
    """The engine as one method sees it. Methods with the same `family` share their legs."""

    def __init__(self, cache: LegCache, family: str) -> None:
        self._cache, self._family = cache, family
        engine = self._engine = cache.engine
        self.kind, self.model, self.window = engine.kind, engine.model, engine.window
        self.window_advice = engine.window_advice
        self.ms = 0
        """How long its pieces took to come, whichever method they were first made for."""
        self._trail = ""  # what the engine's slot would hold, had this method made its last leg itself
        self._borrowed = False
        self.last = StoredLeg("")

    async def _render(self, messages: Messages, switches: Body, tools: Tools) -> str:
        return self._cache.prompt

    async def tokenize(self, text: str, request: EngineRequest | None = None, start: bool = False) -> Ids | None:
        return await self._engine.tokenize(text, start=start)

    async def complete(self, prompt: str, sampling: Sampling, slot: int | None = None) -> AsyncGenerator[Delta, None]:
        cache = self._cache
        leg, start = cache.find(self._key(prompt, sampling))
        texts, index, made, own, before = leg.texts, start, 0, False, sum(leg.tokens[:start])
        leg.readers += 1
        self.last = leg
        try:
            while True:
                if leg.leader not in (None, self) and (index == len(texts) or leg.finish):
                    await leg.news.wait()
                elif index < len(texts):
                    read, cached = leg.reopened.get(start, leg.read)
                    if start and start not in leg.reopened and read is not None:
                        read = cached = read + before  # the leg went on from here without a break, and re-read nothing
                    finish = leg.finish if index + 1 == len(texts) else None
                    logprobs = leg.logprobs[index] if leg.logprobs else ()
                    piece = Delta(texts[index], leg.tokens[index], finish, read, cached, logprobs)
                    self.ms += leg.ms[index]
                    index, made = index + 1, made + piece.tokens
                    yield piece
                    if finish:
                        return
                elif leg.finish or (leg.stream is None and made >= sampling.max_tokens):
                    yield Delta("", 0, leg.finish or "length")
                    return
                else:
                    if leg.stream is None:
                        written = prompt + "".join(texts[start:])
                        rest = replace(sampling, max_tokens=sampling.max_tokens - made)
                        leg.stream, own = cache.grow(leg, written, rest, self._missing(written, index > start)), True
                    if not await self._pull(leg, leg.stream):
                        return  # the engine broke off
        finally:
            self._trail, self._borrowed = prompt + "".join(texts[start:index]), not own
            cache.bookmark(self._key(self._trail, sampling), leg, index)
            leg.readers -= 1
            if leg.leader is self:
                leg.leader = None
                leg.wake_readers()
            if not leg.readers and leg.stream:
                stream, leg.stream = leg.stream, None
                await stream.aclose()

    async def _pull(self, leg: StoredLeg, stream: AsyncGenerator[None, None]) -> bool:
        """Whether the leg has grown or finished."""
        leg.leader = self
        try:
            await anext(stream)
        except StopAsyncIteration:
            leg.stream = None
            return leg.finish is not None
        except BaseException:
            leg.stream = None
            raise
        if len(leg.texts) % _BATCH == 0:
            leg.wake_readers()
        return True

    def _key(self, prompt: str, sampling: Sampling) -> str:
        kind = self._family, sampling.temperature, sampling.logprobs, bool(sampling.banned)
        return blake2b(f"{kind}{prompt[len(self._cache.prompt) :]}".encode(), digest_size=8).hexdigest()

    def _missing(self, prompt: str, replayed: bool) -> str:
        """What a slot would hold by now but may not, because other methods have used it since."""
        if self._engine.slots is None or not (replayed or self._borrowed):
            return ""
        return prompt if replayed else commonprefix([prompt, self._trail])

    async def close(self) -> None:
        self._cache.save()
