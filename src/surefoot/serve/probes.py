"""Find out by trying, before any live stream is cut, whether a model on a replica can be resumed."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from time import monotonic
from typing import Any, Literal, NamedTuple

import msgspec

from surefoot.serve import chunks
from surefoot.serve.dialects.base import Dialect, Order, Prompt, Rules, Written
from surefoot.serve.faults import Refused, Unsteerable
from surefoot.text.thinking import Format, Splitter, left_open

Filing = Literal["field", "inline"]
"""Where an engine puts a thought: in a field of its own, or in the content with its markers."""

TOKENS = 8
RETRY_SECONDS = 60.0
PATIENCE = 10.0
"""Seconds for which a request waits for another's probe, before it is forwarded."""
SAMPLE = "Okay, so I need to work out"
"""The thought that an engine is asked to go on from. What is found out is shared, so it is never a client's."""
_GAPS = ("", " ", "\n", "\n\n")
_MISSES = 3  # prompts that a model may answer without thinking before it is left alone for a while


class Style(NamedTuple):
    """How a model begins a thought."""

    format: Format
    gap: str
    """The whitespace after the marker, which parsers trim."""

    def opening(self, prompt: str, thought: str) -> str:
        """What lies between the prompt and a thought that the engine has parsed."""
        marker = "" if left_open(prompt) else self.format.opener
        return marker if (prompt + marker)[-1:].isspace() or thought[:1].isspace() else marker + self.gap


class _Heard(NamedTuple):
    thought: str
    content: str
    counts: chunks.Counts


class Probes:
    """Each probe is made once, with the prompt of the request that needs it, which is then in the cache.

    What is kept serves every client, so none of it is text of a prompt or a reply.
    """

    def __init__(self) -> None:
        self.parses = False
        """Whether the chat route puts a thought in a field. If not, content may be a thought that the prompt opened."""
        self._no_trials_until = 0.0
        self._style: Style | None = None
        self._rules: Rules | None = None
        self._misses = 0
        self._rest_until = 0.0
        self._filings: dict[bool, tuple[Filing | None, float]] = {}
        self._lock = asyncio.Lock()
        self._counts: dict[str, int] = {}

    @property
    def resting(self) -> bool:
        """Whether the model is taken not to think. Now and then one request tries again, and none waits for it."""
        missed = self._style is None and self._misses >= _MISSES
        return missed and (monotonic() < self._rest_until or self._lock.locked())

    @property
    def allows_trials(self) -> bool:
        return monotonic() >= self._no_trials_until

    def stop_trials(self) -> None:
        """One was refused, or came without log-probabilities. That may be the request's fault, so not for good."""
        self._no_trials_until = monotonic() + 10 * RETRY_SECONDS

    @asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(PATIENCE):
                await self._lock.acquire()
        except TimeoutError as error:
            raise Unsteerable("cannot_resume") from error
        try:
            yield
        finally:
            self._lock.release()

    async def rules(self, dialect: Dialect) -> Rules:
        if self._rules is None:
            async with self._turn():
                self._rules = self._rules or await dialect.find_rules()
        return self._rules

    async def style(self, dialect: Dialect, prompt: Prompt) -> Style:
        if self._style is None:
            async with self._turn():
                if self._style is None and monotonic() >= self._rest_until:
                    await self._try_style(dialect, prompt)
        if self._style is None:
            raise Unsteerable("no_thinking")
        return self._style

    async def _try_style(self, dialect: Dialect, prompt: Prompt) -> None:
        heard = await _hear(dialect, dialect.bare(prompt, Written(), TOKENS))
        splitter = Splitter(left_open(prompt.text))
        thought = "".join(text for part, text in splitter.feed(heard.content) if part == "thinking")
        if splitter.format and thought.strip():
            self.parses = bool((await _hear(dialect, dialect.shortened(TOKENS))).thought)
            gap = thought[: len(thought) - len(thought.lstrip())]
            self._style = Style(splitter.format, gap if gap in _GAPS else "\n")
        else:
            self._misses += 1
            self._rest_until = monotonic() + RETRY_SECONDS * (self._misses >= _MISSES)

    async def filing(self, dialect: Dialect, prompt: Prompt, style: Style, structured: bool) -> Filing | None:
        """Where the chat route puts the rest of a thought that it is given the start of. None if it can't go on."""
        if monotonic() >= self._filings.get(structured, (None, 0.0))[1]:
            async with self._turn():
                if monotonic() >= self._filings.get(structured, (None, 0.0))[1]:
                    found = await self._try_filing(dialect, prompt, style)
                    sure = found == "field" or (found and not structured)
                    self._filings[structured] = found, float("inf") if sure else monotonic() + 10 * RETRY_SECONDS
        return self._filings[structured][0]

    async def _try_filing(self, dialect: Dialect, prompt: Prompt, style: Style) -> Filing | None:
        opening = style.opening(prompt.text, SAMPLE)
        ids: Sequence[int] = await dialect.tokenize(opening + SAMPLE) or ()
        order = dialect.resume(prompt, Written(opening, SAMPLE, "", ids), TOKENS)
        if order is None:
            return None
        expected = (prompt.tokens or len(await dialect.tokenize(prompt.text, start=True) or ())) + len(ids)
        try:
            heard = await _hear(dialect, order)
        except Refused as refusal:
            if refusal.status in (400, 422):
                await _hear(dialect, dialect.shortened(1))  # raises if the request itself is at fault
                return None
            raise
        said = (heard.thought + heard.content).lstrip()
        restarted = said.startswith((style.format.opener, SAMPLE))
        if restarted or not said or abs((heard.counts.prompt or 0) - expected) > 1:
            return None
        return "field" if heard.thought else "inline"

    async def count(self, dialect: Dialect, signal: str) -> int | None:
        """Tokens in one of the few texts that presets write."""
        if signal not in self._counts:
            if (ids := await dialect.tokenize(signal)) is None:
                return None
            self._counts[signal] = len(ids)
        return self._counts[signal]


async def _hear(dialect: Dialect, order: Order) -> _Heard:
    leg, lines = dialect.leg(), chunks.Lines()
    try:
        await dialect.send(leg, dialect.greedy(order))
        payloads = [line for line in lines.feed(await leg.read_all(lines.LIMIT) + b"\n") if line[:1] != b":"]
    finally:
        leg.close()
    deltas = [chunks.read(payload) for payload in payloads]
    last: dict[str, Any] = {}
    for payload in payloads[-2:]:
        last |= msgspec.json.decode(payload)
    counts = chunks.counts(last)
    dialect.probe_tokens += counts.generated or len(deltas)
    return _Heard("".join(d.thought for d in deltas), "".join(d.content or "" for d in deltas), counts)
