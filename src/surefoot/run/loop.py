"""The one loop that drives a Controller over an engine. A request is made of legs, and each cut starts a new one."""

import math
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import replace

from surefoot.control.controller import BaseController
from surefoot.control.events import (
    FAILED,
    Conclusion,
    Decision,
    Event,
    Failure,
    Outcome,
    Probe,
    Probed,
    Question,
    Steer,
    Text,
)
from surefoot.control.request import Messages
from surefoot.engines.base import Engine, Piece, Sampling
from surefoot.errors import EngineError, TooLongError, is_rejection
from surefoot.run.reply import Reply, does_not_think
from surefoot.run.tasks import aside
from surefoot.text.thinking import Part

_CHARACTERS_A_TOKEN = 3.5  # for engines that can't count
_ROOM_AFTER_A_CUT = 16  # tokens of window that must be left, or the resume isn't worth making

Listener = Callable[[Event], None]


class Run:
    """One request. `reply` holds all that has happened so far, even if `finish` is cancelled or fails.

    `controller` is called with the rendered prompt. `prefix` is recorded output that is fed before anything is
    generated, so a run can fork from another: at its first cut, or where the prefix ends.
    """

    def __init__(
        self,
        engine: Engine,
        messages: Messages,
        controller: Callable[[str], BaseController],
        sampling: Sampling,
        *,
        prefix: Sequence[Piece] = (),
        listener: Listener | None = None,
    ) -> None:
        self._engine, self._messages, self._sampling = engine, messages, sampling
        self._make_controller, self._prefix, self._listener = controller, prefix, listener
        self.reply = Reply(engine.model)
        self.uncut: list[Piece] = []
        """What the model wrote up to the first cut, and a little beyond: the prefix for an unsteered fork."""
        self._ledger = self.reply.tokens
        self._released: list[Text] = []
        self._pieces = self.uncut  # since the last cut
        self._pieces_start = 0
        self._question: Question | Probe | None = None

    async def finish(self) -> Reply:
        async with self._engine.slot() as slot:
            self._slot = slot
            self._prompt = await self._engine.render(self._messages)
            self._ledger.prompt = await self._count(self._prompt)
            self._controller = self._make_controller(self._prompt)
            try:
                cut = await self._leg(self._recorded())
                while self.reply.finish == "interrupted":
                    cut = await self._leg(self._generated(resumed=cut))
                await self._settle(self._controller.close(), may_cut=False)
            finally:
                # If the run was cut short there is no waiting any more, and what is held must still come out.
                waiting = self._record(self._controller.close()) or self._question
                while isinstance(waiting, Question | Probe):
                    waiting = self._record(self._controller.reply(None))
                self.reply.text = self._joined()
                self.reply.thinking = self._joined("thinking").strip()
                self.reply.answer = self._joined("answer").strip()
        reply = self.reply
        if not reply.thinking and (reply.answer or reply.finish == "stop"):
            reply.warnings.append(does_not_think(reply.model))
        elif not reply.answer and reply.finish == "stop":
            reply.warnings.append("The model stopped without giving an answer.")
        return reply

    def _joined(self, part: Part | None = None) -> str:
        return "".join(event.text for event in self._released if part in (None, event.part))

    async def _count(self, text: str) -> int:
        count = await self._engine.count(text)
        self._ledger.estimated |= count is None
        return math.ceil(len(text) / _CHARACTERS_A_TOKEN) if count is None else count

    async def _recorded(self) -> AsyncGenerator[Piece, None]:
        for piece in self._prefix:
            yield piece

    def _written(self) -> str:
        return self._joined()[: self._pieces_start] + "".join(piece.text for piece in self._pieces)

    def _allowance(self) -> int:
        return self._sampling.max_tokens - self._ledger.total + self._ledger.probe

    async def _generated(self, resumed: bool) -> AsyncGenerator[Piece, None]:
        engine, ledger = self._engine, self._ledger
        written = self._written()
        used = ledger.prompt + ledger.kept + ledger.injected
        if written:
            used = await engine.count(self._prompt + written) or used
        limit = self._allowance()
        room = limit if engine.window is None else engine.window - used - 1
        if room < 1 and not written:
            size = f"about {used}" if ledger.estimated else used
            raise TooLongError(f"The prompt has {size} tokens, and the engine's window holds only {engine.window}.")
        last = Piece("", 0, "length")
        if min(limit, room) > 0:
            sampling = replace(self._sampling, max_tokens=min(limit, room))
            reread_before, last = ledger.reread, Piece("", 0)
            async with aclosing(engine.complete(self._prompt + written, sampling, self._slot)) as pieces:
                async for last in pieces:
                    if resumed:
                        ledger.reread = _reread(reread_before, last)
                    yield last
        else:
            yield last
        if last.finish is None:
            raise EngineError(f"The {engine.kind} engine broke off its reply before the end.")
        if last.finish == "length" and room < limit:
            self.reply.warnings.append(f"The engine's window of {engine.window} tokens is full. {engine.window_advice}")
        if last.prompt_tokens is not None and last.prompt_tokens < min(used / 2, used - 64):
            self.reply.warnings.append(
                f"The engine read {last.prompt_tokens} tokens of a prompt of about {used}, so it may have dropped the "
                f"start. {engine.window_advice}"
            )
        elif ledger.estimated and last.prompt_tokens and not written:
            ledger.prompt, ledger.estimated = last.prompt_tokens, False

    async def _leg(self, source: AsyncGenerator[Piece, None]) -> bool:
        """Feed pieces until they end, or the stream is given up for a cut or a probe. Returns whether it was."""
        finish = None
        async with aclosing(source):
            async for piece in source:
                self._pieces.append(piece)
                self._ledger.kept += piece.tokens
                finish = piece.finish
                if await self._settle(self._controller.feed(piece.text), finish is None, source):
                    return True
        if finish:
            self.reply.finish = finish
        return False

    async def _settle(
        self, events: list[Event], may_cut: bool, stream: AsyncGenerator[Piece, None] | None = None
    ) -> bool:
        """Respond to the Controller until it has nothing more to ask. Returns whether a new leg must start."""
        paused = False
        while waiting := self._record(events):
            if isinstance(waiting, Steer):
                if may_cut and await self._apply(waiting):
                    return True
                events = self._controller.decline()
                continue
            self._question, result = waiting, None
            if isinstance(waiting, Question):
                result = await aside(waiting.ask)
            elif may_cut and stream:
                await stream.aclose()  # or the engine would write on, unseen and uncounted
                paused, result = True, await self._probe_or_fail(waiting)
            self._question = None
            events = self._controller.reply(result)
        return paused

    async def _probe_or_fail(self, probe: Probe) -> Probed | None:
        try:
            return await self._probe(probe)
        except EngineError as error:
            if not (probe.optional and is_rejection(error)):
                raise
            self.reply.warnings.append(f"A probe was refused, so the reply went on without any: {error}")
            return FAILED

    async def _probe(self, probe: Probe) -> Probed | None:
        ledger = self._ledger
        asked = await self._count(probe.text)
        used = ledger.prompt + ledger.kept + ledger.injected + asked + probe.max_tokens
        if not room_to_resume(used, self._engine.window, ledger.estimated):
            return None
        sampling = replace(
            self._sampling, max_tokens=probe.max_tokens, temperature=probe.temperature, logprobs=probe.logprobs
        )
        prompt = self._prompt + self._written()[: probe.keep] + probe.text
        ledger.probe += asked
        text, logprobs, last = "", list[float](), Piece("", 0)
        async with aclosing(self._engine.complete(prompt, sampling, self._slot)) as pieces:
            async for last in pieces:
                ledger.probe += last.tokens
                text += last.text
                logprobs += last.logprobs
                if probe.enough and probe.enough(text):
                    break
            else:
                if last.finish is None:
                    raise EngineError(f"The {self._engine.kind} engine broke off a probe before its end.")
        ledger.reread = _reread(ledger.reread, last)
        return Probed(text, tuple(logprobs))

    async def _apply(self, steer: Steer) -> bool:
        """Accept the proposal, unless the token limit or the window leaves no room to go on after it."""
        ledger, window = self._ledger, self._engine.window
        injected = await self._count(steer.text)
        if injected >= self._allowance():
            return False
        used = ledger.prompt + ledger.kept + ledger.injected + injected
        if not room_to_resume(used, window, ledger.estimated):
            return False
        start = self._pieces_start
        for piece in self._pieces:
            if start >= steer.keep:
                ledger.kept -= piece.tokens
                ledger.discarded += piece.tokens
            start += len(piece.text)
        ledger.injected += injected
        self._pieces, self._pieces_start = [], steer.keep + len(steer.text)
        self._record(self._controller.accept())
        if isinstance(steer, Conclusion):
            self.reply.finish = "stop"
        return True

    def _record(self, events: Sequence[Event | Probe]) -> Steer | Question | Probe | None:
        """Returns the event that the Controller is waiting on, if there is one."""
        for event in events:
            match event:
                case Steer() | Question() | Probe():
                    return event
                case Text():
                    self._released.append(event)
                case Decision():
                    self.reply.decisions.append(event)
                case Outcome():
                    self.reply.outcomes.append(event)
                case Failure():
                    self.reply.warnings.append(f"Steering failed, so the rest ran unsteered: {event.message}")
            if self._listener:
                self._listener(event)
        return None


def room_to_resume(used: int, window: int | None, estimated: bool) -> bool:
    return window is None or used * (1.1 if estimated else 1) + _ROOM_AFTER_A_CUT <= window


def _reread(before: int | None, piece: Piece) -> int | None:
    if before is None or piece.prompt_tokens is None or piece.cached_tokens is None:
        return None
    return before + piece.prompt_tokens - piece.cached_tokens
