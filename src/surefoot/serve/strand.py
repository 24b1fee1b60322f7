"""One choice of a request, from its first leg to its last: cuts, resumes, and moving off a replica that fails."""

import asyncio
from time import monotonic

from surefoot.control.controller import BaseController
from surefoot.control.events import Probe, Probed, Question, Steer
from surefoot.run.loop import room_to_resume
from surefoot.run.tasks import aside
from surefoot.serve import chunks
from surefoot.serve.ask import Body
from surefoot.serve.dialects.base import Order, Written
from surefoot.serve.faults import Broken, Refused, Unreachable, Unsteerable
from surefoot.serve.footing import Footing, Job
from surefoot.serve.incoming import Incoming
from surefoot.serve.tally import Tally, guess
from surefoot.serve.transcript import Transcript, Waiting
from surefoot.serve.trial import Trial
from surefoot.serve.wires import Ending
from surefoot.text.thinking import Format

PAUSES = (0.1, 0.5, 2.0)
"""Seconds before each further try at a reply that has begun, once every replica has failed it."""
MOST_CUTS = 32
PLAN_SECONDS = 5.0
"""The longest that a running stream is held up for the calls that come before a cut."""
_LEAVE_SECONDS = 0.02  # for an engine to see that a leg has left its slot


class _Declined(Exception):
    """No cut is made, and the leg goes on. docs/proxy.md lists the reasons."""


class Strand:
    def __init__(self, job: Job, index: int, footing: Footing) -> None:
        self._job, self.footing = job, footing
        self.request = job.ask.request.as_rendered(footing.prompt.text)
        self.tally = Tally()
        self.transcript = Transcript(
            *(job.wire, index, self._controller, footing.prompt.text, footing.style, job.ask.stops),
            trims=footing.dialect.trims or job.ask.constrained,
            inline=job.ask.route == "completion" or not (footing.probes.parses or job.ask.constrained),
        )
        self.cuts: list[Steer] = []
        self.waits: list[float] = []
        """Seconds from each resume to its first token."""
        self.warning: str | None = None
        self.ending: Ending | None = None
        self._open: list[Incoming] = []
        self._pauses = iter(PAUSES)
        self._refusal: Refused | None = None
        self._started = self._first_token = monotonic()

    def _controller(self, opened: Format | None) -> BaseController:
        job = self._job
        parts, probes = job.steering.parts(self.request), not (job.ask.structured or job.control)
        return BaseController(*parts, opened=opened, shadow=job.control, defer=True, probes=probes)

    async def run(self) -> None:
        fault: Broken | None = None
        try:
            while self.ending is None:
                try:
                    incoming = await (self._recover(fault) if fault else self._send(self.footing.dialect.first()))
                    while incoming:
                        incoming = await self._follow(incoming)
                except Broken as error:
                    fault = error
                    self._drop(*self._open)
                    await self._give_way(fault)
        finally:
            self._drop(*self._open)

    async def _send(self, order: Order) -> Incoming:
        incoming = Incoming(self.footing.dialect.leg(), order, self._job, self.transcript, self._hear)
        incoming.leg.can_move = self._can_move
        self._open.append(incoming)
        self.footing.replica.payoff.sent(incoming)
        try:
            await self.footing.dialect.send(incoming.leg, order)
        except Broken:
            self._drop(incoming)
            raise
        return incoming

    def _drop(self, *legs: Incoming) -> None:
        for incoming in legs:
            self._open.remove(incoming)
            self.footing.replica.payoff.dropped(incoming)
            incoming.leg.close()

    async def _follow(self, incoming: Incoming) -> Incoming | None:
        """Read a leg until the choice ends, or until the next leg is open."""
        if incoming.order.first:
            self._job.client.head(200, incoming.leg.response.headers)
        while waiting := await incoming.follow():
            if following := await self._settle(incoming, waiting):
                return following
            if incoming not in self._open:  # it made way for a probe
                return await self._go_on(Broken("could not resume after a probe"))
        self._drop(incoming)
        self.footing.probes.parses |= self.transcript.filing == "field"
        await self._end(incoming.finish or "stop", incoming.last, incoming.order)
        return None

    def _hear(self, incoming: Incoming) -> None:
        wait = self.footing.replica.payoff.heard(incoming, resumed=not incoming.order.first)
        if incoming.order.first:
            self._first_token = monotonic()
        else:
            self.waits.append(wait)

    async def _settle(self, incoming: Incoming, waiting: Waiting | None) -> Incoming | None:
        """Respond to the Controller until it has nothing more to ask, or a cut has been made."""
        while waiting:
            if isinstance(waiting, Question):
                incoming.late = incoming.late or self.transcript.closes(incoming.ahead())
                waiting = self.transcript.reply(None if incoming.late else await aside(waiting.ask))
                continue
            if isinstance(waiting, Probe):
                waiting = self.transcript.reply(await self._probe(incoming, waiting))
                continue
            try:
                return await self._cut(incoming, waiting)
            except _Declined as why:
                waiting = self.transcript.decline(waiting, str(why))
        return None

    async def _probe(self, old: Incoming, probe: Probe) -> Probed | None:
        """The old leg runs on meanwhile, unless the probe needs its place. None if it is not sent."""
        footing = self.footing
        pays = footing.replica.payoff.pays("suppress", monotonic() - self._first_token, queues=True)
        if not (pays and footing.probes.allows_trials):
            return None
        try:
            self._check_in_time(old)
            async with asyncio.timeout(PLAN_SECONDS):
                order, asked = await self._plan_probe(probe)
            self._check_in_time(old)
        except (_Declined, Broken, TimeoutError):
            return None
        if not footing.dialect.shares_cache:
            self._leave(old)
            await asyncio.sleep(_LEAVE_SECONDS)
        trial = Trial(footing.dialect, probe)
        probed = await trial.run(order)
        footing.probe_tokens += asked + trial.tokens
        if trial.unable:
            footing.probes.stop_trials()
            self.warning = "The engine refused a probe or gave no log-probabilities, so probes rest for a while."
        return probed

    async def _plan_probe(self, probe: Probe) -> tuple[Order, int]:
        """Its request, and the tokens of its words."""
        footing, dialect = self.footing, self.footing.dialect
        await dialect.locate()
        written, tokens = await self.tally.measure(dialect, self.transcript.branch(probe), self.transcript.pieces)
        await self._check_room(written, tokens + probe.max_tokens)  # or there would be none for an ending either
        order = dialect.resume(footing.prompt, written, probe.max_tokens)
        if order is None:
            raise _Declined("cannot_resume")
        return order, await footing.probes.count(dialect, probe.text) or guess(probe.text)

    def _leave(self, old: Incoming) -> None:
        if old in self._open:
            self.tally.ledger.discarded += sum(bool(delta.thought or delta.content) for delta in old.ahead())
            self._drop(old)

    async def _cut(self, old: Incoming, steer: Steer) -> Incoming:
        """The old leg runs on until the new one is accepted, wherever the engine has room for both."""
        transcript, ledger = self.transcript, self.tally.ledger
        self._check_in_time(old)
        try:
            async with asyncio.timeout(PLAN_SECONDS):
                order, written, tokens, injected = await self._plan(steer)
        except TimeoutError as error:
            raise _Declined("busy") from error
        except Broken as fault:
            raise _Declined("cannot_resume") from fault
        self._check_in_time(old)

        def accept() -> None:
            self._leave(old)
            ledger.discarded += transcript.holds(steer)
            transcript.accept(steer)
            ledger.injected += injected
            self.cuts.append(steer)
            self.tally.resume(transcript, written, tokens)
            transcript.resume(order.raw)

        timer = asyncio.get_running_loop().call_later(order.overlap, self._leave, old)
        try:
            if not order.overlap:
                await asyncio.sleep(_LEAVE_SECONDS)
            new = await self._send(order)
        except Broken as fault:
            if old in self._open:
                raise _Declined("cannot_resume") from fault
            accept()
            raise
        finally:
            timer.cancel()
        accept()
        return new

    def _check_in_time(self, incoming: Incoming) -> None:
        if self.transcript.closes(incoming.ahead()):  # what a cut would save has been generated already
            raise _Declined("late")

    async def _plan(self, steer: Steer) -> tuple[Order, Written, int, int]:
        """The resume, what it goes on from, the tokens of that, and how many of them are injected."""
        footing, transcript, dialect = self.footing, self.transcript, self.footing.dialect
        if len(self.cuts) >= MOST_CUTS:
            raise _Declined("cap")
        if footing.filing not in (None, transcript.filing) and self._job.ask.structured:
            raise _Declined(self._job.ask.structured)
        await dialect.locate()
        written = transcript.written(steer)
        draft = self._resume(written, 0)  # these two are asked first, so that a busy engine gets no tokenizing to do
        if draft is None:
            raise _Declined(self._job.ask.structured or "cannot_resume")
        if not footing.replica.payoff.pays(steer.decision.action, monotonic() - self._first_token, draft.queues):
            raise _Declined("busy")
        injected = await footing.probes.count(dialect, steer.text) or guess(steer.text)
        pieces = transcript.pieces - transcript.holds(steer) + injected
        written, tokens = await self.tally.measure(dialect, written, pieces)
        await self._check_room(written, tokens)
        order = self._resume(written, tokens)
        assert order
        return order, written, tokens, injected

    async def _check_room(self, written: Written, tokens: int) -> None:
        dialect = self.footing.dialect
        if dialect.limit is not None and tokens >= dialect.limit:
            raise _Declined("limit")
        window = await dialect.window()
        used = await self.tally.prompt(dialect, self.footing.prompt) + tokens
        if not room_to_resume(used, window, estimated=not written.ids):
            raise _Declined("window")

    def _resume(self, written: Written, tokens: int) -> Order | None:
        dialect = self.footing.dialect
        return dialect.resume(self.footing.prompt, written, None if dialect.limit is None else dialect.limit - tokens)

    def _resumable(self) -> bool:
        """No engine's parser or grammar can be started in the middle of an answer."""
        return not (self.transcript.begun and self._job.ask.structured and not self.transcript.in_thought)

    def _can_move(self) -> bool:
        return self._resumable() and bool(self.footing.alternatives)

    async def _give_way(self, fault: Broken) -> None:
        """Choose where to try again, or raise the fault."""
        footing, transcript = self.footing, self.transcript
        if isinstance(fault, Refused):
            self._refusal = fault
        elif isinstance(fault, Unreachable) and not transcript.begun:
            fault = self._refusal or fault  # which tells the client more
        lasting = fault.lasting
        if not self._resumable():
            raise fault
        if not footing.alternatives or (lasting and not transcript.begun):
            # A client that has had no text can try again for itself, and a replica that stalls gets no second wait.
            if not transcript.begun or lasting or fault.status == 504 or (pause := next(self._pauses, None)) is None:
                raise fault
            await asyncio.sleep(pause)
        footing.move()

    async def _recover(self, fault: Broken) -> Incoming | None:
        """Go on after a fault from all that was read. None if that has reached the limit."""
        transcript, dialect = self.transcript, self.footing.dialect
        try:
            await self.footing.establish()
        except Unsteerable:
            raise fault from None
        if not transcript.begun:
            return await self._send(dialect.first())
        return await self._go_on(fault)

    async def _go_on(self, fault: Broken) -> Incoming | None:
        """Resume with nothing injected, or raise `fault` if there is no way to."""
        transcript, dialect = self.transcript, self.footing.dialect
        written, tokens = await self.tally.measure(dialect, transcript.written(), transcript.pieces)
        at_limit = dialect.limit is not None and tokens >= dialect.limit
        order = None if at_limit else self._resume(written, tokens)
        if not at_limit and order is None:
            raise fault
        self.tally.resume(transcript, written, tokens)
        transcript.resume(raw=bool(order and order.raw))
        if order is None:
            await self._end("length", {}, None)
            return None
        return await self._send(order)

    async def _end(self, finish: str, last: Body, order: Order | None) -> None:
        transcript, tally, prompt = self.transcript, self.tally, self.footing.prompt
        counts, whole = chunks.counts(last), bool(order and order.first)
        transcript.close()
        tokens = await tally.close(self.footing.dialect, prompt, transcript, counts)
        if not whole and tally.ledger.estimated and counts.prompt:
            sent = guess(prompt.text) + tally.before
            if counts.prompt < min(sent / 3, sent - 64):
                self.warning = f"The engine read {counts.prompt} tokens of about {sent}: it may have dropped the start."
        self.ending = Ending(
            finish="stop" if transcript.stop else finish,
            prompt=tally.ledger.prompt,
            generated=tokens,
            thinking=tally.thinking if transcript.filing == "field" else None,
            stop=transcript.stop,
            last=last
            if order and not order.raw
            else {name: last[name] for name in last if name == "system_fingerprint"},
            whole=whole and bool(counts.generated),
            waited=self._first_token - self._started,
            took=monotonic() - self._started,
        )
