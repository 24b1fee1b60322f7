"""The connection to a client: headers go out with the first bytes, and a slow reader holds its upstream back."""

import asyncio
from collections.abc import Mapping
from typing import Any

import msgspec
from aiohttp import web
from multidict import CIMultiDict

from surefoot.serve.faults import Fault, Refused

WISH = "X-Surefoot"
STATUS = "X-Surefoot-Status"
REASON = "X-Surefoot-Reason"
ID = "X-Surefoot-Id"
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
        self.ollama = request.path.startswith("/api/")
        self.id = ""
        self.started = False
        self.untouched = False
        """Whether the body is an upstream's, to which nothing can be added."""
        self.pending: list[bytes] = []
        self._starting = asyncio.Lock()
        self._said: dict[str, str] = {}
        if closing:
            self.response.force_close()

    def say(self, status: str, reason: str | None = None) -> None:
        """Whether the request is steered, as far as is known when the headers go."""
        self._said = {STATUS: status, ID: self.id} | ({REASON: reason} if reason else {})

    def head(self, status: int, headers: Mapping[str, str], length: int | None = None) -> None:
        if not self.started:
            self.response.set_status(status)
            self.response.headers.clear()
            self.response.headers.extend(passed_on(headers))
            self.response.content_length = length

    async def flush(self) -> None:
        """Send what is pending. Raises ConnectionError if the client has left, or reads nothing for too long."""
        if not self.response.prepared or self._starting.locked():
            await self.start()
        if not self.pending:
            return
        data = b"".join(self.pending)
        self.pending.clear()
        transport = self.request.transport
        if transport is None or (len(data) < 1 << 14 and not transport.get_write_buffer_size()):
            await self.response.write(data)  # this can't fill the buffer, so it needs no timer
            return
        try:
            async with asyncio.timeout(self._timeout):
                await self.response.write(data)
        except TimeoutError as error:
            self.abort()
            raise ConnectionAbortedError from error

    async def start(self) -> None:
        async with self._starting:
            if not self.started:
                self.started = True
                self.response.headers.update(self._said)
                await self.response.prepare(self.request)

    async def finish(self) -> None:
        await self.flush()
        try:
            async with asyncio.timeout(self._timeout):
                await self.response.write_eof()
        except TimeoutError as error:
            self.abort()
            raise ConnectionAbortedError from error

    async def send(self, status: int, data: bytes, headers: Mapping[str, str]) -> None:
        """A whole reply."""
        self.head(status, headers, len(data))
        self.pending[:] = [data]
        await self.finish()

    async def send_json(self, status: int, value: Any) -> None:
        await self.send(status, msgspec.json.encode(value), {"Content-Type": "application/json"})

    async def fail(self, fault: Fault) -> None:
        """An error status if nothing has been sent, and otherwise an error where the ending would have been."""
        if self.started and self.untouched:
            self.cut_off()
        elif self.started or self.pending:
            data = msgspec.json.encode(fault.body(self.ollama))
            self.pending.append(data + b"\n" if self.ollama else b"data: %b\n\n" % data)
            await self.finish()
        elif isinstance(fault, Refused):
            await self.send(fault.status, fault.data, fault.headers)
        else:
            await self.send_json(fault.status, fault.body(self.ollama))

    def abort(self) -> None:
        if self.request.transport:
            self.request.transport.abort()

    def cut_off(self) -> None:
        """Hang up after what was written, without the end of the body, so that it can't be taken for whole."""
        if transport := self.request.transport:
            transport.close()
            asyncio.get_running_loop().call_later(min(self._timeout, 10), transport.abort)
