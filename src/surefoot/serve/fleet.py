"""The upstreams: what each one is, which models it has, whether it is well, and which to use."""

import asyncio
import random
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import PureWindowsPath
from time import monotonic
from typing import Any

from surefoot.serve.dialects.base import Card, Dialect
from surefoot.serve.dialects.llamacpp import LlamaCpp
from surefoot.serve.dialects.ollama import Ollama
from surefoot.serve.dialects.tokens import SGLang, Vllm
from surefoot.serve.faults import Broken, Refused
from surefoot.serve.link import Headers, Link, expecting
from surefoot.serve.payoff import Payoff
from surefoot.serve.probes import Probes
from surefoot.serve.settings import Settings

CHECK_PATIENCE = 10.0
_START_SECONDS = 2.0
_LOCKED = (401, 403)


class Replica:
    def __init__(self, url: str, timeout: float) -> None:
        self.link = Link(url, timeout)
        self.payoff = Payoff()
        self.load = 0
        self.dialect: type[Dialect] | None = None
        self.cards: dict[str, Card] = {}
        """By every name that a model answers to."""
        self.surveyed = 0.0
        self._probes: dict[str, Probes] = {}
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

    def rank(self) -> tuple[bool, int, float]:
        """The lowest is the best. Ties are broken by chance, since each worker knows only its own load."""
        return not self.link.up, self.load, random.random()

    def probes(self, card: Card) -> Probes:
        return self._probes.setdefault(card.name, Probes())

    async def survey(self, headers: Headers) -> None:
        """The health check. A replica that wants a key is well."""
        try:
            self._learn(*await self._identify(headers, own=True))
            self.locked = False
        except Broken as fault:
            self.locked = isinstance(fault, Refused) and fault.status in _LOCKED
            self._probes = self._probes if self.link.up else {}
            self.link.up = self.locked

    def borrow(self, headers: Headers, unless_within: float) -> asyncio.Task[None] | None:
        """A survey with a client's key, shared by all who ask meanwhile. Its failure says nothing of the replica."""

        async def survey() -> None:
            try:
                with suppress(Broken):
                    self._learn(*await self._identify(headers, own=False))
            finally:
                self.borrowing = None

        if not self.borrowing and not (self.link.up and self.surveyed and monotonic() - self.surveyed < unless_within):
            self.borrowing = asyncio.create_task(survey())
        return self.borrowing

    def _learn(self, dialect: type[Dialect] | None, cards: dict[str, Card]) -> None:
        if not self.link.up or (dialect, cards) != (self.dialect, self.cards):  # it may have been upgraded
            self._probes = {}
        self.dialect, self.cards, self.surveyed, self.link.up = dialect, cards, monotonic(), True

    async def _identify(self, headers: Headers, own: bool) -> tuple[type[Dialect] | None, dict[str, Card]]:
        async def find(path: str) -> Any:
            try:
                return await self.link.call(path, headers, seconds=CHECK_PATIENCE)
            except Refused as refusal:
                if not refusal.lasting or refusal.status in _LOCKED or not (own or refusal.status == 404):
                    raise
            except Broken as fault:
                if not isinstance(fault.__cause__, ValueError):
                    raise
            return None

        listing = await find("/v1/models")
        with expecting("a list of models"):
            listed = {entry["id"] + "": entry for entry in (listing or {}).get("data") or ()}
            owners = {entry.get("owned_by") for entry in listed.values()}
            # A LoRA adapter has no length of its own.
            windows = {
                name: listed.get(entry.get("parent"), entry).get("max_model_len") for name, entry in listed.items()
            }
        cards = {name: Card(name, window if type(window) is int else None) for name, window in windows.items()}
        if "vllm" in owners:
            await find("/health")  # its models are still listed when its engine has died
            return Vllm, cards
        if "sglang" in owners:  # which lists a LoRA adapter by its own name, but applies it under this one
            tuned = {f"{entry['parent']}:{name}": name for name, entry in listed.items() if entry.get("parent")}
            return SGLang, cards | {name: Card(name, cards[short].window) for name, short in tuned.items()}
        if isinstance(props := await find("/props"), dict) and "default_generation_settings" in props:
            if props.get("role") == "router":
                return None, cards
            with expecting("llama.cpp's properties"):
                defaults = props["default_generation_settings"]
                name = next(iter(listed), None) or props["model_path"]
                extra = {"slots": props["total_slots"], "mirostat": defaults.get("params", {}).get("mirostat")}
                card = Card(PureWindowsPath(name).name if name.endswith(".gguf") else name, defaults["n_ctx"], extra)
                return LlamaCpp, dict.fromkeys((card.name, name, *listed.get(name, {}).get("aliases", ())), card)
        if isinstance(tags := await find("/api/tags"), dict) and "models" in tags:
            with expecting("a list of models"):
                cards = {entry["name"]: Card(entry["name"] + "") for entry in tags["models"] or ()}
            return Ollama, {name.removesuffix(":latest"): card for name, card in cards.items()} | cards
        return None, cards


Place = tuple[Replica, Card]


class Fleet:
    def __init__(self, settings: Settings, on_change: Callable[[Replica], None]) -> None:
        self.replicas = [Replica(url, settings.timeout) for url in settings.upstream]
        self._settings, self._on_change = settings, on_change
        self._headers = {"Authorization": f"Bearer {settings.upstream_key}"} if settings.upstream_key else {}
        self._first_checks = {replica: asyncio.get_running_loop().create_future() for replica in self.replicas}

    async def close(self) -> None:
        for replica in self.replicas:
            if replica.borrowing:
                replica.borrowing.cancel()
            await replica.link.close()

    async def surveyed(self) -> None:
        """Wait for the first health checks, but not for a replica that is slow to answer."""
        await asyncio.wait(self._first_checks.values(), timeout=_START_SECONDS)

    async def watch(self) -> None:
        async with asyncio.TaskGroup() as group:
            for replica in self.replicas:
                group.create_task(self._check(replica))
            while True:
                await asyncio.sleep(min(1.0, self._settings.timeout / 4))
                for replica in self.replicas:
                    replica.link.enforce_deadlines()

    async def _check(self, replica: Replica) -> None:
        reported = None
        await replica.survey(self._headers)
        self._first_checks[replica].set_result(None)
        while True:
            if reported != (replica.link.up, replica.dialect, replica.cards):
                reported = replica.link.up, replica.dialect, replica.cards
                self._on_change(replica)
            await asyncio.sleep(self._settings.check_seconds)
            await replica.survey(self._headers)

    async def places(self, model: object, headers: Headers) -> list[Place]:
        """Where a model is served. Empty if nowhere."""
        found, seconds = self._serving(model), self._settings.check_seconds
        well = [replica for replica in self.replicas if replica.link.up]
        if any(replica.link.up for replica, _ in found):
            for replica in well:
                if replica.locked:
                    replica.borrow(headers, seconds)
            return found
        # One that is down is left to the health checks, unless there is no other.
        if surveys := [survey for replica in well or self.replicas if (survey := replica.borrow(headers, seconds))]:
            await asyncio.wait(surveys)
        return self._serving(model)

    def _serving(self, model: object) -> list[Place]:
        if isinstance(model, str) and (found := [(r, r.cards[model]) for r in self.replicas if model in r.cards]):
            name = found[0][1].name
            return [(replica, replica.cards[name]) for replica in self.replicas if name in replica.cards]
        # llama.cpp answers to any name, and the others to none, with the one model that they have.
        known = [replica for replica in self.replicas if replica.cards]
        names = {card.name for replica in known for card in replica.cards.values()}
        if len(names) == 1 and all(r.dialect is LlamaCpp or (not model and r.dialect is not Ollama) for r in known):
            return self._serving(names.pop())
        return []


def least_loaded(places: list[Place], failed: Collection[Replica] = ()) -> Place:
    return min(places, key=lambda place: (not place[0].link.up, place[0] in failed, place[0].rank()))
