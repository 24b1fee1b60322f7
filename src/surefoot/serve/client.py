"""The connection to a client: headers go out with the first bytes, and a slow reader holds its upstream back."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import msgspec
from aiohttp import web
from multidict import CIMultiDict

from surefoot.errors import RefusedError
from surefoot.serve.apis import api_of
from surefoot.serve.apis.base import Api
from surefoot.serve.errors import ProxyError

PRESET = "X-Surefoot"
STATUS = "X-Surefoot-Status"
REASON = "X-Surefoot-Reason"
ID = "X-Surefoot-Id"
STALL_SECONDS = 1.0
_LITTLE = 1 << 14
_HOP_BY_HOP = frozenset(
    ("connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "te", "trailer", "transfer-encoding")
) | {"upgrade", "content-length"}


def passed_on(headers: Mapping[str, str], *without: str) -> CIMultiDict[str]:
    """The headers that are meant for the far end. Names in `without` are in lower case."""
    named = {name.strip() for name in headers.get("Connection", "").lower().split(",")}
    dropped = _HOP_BY_HOP.union(named, without)
    return CIMultiDict((name, value) for name, value in headers.items() if name.lower() not in dropped)


class Client:
    def __init__(self, request: web.BaseRequest, timeout: float, closing: bool) -> None:
        self.request, self._timeout = request, timeout
        self.response = web.StreamResponse()
        self.api = api_of(request.path)
        self.reply: Api | None = None
        """What writes a steered reply."""
        self.id = ""
        self.started = False
        self.untouched = False
        """Whether the body is an upstream's, to which nothing can be added."""
        self.pending: list[bytes] = []
        self.on_stall: list[Callable[[], None]] = []
        """What it gives up once it stops reading, since its engine runs on and is soon free for others."""
        self._starting = asyncio.Lock()
        self._direct: asyncio.Transport | None = None
        self._said: dict[str, str] = {}
        if closing:
            self.response.force_close()

    @property
    def preflight(self) -> bool:
        """Whether this is a browser asking if it may send a request, which it does without any key."""
        request = self.request
        asks = request.method == "OPTIONS" and "Access-Control-Request-Method" in request.headers
        return asks and not request.body_exists

    def say(self, status: str, reason: str | None = None) -> None:
        """Whether the request is steered, as far as is known when the headers go."""
        self._said = {STATUS: status, ID: self.id} | ({REASON: reason} if reason else {})

    def head(self, status: int, headers: Mapping[str, str], length: int | None = None) -> None:
        if not self.started:
            self.response.set_status(status)
            self.response.headers.clear()
            self.response.headers.extend(passed_on(headers))
            self.response.content_length = length

    def flush_now(self) -> bool:
        """The usual case of `flush`, done cheaply: a little to send, and room for it. Returns whether it applied."""
        transport, data = self._direct, b"".join(self.pending)
        if (
            transport is None
            or transport.is_closing()
            or transport.get_write_buffer_size()
            or not 0 < len(data) < _LITTLE
        ):
            return False
        self.pending.clear()
        transport.write(b"%x\r\n%b\r\n" % (len(data), data))
        return True

    async def flush(self) -> None:
        """Send what is pending. Raises ConnectionError if the client has left, or reads nothing for too long."""
        await self.start()
        if self.pending:
            data = b"".join(self.pending)
            self.pending.clear()
            await self._in_time(self.response.write(data))
            if self.response.headers.get("Transfer-Encoding") == "chunked":  # and now the headers have surely gone
                self._direct = self.request.transport

    async def _in_time(self, writing: Awaitable[None]) -> None:
        stalled = asyncio.get_running_loop().call_later(STALL_SECONDS, self._stall)
        try:
            async with asyncio.timeout(self._timeout):
                await writing
        except TimeoutError as error:
            self.abort()
            raise ConnectionAbortedError from error
        finally:
            stalled.cancel()

    def _stall(self) -> None:
        for give_up in self.on_stall:
            give_up()

    async def start(self) -> None:
        async with self._starting:
            if not self.started:
                self.started = True
                self.response.headers.update(self._said)
                await self.response.prepare(self.request)

    async def finish(self) -> None:
        await self.flush()
        await self._in_time(self.response.write_eof())

    async def send(self, status: int, data: bytes, headers: Mapping[str, str]) -> None:
        """A whole reply."""
        self.head(status, headers, len(data))
        self.pending[:] = [data]
        await self.finish()

    async def send_json(self, status: int, value: Any, headers: Mapping[str, str] | None = None) -> None:
        await self.send(status, msgspec.json.encode(value), {**(headers or {}), "Content-Type": "application/json"})

    async def fail(self, fault: ProxyError) -> None:
        """An error status if nothing has been sent, and otherwise an error where the ending would have been."""
        if self.started and self.untouched:
            self.cut_off()
        elif self.reply and (self.started or self.pending):
            self.reply.fail(fault)
            await self.finish()
        elif not isinstance(refusal := fault.upstream, RefusedError):
            await self.send_json(fault.status, self.api.error(fault), fault.headers)
        elif self.api.translated:  # the upstream's answer is in the shape of another route
            headers = passed_on(refusal.headers, "content-type")
            await self.send_json(refusal.status, self.api.error(fault), headers)
        else:
            await self.send(refusal.status, refusal.data, refusal.headers)

    def abort(self) -> None:
        if self.request.transport:
            self.request.transport.abort()

    def cut_off(self) -> None:
        """Hang up after what was written, without the end of the body, so that it can't be taken for whole."""
        if transport := self.request.transport:
            transport.close()
            asyncio.get_running_loop().call_later(min(self._timeout, 10), transport.abort)
