"""One request's way through the proxy: it is read, and then steered, shadowed or forwarded."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial

from multidict import CIMultiDict

from surefoot.engines.base import Body
from surefoot.engines.ollama import Ollama
from surefoot.engines.server import Card
from surefoot.engines.token_ids import RANK
from surefoot.errors import EngineError, SurefootError
from surefoot.presets import OFF, check_choice
from surefoot.run.capabilities import Unsteerable
from surefoot.run.tasks import aside
from surefoot.serve.admission.chats import names_of
from surefoot.serve.admission.messages import Precedence
from surefoot.serve.admission.seats import Admission, Places, Seat
from surefoot.serve.apis import STEERED
from surefoot.serve.apis.base import ClientRequest
from surefoot.serve.auditing.auditor import AuditJob
from surefoot.serve.bodies import STEERED_BYTES, Received, receive
from surefoot.serve.choice import Choice, choose
from surefoot.serve.client import PRESET, Client, passed_on
from surefoot.serve.errors import ProxyError
from surefoot.serve.forward import WHOLE_REPLY, forward
from surefoot.serve.gate import client_of, key_of
from surefoot.serve.models import Models
from surefoot.serve.observe.request_record import RequestRecord
from surefoot.serve.observe.shadow import ShadowReader
from surefoot.serve.observe.usage import GENERATING
from surefoot.serve.replicas.fleet import Fleet, past_gateways
from surefoot.serve.replicas.lists import merged_list
from surefoot.serve.replicas.replica import Place, Replica, least_loaded
from surefoot.serve.replicas.stored import keeper, response_id
from surefoot.serve.settings import Settings
from surefoot.serve.state.rules import Overrides
from surefoot.serve.steering import SteeredReply

_READ_AT_ONCE = 64 << 10  # bytes; more is read in a thread, which Python code shares with the streams


class Dispatch:
    def __init__(
        self,
        settings: Settings,
        fleet: Fleet,
        admission: Admission,
        models: Models,
        rules: Callable[[], Overrides],
        client: Client,
        record: RequestRecord,
    ) -> None:
        self._settings, self._fleet, self._models, self._rules = settings, fleet, models, rules
        self._client, self._record = client, record
        self._admission = admission
        self._seat: Seat | None = None
        self._places: list[Place] = []
        self._body: Body = {}
        self._streams = False
        self.audit: AuditJob | None = None
        given = client.request.headers
        record.client = client_of(key_of(given) or given.get("Authorization", "").partition(" ")[2])
        self.afterwards: Callable[[asyncio.Lock], Awaitable[None]] | None = None
        """Slow work that completes the record. It computes only while it holds the lock."""
        self._headers = passed_on(client.request.headers, "host", "expect", PRESET.lower())
        if settings.replaces_keys:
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
        try:
            await self._run(data)
        finally:
            if self._seat:
                self._seat.release()
                self._record.waited = self._seat.waited

    async def _run(self, data: bytes) -> None:
        client, record, http = self._client, self._record, self._client.request
        if http.method == "GET" and (merged := await merged_list(http.path, self._fleet, self._plain_headers())):
            record.status, record.reason, record.result = "forwarded", "route", "ok"
            client.say(record.status, record.reason)
            return await client.send(200, *merged)
        plain = http.headers.get("Content-Encoding", "identity") == "identity"
        steerable = plain and http.method == "POST" and http.path in STEERED
        received = await receive(data, steerable)
        data, body = received.data, received.fields
        if received.whole:
            client.api.check(body)
        read = steerable and (received.whole or received.large)
        wished = _wished(body.pop("surefoot", None), http.headers.get(PRESET)) if read else None
        if (model := body.get("model")) or steerable:
            self._places = await self._fleet.places(model, self._plain_headers())
            record.model = self._places[0][1].name if self._places else ""
        if model and received.whole and not http.path.startswith("/api/") and "autoload" not in http.query:
            self._places = await past_gateways(self._places, self._plain_headers())
        self._body, self._streams = body, read and bool(body.get("stream", client.api.streams_unasked))
        chosen = await self._screen(received, wished) if read else "setting" if steerable else "route"
        if not isinstance(chosen, str) and self._settings.shadow:
            return await self._shadow(data, *chosen)
        if reason := chosen if isinstance(chosen, str) else await self._steer(*chosen[1:]):
            record.status, record.reason = "forwarded", reason
            await self._forward(data, self._streams)
        return None

    def _serving(self) -> list[Place]:
        """The model's replicas now. A request stays with the gateway that it has been given, or away from all."""
        replica, card = self._places[0]
        now = [] if replica.gateway or replica.is_behind else self._fleet.serving(card.name)
        return [place for place in now if not place[0].gateway] or self._places

    async def _sit_down(self, places: Places) -> Seat:
        """Wait for a turn. Clients are told apart by their key and their address."""
        http, body = self._client.request, self._body
        given = str(http.headers.get(RANK, body.get("routed_dp_rank", body.get("data_parallel_rank"))))
        rank = int(given) if given.isdecimal() and len(given) < 6 else None
        self._seat = seat = Seat(self._admission, places, f"{self._record.client} {http.remote}", rank)
        seat.chat = names_of(body, self._record.client)
        self._client.on_stall.append(seat.stand_up)
        try:
            await seat.take(Precedence.NEW, self._settings.timeout * (1 if self._streams else WHOLE_REPLY))
        except ProxyError:
            self._record.status, self._record.reason = "refused", None
            raise
        return seat

    async def _screen(self, received: Received, wished: str | None) -> tuple[Place, ClientRequest, Choice] | str:
        """Where and how it is to be steered, or why it can't be."""
        http, record, body, places = self._client.request, self._record, received.fields, self._places
        if not places and self._settings.shadow and not ((other := self._fallback()).kind or other.gateway):
            places = [(other, Card(""))]  # an unknown engine need not list its models
        if not places:
            return "model"
        replica, card = places[0]
        names = [name for name, known in replica.cards.items() if known.name == card.name]
        names.sort(key=lambda name: name != body.get("model"))
        if choose(self._models, self._rules(), names, record, wished) is None:
            return "off"
        if received.large:
            return "size"
        read = partial(self._client.api.read, http.path, http.rel_url.raw_query_string, body)
        try:
            request = await aside(read) if len(received.data) > _READ_AT_ONCE else read()
        except Unsteerable as why:
            return str(why)
        if len(received.data) * request.n > STEERED_BYTES:
            return "size"
        replica, card = place = (
            least_loaded(places) if self._settings.shadow else (await self._sit_down(self._serving)).place
        )
        if (choice := choose(self._models, self._rules(), names, record, wished)) is None:  # since it has waited
            return "off"
        if replica.kind is None and not self._settings.shadow:
            return "engine"
        request.upstream.headers = self._plain_headers()
        if replica.kind and (reason := replica.capabilities(card).engine.forwards(request.upstream)):
            return reason
        record.preset = choice.steering.preset.name
        record.request, record.body = request.asked, request.upstream.body
        record.files = self._models.files(names) if choice.steering.preset.calibrated else {}
        return place, request if not replica.kind or replica.kind.has_choices else replace(request, n=1), choice

    async def _steer(self, request: ClientRequest, choice: Choice) -> str | None:
        """Returns why it has to be forwarded after all, if it has. Then the client has had nothing."""
        settings, seat = self._settings, self._seat
        assert seat
        kind = seat.place[0].kind
        seat.places = lambda: [other for other in self._serving() if other[0].kind is kind]
        reply = SteeredReply(request, choice, self._client, self._record, seat, random.random() < settings.control)
        audited = random.random() < settings.audit
        reason = await reply.run(
            keep_text=bool(settings.record or settings.learn or settings.keep_text), audited=audited
        )
        self.audit = reply.audit() if audited and not reason else None
        return reason

    async def _shadow(self, data: bytes, place: Place, request: ClientRequest, choice: Choice) -> None:
        record, reader = self._record, ShadowReader(request, self._client.api)
        record.status, record.reason, record.left_out = "shadow", "shadow" if place[0].kind else "engine", "unread"
        self._headers.popall("Accept-Encoding", None)

        async def estimate(lock: asyncio.Lock) -> None:
            used = next((each for each in self._places if each[0].http.name == record.upstream), place)
            if reason := await _why_forwarded(used, request):
                record.reason = record.left_out = reason
                return
            async with lock:  # more threads would only take the interpreter from the streams
                await aside(partial(reader.estimate, choice.steering, record))
            record.left_out = None

        try:
            await self._forward(data, request.stream, reader)
        finally:
            if reader.complete:
                record.result, self.afterwards = "ok", estimate

    async def _forward(self, data: bytes, streams: bool, shadow: ShadowReader | None = None) -> None:
        client, serving = self._client, [replica for replica, _ in self._places]
        replicas, possible = serving or [self._fallback()], serving or self._fleet.replicas
        kept = (
            len(possible) > 1 and not client.preflight and response_id(client.request.method, client.request.path, data)
        )
        if found := await keeper(kept, possible, self._plain_headers()) if kept else None:
            replicas = [found]
        generates = client.request.method == "POST" and GENERATING.search(client.request.path)
        if generates and serving and not self._settings.shadow:
            places = (lambda: [each for each in self._places if each[0] is found]) if found else self._serving
            if not self._seat:
                await self._sit_down(places)
            elif found:
                self._seat.places = places
                await self._seat.take(Precedence.BEGUN)
        client.say(self._record.status, self._record.reason)
        seat = self._seat
        await forward(client, replicas, self._headers, data, self._record, streams=streams, shadow=shadow, seat=seat)

    def _fallback(self) -> Replica:
        """For a request that names no model: the first that is up, and speaks its kind of route."""
        native = self._client.api.route == "ollama"
        return min(self._fleet.replicas, key=lambda each: (not each.http.up, native and each.kind is not Ollama))


def _wished(given: object, header: str | None) -> str | None:
    """The preset that a request names, or "off"."""
    if given is None and (given := header or None) is None:
        return None
    if not isinstance(given, str) and given is not False:
        raise ProxyError(400, "invalid_preset", """'surefoot' must be a preset's name, "off" or false.""")
    try:
        return check_choice(OFF if given is False else given.strip().lower())
    except SurefootError as error:
        raise ProxyError(400, "invalid_preset", str(error)) from error


async def _why_forwarded(place: Place, request: ClientRequest) -> str | None:
    """Make the trials that steering would, where the reply has just been made and so its prompt is in the cache."""
    replica, card = place
    if replica.kind is None:
        return None
    request.upstream.reads_prompt = False
    try:
        await replica.capabilities(card).establish(request.upstream)
    except Unsteerable as why:
        return str(why)
    except EngineError:
        return "cannot_resume"
    return None
