"""The proxy's own routes, of which none is ever forwarded. Keys come only in headers, which no other site can send."""

import asyncio
import sqlite3
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from surefoot import __version__
from surefoot.errors import SurefootError
from surefoot.serve.apis import api_of
from surefoot.serve.dashboard import figures
from surefoot.serve.dashboard.document import document
from surefoot.serve.errors import ProxyError
from surefoot.serve.gate import client_of
from surefoot.serve.observe import savings, standing
from surefoot.serve.observe.metrics import Metrics
from surefoot.serve.settings import Settings
from surefoot.serve.state import rules, sums, texts
from surefoot.serve.state.store import Store

T = TypeVar("T")
ROOT = "/surefoot"
_LIVE = f"{ROOT}/live"
_LONGEST_BODY = 16 << 10
_BODY_SECONDS, _SCRAPE_SECONDS = 10.0, 2.0
_SHOWN_TEXTS = 20
_PRIVATE = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}


class _Order(msgspec.Struct, forbid_unknown_fields=True):
    model: str | None = None
    kind: str | None = None
    client: str | None = None
    key: str | None = None
    preset: str | None = None
    max_loss: float | None = None
    clear: bool = False
    note: str = ""


class _Undo(msgspec.Struct, forbid_unknown_fields=True):
    change: int


def is_own(path: str) -> bool:
    path = "/" + path.lstrip("/")
    return path in (ROOT, "/metrics") or path.startswith(f"{ROOT}/")


class OwnRoutes:
    def __init__(self, settings: Settings, store: Store, metrics: Metrics, replicas: Callable[[], list[Any]]) -> None:
        self._settings, self._store, self._metrics = settings, store, metrics
        self._gate, self._replicas = settings.gate(), replicas
        self._reading = asyncio.Lock()  # so that however many ask for figures, a change waits for only one
        self._routes: dict[str, tuple[str, bool, Callable[[web.Request], Awaitable[Any]]]] = {
            _LIVE: ("GET", False, self._live),
            "/metrics": ("GET", False, self._scrape),
            f"{ROOT}/savings": ("GET", False, self._savings),
            f"{ROOT}/overview": ("GET", False, self._overview),
            f"{ROOT}/texts": ("GET", True, self._texts),
            f"{ROOT}/controls": ("POST", True, self._control),
            f"{ROOT}/undo": ("POST", True, self._undo),
        }
        """Each with its method, and whether it is the operator's alone."""

    async def answer(self, request: web.Request) -> web.Response:
        try:
            found = await self._route(request)
            response = found if isinstance(found, web.Response) else _json(found)
        except (ProxyError, SurefootError, sqlite3.Error, TimeoutError) as error:
            fault = _as_fault(error)
            response = _json(api_of(request.path).error(fault), fault.status)
        response.headers.update(_PRIVATE)
        if response.status == 401:
            response.headers["WWW-Authenticate"] = "Bearer"
        if not request.content.at_eof():
            response.force_close()
        return response

    async def _route(self, request: web.Request) -> Any:
        method, operator = (
            "GET" if request.method == "HEAD" else request.method,
            self._gate.is_operator(request.headers),
        )
        fault = None if operator else self._gate.refusal(request.headers, needs_key=request.path != _LIVE)
        if (method, request.path) == ("GET", ROOT):
            return web.Response(status=308, headers={"Location": f".{ROOT}/"})
        if (method, request.path) == ("GET", f"{ROOT}/"):  # a browser can't send a key until it has the form for one
            body, headers = document()
            return web.Response(body=body, headers=headers, status=fault.status if fault else 200)
        if fault:
            raise fault
        if request.path not in self._routes:
            raise ProxyError(404, "not_found", f"The proxy has no such route. Its page is at {ROOT}/.")
        wanted, guarded, handle = self._routes[request.path]
        if method != wanted:
            raise ProxyError(405, "method_not_allowed", f"This route takes {wanted}.")
        if guarded and not operator:
            unset = "" if self._settings.admin_key else ", and the proxy was started without one"
            raise ProxyError(403, "operator_only", f"This needs the operator's key, SUREFOOT_ADMIN_KEY{unset}.")
        return await handle(request)

    async def _read(self, work: Callable[[sqlite3.Connection], T]) -> T:
        async with self._reading:
            return await self._store.read(work)

    async def _live(self, _: web.Request) -> Any:
        return {"status": "alive"}

    async def _scrape(self, _: web.Request) -> web.Response:
        """The counters are given even while the state can't be read."""
        stored = b""
        with suppress(sqlite3.Error, SurefootError, TimeoutError):
            stored = await asyncio.wait_for(self._read(standing.exposed), _SCRAPE_SECONDS)
        text = await asyncio.to_thread(generate_latest, self._metrics.registry)
        return web.Response(body=text + stored, headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _savings(self, _: web.Request) -> Any:
        entries = savings.summarise(await self._read(lambda db: sums.savings(db, sums.ALL, self._settings.mode)))
        return {"models": [entry | {"summary": savings.sentence(entry)} for entry in entries]}

    async def _overview(self, request: web.Request) -> Any:
        settings, query, operator = self._settings, request.query, self._gate.is_operator(request.headers)
        if (period := sums.PERIODS.get(query.get("period", "week"))) is None:
            raise SurefootError(f"The period must be one of {', '.join(sums.PERIODS)}.")
        chosen = query.get("model"), query.get("kind")
        found = await self._read(
            lambda db: figures.traffic(db, settings, period, *chosen) | figures.steering(db, operator)
        )
        told = {name: getattr(settings, name) for name in ("shadow", "control", "audit", "keep_text")}
        told |= {name: bool(getattr(settings, name)) for name in ("judge", "admin_key")}
        return found | {
            "version": __version__,
            "operator": operator,
            "settings": told | {"lasting": bool(settings.state)},
            "state": {"fault": self._store.fault},
            "replicas": self._replicas(),
        }

    async def _texts(self, _: web.Request) -> Any:
        return await self._read(lambda db: texts.recent(db, self._store.keep_seconds, _SHOWN_TEXTS))

    async def _control(self, request: web.Request) -> Any:
        order = await _body(request, _Order)
        control = rules.ordered(order.preset, order.max_loss, order.clear)
        if order.key is not None and (order.client is not None or not order.key.strip()):
            raise SurefootError("Give either a client's id or its key.")

        def work(db: sqlite3.Connection) -> rules.Change | None:
            client = None if order.client is None else rules.known_client(db, order.client)
            subject = rules.subject_of(db, order.model, client_of(order.key) if order.key else client, order.kind)
            return rules.change(db, subject, control, "route", order.note)

        return _told(await self._store.change(work))

    async def _undo(self, request: web.Request) -> Any:
        number = (await _body(request, _Undo)).change
        return _told(await self._store.change(lambda db: rules.undo(db, number, "route")))


def _told(change: rules.Change | None) -> Any:
    return {"change": change and change.as_fields()}


def _json(value: Any, status: int = 200) -> web.Response:
    return web.json_response(value, status=status)


def _as_fault(error: Exception) -> ProxyError:
    if isinstance(error, ProxyError):
        return error
    if isinstance(error, SurefootError):
        return ProxyError(400, "invalid_request", str(error))
    return ProxyError(503, "state_failed", f"The state can't be used just now: {str(error) or 'it does not answer'}.")


async def _body(request: web.Request, shape: type[T]) -> T:
    data = b""
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            while len(data) <= _LONGEST_BODY and (more := await request.content.readany()):
                data += more
        if len(data) > _LONGEST_BODY:
            raise ProxyError(413, "request_too_large", f"This route takes {_LONGEST_BODY >> 10} KB.")
        return msgspec.json.decode(data, type=shape)
    except TimeoutError as error:
        raise ProxyError(408, "request_timeout", "The request did not arrive in time.") from error
    except (ValueError, RecursionError, web.RequestPayloadError) as error:
        raise ProxyError(400, "invalid_request", f"The request can't be read: {str(error)[:200]}.") from error
