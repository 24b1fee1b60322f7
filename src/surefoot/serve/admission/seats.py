"""A worker's side of admission: the seat that each of its requests waits for, holds and gives back."""

import asyncio
import itertools
from collections.abc import Callable, Collection, Coroutine
from contextlib import suppress
from time import monotonic
from typing import Any

import msgspec

from surefoot.serve.admission import hall
from surefoot.serve.admission.desk import Desk
from surefoot.serve.admission.messages import Ask, Granted, Leave, Precedence, Refused, State, ToDesk, ToWorker
from surefoot.serve.errors import ProxyError
from surefoot.serve.observe.metrics import Metrics
from surefoot.serve.replicas.replica import Lane, Place, Replica

Places = Callable[[], list[Place]]
"""Where a model is served now, which may change while a request waits or runs."""
_decode = msgspec.json.Decoder(ToWorker).decode


class Admission:
    def __init__(self, desk: Desk, metrics: Metrics) -> None:
        """`desk` is this worker's own. It is used if there is no other, or no longer."""
        self._desk, self.metrics = desk, metrics
        self._writer: asyncio.StreamWriter | None = None
        self.ids = itertools.count()
        self.seats: dict[int, Seat] = {}
        """Those that are held or waited for."""
        self.states: dict[str, State] = {}
        desk.join(self._hear)

    async def share(self, folder: str) -> asyncio.Task[None]:
        """Go by the desk of all workers, for as long as the task runs."""
        reader, self._writer = await asyncio.open_unix_connection(hall.address(folder), limit=hall.LONGEST_LINE)
        return asyncio.create_task(self._listen(reader, self._writer))

    async def _listen(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            with suppress(ConnectionError):
                while (data := await reader.readline()).endswith(b"\n"):
                    self._hear(_decode(data))
        finally:
            writer.close()
        self._writer = None
        self.reconsider()

    def send(self, message: ToDesk) -> None:
        if not self._writer:
            self._desk.handle(self._hear, message)
        elif not self._writer.is_closing():
            self._writer.write(hall.line(message))

    def _hear(self, message: ToWorker) -> None:
        if isinstance(message, State):
            self.states[message.lane] = message
            self.metrics.room.labels(message.lane).set(message.room or 0)
        elif seat := self.seats.get(message.id):
            seat.hear(message.lane if isinstance(message, Granted) else message if type(message) is Refused else None)

    def reconsider(self, lane: str | None = None) -> None:
        """Replicas have come or gone, so those who wait ask again: all, or those who would take this `lane`."""
        for seat in [seat for seat in self.seats.values() if lane is None or lane in seat._ask.lanes]:
            seat.ask_again()


class Seat:
    """The right to have one leg at a time running in a lane. It counts as load on that replica until it is released."""

    place: Place
    lane: Lane

    def __init__(self, admission: Admission, places: Places, client: str = "", rank: int | None = None) -> None:
        """`rank` is the data-parallel one that the client has chosen."""
        self._admission, self.places, self._client, self._rank = admission, places, client, rank
        self.chat = "", ""
        """The conversation one turn ago, and now."""
        self._revoked = asyncio.Event()
        self.held = False
        self.waited = 0.0
        self._ask = Ask(-1, {}, 0.0)
        self._answer: asyncio.Future[Refused | None] | None = None
        self._offered: dict[str, tuple[Place, Lane]] = {}
        self._failed: Collection[Replica] = ()
        self._stays = False

    @property
    def state(self) -> State:
        return self._admission.states.get(self.lane.name) or State(self.lane.name)

    def beside(self) -> "Seat":
        """For more work on the same prompt, which is in this lane's cache. It has yet to be taken."""
        other = Seat(self._admission, self.places, self._client, self._rank)
        other.place, other.lane, other.chat = self.place, self.lane, (self.chat[1], "")
        return other

    async def take(
        self, turn: Precedence, patience: float | None = None, failed: Collection[Replica] = (), stay: bool = False
    ) -> None:
        """Gives up the one that it has. With `patience`, raises ProxyError after that long, or if the queue is full.

        With `stay`, only its present lane will do, for as long as that is up.
        """
        self._stays = stay
        self._revoked.clear()
        self.release()
        admission, since, self._failed = self._admission, monotonic(), failed
        admission.metrics.queued.inc(turn < Precedence.SPARE)
        try:
            async with asyncio.timeout(patience):
                while not self.held:
                    self._ask = Ask(next(admission.ids), {}, since, turn, self._client, patience, *self.chat)
                    self._answer, admission.seats[self._ask.id] = asyncio.get_running_loop().create_future(), self
                    self.ask_again()
                    if refused := await self._answer:
                        raise overloaded(429, "Too many requests are waiting for this model.", refused.retry_after)
                    # A replica that has just died has every seat free, and would draw in the whole queue.
                    if not self.place[0].http.up and any(replica.http.up for replica, _ in self.places()):
                        admission.reconsider(self.lane.name)
                        self.release()
        except BaseException as error:
            self.release()
            if isinstance(error, TimeoutError):
                raise overloaded(503, "The request waited too long for its turn.", 60) from None
            raise
        finally:
            admission.metrics.queued.dec(turn < Precedence.SPARE)
            self.waited += monotonic() - since

    async def unless_revoked(self, work: Coroutine[Any, Any, None]) -> bool:
        """Returns whether the work was done before a client wanted the seat."""
        task, revoked = asyncio.create_task(work), asyncio.create_task(self._revoked.wait())
        try:
            await asyncio.wait((task, revoked), return_when=asyncio.FIRST_COMPLETED)
        finally:
            task.cancel()
            revoked.cancel()
            await asyncio.wait((task, revoked))
        if not task.cancelled():
            task.result()
        return not task.cancelled()

    def ask_again(self) -> None:
        if not self._answer or self._answer.done():
            return
        places = self.places() or [place for place, _ in self._offered.values()] or [self.place]
        places = [place for place in places if place[0].http.up] or places
        places = [place for place in places if place[0] not in self._failed] or places
        lanes = [(place, lane) for place in places for lane in place[0].lanes(place[1])]
        lanes = [each for each in lanes if self._rank is None or each[1].rank in (None, self._rank)] or lanes
        lanes = [each for each in lanes if self._stays and each[1].name == self.lane.name] or lanes
        lanes.sort(key=lambda each: each[0][0].rank(each[1]))
        self._offered |= {lane.name: (place, lane) for place, lane in lanes}  # an earlier offer may yet be granted
        self._ask.lanes = {lane.name: lane.room for _, lane in lanes}
        self._admission.send(msgspec.structs.replace(self._ask))

    def hear(self, answer: str | Refused | None) -> None:
        """A lane's name is a grant, and None takes one back."""
        if answer is None:
            self._revoked.set()
        elif self._answer and not self._answer.done():
            if isinstance(answer, str):
                (self.place, self.lane), self.held, self._offered = self._offered[answer], True, {}
                self.place[0].count(self.lane, 1)
            self._answer.set_result(None if isinstance(answer, str) else answer)

    def stand_up(self) -> None:
        """Give it up if it is held, and go on waiting if it is not."""
        if self.held:
            self.release()

    def release(self, served: bool = False) -> None:
        if self.held:
            self.held = False
            self.place[0].count(self.lane, -1)
        if self._admission.seats.pop(self._ask.id, None):
            self._admission.send(Leave(self._ask.id, served))


def overloaded(status: int, message: str, retry_after: int) -> ProxyError:
    return ProxyError(status, "overloaded", message, headers={"Retry-After": str(retry_after)})
