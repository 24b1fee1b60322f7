"""The one HTTP client. Every wait has a deadline, and every fault becomes an EngineError of one sentence."""

import asyncio
import json
import re
import ssl
import time
from base64 import b64encode
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from email.utils import parsedate_to_datetime
from socket import gaierror
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

import aiohttp
import msgspec
from yarl import URL

from surefoot.engines import network
from surefoot.engines.listener import Listener, Take
from surefoot.errors import EngineError, RefusedError, UnreachableError, broken, masked

Headers = Mapping[str, str]

CONNECT_SECONDS = 5.0
SILENCE_SECONDS = 600.0  # a CPU can take minutes over a long prompt before its first token
CHECK_SECONDS = 10.0
"""For a question that a server can answer at once."""
DOWN_SECONDS = 10.0
"""The silence that a request is allowed once its server fails its health checks, if it has somewhere else to go."""
LOCKED = (401, 403, 407)
_MAX_REPLY = 16 << 20
_MAX_REFUSAL = 1 << 20
_BUFFER = 32 << 10  # what is read ahead for a slow client
_NO_CREDIT = re.compile(rb"insufficient_quota|billing_hard_limit|credit balance is too low")


def _credentials(parts: SplitResult) -> list[str]:
    """In each form in which a server might quote them."""
    if parts.username is None:
        return []
    secret, pair = parts.password or parts.username, unquote(f"{parts.username}:{parts.password or ''}")
    return [b64encode(pair.encode("latin-1", "replace")).decode(), secret, unquote(secret)]


def _retry_after(headers: Headers) -> float:
    """In seconds. The header holds those, or a date."""
    given = headers.get("Retry-After", "")
    with suppress(ValueError):
        return max(0, float(given))
    with suppress(ValueError):
        return parsedate_to_datetime(given).timestamp() - time.time()
    return 0


class Http:
    """A client for one server. `name` is its address without credentials, for messages."""

    def __init__(
        self,
        url: str,
        api_key: str | None = None,
        role: str = "engine",
        key_name: str = "SUREFOOT_API_KEY",
        *,
        timeout: float | None = None,
        direct: bool = False,
    ) -> None:
        """`direct` ignores HTTP_PROXY, so that clients' keys and prompts go only where an operator has sent them."""
        parts = network.server_root(url)
        if parts is None:
            raise EngineError("The engine must be 'local', 'transformers' or a URL such as http://127.0.0.1:8080.")
        if api_key and (parts.username or not api_key.isprintable()):
            raise EngineError("The API key must be one line, and can't be combined with a user name in the URL.")
        self.base, self.name = str(URL(parts.geturl())).rstrip("/"), network.without_credentials(parts)
        self.timeout, self._role, self._key_name = timeout or SILENCE_SECONDS, role, key_name
        # With each request, since aiohttp shows a session's headers to the proxy.
        self.headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {api_key}"} if api_key else {}
        )
        self.proxy = None if direct else network.proxy_for(parts)
        proxy = urlsplit(self.proxy or "")
        self._via = f" through the proxy at {network.without_credentials(proxy)}" if self.proxy else ""
        self._secrets = list(filter(None, (api_key, *_credentials(parts), *_credentials(proxy))))
        self.up = True
        self.exchanges: set[Exchange] = set()
        self.streamed = 0
        """About how many tokens it has sent in streams."""
        self._last_streamed = 0, -CONNECT_SECONDS  # that count, and when it was first seen
        self._watch: asyncio.TimerHandle | None = None
        authorities = network.trusted() if "https" in (parts.scheme, proxy.scheme) else True
        # Closing its connection is what aborts a leg, and one that may have been sent can't be sent again.
        self.fresh = _session(aiohttp.TCPConnector(limit=0, ssl=authorities, force_close=True))
        # Idle connections are let go before uvicorn and llama.cpp drop them, which both do after 5 seconds.
        self._reused = _session(aiohttp.TCPConnector(limit=0, ssl=authorities, keepalive_timeout=2))

    async def close(self) -> None:
        if self._watch:
            self._watch.cancel()
        await self.fresh.close()
        await self._reused.close()

    async def call(self, path: str, body: Any = None, headers: Headers | None = None, **waiting: Any) -> Any:
        """GET `path`, or POST `body` to it, once. Returns the JSON reply. `waiting` is for the Exchange."""
        return await Exchange(self, **waiting).call(path, body, headers, self.fresh)

    async def ask(self, path: str, body: Any = None, headers: Headers | None = None, **waiting: Any) -> Any:
        """The same for a route that changes nothing, on a connection that is kept."""
        try:
            return await Exchange(self, **waiting).call(path, body, headers, self._reused)
        except EngineError as fault:
            if not isinstance(fault.__cause__, aiohttp.ClientError) or isinstance(fault, UnreachableError):
                raise
        return await self.call(path, body, headers, **waiting)  # the server may have dropped the other

    def address(self, path: str, body: Any) -> tuple[str, Any]:
        """How a request to the engine is sent. A gateway has to be told which of its engines is meant."""
        return path, body

    async def find(
        self, path: str, headers: Headers | None = None, absent: range = range(300, 500), patience: float = 0
    ) -> Any:
        """GET a route that the server may not have: None if it answers with an `absent` status, or not in JSON."""
        try:
            return await self.ask(path, None, headers, patience=patience or CHECK_SECONDS)
        except RefusedError as refusal:
            if refusal.status in LOCKED or refusal.status not in absent or not refusal.blames_request:
                raise
        except EngineError as fault:
            if not isinstance(fault.__cause__, ValueError):
                raise
        return None

    async def gauges(self, headers: Headers | None, *names: str) -> list[dict[str, float]]:
        """From Prometheus's /metrics: each one's values by their `engine` label. They are empty if it is off.

        A name may be followed by a space and a label that it must have.
        """
        with closing(exchange := Exchange(self, CHECK_SECONDS)):
            await exchange.open("GET", "/metrics", headers or self.headers, None)
            if (status := exchange.response.status) in (500, 502, 503, 504):
                raise self.fault(f"answered {status} at /metrics")
            text = await exchange.read_all(_MAX_REPLY) if status == 200 else b""
        found: list[dict[str, float]] = [{} for _ in names]
        for values, (name, _, label) in zip(found, (each.encode().partition(b" ") for each in names), strict=True):
            for labels, value in re.findall(rb"\n%b(\{.*\})? (\d+(?:\.\d+)?)" % name, text):
                if label in labels:
                    engine = re.search(r'[{,]engine="(\d+)"', labels.decode(errors="replace"))
                    values[engine[1] if engine else "0"] = float(value)
        return found

    def is_streaming(self) -> bool:
        """Whether it has sent tokens lately. If so, a deadline that it misses shows only that it is busy."""
        now = time.monotonic()
        if self.streamed != self._last_streamed[0]:
            self._last_streamed = self.streamed, now
        return now - self._last_streamed[1] < CONNECT_SECONDS

    def watch(self, exchange: "Exchange") -> None:
        self.exchanges.add(exchange)
        if not self._watch:
            self._enforce_deadlines()

    def _enforce_deadlines(self) -> None:
        """Every so often, which costs far less than a timer for each chunk."""
        now, loop = time.monotonic(), asyncio.get_running_loop()
        self.is_streaming()  # which notes when its tokens came
        for exchange in list(self.exchanges):
            silence = exchange.silence(now)
            # A replica may fail a check only because it is busy, which is no reason to fail its requests.
            if silence > exchange.patience or (silence > DOWN_SECONDS and not self.up and exchange.can_move()):
                exchange.expire()
        self._watch = loop.call_later(min(1.0, self.timeout / 4), self._enforce_deadlines) if self.exchanges else None

    @contextmanager
    def expecting(self, what: str) -> Iterator[None]:
        """Blame the server for JSON of the wrong shape."""
        try:
            yield
        except (LookupError, TypeError, AttributeError, ValueError, OverflowError) as error:
            raise self.fault(f"sent something other than {what}") from error

    def fault(self, what: str, status: int = 502, said: Any = None) -> EngineError:
        """`said` is the error that the server sent with a status of 200."""
        data = b"" if said is None else json.dumps(said).encode()
        error = broken(what, status, said)
        error.lasting = bool(_NO_CREDIT.search(data))
        what = "has no credit" if error.lasting else what + self._via
        error.args = (f"{self._who(error.lasting)} {what}{f': {self._explain(data)}' if data else ''}.",)
        return error

    def _who(self, account: bool = False) -> str:
        return f"The {'account for the ' * account}{self._role} at {self.name}"

    def refusal(self, response: aiohttp.ClientResponse, data: bytes, path: str) -> RefusedError:
        status, why, keyed = response.status, self._explain(data[:4096]), "Authorization" in self.headers
        said, unpaid = (
            f"answered {path} with {status}{self._via}: {why}",
            status == 402 or bool(_NO_CREDIT.search(data)),
        )
        if unpaid:
            said = f"has no credit: {why}"
        elif status == 401 or (status == 403 and not (data.strip() or keyed or self.proxy)):
            advice = f"check the key in {self._key_name}" if keyed else f"set {self._key_name} to its key"
            said = f"refused access{self._via} ({why}): {advice}"
        error = RefusedError(f"{self._who(unpaid)} {said}.", status, _retry_after(response.headers))
        error.lasting = unpaid or response.headers.get("X-Should-Retry", "").lower() == "false"
        error.headers, error.data, error.unpaid = response.headers, data, unpaid
        return error

    def unreachable(self, cause: Exception) -> UnreachableError:
        lasting = isinstance(cause, aiohttp.ClientSSLError)
        if isinstance(cause, aiohttp.ClientConnectorCertificateError):
            fault = str(getattr(cause.certificate_error, "verify_message", "it can't be verified")).rstrip(".")
            why = f"its certificate is not trusted ({fault})"
            why += ", so set SSL_CERT_FILE to its authority's" * bool(re.search("self.signed|issuer", fault))
        elif isinstance(cause, ssl.SSLError):
            why = "the TLS handshake failed, so check whether its URL should start with http://"
        elif isinstance(cause, aiohttp.ClientHttpProxyError):
            why, lasting = f"the proxy answered {cause.status}", cause.status < 500
        elif isinstance(cause, TimeoutError):
            why = "it did not answer in time"
        elif self.proxy:
            why = "the proxy doesn't answer, so check its address, or add the host to NO_PROXY"
        elif isinstance(getattr(cause, "os_error", None), gaierror):
            why = "the host's name was not found"
        else:
            why = "check that it is running there"
        article = "an" if self._role == "engine" else "a"
        error = UnreachableError(f"Can't reach {article} {self._role} at {self.name}{self._via}: {why}.")
        error.lasting, self.up = lasting, self.up and isinstance(cause, TimeoutError) and self.is_streaming()
        return error

    def _explain(self, data: bytes) -> str:
        reason: Any = data.decode(errors="replace")
        with suppress(ValueError, RecursionError):
            reason = json.loads(reason)
            while isinstance(reason, dict):
                reason = reason.get("error") or reason.get("message") or reason.get("detail")
        text = str(reason or "no reason given")
        for secret in self._secrets:
            # A short one may be part of any word.
            text = re.sub(re.escape(secret) if len(secret) > 7 else rf"(?<!\w){re.escape(secret)}(?!\w)", "[key]", text)
        words = ("[key]" if "****" in word else word for word in masked(text).split())  # OpenAI quotes a key's ends
        return " ".join(words)[:300].rstrip(".")


def _session(connector: aiohttp.TCPConnector) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=connector,
        timeout=aiohttp.ClientTimeout(total=None, connect=CONNECT_SECONDS),
        cookie_jar=aiohttp.DummyCookieJar(),  # one client's cookies are not the next one's
        auto_decompress=False,
        skip_auto_headers=("Accept-Encoding", "Content-Type"),
        read_bufsize=_BUFFER,
    )


class Exchange:
    """One request and its reply. Whoever makes one closes it."""

    def __init__(self, http: Http, patience: float | None = None, can_move: Callable[[], bool] = bool) -> None:
        """`patience` is the seconds of silence that it is allowed."""
        self.http, self.patience, self.can_move = http, patience or http.timeout, can_move
        self.closed = False
        self._since = 0.0  # when the current wait for the server began, or 0 if there is none
        self._listener: Listener | None = None
        self._opening: asyncio.Timeout | None = None
        self.response: aiohttp.ClientResponse

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        self._since = time.monotonic()
        try:
            yield
        except (aiohttp.ClientConnectorError, aiohttp.ClientHttpProxyError, aiohttp.ConnectionTimeoutError) as error:
            raise self.http.unreachable(error) from None  # aiohttp's errors quote the proxy's URL with its password
        except TimeoutError as error:
            raise self.http.fault("did not answer in time", 504) from error
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            raise self.http.fault("broke off its reply") from error
        finally:
            self._since, self._opening = 0.0, None

    async def open(
        self, method: str, path: str, headers: Headers, data: bytes | None, session: aiohttp.ClientSession | None = None
    ) -> None:
        http = self.http
        http.watch(self)
        with self._waiting():
            async with asyncio.timeout(None) as self._opening:
                url, send = URL(http.base + path, encoded=True), (session or http.fresh).request
                self.response = await send(
                    method, url, headers=headers, data=data, proxy=http.proxy, allow_redirects=False
                )

    async def send(
        self, path: str, body: Any, headers: Headers | None = None, session: aiohttp.ClientSession | None = None
    ) -> None:
        """GET, or POST `body` as JSON. Any status but 200 is a refusal."""
        path, body = self.http.address(path, body)
        method, data = ("GET", None) if body is None else ("POST", msgspec.json.encode(body))
        await self.open(method, path, headers or self.http.headers, data, session)
        if self.response.status != 200:
            raise self.http.refusal(self.response, await self.read_all(_MAX_REFUSAL), path.partition("?")[0])

    async def call(self, path: str, body: Any, headers: Headers | None, session: aiohttp.ClientSession) -> Any:
        with closing(self):
            await self.send(path, body, headers, session)
            data = await self.read_all(_MAX_REPLY)
        try:
            reply = json.loads(data) if data else None
        except (ValueError, RecursionError) as error:
            raise self.http.fault(f"answered {path} with something that is not JSON") from error
        if isinstance(reply, dict) and reply.get("error"):
            raise self.http.fault("reported an error", said=reply["error"])
        return reply

    async def read(self) -> bytes:
        """What has come, as soon as anything has. Empty at the end."""
        with self._waiting():
            return await self.response.content.readany()

    async def listen(self, take: Take) -> None:
        """Give `take` the body as it comes, for as long as it wants and perhaps no longer than one piece."""
        content, transport = self.response.content, self.response.connection and self.response.connection.transport
        if data := self.unread():
            take(data)
        elif not transport or transport.is_closing() or content.is_eof() or content.exception():
            take(await self.read())
        else:
            self._listener, self._since = self._listener or Listener(transport, content), time.monotonic()
            try:
                await self._listener.listen(take)
            finally:
                self._since = 0.0

    async def read_all(self, limit: int) -> bytes:
        whole = bytearray()
        while data := await self.read():
            whole += data
            if len(whole) > limit:
                raise self.http.fault(f"sent a reply of over {limit >> 20} MB")
        return bytes(whole)

    def unread(self) -> bytes:
        """What has come and not been read, without waiting."""
        content = self.response.content
        return b"" if self.closed or content.exception() else content.read_nowait()

    def silence(self, now: float) -> float:
        """For how long the server has been waited for."""
        if self._since and self._listener and self._listener.heard:
            self._since, self._listener.heard = now, False
        return self._since and now - self._since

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
        self.http.exchanges.discard(self)
        if hasattr(self, "response"):
            self.response.close()  # a reply that was read to its end has given up its connection already
