"""One upstream: what it is, which models and queues it has, and whether it is well."""

import asyncio
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from time import monotonic
from typing import NamedTuple

from surefoot.engines.discover import Server, engine_behind, engine_of, identify
from surefoot.engines.gateways import Gateway
from surefoot.engines.http import LOCKED, Headers, Http
from surefoot.engines.ollama import Ollama
from surefoot.engines.server import Card, Load, ServerEngine
from surefoot.engines.template import ChatTemplate
from surefoot.errors import EngineError, RefusedError, UnreachableError
from surefoot.run.capabilities import Capabilities
from surefoot.serve.replicas.cut_cost import CutCost


class Lane(NamedTuple):
    """One queue of an engine, with a cache of its own."""

    name: str
    rank: int | None = None
    """If the engine has several data-parallel ranks."""
    room: int | None = None
    """The requests that it can run at once, if it tells."""


class Replica:
    def __init__(self, http: Http, on_survey: Callable[[], None], template: ChatTemplate | None = None) -> None:
        self.http, self._on_survey, self._template = http, on_survey, template
        self.cut_costs: dict[str, CutCost] = defaultdict(CutCost)
        """By model."""
        self.load = 0
        self._ranks_load: Counter[int | None] = Counter()
        self.loads: list[Load] = []
        """Of each rank, as the engine last told them."""
        self.is_behind = False
        self.kind: type[ServerEngine] | None = None
        self.gateway: type[Gateway] | None = None
        self._behind: dict[str, Replica] = {}
        self.listed: dict[str, Card] = {}
        """By every name that a model answers to."""
        self.cards: dict[str, Card] = {}
        """The same, by the names that clients can use."""
        self.renamed: dict[str, str | None] = {}
        """The names that mean another model on an earlier upstream, each with the one to use here, if there is any."""
        self.surveyed = 0.0
        self._known: dict[str, Capabilities] = {}
        self.locked = False
        """Whether the health check lacks its key, so that only a client's request can show what it serves."""
        self.borrowing: asyncio.Task[None] | None = None

    @contextmanager
    def busy(self) -> Iterator[None]:
        self.load += 1
        try:
            yield
        finally:
            self.load -= 1

    def count(self, lane: Lane, change: int) -> None:
        self.load += change
        self._ranks_load[lane.rank] += change

    @property
    def whole_load(self) -> int:
        return self.load + sum(each.load for each in self._behind.values())

    def rank(self, lane: Lane | None = None) -> tuple[bool, int, float]:
        """The lowest is the best. Ties are broken by chance, since each worker knows only its own load."""
        load = self.whole_load if lane is None or lane.rank is None else self._ranks_load[lane.rank]
        return not self.http.up, load, random.random()

    def own_lanes(self) -> list[Lane]:
        if len(self.loads) > 1:
            return [Lane(f"{self.http.name} {rank}", rank, load.room) for rank, load in enumerate(self.loads)]
        return [Lane(self.http.name, None, self.loads[0].room if self.loads else None)]

    def lanes(self, card: Card) -> list[Lane]:
        slots = self.capabilities(card).engine.slots if self.kind else None
        if self.is_behind or self.gateway or self.kind is Ollama:  # each model runs by itself
            return [Lane(f"{self.http.name} {card.name}", None, slots)]
        return [lane._replace(room=slots or lane.room) for lane in self.own_lanes()]

    async def read_loads(self, headers: Headers) -> list[Load]:
        """Empty if they can't be had just now. The ranks that are known are kept meanwhile."""
        if self.kind and self.http.up:
            with suppress(EngineError):
                self.loads = await self.kind.loads(self.http, headers)
                return self.loads
        return []

    def capabilities(self, card: Card) -> Capabilities:
        assert self.kind
        if card.name not in self._known:
            self._known[card.name] = Capabilities(engine_of(self.kind, self.http, card, self._template))
        return self._known[card.name]

    async def behind(self, card: Card, headers: Headers) -> "Replica":
        """A gateway's engine for a model, as a replica of its own, or itself if that can't be steered. Loads the model.

        It is asked every time, since a gateway may have started it again with other settings.
        """
        assert self.gateway
        with self.busy():
            if (engine := await engine_behind(self.gateway(self.http, card.name), headers)) is None:
                return self
        inner = self._behind.get(card.name)
        if not inner or (inner.kind, inner.capabilities(card).engine.card) != (type(engine), engine.card):
            inner = self._behind[card.name] = Replica(self.http, self._on_survey)
            inner.kind, inner._known, inner.is_behind = type(engine), {card.name: Capabilities(engine)}, True
        inner.cards = self.cards
        return inner

    async def survey(self, headers: Headers) -> None:
        """The health check. A replica that wants a key is well, and so is one that is late but still streams."""
        try:
            self._learn(await identify(self.http, headers))
            self.locked = False
        except EngineError as fault:
            late = isinstance(fault.__cause__, TimeoutError) or isinstance(fault, UnreachableError)
            if late and self.http.up and self.http.is_streaming():
                return
            self.locked = isinstance(fault, RefusedError) and fault.status in LOCKED
            self._known = self._known if self.http.up else {}
            self.http.up = self.locked
        await self.read_loads(headers)  # vLLM's need no key

    def borrow(self, headers: Headers, unless_within: float) -> asyncio.Task[None] | None:
        """A survey with a client's key, shared by all who ask meanwhile. Its failure says nothing of the replica."""

        async def survey() -> None:
            try:
                with suppress(EngineError):
                    self._learn(await identify(self.http, headers, borrowed=True))
            finally:
                self.borrowing = None

        if not self.borrowing and not (self.http.up and self.surveyed and monotonic() - self.surveyed < unless_within):
            self.borrowing = asyncio.create_task(survey())
        return self.borrowing

    def _learn(self, server: Server) -> None:
        kind, cards, self.gateway, _ = server
        if not self.http.up or (kind, cards) != (self.kind, self.listed):  # it may have been upgraded
            self._known, self._behind = {}, {}
        self.kind, self.listed, self.surveyed, self.http.up = kind, cards, monotonic(), True
        self._on_survey()


Place = tuple[Replica, Card]


def least_loaded(places: list[Place], failed: Collection[Replica] = ()) -> Place:
    return min(places, key=lambda place: (not place[0].http.up, place[0] in failed, place[0].rank()))
