"""Who gets which seat, and when. There is one desk for all workers, and it does no I/O."""

import heapq
import math
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain, islice
from time import monotonic
from typing import NamedTuple

from surefoot.serve.admission.messages import Ask, Granted, Leave, Precedence, Refused, Revoked, State, ToDesk, ToWorker
from surefoot.serve.admission.room import Room

Worker = Callable[[ToWorker], None]
"""Is given the desk's messages. It must not call the desk meanwhile."""
MOST_CHATS = 100_000
_MOST_PASSES = 32
_MANY_CLIENTS = 8  # beside whom one more stream is hardly felt
_LONGEST_RETRY = 60  # the official clients ignore a later one
_UNKNOWN_HOLD = 60.0


class _Queue(NamedTuple):
    turn: Precedence
    client: str
    lanes: frozenset[str]
    bounded: bool


@dataclass(eq=False)
class _Ticket:
    worker: Worker
    ask: Ask
    lane: "_Lane | None" = None
    seated_at: float = 0.0
    passed: int = 0

    def __post_init__(self) -> None:
        self.queue = _Queue(self.ask.turn, self.ask.client, frozenset(self.ask.lanes), bool(self.ask.patience))


@dataclass(eq=False)
class _Lane:
    state: State
    room: Room = field(default_factory=Room)
    seated: set[_Ticket] = field(default_factory=set)
    spare: set[_Ticket] = field(default_factory=set)
    hold: float = 0.0
    """Seconds for which a seat has lately been held."""
    read_at: float = 0.0
    gauged: bool = False

    @property
    def clients(self) -> int:
        return len(self.seated) - len(self.spare)


class Desk:
    def __init__(self, room: int | None, most_waiting: int) -> None:
        """`room` is the operator's, for every lane, and then none is learned. With 0, nothing is ever held."""
        self._room, self._most_waiting = room, most_waiting
        self._lanes: dict[str, _Lane] = {}
        self._tickets: dict[Worker, dict[int, _Ticket]] = {}
        self._queues: dict[_Queue, dict[_Ticket, None]] = defaultdict(dict)
        self._waiting = 0
        self._held: Counter[str] = Counter()
        self._homes: OrderedDict[str, str] = OrderedDict()

    def join(self, worker: Worker) -> None:
        self._tickets[worker] = {}
        for lane in self._lanes.values():
            worker(lane.state)

    def part(self, worker: Worker) -> None:
        """However a worker ends, its seats are free again."""
        lanes = {self._remove(ticket) for ticket in list(self._tickets[worker].values())}
        del self._tickets[worker]
        for lane in filter(None, lanes):
            self._fill(lane)

    def handle(self, worker: Worker, message: ToDesk) -> None:
        if isinstance(message, Ask):
            self._ask(worker, message)
        elif isinstance(message, Leave):
            if (ticket := self._tickets[worker].get(message.id)) and (lane := self._remove(ticket)):
                if message.served:
                    took = monotonic() - ticket.seated_at
                    lane.hold += (took - lane.hold) / 8 if lane.hold else took
                self._fill(lane)
        elif self._room != 0:
            lane = self._lane(message.lane)
            lane.read_at, lane.gauged = monotonic(), message.running is not None
            if message.running is None:
                lane.room.forget()
            else:
                wanted = self._room is None and any(
                    message.lane in queue.lanes for queue in self._queues if queue.turn < Precedence.SPARE
                )
                lane.room.read(message.running, message.waiting, len(lane.seated), wanted, lane.read_at)
            while lane.room.queued and lane.spare:
                self._revoke(lane)
            self._fill(lane)

    def _lane(self, name: str) -> _Lane:
        if name not in self._lanes:
            self._lanes[name] = _Lane(State(name))
        return self._lanes[name]

    def _size(self, lane: _Lane) -> int | None:
        return lane.room.size if self._room is None else self._room or None

    def _admits(self, lane: _Lane, turn: Precedence) -> bool:
        if turn >= Precedence.SPARE and (lane.room.queued or len(lane.spare) > len(lane.seated) / 8):
            return False
        if turn == Precedence.IDLE and 0 < lane.clients < _MANY_CLIENTS:
            return False
        return len(lane.seated) < (self._size(lane) or math.inf)

    def _ask(self, worker: Worker, ask: Ask) -> None:
        if old := self._tickets[worker].get(ask.id):
            if old.lane:  # the grant is on its way
                return
            self._remove(old)
        self._tickets[worker][ask.id] = ticket = _Ticket(worker, ask)
        lanes = [self._lane(name) for name in ask.lanes]
        for each, most in zip(lanes, ask.lanes.values(), strict=True):
            each.room.most = most
        if lane := self._choose(ticket, lanes):
            self._seat(ticket, lane)
            self._tell(lane)
            return
        self._queues[ticket.queue][ticket] = None
        self._waiting += ticket.queue.bounded
        if ticket.queue.bounded and not old:
            self._bound(ticket, lanes)

    def _choose(self, ticket: _Ticket, lanes: list[_Lane]) -> _Lane | None:
        turn = ticket.ask.turn
        free = [lane for lane in lanes if self._admits(lane, turn)]
        if not free and turn < Precedence.SPARE and (lent := next((lane for lane in lanes if lane.spare), None)):
            self._revoke(lent)
            free = [lent] * self._admits(lent, turn)
        home = self._lanes.get(self._homes.get(ticket.ask.follows, ""))
        # Where no room is known nothing is ever full, so a home that is far busier than the best is passed over.
        if home and home in free and len(home.seated) <= 2 * len(free[0].seated) + 4:
            return home
        return free[0] if free else None

    def _bound(self, ticket: _Ticket, lanes: list[_Lane]) -> None:
        """A full queue loses the last of its longest line, so that one client can't keep the others out."""
        rate = sum((self._size(lane) or 1) / lane.hold for lane in lanes if lane.hold)
        own, patience = self._queues[ticket.queue], ticket.ask.patience
        paced = all(lane.hold and (self._room or lane.room.is_sure(monotonic())) for lane in lanes)
        hopeless = patience and paced and (len(own) - 1) / rate > patience
        if not hopeless and self._waiting <= self._most_waiting:
            return
        lines = (line for queue, line in self._queues.items() if queue.bounded)
        line = own if hopeless else max(own, *lines, key=len)
        refused, seconds = next(reversed(line)), len(line) / rate if rate else 1
        self._remove(refused)
        refused.worker(Refused(refused.ask.id, min(_LONGEST_RETRY, math.ceil(seconds))))

    def _fill(self, lane: _Lane) -> None:
        while self._queues and self._admits(lane, Precedence.NEW) and (ticket := self._next(lane)):
            self._dequeue(ticket)
            self._seat(ticket, lane)
        self._tell(lane)

    def _next(self, lane: _Lane) -> _Ticket | None:
        """The oldest of the client with the fewest seats. One whose cache is elsewhere lets a few others go first."""
        name = lane.state.lane
        lines = [line for each, line in self._queues.items() if name in each.lanes and self._admits(lane, each.turn)]
        first = heapq.nsmallest(
            _MOST_PASSES,
            chain.from_iterable(islice(line, _MOST_PASSES) for line in lines),
            key=lambda ticket: (ticket.ask.turn, self._held[ticket.ask.client], ticket.ask.since),
        )
        for number, ticket in enumerate(first):
            home, ask = self._homes.get(ticket.ask.follows, name), ticket.ask
            if ask.turn != first[0].ask.turn:
                break
            if home == name or home not in ask.lanes or ticket.passed >= min(_MOST_PASSES, 2 * len(ask.lanes)):
                for passed in first[:number]:
                    passed.passed += 1
                return ticket
        return first[0] if first else None

    def _seat(self, ticket: _Ticket, lane: _Lane) -> None:
        ask, ticket.lane, ticket.seated_at = ticket.ask, lane, monotonic()
        lane.seated.add(ticket)
        if ask.turn >= Precedence.SPARE:
            lane.spare.add(ticket)
        elif lane.clients == 1:
            for each in [each for each in lane.spare if each.ask.turn == Precedence.IDLE]:
                self._revoke(lane, each)
        self._held[ask.client] += 1
        if ask.chat:
            self._homes[ask.chat] = lane.state.lane
            self._homes.move_to_end(ask.chat)
            if len(self._homes) > MOST_CHATS:
                self._homes.popitem(last=False)
        ticket.worker(Granted(ask.id, lane.state.lane))

    def _revoke(self, lane: _Lane, ticket: _Ticket | None = None) -> None:
        ticket = ticket or max(lane.spare, key=lambda each: each.seated_at)
        self._remove(ticket)
        ticket.worker(Revoked(ticket.ask.id))

    def _dequeue(self, ticket: _Ticket) -> None:
        del self._queues[ticket.queue][ticket]
        if not self._queues[ticket.queue]:
            del self._queues[ticket.queue]
        self._waiting -= ticket.queue.bounded

    def _remove(self, ticket: _Ticket) -> _Lane | None:
        del self._tickets[ticket.worker][ticket.ask.id]
        if lane := ticket.lane:
            lane.seated.remove(ticket)
            lane.spare.discard(ticket)
            self._held[ticket.ask.client] -= 1
            if not self._held[ticket.ask.client]:
                del self._held[ticket.ask.client]
        else:
            self._dequeue(ticket)
        return lane

    def _tell(self, lane: _Lane) -> None:
        room, wait = lane.room, 0.0 if self._room == 0 else None
        if lane.gauged:
            wait = room.queued * (lane.hold or _UNKNOWN_HOLD) / max(1, room.running)
        full = bool(room.queued) or not self._admits(lane, Precedence.NEW)
        if (state := State(lane.state.lane, self._size(lane), full, wait, lane.read_at)) != lane.state:
            lane.state = state
            for worker in self._tickets:
                worker(state)
