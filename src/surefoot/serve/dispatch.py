"""Decide what to do with a request for an upstream: steer it, shadow it, or forward it."""

import asyncio
import random
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import msgspec
from multidict import CIMultiDict

from surefoot.presets import Steering
from surefoot.serve.account import Account
from surefoot.serve.ask import ROUTES, Ask, Body, parse, wish
from surefoot.serve.client import WISH, Client, passed_on
from surefoot.serve.dialects.base import Dialect
from surefoot.serve.faults import Broken, Unsteerable
from surefoot.serve.fleet import Fleet, Place, Replica, least_loaded
from surefoot.serve.footing import Job
from surefoot.serve.forward import forward
from surefoot.serve.link import Leg
from surefoot.serve.models import Models
from surefoot.serve.relay import relay
from surefoot.serve.settings import Settings
from surefoot.serve.shadow import Tap
from surefoot.serve.stored import keeper, response_id
from surefoot.serve.wires import WIRES

_LISTS = {"/v1/models": ("data", "id"), "/api/tags": ("models", "name"), "/api/ps": ("models", "name")}
_LIST_SECONDS = 10.0
_FOR_BROWSERS = ("access-control-", "vary")


class Dispatch:
    """One request."""

    def __init__(self, settings: Settings, fleet: Fleet, models: Models, client: Client, account: Account) -> None:
        self._settings, self._fleet, self._models = settings, fleet, models
        self._client, self._account = client, account
        self._places: list[Place] = []
        self.afterwards: Callable[[], None] | None = None
        """Slow work that completes the account."""
        self._headers = passed_on(client.request.headers, "host", "expect", WISH.lower())
        if settings.own_key:
            for name in ("Authorization", "X-Api-Key"):
                self._headers.popall(name, None)
            if settings.upstream_key and not client.preflight:
                self._headers["Authorization"] = f"Bearer {settings.upstream_key}"

    def _plain_headers(self) -> CIMultiDict[str]:
        """For requests whose replies the proxy has to read."""
        headers = passed_on(self._headers, "accept", "accept-encoding", "content-encoding")
        headers["Content-Type"] = "application/json"
        return headers

    async def run(self, data: bytes) -> None:
        request, body = self._client.request, None
        route = ROUTES.get(request.path) if request.method == "POST" else None
        try:
            if route is None or request.headers.get("Content-Encoding", "identity") != "identity":
                if request.method == "GET" and await self._merge_lists():
                    return
                if model := _named(data):
                    await self._find(model)
                raise Unsteerable("route")
            try:
                body = parse(data, route)
            except Unsteerable:
                await self._find(_named(data))
                raise
            ours = "surefoot" in body
            wished = wish(body, request.headers.get(WISH))
            data = msgspec.json.encode(body) if ours else data
            await self._find(body.get("model"))
            if not self._places:
                raise Unsteerable("model")
            steering = self._steering(body, wished)
            if any(name.lower().startswith("x-sglext-return-") for name in request.headers):
                raise Unsteerable("setting")
            ask = Ask.of(route, request.path, request.rel_url.raw_query_string, body)
            await self._steer(ask, steering, data)
        except Unsteerable as why:
            self._account.status, self._account.reason = "forwarded", why.reason
            streams = bool(body and body.get("stream", route == "ollama"))
            await self._forward(data, streams)

    async def _find(self, model: object) -> None:
        self._places = await self._fleet.places(model, self._plain_headers())
        self._account.model = self._places[0][1].name if self._places else ""

    def _steering(self, body: Body, wished: str | None) -> Steering:
        replica, card = self._places[0]
        names = [name for name, known in replica.cards.items() if known.name == card.name]
        names.sort(key=lambda name: name != body.get("model"))
        steering = self._models.steering(names, wished)
        if steering is None:
            raise Unsteerable("off")
        if steering.preset.calibrated:
            self._account.files = self._models.files(names)
        return steering

    async def _steer(self, ask: Ask, steering: Steering, data: bytes) -> None:
        settings, client, account = self._settings, self._client, self._account
        place = least_loaded(self._places)
        dialect = _able(place[0].dialect, ask)
        ask = ask if dialect.has_choices else replace(ask, n=1)
        account.preset, account.threshold = steering.preset.name, steering.threshold
        account.request, account.body = ask.request, ask.body
        if settings.shadow:
            account.status = account.reason = "shadow"
            self._headers.popall("Accept-Encoding", None)
            tap = Tap(ask)
            try:
                await self._forward(data, ask.stream, tap)
            finally:
                if tap.complete:
                    account.result, self.afterwards = "ok", partial(tap.estimate, steering, account)
            return
        places = [other for other in self._places if other[0].dialect is dialect]
        wire = WIRES[ask.route](ask, dialect, client.pending)
        job = Job(ask, client, wire, self._plain_headers(), places, steering, random.random() < settings.control)
        await relay(job, place, account, keep_text=bool(settings.record or settings.learn))

    async def _forward(self, data: bytes, streams: bool, tap: Tap | None = None) -> None:
        self._client.say(self._account.status, self._account.reason)
        request, serving = self._client.request, [replica for replica, _ in self._places]
        replicas, possible = serving or [self._fallback()], serving or self._fleet.replicas
        if (
            len(possible) > 1
            and not self._client.preflight
            and (kept := response_id(request.method, request.path, data))
        ):
            found = await keeper(kept, possible, self._plain_headers())
            replicas = [found] if found else replicas
        await forward(self._client, replicas, self._headers, data, self._account, streams=streams, tap=tap)

    def _fallback(self) -> Replica:
        """For a request that names no model: the first that is up, and speaks its kind of route."""
        native = self._client.ollama

        def rank(replica: Replica) -> tuple[bool, bool]:
            return not replica.link.up, native and not (replica.dialect and "ollama" in replica.dialect.routes)

        return min(self._fleet.replicas, key=rank)

    async def _merge_lists(self) -> bool:
        """Answer with the models of all upstreams. If none lists any, the request is forwarded like any other."""
        path, replicas = self._client.request.path, [replica for replica in self._fleet.replicas if replica.link.up]
        if path not in _LISTS or len(replicas) < 2:
            return False
        field, key = _LISTS[path]
        headers = CIMultiDict({"Content-Type": "application/json"})

        async def listed(replica: Replica) -> dict[str, Body]:
            try:
                leg = Leg(replica.link, _LIST_SECONDS)
                reply = await leg.call(path, self._plain_headers())
                said = leg.response.headers.items()
                headers.update({name: value for name, value in said if name.lower().startswith(_FOR_BROWSERS)})
                named = ((replica.renamed.get(entry[key], entry[key]), entry) for entry in reply[field])
                return {name: entry | {key: name} for name, entry in named if name}
            except (Broken, LookupError, TypeError):
                return {}

        merged = {name: entry for each in await asyncio.gather(*map(listed, replicas)) for name, entry in each.items()}
        if merged:
            self._account.status, self._account.reason, self._account.result = "forwarded", "route", "ok"
            self._client.say("forwarded", "route")
            kind = {"object": "list"} if field == "data" else {}
            await self._client.send(200, msgspec.json.encode(kind | {field: list(merged.values())}), headers)
        return bool(merged)


def _able(dialect: type[Dialect] | None, ask: Ask) -> type[Dialect]:
    if dialect is None or ask.route not in dialect.routes:
        raise Unsteerable("engine")
    if ask.tools and not dialect.calls_tools:
        raise Unsteerable("tools")
    return dialect


class _Named(msgspec.Struct):
    model: object = None


def _named(data: bytes) -> object:
    """The model in a body that is not otherwise read."""
    try:
        return msgspec.json.decode(data, type=_Named).model
    except (ValueError, RecursionError):
        return None
