"""One reply as a state machine: its legs, cuts, probes and recovery. It does no I/O, and has no clock.

Deltas and failures go in. Orders come out for a driver, and thought, answer and tool-call events for a sink.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from surefoot.control.events import Conclusion, Question, Steer, TrialAnswer
from surefoot.control.ledger import Ledger, Meter, guess, lean_size, missed
from surefoot.control.legs import Delta, Leg, Prompt, Written
from surefoot.control.orders import (
    Branch,
    Cancel,
    Compute,
    Declined,
    Orders,
    Peek,
    Plan,
    Purpose,
    Read,
    Retry,
    Route,
    Start,
    Tokenize,
)
from surefoot.control.probes import FAILED, Probe, ProbeReader
from surefoot.control.transcript import Transcript, Waiting
from surefoot.errors import EngineError, RefusedError, UnreachableError, broken

_ROOM_AFTER_A_CUT = 16  # tokens of window that must be left, or the resume isn't worth making


@dataclass(frozen=True, kw_only=True)
class Terms:
    """All in which one driver's replies differ from another's."""

    limit: int | None
    """Tokens for all legs together, injected ones included."""
    structured: str | None = None
    """Either "tools" or "schema", if the engine has to parse or constrain the answer, from its start."""
    live: bool = False
    """Whether a client waits. Then the leg runs on while a cut is prepared, and what it sends can make that late.

    Otherwise it stops at once, so that no token goes uncounted and no decision depends on timing.
    """
    strict: bool = False
    """Whether a fault that would cost a cut fails the reply. An evaluation would take the lost cut for the method's."""
    most_cuts: float = math.inf
    pauses: tuple[float, ...] = ()
    """Seconds before each further try at a reply that has begun, once every replica has failed it."""
    can_move: Callable[[], bool] = bool
    """Whether another replica is well, and has not failed this reply."""
    forked: bool = False
    """Whether the first leg is recorded, and may stop short."""


def room_to_resume(used: int, window: int | None, estimated: bool) -> bool:
    return window is None or used * (1.1 if estimated else 1) + _ROOM_AFTER_A_CUT <= window


class Generation:
    def __init__(self, prompt: Prompt, transcript: Transcript, terms: Terms) -> None:
        self._prompt, self.transcript, self.terms = prompt, transcript, terms
        self.ledger, self._meter = Ledger(len(prompt.ids or ())), Meter()
        self.finish: str | None = None
        self.cuts: list[Steer] = []
        self.before_cuts = 0
        """Tokens of the output that were kept at the first cut."""
        self.probes = 0
        self.thinking = 0
        """Tokens of the output before its answer."""
        self.resumed: list[Delta] = []
        """What the engine told of each resumed leg's prompt."""
        self.closing: list[Delta] = []
        """The last leg's deltas with its finish and its figures."""
        self.route: Route | None = None
        """Of the current leg, unless that is the first."""
        self.warnings: list[str] = []
        self.truncated: str | None = None
        """Set if the engine seems to have dropped the start of a prompt."""
        self.probes_unusable = False
        """Whether the engine refused a probe, or gave no log-probabilities."""
        self._running = self._late = False
        self._waiting: Waiting | None = None
        self._ending: str | None = None  # the finish that the running leg has sent
        self._pauses = iter(terms.pauses)
        self._refusal: RefusedError | None = None

    @property
    def tokens(self) -> int:
        """Of the output so far, injected ones included."""
        return self._meter.before + self._meter.made

    @property
    def resumable(self) -> bool:
        return not (self.terms.structured and self.transcript.begun and not self.transcript.in_field)

    def take(self, deltas: deque[Delta]) -> bool:
        """Take deltas of the running leg. Returns whether that left nothing to decide."""
        transcript, meter = self.transcript, self._meter
        while deltas and not self._waiting and transcript.stop is None:
            delta, start = deltas.popleft(), transcript.length
            meter.made += delta.tokens
            if delta.tokens or delta.counted:
                meter.counted = delta.counted
            if delta.prompt_tokens:
                meter.figures = delta
            if delta.finish is not None:
                self.closing.append(delta)
                self._ending = self._ending or delta.finish
            self._waiting = transcript.take(delta)
            if not transcript.answered:
                self.thinking = meter.before + meter.made
            if transcript.released < transcript.length:
                meter.unreleased = [each for each in meter.unreleased if each[0] >= transcript.released]
                meter.unreleased.append((start, delta.tokens))
        return not self._waiting and transcript.stop is None

    def cancelled(self, unread: list[Delta]) -> None:
        """The driver has closed the running leg."""
        self._running = False
        if self.terms.live and self.transcript.stop is None:
            self.ledger.discarded += sum(delta.tokens for delta in unread)

    def close(self) -> None:
        """However it ended, let out what is held and count what there is."""
        self.transcript.close()
        self.ledger.kept = max(0, self.tokens - self.ledger.injected)

    def orders(self) -> Orders[None]:
        fault, pause = None, 0.0
        while self.finish is None:
            try:
                if fault and not (yield Retry(pause)):
                    raise fault
                if not self.transcript.begun:
                    self._meter.restart(0)
                    yield from self._start(Leg(limit=self.terms.limit, first=True))
                while self.finish is None:
                    yield from (self._follow() if self._running else self._go_on(fault))
            except EngineError as error:
                yield Cancel()
                fault, pause = error, self._pause_after(error)

    def _start(self, leg: Leg) -> Orders[None]:
        yield Start(leg)
        self._running, self._late, self._ending, self.closing = True, False, None, []

    def _follow(self) -> Orders[None]:
        """Read the running leg until something has to be decided, or it is over."""
        try:
            over = yield Read()
        except EngineError:
            if not self._ending:
                raise
            over = True
        if self._waiting:
            yield from self._settle()
        elif (over and self._ending) or self.transcript.stop is not None:
            yield from self._end(self._ending or "stop")
        elif over and self.terms.forked and not self.route:
            yield Cancel()
        elif over:
            raise broken("broke off its reply before the end")

    def _settle(self) -> Orders[None]:
        """Respond to the Controller until it has nothing more to ask, or a cut has been made."""
        transcript = self.transcript
        while waiting := self._waiting:
            self._waiting = None
            if isinstance(waiting, Question):  # slow work on a thought that is over would only hold up its client
                useless = self.terms.live and (yield from self._is_late())
                self._waiting = transcript.reply(None if useless else (yield Compute(waiting.ask)))
            elif isinstance(waiting, Probe):
                self._waiting = transcript.reply((yield from self._probe(waiting)))
            else:
                try:
                    yield from self._cut(waiting)
                except Declined as why:
                    self._waiting = transcript.decline(waiting, str(why))

    def _is_late(self) -> Orders[bool]:
        """Whether what a cut would save has been generated already."""
        if self.terms.live and self._running and not self._late:
            self._late = self.transcript.closes((yield Peek()))
        return self._late or bool(self._ending)

    def _plan(
        self, written: Written, purpose: Purpose, words: str, keep: int
    ) -> Orders[tuple[Route, Written, int, int]]:
        """How a leg would go on from `written`, that with its ids, its tokens, and how many of those are `words`."""
        if (yield from self._is_late()):
            raise Declined("late")
        try:
            route: Route = yield Plan(written, purpose)  # first, so that a busy engine gets no tokenizing to do
            injected = len((yield Tokenize(words, "injected")) or ()) or guess(words)
            written = yield from self._with_ids(written)
            if self._prompt.ids is None:
                self._prompt.ids = yield Tokenize(self._prompt.text, "prompt")
        except EngineError as fault:
            if self.terms.strict:
                raise
            raise Declined("busy" if fault.status == 504 else "cannot_resume") from fault
        if (yield from self._is_late()):
            raise Declined("late")
        return route, written, self._meter.size(written, injected - self._meter.beyond(keep)), injected

    def _with_ids(self, written: Written) -> Orders[Written]:
        return written._replace(ids=(yield Tokenize(written.whole)) or ())

    def _check_room(self, route: Route, tokens: int, limited: bool = True) -> None:
        ids, limit = self._prompt.ids, self.terms.limit
        if limited and limit is not None and tokens >= limit:
            raise Declined("limit")
        if not room_to_resume(tokens + (len(ids) if ids else guess(self._prompt.text)), route.window, not ids):
            raise Declined("window")

    def _probe(self, probe: Probe) -> Orders[TrialAnswer | None]:
        """None if it is not sent."""
        try:
            route, written, tokens, asked = yield from self._plan(
                self.transcript.branch(probe), "probe", probe.text, probe.at or 0
            )
            self._check_room(route, tokens + probe.max_tokens, probe.optional)  # or there is none for an ending either
        except Declined:
            return None
        if not (self.terms.live and route.beside):
            yield Cancel(for_next=True)
        reader, ledger = ProbeReader(probe), self.ledger
        self.probes += 1
        try:
            leg = Leg(written, probe.max_tokens, temperature=probe.temperature, logprobs=probe.logprobs)
            yield Branch(leg, reader.take)
            trial = reader.trial()
        except EngineError as fault:
            if self.terms.strict and not probe.optional:
                raise
            self.probes_unusable |= fault.status in (400, 422)
            self.warnings.append(f"A probe was refused or failed, so the reply went on: the engine {fault.what}.")
            return FAILED
        finally:
            ledger.probe += asked + reader.tokens
            ledger.estimated |= not written.ids
        ledger.reread = None if ledger.reread is None else ledger.reread + (missed(reader.last) or 0)
        if probe.logprobs and trial.text and trial.confidence is None:
            self.probes_unusable = True
            self.warnings.append("The engine gave no log-probabilities, so there is no telling how sure the model is.")
            return FAILED if probe.only_for_confidence else trial
        return trial

    def _cut(self, steer: Steer) -> Orders[None]:
        terms, transcript, concludes = self.terms, self.transcript, isinstance(steer, Conclusion)
        if len(self.cuts) >= terms.most_cuts:
            raise Declined("cap")
        if concludes and terms.structured:
            raise Declined(terms.structured)
        purpose: Purpose = "end" if steer.decision.action == "end" else "suppress"
        route, written, tokens, injected = yield from self._plan(
            transcript.written(steer), purpose, steer.text, steer.keep
        )
        self._check_room(route, max(tokens, len(written.ids)))

        def accept() -> None:
            self.ledger.discarded += self._meter.beyond(steer.keep)
            self.ledger.injected += injected
            self._meter.unreleased = []
            self.before_cuts = self.before_cuts if self.cuts else tokens - injected
            self.cuts.append(steer)
            self._next_leg(route, written, tokens)
            transcript.accept(steer)
            transcript.resume(route.raw)

        if concludes or not terms.live:
            yield Cancel(for_next=not concludes)
            accept()
            if concludes:
                self.route = None
                yield from self._end("stop")
            else:
                yield from self._start(Leg(written, self._left(written, tokens)))
            return
        try:
            yield from self._start(Leg(written, self._left(written, tokens)))
        except EngineError as fault:
            if self._running:  # the old leg was kept, so nothing is lost
                raise Declined("cannot_resume") from fault
            accept()
            raise
        accept()

    def _left(self, written: Written, tokens: int) -> int | None:
        return None if self.terms.limit is None else self.terms.limit - max(tokens, len(written.ids))

    def _next_leg(self, route: Route, written: Written, tokens: int) -> None:
        self._close_leg()
        self.ledger.estimated |= not written.ids
        self.route, self.thinking = route, self.thinking if self.transcript.answered else tokens
        self._meter.restart(tokens)

    def _close_leg(self) -> None:
        """Take note of what the engine told of the leg's prompt."""
        meter, ledger, read = self._meter, self.ledger, self._meter.figures.prompt_tokens
        if self.route and meter.made and not self.terms.forked:
            self.resumed.append(meter.figures)
            more = missed(meter.figures)
            ledger.reread = None if more is None or ledger.reread is None else ledger.reread + more
        if not read:
            return
        sent, words = meter.before + lean_size(self._prompt), len(self._prompt.text.split())  # no token spans two
        if read < max(min(sent / 2, sent - 64), 0.9 * words - 16):
            self.truncated = (
                f"The engine read {read} tokens of a prompt of about {sent}: it may have dropped the start."
            )
        elif not (meter.before and self._prompt.ids):
            ledger.prompt = max(1, read - meter.before)

    def _go_on(self, fault: EngineError | None) -> Orders[None]:
        """Resume from all that was read, with nothing injected."""
        written = self.transcript.written()
        written = written._replace(ids=(yield Tokenize(written.whole, "resume")) or ())
        tokens = self._meter.size(written)
        try:
            route: Route = yield Plan(written, "go_on")
        except Declined:
            raise fault or broken("could not resume after a probe") from None
        self._next_leg(route, written, tokens)
        self.transcript.resume(route.raw)
        if (left := self._left(written, tokens)) is not None and left < 1:
            self.closing = []
            yield from self._end("length")
        else:
            yield from self._start(Leg(written, left))

    def _pause_after(self, fault: EngineError) -> float:
        """Seconds to wait before another try. Raises if there is to be none."""
        begun = self.transcript.begun
        if isinstance(fault, RefusedError):
            self._refusal = fault
        elif isinstance(fault, UnreachableError) and not begun:
            fault = self._refusal or fault  # which tells the client more
        if self.resumable and self.terms.can_move() and (begun or not fault.blames_request):
            return 0.0
        # A client that has had no text can try again for itself, and a replica that stalls gets no second wait.
        hopeless = not (self.resumable and begun) or fault.blames_request or fault.status == 504
        if hopeless or (pause := next(self._pauses, None)) is None:
            raise fault
        return pause

    def _end(self, finish: str) -> Orders[None]:
        transcript, meter, ledger, prompt = self.transcript, self._meter, self.ledger, self._prompt
        self._ending = finish
        yield Cancel()
        self._waiting = transcript.release()
        yield from self._settle()
        transcript.close()
        self._close_leg()
        written = transcript.written()
        try:
            written = written if meter.counted else (yield from self._with_ids(written))
            if not ledger.prompt and prompt.ids is None:
                prompt.ids = yield Tokenize(prompt.text, "prompt")
        except EngineError:  # the reply is whole, and worth more than an exact count
            pass
        ledger.estimated |= not (meter.counted or written.ids) or not (ledger.prompt or prompt.ids)
        ledger.prompt = ledger.prompt or len(prompt.ids or ()) or guess(prompt.text)
        meter.restart(meter.size(written))
        self.thinking = min(self.thinking, self.tokens) * transcript.thought
        self.close()
        self.finish = "stop" if transcript.stop is not None else finish
