"""The upstreams: which of them serve a model, as they fail, recover, come and go."""

import asyncio
import itertools
from collections.abc import Callable, Iterable
from dataclasses import replace

from surefoot.engines.http import Headers, Http
from surefoot.engines.llamacpp import LlamaCpp
from surefoot.engines.ollama import Ollama
from surefoot.errors import EngineError, UnreachableError
from surefoot.serve.replicas.replica import Place, Replica, least_loaded
from surefoot.serve.settings import Settings

_START_SECONDS = 2.0


class Fleet:
    def __init__(self, settings: Settings, on_change: Callable[[Replica], None]) -> None:
        """`on_change` is told of one that is found, has changed, or is no longer among the `replicas`."""
        self._settings, self._on_change, self._template = settings, on_change, settings.template()
        self.headers = {"Authorization": f"Bearer {settings.upstream_key}"} if settings.upstream_key else {}
        self.replicas: list[Replica] = []
        self._by_url: dict[str, Replica] = {}
        self._numbers: dict[Replica, int] = {}  # in the order of their coming, so that no model's name ever shifts
        self._counter = itertools.count(1)
        self._checks: dict[Replica, asyncio.Task[None]] = {}
        self._first_checks: list[asyncio.Future[None]] = []
        self.replace(settings.upstreams())

    def replace(self, urls: Iterable[str]) -> None:
        """From now on these are the upstreams. One that is left out gets no more requests, and finishes its own."""
        old, self._first_checks = self._by_url, []
        self._by_url = {url: old.pop(url) if url in old else self._add(url) for url in dict.fromkeys(urls)}
        self.replicas = sorted(self._by_url.values(), key=self._numbers.__getitem__)
        self._tell_apart()
        for replica in old.values():
            self._checks[replica].cancel()
            self._checks[replica] = asyncio.create_task(self._retire(replica))
            self._on_change(replica)

    def _add(self, url: str) -> Replica:
        replica = Replica(Http(url, timeout=self._settings.timeout, direct=True), self._tell_apart, self._template)
        self._first_checks.append(first := asyncio.get_running_loop().create_future())
        self._numbers[replica], self._checks[replica] = (
            next(self._counter),
            asyncio.create_task(self._check(replica, first)),
        )
        return replica

    async def _retire(self, replica: Replica) -> None:
        await asyncio.sleep(self._settings.check_seconds)  # for a seat that is on its way
        while replica.whole_load or replica.http.exchanges:
            await asyncio.sleep(self._settings.check_seconds)
        await replica.http.close()
        del self._checks[replica], self._numbers[replica]

    def _tell_apart(self) -> None:
        """A name belongs to the model of the first upstream that lists it, even while that is down.

        llama.cpp answers to any name, so another model there is given one, with the number of its first upstream.
        Engines describe weights each in its own way, so only those of one kind can be compared.
        """
        numbers: dict[object, dict[str, int]] = {}
        for replica in self.replicas:
            replica.cards, replica.renamed = {}, {}
            for name, card in replica.listed.items():
                models = numbers.setdefault((replica.kind, card.name), {})
                first = models.setdefault(card.weights, self._numbers[replica])
                if card.weights == next(iter(models)):
                    replica.cards[name] = card
                elif replica.kind is LlamaCpp:
                    own = replace(card, name=f"{card.name}@{first}")
                    replica.cards[own.name if name == card.name else name] = own
                    replica.renamed[name] = own.name
                else:
                    replica.renamed[name] = None

    async def close(self) -> None:
        tasks = [*self._checks.values(), *(replica.borrowing for replica in self._checks if replica.borrowing)]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        for replica in list(self._checks):
            await replica.http.close()

    async def surveyed(self) -> None:
        """Wait for the first health checks, but not for a replica that is slow to answer."""
        await asyncio.wait(self._first_checks, timeout=_START_SECONDS)

    async def _check(self, replica: Replica, first: asyncio.Future[None]) -> None:
        reported = None
        await replica.survey(self.headers)
        first.set_result(None)
        while True:
            if reported != (replica.http.up, replica.kind, replica.cards):
                reported = replica.http.up, replica.kind, replica.cards
                self._on_change(replica)
            await asyncio.sleep(self._settings.check_seconds)
            await replica.survey(self.headers)

    async def places(self, model: object, headers: Headers) -> list[Place]:
        """Where a model is served. Empty if nowhere."""
        found, seconds = self.serving(model), self._settings.check_seconds
        well = [replica for replica in self.replicas if replica.http.up]
        if any(replica.http.up for replica, _ in found):
            for replica in well:
                if replica.locked:
                    replica.borrow(headers, seconds)
            return found
        # One that is down is left to the health checks, unless there is no other.
        if surveys := [survey for replica in well or self.replicas if (survey := replica.borrow(headers, seconds))]:
            await asyncio.wait(surveys)
        return self.serving(model)

    def serving(self, model: object) -> list[Place]:
        if isinstance(model, str) and (found := [(r, r.cards[model]) for r in self.replicas if model in r.cards]):
            name = found[0][1].name
            return [(replica, replica.cards[name]) for replica in self.replicas if name in replica.cards]
        # llama.cpp answers to any name, and the others to none, with the one model that they have.
        known = [replica for replica in self.replicas if replica.cards]
        names = {card.name for replica in known for card in replica.cards.values()}
        if len(names) == 1 and all(r.kind is LlamaCpp or (not model and r.kind is not Ollama) for r in known):
            return self.serving(names.pop())
        return []


async def past_gateways(places: list[Place], headers: Headers) -> list[Place]:
    """For a request that is about to load its model anyway. It stays with a gateway, or else keeps away from them all.

    A fault leaves it to be forwarded, so that the client gets the gateway's own answer.
    """
    if not any(replica.gateway for replica, _ in places):
        return places
    replica, card = place = least_loaded(places)
    if not replica.gateway:
        return [each for each in places if not each[0].gateway]
    try:
        return [(await replica.behind(card, headers), card)]
    except UnreachableError:
        return await past_gateways([each for each in places if each is not place], headers) or [place]
    except EngineError as fault:
        if fault.status == 504:  # forwarding it would only double the wait
            raise
        return [place]
