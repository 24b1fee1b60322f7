"""The proxy in one process: its parts, the checks on every request, and draining."""

import asyncio
import logging
import socket
import traceback
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from time import monotonic
from typing import Any

from aiohttp import web

from surefoot.audit.judge import open_referee
from surefoot.errors import EngineError, SurefootError
from surefoot.serve.admission.desk import Desk
from surefoot.serve.admission.gauges import read_gauges, tell
from surefoot.serve.admission.seats import Admission
from surefoot.serve.apis import api_of
from surefoot.serve.auditing.audit_record import AuditRecord
from surefoot.serve.auditing.auditor import Auditor
from surefoot.serve.client import Client
from surefoot.serve.dashboard import figures
from surefoot.serve.dashboard.routes import OwnRoutes, is_own
from surefoot.serve.dispatch import Dispatch
from surefoot.serve.errors import ProxyError
from surefoot.serve.models import Models
from surefoot.serve.observe.log import Log
from surefoot.serve.observe.metrics import Metrics
from surefoot.serve.observe.request_record import RequestRecord
from surefoot.serve.replicas.fleet import Fleet
from surefoot.serve.replicas.replica import Replica
from surefoot.serve.settings import Settings
from surefoot.serve.state.database import shared_file
from surefoot.serve.state.store import Store

BODY_SECONDS = 60.0
"""The silence that a client is allowed while it sends its request."""
IDLE_SECONDS = 75.0  # longer than the 60 of most load balancers
_LAST_WORD_SECONDS = 1.0
_LONGEST_LINE = 64 << 10
_MOST_ESTIMATES = 1024
_EMBEDDED = "embedded"  # its label, since its address changes


class Proxy:
    """`async with` it to listen on a bound socket. Leaving drains it."""

    def __init__(self, settings: Settings, listener: socket.socket, folder: str | None = None, log: int = 2) -> None:
        self.settings, self._listener, self._folder = settings, listener, folder
        self._models, self._gate = Models(settings), settings.gate()
        self.metrics = metrics = Metrics(folder)
        self.log = Log(settings, lambda what: metrics.dropped.labels(what).inc(), log)
        self.admission = Admission(Desk(settings.room, settings.queue), metrics)
        self._cleanup = AsyncExitStack()
        self._requests: set[asyncio.Task[object]] = set()
        self._estimates: set[asyncio.Task[None]] = set()
        self._spoken: set[int] = set()  # ids of the connections that have made a request
        self._estimating = asyncio.Lock()
        self._engine_news: asyncio.Queue[Settings | None] = asyncio.Queue()
        self._engine_gone = False
        self._stranded: set[asyncio.Task[object]] = set()  # the requests that were open when it died
        self._reload_now = asyncio.Event()
        self._draining = self._stopping = self._judge_capped = False
        self._deadline, self._bad_upstreams = float("inf"), ""

    async def __aenter__(self) -> "Proxy":
        judging = self.settings.judge
        self._judge = judge = await self._cleanup.enter_async_context(open_referee(judging)) if judging else None
        file = self.settings.state or (self._folder and shared_file(self._folder))
        self.store = Store(file, self.settings, self.log.event, lambda: self.metrics.dropped.labels("state").inc())
        self._own = OwnRoutes(self.settings, self.store, self.metrics, self._replicas)
        self.auditor = Auditor(self._note_audit, judge, self.settings.audits_give_way)
        sharing = [await self.admission.share(self._folder)] if self._folder else []
        self.fleet = Fleet(self.settings, self._note_replica)
        app = web.Application()
        app.router.add_get("/health", self._health)
        app.router.add_route("*", "/{path:(?s:.*)}", self._handle)
        logger = logging.Logger("surefoot.serve", logging.WARNING)
        logger.addHandler(_Unquoted(self.log))
        self._runner = web.AppRunner(
            app,
            handler_cancellation=True,
            keepalive_timeout=IDLE_SECONDS,
            shutdown_timeout=_LAST_WORD_SECONDS,
            auto_decompress=False,
            max_line_size=_LONGEST_LINE,
            max_field_size=_LONGEST_LINE,
            access_log=None,
            logger=logger,
        )
        await self._runner.setup()
        self._watching = asyncio.create_task(read_gauges(self.fleet, self.admission))
        self._background = [*sharing, *map(asyncio.create_task, (self._follow(), self._reload(), self._close_silent()))]
        await self.fleet.surveyed()
        replicas = self.fleet.replicas
        unknown = [name for name in self.settings.models if not any(name in replica.cards for replica in replicas)]
        if unknown and all(replica.surveyed for replica in replicas):
            self.log.event("unknown_models", models=unknown, warning="These have settings, but no upstream lists them.")
        self._site = web.SockSite(self._runner, self._listener, backlog=2048)
        await self._site.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._draining = True
        self._deadline = min(self._deadline, monotonic() + self.settings.drain)
        await self._site.stop()
        self.log.event("draining", open=len(self._requests))
        while (self._requests or self._estimates) and monotonic() < self._deadline:
            await asyncio.sleep(0.02)
        self._stopping = True
        tasks = [*self._requests, *self._estimates, *self._background, self._watching]
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks, timeout=2 * _LAST_WORD_SECONDS)
        await self.auditor.close()
        await self._cleanup.aclose()
        await self._runner.cleanup()
        await self.fleet.close()
        await asyncio.to_thread(self.store.close)
        await asyncio.to_thread(self.log.close)

    def hurry(self) -> None:
        """Don't wait for the open requests."""
        self._deadline = 0.0

    def reload(self) -> None:
        self._reload_now.set()

    def follow(self, settings: Settings | None) -> None:
        """The embedded engine has died, or is back with these settings. Nothing more is sent to where it was."""
        self._engine_gone = True
        self._engine_news.put_nowait(settings)

    async def _follow(self) -> None:
        while True:
            settings = await self._engine_news.get()
            self.metrics.up.labels(_EMBEDDED).set(0)
            tasks = [self._watching, *self._requests, *self._estimates]
            self._stranded.update(self._requests)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=2 * _LAST_WORD_SECONDS)
            await self.auditor.close()
            await self.fleet.close()
            if settings and self._engine_news.empty():
                self.settings, self.fleet = settings, Fleet(settings, self._note_replica)
                self._watching = asyncio.create_task(read_gauges(self.fleet, self.admission))
                await self.fleet.surveyed()
                self._engine_gone = not self._engine_news.empty()

    async def _reload(self) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(self.settings.check_seconds):
                    await self._reload_now.wait()
            everything = self._reload_now.is_set()
            self._reload_now.clear()
            for model, error in await asyncio.to_thread(self._models.reload, everything):
                self.metrics.reloads.labels("error" if error else "ok").inc()
                self.log.event("reload_failed" if error else "reloaded", model=model, error=error)
            if self.settings.upstream_file:
                await self._reload_upstreams()

    async def _reload_upstreams(self) -> None:
        """A file that can't be used changes nothing, and is logged once."""
        try:
            self.fleet.replace(await asyncio.to_thread(self.settings.upstreams))
            self._bad_upstreams = ""
        except SurefootError as error:
            if str(error) != self._bad_upstreams:
                self.metrics.reloads.labels("error").inc()
                self.log.event("reload_failed", error=str(error))
            self._bad_upstreams = str(error)

    async def _close_silent(self) -> None:
        """Older releases of aiohttp wait for ever for a connection's first request."""
        silent: dict[int, Any] = {}
        while server := self._runner.server:
            await asyncio.sleep(IDLE_SECONDS)
            connections = {id(connection): connection for connection in server.connections}
            self._spoken &= connections.keys()
            earlier, silent = silent, {number: connections[number] for number in connections.keys() - self._spoken}
            for number in earlier.keys() & silent.keys():
                silent[number].force_close()

    def _note_replica(self, replica: Replica) -> None:
        http, kind = replica.http, replica.kind or replica.gateway
        self.admission.reconsider()
        if replica not in self.fleet.replicas:
            self.metrics.up.labels(http.name).set(float("nan"))  # with several workers it can't be taken away
            self.log.event("upstream_removed", upstream=http.name)
            return
        if replica.loads:
            tell(self.admission, replica, replica.loads)
        self.metrics.up.labels(_EMBEDDED if self.settings.model else http.name).set(http.up)
        self.store.note_models({name: card.name for name, card in replica.cards.items()})
        models = sorted({card.name for card in replica.cards.values()})
        self.log.event("upstream", upstream=http.name, up=http.up, engine=kind and kind.kind, models=models)
        if replica.renamed:
            warning = "An earlier upstream has another model by this name, and gets its requests."
            self.log.event("not_a_replica", upstream=http.name, names=replica.renamed, warning=warning)

    def _replicas(self) -> list[figures.Figures]:
        shown = (
            figures.replica(each, self.admission.states, bool(self.settings.model)) for each in self.fleet.replicas
        )
        return [each | {"up": each["up"] and not self._engine_gone} for each in shown]

    def _note_audit(self, done: AuditRecord) -> None:
        self.metrics.count_audit(done)
        self.store.note_audit(done)
        if self._judge and self._judge.capped and not self._judge_capped:
            self._judge_capped = True
            self.log.event("judge_capped", warning=self._judge.capped)
        self.log.audit(done)

    async def _health(self, request: web.Request) -> web.Response:
        self._spoken.add(id(request.protocol))
        if fault := self._gate.refusal(request.headers, needs_key=False):
            return web.json_response(api_of(request.path).error(fault), status=fault.status)
        up = 0 if self._engine_gone else sum(replica.http.up for replica in self.fleet.replicas)
        status = "draining" if self._draining else "ok" if up else "no_upstream"
        body = {"status": status, "upstreams": len(self.fleet.replicas), "up": up}
        return web.json_response(body, status=200 if status == "ok" else 503)

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        self._spoken.add(id(request.protocol))
        if is_own(request.path):
            response = await self._own.answer(request)
            if response.status in (401, 403):
                self.log.event("refused", method=request.method, path=request.path[:200], code=response.status)
            return response
        client = Client(request, self.settings.timeout, closing=self._draining)
        task, record = asyncio.current_task(), RequestRecord(request.method, request.path)
        assert task
        self._requests.add(task)
        self.metrics.open.inc()
        client.id = record.id
        dispatch = Dispatch(
            self.settings, self.fleet, self.admission, self._models, lambda: self.store.rules, client, record
        )
        try:
            await self._answer(dispatch, client, record)
        except ConnectionError:
            client.abort()
        finally:
            self._requests.discard(task)
            self._stranded.discard(task)
            self.metrics.open.dec()
            record.seconds = monotonic() - record.started
            record.code = client.response.status if client.started else None
            self._close_record(record, dispatch.afterwards)
            if dispatch.audit:
                self.auditor.add(dispatch.audit)
        return client.response

    async def _answer(self, dispatch: Dispatch, client: Client, record: RequestRecord) -> None:
        seconds, gone = None, self._engine_gone
        try:
            data = await self._read(client)
            if gone:
                raise _restarting()
            await dispatch.run(data)
            return
        except ProxyError as error:
            fault = error
        except EngineError as error:
            fault = ProxyError.of(error)
        except ConnectionError:
            raise
        except asyncio.CancelledError:
            if not (self._stopping or asyncio.current_task() in self._stranded):
                raise
            fault = ProxyError(503, "shutting_down", "The proxy is shutting down.") if self._stopping else _restarting()
            seconds = _LAST_WORD_SECONDS
        except RecursionError:  # a request's own depth has been checked
            fault = ProxyError(502, "upstream_error", "The upstream sent JSON that is nested too deeply.")
        except Exception as error:
            self.log.event("bug", id=record.id, error=type(error).__name__, at=traceback.format_tb(error.__traceback__))
            fault = ProxyError(500, "internal_error", "The proxy failed on this request.")
        record.result = "error"
        record.error = fault.code if record.status == "refused" and fault.status < 500 else str(fault)  # it may quote
        record.reason = record.reason or fault.code
        client.say(record.status, record.reason)
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await client.fail(fault)

    async def _read(self, client: Client) -> bytes:
        request, limit = client.request, self.settings.max_body * (1 << 20)
        data = bytearray()
        try:
            if fault := self._gate.refusal(request.headers, needs_key=not client.preflight):
                raise fault
            if ".." in request.path.split("/"):
                raise ProxyError(400, "invalid_path", "A path can't hold '..'.")
            while max(request.content_length or 0, len(data)) <= limit:
                async with asyncio.timeout(min(BODY_SECONDS, self.settings.timeout)):
                    if not (more := await request.content.readany()):
                        return bytes(data)
                data += more
            raise ProxyError(
                413, "request_too_large", f"The request is over the limit of {self.settings.max_body:g} MB."
            )
        except TimeoutError as error:
            raise ProxyError(408, "request_timeout", "The request did not arrive in time.") from error
        except web.RequestPayloadError as error:
            raise ProxyError(400, "invalid_request", "The request's body is not well formed.") from error
        finally:
            if not request.content.at_eof():
                client.response.force_close()

    def _close_record(
        self, record: RequestRecord, afterwards: Callable[[asyncio.Lock], Awaitable[None]] | None
    ) -> None:
        if afterwards and len(self._estimates) < _MOST_ESTIMATES:
            task = asyncio.create_task(self._estimate(record, afterwards))
            self._estimates.add(task)
            task.add_done_callback(self._estimates.discard)
            return
        if afterwards:
            self.metrics.dropped.labels("estimate").inc()
        self.metrics.count(record)
        self.log.request(record)
        self.store.note_request(record)

    async def _estimate(self, record: RequestRecord, work: Callable[[asyncio.Lock], Awaitable[None]]) -> None:
        try:
            await work(self._estimating)
        except Exception as error:
            record.warning, record.choices = f"{type(error).__name__}: {error}", []
            self.metrics.dropped.labels("estimate").inc()
        finally:
            self._close_record(record, None)


def _restarting() -> ProxyError:
    message = "The embedded engine has died, and is being started again."
    return ProxyError(503, "engine_restarting", message, headers={"Retry-After": "5"})


class _Unquoted(logging.Handler):
    """aiohttp's messages about bad HTTP quote the request, key and all, so only their kind is logged."""

    def __init__(self, log: Log) -> None:
        super().__init__()
        self._log = log

    def emit(self, record: logging.LogRecord) -> None:
        kind = record.exc_info[0] if record.exc_info else None
        self._log.event("bad_http", error=kind and kind.__name__)
