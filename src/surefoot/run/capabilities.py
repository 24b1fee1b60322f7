"""Find out by trying, before any client's stream is cut, whether a model on a server can be resumed."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import replace
from time import monotonic
from typing import Literal

from surefoot.control.legs import Delta, Leg, Opening, Prompt, Written
from surefoot.control.probes import Probe, ProbeReader
from surefoot.control.request import Messages
from surefoot.control.transcript import Parser
from surefoot.engines.base import Body, Call, Engine, EngineRequest, Ids, Sampling, ServerRules
from surefoot.engines.server import GREETING, ServerEngine
from surefoot.errors import EngineError, RefusedError
from surefoot.run.driver import run_branch
from surefoot.run.reply import does_not_think, unknown_markers
from surefoot.text.formats import format_of_prompt, formats_after, left_closed, left_open, opened_by
from surefoot.text.splitter import Splitter

Filing = Literal["field", "inline", "prefill"]
"""Where an engine puts a thought: in a field of its own, or in the content with its markers.

With "prefill" it takes back only one that has been ended.
"""

TOKENS = 8
RETRY_SECONDS = 60.0
PATIENCE = 10.0
"""Seconds for which a request waits for another's trial, before it goes elsewhere or is forwarded."""
SAMPLE = "Okay, so I need to work out"
"""The thought that an engine is asked to go on from. What is found out is shared, so it is never a client's."""
_TRIAL = Leg(limit=TOKENS, temperature=0)
_GAPS = ("", " ", "\n", "\n\n")
_MISSES = 3  # prompts that a model may answer without thinking before it is left alone for a while


class Unsteerable(Exception):
    """A request is to be forwarded untouched. docs/proxy.md lists the reasons."""


class StillOnTrial(Unsteerable):
    """Another request's trial takes too long."""


def opening_of(prompt: str, output: str) -> Opening | None:
    """How the start of some raw output begins a thought. None if it does not."""
    splitter = Splitter(opened := left_open(prompt), among=formats_after(prompt))
    thought = "".join(text for part, text in splitter.feed(output) if part == "thinking")
    format = splitter.format
    if not (format and (thought.strip() or (format.worded and splitter.thinking))):  # words may take a trial's tokens
        return None
    gap, lead = (text[: len(text) - len(text.lstrip())] for text in (thought, output))
    leads = not opened and lead in _GAPS and not format.opener[0].isspace()
    return Opening(format, gap if gap in _GAPS else "\n", lead * leads)


async def why_no_thought(engine: Engine, messages: Messages) -> str:
    """For raw output in which none was seen. The engine's own parser may know markers that surefoot does not."""
    if isinstance(engine, ServerEngine):
        chat = EngineRequest(path="/v1/chat/completions", body={"model": engine.card.name, "messages": list(messages)})
        with suppress(EngineError):
            if (await _hear(engine, chat, engine.shortened(chat, _TRIAL))).thought.strip():
                raw = await engine.request(await engine.render(messages), Sampling())
                if not opening_of(raw.prompt.text, (await _hear(engine, raw, engine.bare(raw, _TRIAL))).content):
                    return unknown_markers(engine.model)
    return does_not_think(engine.model)


async def _hear(engine: ServerEngine, request: EngineRequest, call: Call) -> Delta:
    """All of a short leg, as one."""
    heard = Delta()
    async with aclosing((await engine.open(request, engine.sampled(call))).deltas()) as deltas:
        async for delta in deltas:
            heard.thought, heard.content = heard.thought + delta.thought, heard.content + delta.content
            heard.prompt_tokens = delta.prompt_tokens or heard.prompt_tokens
            request.spent += delta.tokens
    return heard


class Capabilities:
    """Each trial is made once, with the prompt of the request that needs it, which is then in the cache.

    What is kept serves every client, so none of it is text of a prompt or a reply.
    """

    def __init__(self, engine: ServerEngine) -> None:
        self.engine = engine
        self.files: set[str] = set()
        """The paths on which it has been seen to put a thought in a field."""
        self.injected: dict[str, Ids | None] = {}
        self._opening: Opening | None = None
        self._rules: ServerRules | None = None
        self._stores: bool | None = None
        self._sampling: dict[str, Body] = {}
        self._filings: dict[bool, tuple[Filing | None, float]] = {}
        self._misses, self._why_missed, self._hides_markers = 0, "no_thinking", False
        self._rest_until = self._no_probes_until = self._probes_checked_until = 0.0
        self._lock = asyncio.Lock()

    @property
    def allows_probes(self) -> bool:
        return monotonic() >= self._no_probes_until

    @property
    def is_past_trials(self) -> bool:
        return self._rules is not None and not self._lock.locked()

    async def check_probes(self, request: EngineRequest) -> None:
        """One was refused, or came without log-probabilities. If a plain one fares no better, probes are rested."""
        if monotonic() < self._probes_checked_until:
            return
        engine, until = self.engine, monotonic() + 10 * RETRY_SECONDS
        self._probes_checked_until = monotonic() + PATIENCE
        own = {"model": engine.card.name, "messages": GREETING}  # but other options would make Ollama load it again
        plain = replace(request, body=request.body if request.route == "ollama" else own, prompt=Prompt(SAMPLE))
        reader, leg = ProbeReader(Probe(SAMPLE, 2, enough=None)), Leg(limit=2, temperature=0, logprobs=True)
        try:
            async with asyncio.timeout(PATIENCE):
                plain.prompt.ids = await engine.tokenize(SAMPLE, plain)
                await run_branch(await engine.open(plain, engine.sampled(engine.bare(plain, leg))), reader.take)
            works = reader.trial().confidence is not None
        except (EngineError, TimeoutError) as fault:
            if not (isinstance(fault, EngineError) and fault.status in (400, 422)):
                return
            works = False
        finally:
            request.spent += reader.tokens
        self._probes_checked_until, self._no_probes_until = until, 0.0 if works else until

    def filing(self, request: EngineRequest) -> Filing | None:
        """Where a resumed leg would put the thought, if that is up to the engine."""
        found = self._filings[bool(request.structured)][0] if self.engine.uses_chat_route(request) else None
        return "field" if found == "prefill" else found

    async def establish(self, request: EngineRequest, known: Parser | None = None) -> Parser | None:
        """Render the request, and make sure that a cut in it could be resumed, or raise Unsteerable.

        Returns how its first leg is parsed, unless it is a completion. That may be `known` from another replica.
        """
        engine, chat = self.engine, request.route != "completion"
        # A model that is taken not to think is tried again now and then, and no request waits for that.
        missed = not (known or self._opening) and self._misses >= _MISSES
        if chat and missed and (monotonic() < self._rest_until or self._lock.locked()):
            raise Unsteerable(self._why_missed)
        if request.translated:
            await self._match_own_route(request)
        request.reads_prompt |= not (known or self._opening)  # a system prompt may spell out the markers
        request.prompt = request.prompt if request.prompt.text else await engine.prompt_of(request)
        if left_closed(request.prompt.text):
            raise Unsteerable("thinking_off")
        opened = left_open(request.prompt.text)
        hidden = opened and opened.special and request.body.get("skip_special_tokens") is not False
        if hidden and not chat:
            raise Unsteerable("setting")  # the end of the thought would not show
        if self._rules is None:
            async with self._turn():
                self._rules = self._rules or await engine.find_rules(request)
        request.rules = self._rules
        if not chat:
            return None
        opening = known.opening if known else (await self._find_opening(request)).after(request.prompt.text)
        if hidden and not (known or self.files):
            raise Unsteerable("setting")  # nor does it here, with no parser to file the thought
        request.hides_markers |= self._hides_markers  # as it may have been found on another replica
        if engine.uses_chat_route(request):
            filing = await self._find_filing(request, opening)
            request.prefills = filing == "prefill"
            request.advice = engine.resume_advice if filing in (None, "prefill") else None
            if filing is None or (request.constrained and filing == "inline"):
                raise Unsteerable(request.structured or "cannot_resume")
        files = request.path in self.files or request.constrained or request.hides_markers
        return Parser(opening=opening, files=files, trims=engine.trims or request.constrained)

    async def _match_own_route(self, request: EngineRequest) -> None:
        """So that a translated request means what it would on the engine's own route for its API."""
        if request.stored and self._stores is None:
            async with self._turn():
                if self._stores is None:
                    self._stores = await self.engine.stores_responses(request)
        if request.stored and self._stores:
            raise Unsteerable("stored")
        if request.translated not in self._sampling:
            self._sampling[request.translated] = await self.engine.usual_sampling(request)
        request.body = self._sampling[request.translated] | request.body
        request.budget = request.budget if self.engine.budget_field else None

    @asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(PATIENCE):
                await self._lock.acquire()
        except TimeoutError as error:
            raise StillOnTrial("cannot_resume") from error
        try:
            yield
        finally:
            self._lock.release()

    async def _find_opening(self, request: EngineRequest) -> Opening:
        if self._opening is None:
            async with self._turn():
                if self._opening is None and monotonic() >= self._rest_until:
                    await self._try_opening(request)
        if self._opening is None:
            raise Unsteerable(self._why_missed)
        return self._opening

    async def _try_opening(self, request: EngineRequest) -> None:
        heard = await _hear(self.engine, request, self.engine.bare(request, _TRIAL))
        if filed := (await _hear(self.engine, request, self.engine.shortened(request, _TRIAL))).thought:
            self.files.add(request.path)
        opening, likely = opening_of(request.prompt.text, heard.content), format_of_prompt(request.prompt.text)
        if hidden := self.engine.may_hide(likely) and not opened_by(heard.content):
            opening = Opening(likely, likely.gap) if filed else None  # only the engine's parser can tell where it ends
        if opening:
            self._opening, self._hides_markers = opening, hidden
        else:
            self._misses += 1
            self._why_missed = "unknown_markers" if filed.strip() else self._why_missed
            self._rest_until = monotonic() + RETRY_SECONDS * (self._misses >= _MISSES)

    async def _find_filing(self, request: EngineRequest, opening: Opening) -> Filing | None:
        """Where the chat route puts the rest of a thought that it is given the start of. None if it can't go on."""
        structured = bool(request.structured)
        if monotonic() >= self._filings.get(structured, (None, 0.0))[1]:
            async with self._turn():
                if monotonic() >= self._filings.get(structured, (None, 0.0))[1]:
                    found = await self._try_filing(request, opening) or await self._try_prefill(request, opening)
                    sure = found == "field" or (found and not structured)
                    self._filings[structured] = found, float("inf") if sure else monotonic() + 10 * RETRY_SECONDS
        return self._filings[structured][0]

    async def _try_filing(self, request: EngineRequest, opening: Opening) -> Filing | None:
        engine, prompt = self.engine, request.prompt
        written = Written(opening.between(prompt.text, SAMPLE), SAMPLE)
        ids = await engine.tokenize(written.whole, request) or ()
        if (call := engine.resume(request, _TRIAL._replace(written=written._replace(ids=ids)))) is None:
            return None
        expected = len(prompt.ids or await engine.tokenize(prompt.text, request, start=True) or ()) + len(ids)
        try:
            heard = await _hear(engine, request, call)
        except RefusedError as refusal:
            if refusal.status not in (400, 422):
                raise
            # Is the request itself at fault?
            await _hear(engine, request, engine.shortened(request, _TRIAL._replace(limit=1)))
            return None
        said = (heard.thought + heard.content).lstrip()
        if (
            not said
            or said.startswith((opening.format.opener, SAMPLE))
            or abs((heard.prompt_tokens or 0) - expected) > 1
        ):
            return None
        return "field" if heard.thought else "inline"

    async def _try_prefill(self, request: EngineRequest, opening: Opening) -> Filing | None:
        """Whether the template keeps an ended thought in a last message, and the parser then looks for the answer."""
        ending, request.prefills = opening.format.ending, True
        written = Written(opening.between(request.prompt.text, SAMPLE), SAMPLE + ending, ending, answering=True)
        try:
            call = self.engine.prefilled(request, _TRIAL._replace(written=written))
            works = (
                call
                and await self.engine.keeps(request, call)
                and not (await _hear(self.engine, request, call)).thought
            )
        except RefusedError as refusal:
            if refusal.status not in (400, 422):
                raise
            return None
        return "prefill" if works else None
