"""The upstreams: what each one is, which models it has, whether it is well, and which to use."""

import asyncio
import random
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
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
_SIZES = ("n_vocab", "n_embd", "n_ctx_train", "n_params", "size")


class Replica:
    def __init__(self, url: str, timeout: float, on_survey: Callable[[], None]) -> None:
        self.link, self._on_survey = Link(url, timeout), on_survey
        self.payoff = Payoff()
        self.load = 0
        self.dialect: type[Dialect] | None = None
        self.listed: dict[str, Card] = {}
        """By every name that a model answers to."""
        self.cards: dict[str, Card] = {}
        """The same, by the names that clients can use."""
        self.renamed: dict[str, str | None] = {}
        """The names that mean another model on an earlier upstream, each with the one to use here, if there is any."""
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
        if not self.link.up or (dialect, cards) != (self.dialect, self.listed):  # it may have been upgraded
            self._probes = {}
        self.dialect, self.listed, self.surveyed, self.link.up = dialect, cards, monotonic(), True
        self._on_survey()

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
            cards = {name: _card(entry, listed.get(entry.get("parent"), entry)) for name, entry in listed.items()}
        if "vllm" in owners:
            await find("/health")  # its models are still listed when its engine has died
            return Vllm, cards
        if "sglang" in owners:  # which lists a LoRA adapter by its own name, but applies it under this one
            tuned = {f"{entry['parent']}:{name}": name for name, entry in listed.items() if entry.get("parent")}
            cards |= {name: replace(cards[short], name=name) for name, short in tuned.items()}
            info = await find("/model_info")  # its list has the served name where vLLM's has the path
            path = _last_part(info.get("model_path") if isinstance(info, dict) else None)
            return SGLang, {name: replace(card, weights=f"{path} {card.weights}") for name, card in cards.items()}
        if isinstance(props := await find("/props"), dict) and "default_generation_settings" in props:
            if props.get("role") == "router":
                return None, cards
            with expecting("llama.cpp's properties"):
                return LlamaCpp, _llamacpp_cards(props, next(iter(listed.values()), {}))
        if isinstance(tags := await find("/api/tags"), dict) and "models" in tags:
            with expecting("a list of models"):
                models = tags["models"] or ()
                cards = {each["name"]: Card(each["name"] + "", weights=str(each.get("digest"))) for each in models}
            return Ollama, {name.removesuffix(":latest"): card for name, card in cards.items()} | cards
        return None, cards


def _last_part(path: object) -> str:
    """Of a folder or a hub's name. Machines keep the same weights in different places."""
    cached = isinstance(path, str) and re.search(r"models--(?:[^/]+--)?([^/]+)/snapshots/", path)
    return (cached[1] if cached else PureWindowsPath(str(path)).name).lower()


def _card(entry: dict[str, Any], base: dict[str, Any]) -> Card:
    """`base` is the model under a LoRA adapter, and otherwise `entry` again."""
    window, weights = base.get("max_model_len"), f"{_last_part(base.get('root'))} {_last_part(entry.get('root'))}"
    return Card(entry["id"], window if type(window) is int else None, weights=weights)


def _llamacpp_cards(props: dict[str, Any], entry: dict[str, Any]) -> dict[str, Card]:
    defaults, name = props["default_generation_settings"], entry.get("id") or props["model_path"]
    extra = {"slots": props["total_slots"], "mirostat": defaults.get("params", {}).get("mirostat")}
    told = [props.get("chat_template"), *map((entry.get("meta") or {}).get, _SIZES)]
    short = name
    if name.endswith(".gguf"):  # no one chose this name, and two tunings of a model differ in nothing but their paths
        short = PureWindowsPath(name).name
        told.append(props.get("model_path") or name)
    return dict.fromkeys((short, name, *entry.get("aliases", ())), Card(short, defaults["n_ctx"], extra, repr(told)))


Place = tuple[Replica, Card]


class Fleet:
    def __init__(self, settings: Settings, on_change: Callable[[Replica], None]) -> None:
        self.replicas = [Replica(url, settings.timeout, self._tell_apart) for url in settings.upstream]
        self._settings, self._on_change = settings, on_change
        self._headers = {"Authorization": f"Bearer {settings.upstream_key}"} if settings.upstream_key else {}
        self._first_checks = {replica: asyncio.get_running_loop().create_future() for replica in self.replicas}

    def _tell_apart(self) -> None:
        """A name belongs to the model of the first upstream that lists it, even while that is down.

        llama.cpp answers to any name, so another model there is given one, with the number of its first upstream.
        Engines describe weights each in its own way, so only those of one kind can be compared.
        """
        numbers: dict[object, dict[str, int]] = {}
        for number, replica in enumerate(self.replicas, 1):
            replica.cards, replica.renamed = {}, {}
            for name, card in replica.listed.items():
                models = numbers.setdefault((replica.dialect, card.name), {})
                first = models.setdefault(card.weights, number)
                if card.weights == next(iter(models)):
                    replica.cards[name] = card
                elif replica.dialect is LlamaCpp:
                    own = replace(card, name=f"{card.name}@{first}")
                    replica.cards[own.name if name == card.name else name] = own
                    replica.renamed[name] = own.name
                else:
                    replica.renamed[name] = None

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
