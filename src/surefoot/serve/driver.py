"""The driver of one choice in the proxy. To the shared one it adds a client, replicas to move between, and a clock."""

import asyncio
from collections import deque
from dataclasses import dataclass, replace
from time import monotonic
from typing import Any

import msgspec

from surefoot.control.controller import BaseController
from surefoot.control.generation import Generation, Terms
from surefoot.control.ledger import missed
from surefoot.control.legs import Delta
from surefoot.control.orders import Declined, Order, Plan, Retry
from surefoot.control.request import Request
from surefoot.control.transcript import Parser, Transcript
from surefoot.engines.base import Body, Call, EngineRequest
from surefoot.engines.server import ServerEngine
from surefoot.engines.stream import COMMENT, Stream, thought_fields
from surefoot.errors import EngineError
from surefoot.presets import Steering
from surefoot.run.capabilities import StillOnTrial, Unsteerable
from surefoot.run.driver import Driver
from surefoot.serve.admission.messages import Precedence
from surefoot.serve.admission.seats import Seat
from surefoot.serve.apis.base import Api, ClientRequest, Ending
from surefoot.serve.auditing.answers import Gathered
from surefoot.serve.client import Client
from surefoot.serve.replicas.cut_cost import FREE_TOKENS, Resume, Size
from surefoot.serve.replicas.replica import Place, Replica
from surefoot.text.formats import Format

PAUSES = (0.1, 0.5, 2.0)
MOST_CUTS = 32
_BRIEFLY = 0.005  # for a probe to be in the queue before its leg leaves


@dataclass
class Shared:
    """What the choices of one request have in common."""

    request: ClientRequest
    steering: Steering
    client: Client
    api: Api
    control: bool


class ProxyDriver(Driver):
    """Its seat's places are all of one kind of engine."""

    engine: ServerEngine

    def __init__(self, shared: Shared, request: EngineRequest, seat: Seat, parser: Parser | None = None) -> None:
        super().__init__(seat.place[0].capabilities(seat.place[1]).engine)
        self.seat = seat
        self._shared, self._client, self._api, self.parser = shared, shared.client, shared.api, parser
        self.request = replace(request, can_move=self._can_move)
        self.failed: list[Replica] = []
        self.was_busy = False
        self.waits: list[float] = []
        """Seconds from each resume to its first token."""
        self._fields: tuple[str, ...] = ()
        self._afterword: Body = {}
        self._awaited: Call | None = None  # the running leg, until its first token
        self._verbatim = False  # until something has to change, the client gets the upstream's own bytes
        self._started = self._first_token = monotonic()
        self.gathered: Gathered | None = None
        """Its answer, if that is wanted for an audit."""
        self._resume: Resume | None = None
        self._voice = shared.client.id  # one for all of a request's choices
        self._take_place()

    def _take_place(self) -> None:
        self.replica, card = self.seat.place
        self._known, self._cost = self.replica.capabilities(card), self.replica.cut_costs[card.name]
        self.engine, self.injected = self._known.engine, self._known.injected
        self.request.slot, self.request.mark = self.seat.lane.rank, None

    def _alternatives(self) -> list[Place]:
        tried = (*self.failed, self.replica)
        return [(replica, card) for replica, card in self.seat.places() if replica.http.up and replica not in tried]

    def _has_alternative(self) -> bool:
        return bool(self._alternatives())

    def _can_move(self) -> bool:
        return self._has_alternative() and (not hasattr(self, "generation") or self.generation.resumable)

    async def _move(self) -> None:
        """Give up on this replica. If all have failed, one of them gets another try."""
        self.failed.append(self.replica)
        await self.seat.take(Precedence.BEGUN, failed=self.failed)
        self._take_place()

    async def sit_down(self) -> None:
        """For a further choice, which goes where the first has left the prompt in the cache."""
        await self.seat.take(Precedence.NEW, stay=True)
        self._take_place()

    async def prepare(self) -> str | None:
        """Establish that a cut could be resumed. If not, returns the reason."""
        while True:
            try:
                self.parser = await self._known.establish(self.request)
                return None
            except StillOnTrial as why:  # a reply that is forwarded would be lost with its replica
                if not any(replica.capabilities(card).is_past_trials for replica, card in self._alternatives()):
                    return str(why)
                await self._move()
            except Unsteerable as why:
                return str(why)
            except EngineError as fault:
                if self._has_alternative() and not fault.blames_request:
                    await self._move()
                elif fault.status == 504:  # forwarding it would only double the wait
                    raise
                else:
                    return "cannot_resume"

    async def _carry_out(self, order: Order) -> Any:
        if not isinstance(order, Retry):
            return await super()._carry_out(order)
        await asyncio.sleep(order.pause)
        await self._move()
        try:
            await self._known.establish(self.request, self.parser)
        except Unsteerable:
            return False
        return True

    def begin(self, asked: Request) -> None:
        shared, request, parts = self._shared, self.request, self._shared.steering.parts(asked)
        self.policy = parts.policy

        def controller(opened: Format | None) -> BaseController:
            unprobed = request.structured or request.hides_markers or request.budget is not None or shared.control
            probes = self.engine.has_logprobs and not unprobed
            options = {"shadow": shared.control, "probes": probes, "defer": True}
            return BaseController(parts, opened=opened, count=lambda: self.generation.tokens, **options)

        self._transcript = Transcript(request.prompt.text, controller, self._write, self.parser, shared.request.stops)
        terms = Terms(
            limit=self.engine.limit(request),
            structured=request.structured,
            live=True,
            most_cuts=MOST_CUTS,
            pauses=PAUSES,
            can_move=self._has_alternative,
        )
        self.generation, self._started = Generation(request.prompt, self._transcript, terms), monotonic()

    async def run(self) -> None:
        try:
            await super().run()
            if not self._in_one_piece():
                await self._add_afterword()
            self._note_reread()
            if self.generation.probes_unusable:
                await self._known.check_probes(self.request)
        finally:
            self.generation.ledger.probe += self.request.spent
            if self._transcript.filed:
                self._known.files.add(self.request.path)

    def _note_reread(self) -> None:
        """An engine tells that at the end of a leg, so as a rule only of the last."""
        if self._resume and self.generation.resumed:
            self._resume.reread = missed(self.generation.resumed[-1])
            if self._cost.expected(self._resume.size)[1] > max(FREE_TOKENS, self._resume.size.thought / 2):
                advice = f"Resumes read most of the thought again. {self.engine.rewind_advice}"
                self.request.advice = self.request.advice or advice

    def _in_one_piece(self) -> bool:
        generation = self.generation
        return not (generation.route or generation.cuts) and any(delta.counted for delta in generation.closing)

    async def _add_afterword(self) -> None:
        output, stop = self._transcript.written().whole, self._transcript.stop
        try:
            self._afterword = await self.engine.afterword(self.request, output.rpartition(stop)[0] if stop else output)
        except EngineError as fault:  # the reply is whole, and most clients want no more
            self.generation.warnings.append(f"The reply lacks its context: the engine {fault.what}.")

    def _weigh(self, order: Plan, call: Call) -> None:
        if order.purpose == "probe" and not self._known.allows_probes:
            raise Declined("cannot_resume")
        if order.purpose == "suppress" and self.request.budget is not None:
            raise Declined("setting")
        filed = "field" if self._transcript.filed else "inline"
        if self.request.structured and self._known.filing(self.request) not in (None, filed):
            raise Declined(self.request.structured)
        # Where the model has yet to choose between a message and a call, a chat route might choose for it.
        if self.request.structured and order.written.ended not in (
            "",
            self._transcript.controller.thought.format.ending,
        ):
            raise Declined(self.request.structured)
        state, seconds, wait = self.seat.state, monotonic() - self._first_token + self.seat.waited, 0.0
        if call.queues or order.purpose == "probe":  # whose slot is free for a moment before the reply goes on
            wait = self._cost.queue_wait() if state.wait is None else state.wait
        size = self._size()
        if not (self.seat.held and self._cost.is_worth_it(order.purpose, seconds, size, wait, state.full)):
            self.was_busy = True
            raise Declined("busy")

    def _size(self) -> Size:
        return Size(len(self.request.prompt.ids or ()) or len(self.request.prompt.text) // 4, self.generation.tokens)

    def _beside_for(self, probe: Call) -> float:
        return min(probe.overlap, _BRIEFLY) if self.seat.state.full else probe.overlap

    async def _open(self, call: Call) -> Stream:
        cost, shared, sent = self._cost, self._shared, monotonic()
        cost.sent(self._voice)
        try:
            stream = await self.engine.open(self.request, call)
        except BaseException:
            cost.dropped(self._voice)
            raise
        self._awaited, self._sent = call, sent
        self._verbatim = call.leg.first and shared.request.stream and shared.request.n == 1 and not self._api.greeted
        if call.leg.first:
            self._client.head(200, stream.exchange.response.headers)
        return stream

    async def _cancel(self) -> None:
        self._awaited = None
        self._cost.dropped(self._voice)
        await super()._cancel()

    async def _read(self) -> bool:
        if self._client.pending:
            await self._client.flush()
        return await super()._read()

    def _take(self, deltas: deque[Delta]) -> bool:
        if self._awaited:
            self._await_first_token(self._awaited, deltas)
        wanted = self.generation.take(deltas)
        return (not self._client.pending or self._client.flush_now()) and wanted

    def _await_first_token(self, call: Call, deltas: deque[Delta]) -> None:
        for delta in deltas:
            if call.leg.first and delta.chunk and delta.chunk[0] != COMMENT:
                self._api.learn(delta.chunk)
            if delta.tokens or delta.finish:
                self._awaited, wait = None, monotonic() - self._sent
                self._cost.heard(self._voice)
                if call.leg.first:
                    self._first_token = monotonic()
                else:
                    self.waits.append(wait)
                    self._resume = self._cost.resumed(self._voice, wait, self._size())
                return

    def _write(self, events: list[Any], chunk: bytes | None) -> None:
        if self.gathered:
            self.gathered.take(events)
        if chunk and chunk[0] == COMMENT:
            self._api.comment(chunk)
        elif not (chunk and self._verbatim and self._api.relay(chunk)):
            if not self._fields and (filed := self._transcript.filed):
                self._fields = thought_fields(filed.chunk or b"")
            self._api.write(self.request.choice, events, self._fields)

    def ending(self) -> Ending:
        generation, last = self.generation, Body()
        for delta in generation.closing:
            later = msgspec.json.decode(delta.chunk or b"{}")
            last |= {name: value for name, value in later.items() if value or name not in last}
        if generation.route and generation.route.raw:
            last = {name: last[name] for name in last if name == "system_fingerprint"}
        return Ending(
            finish=generation.finish or "stop",
            prompt=generation.ledger.prompt,
            generated=generation.tokens,
            thinking=generation.thinking if self._transcript.filed else None,
            stop=self._transcript.stop,
            last=last | self._afterword,
            whole=self._in_one_piece(),
            waited=self._first_token - self._started,
            took=monotonic() - self._started,
        )
