"""The thin shell that carries out a Generation's orders on an Engine. The proxy extends it in serve/driver.py."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from typing import Any, TypeVar

from surefoot.control import orders
from surefoot.control.generation import Generation
from surefoot.control.legs import Delta, Leg
from surefoot.control.orders import Declined, Order, Route
from surefoot.engines.base import Call, Engine, EngineRequest, Ids
from surefoot.engines.stream import Stream
from surefoot.errors import EngineError, broken
from surefoot.run.tasks import aside

T = TypeVar("T")
PLAN_SECONDS = 5.0
"""The longest that a waiting client is held up by a call that comes before a cut."""
PROBE_SECONDS = 10.0
_LEAVE_SECONDS = 0.02  # for an engine to see that a leg has left its slot
_MOST_TEXTS = 64


class Driver:
    request: EngineRequest
    generation: Generation

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.injected: dict[str, Ids | None] = {}
        """The ids of the few texts that policies write."""
        self._stream: Stream | None = None

    async def run(self) -> None:
        """However it ends, no leg is left running, and the Generation has let out and counted all that there is."""
        machine, result = self.generation.orders(), None
        resume: Callable[[Any], Order] = machine.send
        try:
            while True:
                try:
                    order = resume(result)
                except StopIteration:
                    return
                try:
                    resume, result = machine.send, await self._carry_out(order)
                except (EngineError, Declined) as failure:
                    resume, result = machine.throw, failure
        finally:
            machine.close()
            await self._cancel()
            self.generation.close()

    async def _carry_out(self, order: Order) -> Any:
        match order:
            case orders.Read():
                return await self._read()
            case orders.Start(leg):
                return await self._start(leg)
            case orders.Peek():
                return self._stream.ahead() if self._stream else []
            case orders.Cancel(for_next):
                if for_next and self._stream:
                    await self._stream.stop()
                return await self._cancel()
            case orders.Branch():
                return await self._in_time(self._branch(order), PROBE_SECONDS)
            case orders.Plan():
                return await self._in_time(self._plan(order), PLAN_SECONDS)
            case orders.Tokenize(kind="resume"):  # there is no leg to fall back on
                return await self._tokenize(order)
            case orders.Tokenize():
                return await self._in_time(self._tokenize(order), PLAN_SECONDS)
            case orders.Compute(work):
                return await aside(work)
        raise NotImplementedError(order)  # a Retry comes only under terms that a subclass sets

    async def _in_time(self, work: Awaitable[T], seconds: float) -> T:
        try:
            async with asyncio.timeout(seconds if self.generation.terms.live else None):
                return await work
        except TimeoutError as error:
            raise broken("did not answer in time", 504) from error

    async def _read(self) -> bool:
        assert self._stream
        return await self._stream.read(self._take, eager=self.generation.terms.live)

    def _take(self, deltas: deque[Delta]) -> bool:
        return self.generation.take(deltas)

    def _call(self, leg: Leg) -> Call:
        if (call := self.engine.call(self.request, leg)) is None:
            raise Declined(self.request.structured or "cannot_resume")
        return call

    async def _start(self, leg: Leg) -> None:
        call = self._call(leg)
        async with self._making_way(call.overlap):
            stream = await self._open(call)
        self._leave()
        self._stream = stream

    @asynccontextmanager
    async def _making_way(self, overlap: float) -> AsyncIterator[Callable[[], None]]:
        """The running leg is closed after `overlap` seconds, unless this is over first, or what it yields is called."""
        if self._stream and not overlap:
            await self._stream.stop()
            self._leave()
            await asyncio.sleep(_LEAVE_SECONDS * (not self.engine.caches_when_over))
        timer = asyncio.get_running_loop().call_later(overlap, self._leave)
        try:
            yield timer.cancel
        finally:
            timer.cancel()

    async def _open(self, call: Call) -> Stream:
        return await self.engine.open(self.request, call)

    def _leave(self) -> None:
        if stream := self._stream:
            self._stream = None
            self.generation.cancelled(stream.ahead())
            stream.close()

    async def _cancel(self) -> None:
        if stream := self._stream:
            self._leave()
            await stream.aclose()

    async def _branch(self, order: orders.Branch) -> None:
        call = self._call(order.leg)
        if self.generation.terms.live and not (self._stream or self.engine.caches_when_over):
            await asyncio.sleep(_LEAVE_SECONDS)
        async with self._making_way(self._beside_for(call)) as keep_leg:

            def take(delta: Delta) -> bool:
                if delta.tokens and self.engine.shares_cache:
                    keep_leg()
                return order.take(delta)

            await run_branch(await self.engine.open(self.request, call), take)
        if not self.engine.shares_cache:  # the probe has taken its slot, however quick it was
            self._leave()

    def _beside_for(self, probe: Call) -> float:
        """Seconds for which a probe may wait beside the running leg, before that gives it its place."""
        return probe.overlap

    async def _plan(self, order: orders.Plan) -> Route:
        if order.purpose == "go_on":
            return Route(self._call(Leg(order.written)).raw, False, None)
        await self.engine.locate(self.request)
        call = self._call(Leg(order.written))
        self._weigh(order, call)
        if not await self.engine.keeps(self.request, call):
            raise Declined(self.request.structured or "cannot_resume")
        return Route(
            call.raw, self.engine.shares_cache or bool(call.overlap), await self.engine.window_for(self.request)
        )

    def _weigh(self, order: orders.Plan, call: Call) -> None:
        """Raises Declined for a cut or a probe that is not worth making."""

    async def _tokenize(self, order: orders.Tokenize) -> Ids | None:
        if order.kind == "injected" and order.text in self.injected:
            return self.injected[order.text]
        ids = await self.engine.tokenize(order.text, self.request, start=order.kind == "prompt")
        if order.kind == "injected" and len(self.injected) < _MOST_TEXTS:
            self.injected[order.text] = ids
        return ids


async def run_branch(stream: Stream, take: Callable[[Delta], bool]) -> None:
    async with aclosing(stream.deltas()) as deltas:
        async for delta in deltas:
            if not take(delta):
                return
