"""HTTP to one upstream. Every wait has a deadline, and every fault becomes a `Broken`."""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from time import monotonic
from typing import Any

import aiohttp
import msgspec
from yarl import URL

from surefoot.serve.faults import Broken, Refused, Unreachable
from surefoot.serve.listener import Listener, Take

Headers = Mapping[str, str]

CONNECT_SECONDS = 5.0
DOWN_SECONDS = 10.0
"""The silence that a leg is allowed once its replica fails its health checks, if it has somewhere else to go."""
_MAX_REPLY = 64 << 20
_MAX_REFUSAL = 1 << 20
_BUFFER = 32 << 10  # what is read ahead for a slow client
_LATE = "did not answer in time"


def never() -> bool:
    return False


def _session(reuse: bool) -> aiohttp.ClientSession:
    # Idle connections are let go before uvicorn and llama.cpp drop them, which both do after 5 seconds.
    keeping: dict[str, Any] = {"keepalive_timeout": 2} if reuse else {"force_close": True}
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, **keeping),
        timeout=aiohttp.ClientTimeout(total=None, connect=CONNECT_SECONDS),
        cookie_jar=aiohttp.DummyCookieJar(),  # one client's cookies are not the next one's
        auto_decompress=False,
        skip_auto_headers=("Accept-Encoding", "Content-Type"),
        read_bufsize=_BUFFER,
    )


class Link:
    def __init__(self, url: str, timeout: float) -> None:
        self.url, self.timeout = url, timeout
        self.up = True
        self.legs: set[Leg] = set()
        # Closing its connection is what aborts a leg, and one that may have been sent can't be sent again.
        self.fresh, self._reused = _session(reuse=False), _session(reuse=True)

    async def close(self) -> None:
        await self.fresh.close()
        await self._reused.close()

    async def call(
        self,
        path: str,
        headers: Headers,
        body: Any = None,
        seconds: float | None = None,
        can_move: Callable[[], bool] = never,
    ) -> Any:
        """GET, or POST `body`, on a route that changes nothing. Returns the JSON reply, or None if it is empty."""
        try:
            return await Leg(self, seconds, can_move).call(path, headers, body, self._reused)
        except Broken as fault:
            if not isinstance(fault.__cause__, aiohttp.ClientError) or isinstance(fault, Unreachable):
                raise
        return await Leg(self, seconds, can_move).call(path, headers, body)  # the server may have dropped the other

    def enforce_deadlines(self) -> None:
        """Called every so often, which costs far less than a timer for each chunk."""
        now = monotonic()
        for leg in list(self.legs):
            silence = leg.silence(now)
            # A replica may fail a check only because it is busy, which is no reason to fail its requests.
            if silence > leg.patience or (silence > DOWN_SECONDS and not self.up and leg.can_move()):
                leg.expire()


class Leg:
    """One request to an upstream. Whoever makes one closes it."""

    def __init__(self, link: Link, patience: float | None = None, can_move: Callable[[], bool] = never) -> None:
        self._link = link
        self.patience = patience or link.timeout
        self._since = 0.0  # when the current wait for the upstream began, or 0 if there is none
        self.closed = False
        self.can_move = can_move
        self._listener: Listener | None = None
        self._opening: asyncio.Timeout | None = None
        self.response: aiohttp.ClientResponse

    async def open(
        self, method: str, path: str, headers: Headers, data: bytes | None, session: aiohttp.ClientSession | None = None
    ) -> None:
        link = self._link
        link.legs.add(self)
        self._since = monotonic()
        try:
            async with asyncio.timeout(None) as self._opening:
                self.response = await (session or link.fresh).request(
                    method, URL(link.url + path, encoded=True), headers=headers, data=data, allow_redirects=False
                )
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            link.up = False
            raise Unreachable from error
        except (TimeoutError, aiohttp.ClientError, OSError) as error:
            raise _broken(error) from error
        finally:
            self._opening, self._since = None, 0.0

    async def call(
        self, path: str, headers: Headers, body: Any = None, session: aiohttp.ClientSession | None = None
    ) -> Any:
        """All of a request whose reply is JSON."""
        method, data = ("GET", None) if body is None else ("POST", msgspec.json.encode(body))
        try:
            await self.open(method, path, headers, data, session)
            await self.check()
            reply = await self.read_all(_MAX_REPLY)
            return msgspec.json.decode(reply) if reply else None
        except (ValueError, RecursionError) as error:
            raise Broken(f"answered {path} with something that is not JSON") from error
        finally:
            self.close()

    async def check(self) -> None:
        if self.response.status != 200:
            raise Refused(self.response.status, self.response.headers, await self.read_all(_MAX_REFUSAL))

    async def read(self) -> bytes:
        """What has come, as soon as anything has. Empty at the end."""
        self._since = monotonic()
        try:
            return await self.response.content.readany()
        except (TimeoutError, aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            raise _broken(error) from error
        finally:
            self._since = 0.0

    async def listen(self, take: Take) -> None:
        """Give `take` the body as it comes, for as long as it wants and perhaps no longer than one piece."""
        content, transport = self.response.content, self.response.connection and self.response.connection.transport
        if data := self.unread():
            take(data)
        elif not transport or transport.is_closing() or content.is_eof() or content.exception():
            take(await self.read())
        else:
            self._listener = self._listener or Listener(transport, content)
            self._since = monotonic()
            try:
                await self._listener.listen(take)
            finally:
                self._since = 0.0

    async def read_all(self, limit: int) -> bytes:
        whole = bytearray()
        while data := await self.read():
            whole += data
            if len(whole) > limit:
                raise Broken(f"sent a reply of over {limit >> 20} MB")
        return bytes(whole)

    def unread(self) -> bytes:
        """What has come and not been read, without waiting."""
        content = self.response.content
        return b"" if self.closed or content.exception() else content.read_nowait()

    def silence(self, now: float) -> float:
        """For how long the upstream has been waited for."""
        return self._since and now - max(self._since, self._listener.heard if self._listener else 0)

    def expire(self) -> None:
        self._since = 0.0
        if self._opening:
            self._opening.reschedule(0)
        else:
            self.response.content.set_exception(TimeoutError())
        if self._listener:
            self._listener.wake()

    def close(self) -> None:
        self.closed = True
        self._link.legs.discard(self)
        if hasattr(self, "response"):
            self.response.close()  # a reply that was read to its end has given up its connection already


def _broken(error: Exception) -> Broken:
    return Broken(_LATE, 504) if isinstance(error, TimeoutError) else Broken("broke off its reply")


@contextmanager
def expecting(what: str) -> Iterator[None]:
    """Blame the upstream for JSON of the wrong shape."""
    try:
        yield
    except (LookupError, TypeError, AttributeError, ValueError, OverflowError) as error:
        raise Broken(f"sent something other than {what}") from error
