"""JSON over HTTP for the server adapters, with every fault turned into one sentence."""

import json
import re
import ssl
import time
from base64 import b64encode
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from email.utils import parsedate_to_datetime
from socket import gaierror
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

import aiohttp

from surefoot.engines import network
from surefoot.errors import EngineError, RefusedError, UnreachableError, masked

CONNECT_SECONDS = 10.0
SILENCE_SECONDS = 600.0  # a CPU can take minutes over a long prompt before its first token
MAX_LINE_BYTES = 16 << 20  # the last line of a stream may repeat the whole prompt
_NO_CREDIT = re.compile(rb"insufficient_quota|billing_hard_limit|credit balance is too low")


def server_root(url: str) -> SplitResult | None:
    """The address of a server, given with or without its scheme and /v1. None if it is not one."""
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        return None
    if not usable or url.isalpha():  # a bare word is an engine's name, not its address
        return None
    if "@" in parts.path.replace("/@", "") + parts.fragment:  # a password with / or # in it, taken for a host
        return None
    return parts._replace(path=parts.path.rstrip("/").removesuffix("/v1"), query="", fragment="")


def without_credentials(parts: SplitResult) -> str:
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()


def _credentials(parts: SplitResult) -> list[str]:
    """In each form in which a server might quote them."""
    if parts.username is None:
        return []
    secret, pair = parts.password or parts.username, unquote(f"{parts.username}:{parts.password or ''}")
    return [b64encode(pair.encode("latin-1", "replace")).decode(), secret, unquote(secret)]


def _retry_after(response: aiohttp.ClientResponse) -> float:
    """In seconds. The header holds those, or a date."""
    given = response.headers.get("Retry-After", "")
    with suppress(ValueError):
        return max(0, float(given))
    with suppress(ValueError):
        return parsedate_to_datetime(given).timestamp() - time.time()
    return 0


class Http:
    """A client for one server. `name` is its address without credentials, for messages."""

    def __init__(
        self, url: str, api_key: str | None = None, role: str = "engine", key_name: str = "SUREFOOT_API_KEY"
    ) -> None:
        parts = server_root(url)
        if parts is None:
            raise EngineError("The engine must be 'local', 'transformers' or a URL such as http://127.0.0.1:8080.")
        if api_key and (parts.username or not api_key.isprintable()):
            raise EngineError("The API key must be one line, and can't be combined with a user name in the URL.")
        self._base = parts.geturl()
        self.name = without_credentials(parts)
        self._role, self._key_name = role, key_name
        # With each request, since aiohttp shows a session's headers to the proxy.
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._proxy = network.proxy_for(parts)
        proxy = urlsplit(self._proxy or "")
        self._via = f" through the proxy at {without_credentials(proxy)}" if self._proxy else ""
        self._secrets = list(filter(None, (api_key, *_credentials(parts), *_credentials(proxy))))
        authorities = network.trusted() if "https" in (parts.scheme, proxy.scheme) else True
        self._session = aiohttp.ClientSession(
            # llama.cpp drops reused connections, and closing one is how a leg is aborted.
            connector=aiohttp.TCPConnector(force_close=True, limit=0, ssl=authorities),
            timeout=aiohttp.ClientTimeout(connect=CONNECT_SECONDS, sock_read=SILENCE_SECONDS),
        )

    async def close(self) -> None:
        await self._session.close()

    async def call(self, path: str, body: Any = None, seconds: float | None = None) -> Any:
        """GET `path`, or POST `body` to it, and return the JSON reply."""
        async with self._request(path, body, seconds) as response:
            return self._parse(await response.read(), path)

    async def find(self, path: str) -> Any:
        """GET a route that the server may not have: None if it doesn't."""
        try:
            async with self._request(path, None, CONNECT_SECONDS) as response:
                return json.loads(await response.read())
        except RefusedError as error:
            if error.status in (401, 403, 407, 429, 502, 503, 504):
                raise
        except ValueError:
            pass
        return None

    async def stream(self, path: str, body: Any) -> AsyncGenerator[Any, None]:
        """Yield the objects of a reply in server-sent events or JSON Lines."""
        async with self._request(path, body, None) as response:
            async for line in self._lines(response):
                if line.startswith(b"error:"):
                    raise EngineError(
                        f"The {self._role} at {self.name} failed in mid-reply: {self._explain(line[6:])}."
                    )
                line = line.removeprefix(b"data:").strip()
                if line == b"[DONE]":
                    return
                if line and not line.startswith((b":", b"event:", b"id:", b"retry:")):
                    yield self._parse(line, path)

    @contextmanager
    def expecting(self, what: str) -> Iterator[None]:
        """Blame the server for JSON of the wrong shape."""
        try:
            yield
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            raise EngineError(f"The {self._role} at {self.name} sent something other than {what}.") from error

    async def _lines(self, response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
        rest = b""
        async for data in response.content.iter_any():
            *lines, rest = (rest + data).split(b"\n")
            if len(rest) > MAX_LINE_BYTES:
                raise EngineError(f"The {self._role} at {self.name} sent a line of over {MAX_LINE_BYTES >> 20} MB.")
            for line in lines:
                yield line
        yield rest

    @asynccontextmanager
    async def _request(self, path: str, body: Any, seconds: float | None) -> AsyncIterator[aiohttp.ClientResponse]:
        method = "GET" if body is None else "POST"
        timeout = aiohttp.ClientTimeout(total=seconds) if seconds else self._session.timeout
        try:
            async with self._session.request(
                method,
                self._base + path,
                json=body,
                headers=self._headers,
                proxy=self._proxy,
                timeout=timeout,
                allow_redirects=False,
            ) as response:
                if response.status != 200:
                    raise self._refusal(response, await response.content.read(4096), path)
                yield response
        except (aiohttp.ClientConnectorError, aiohttp.ClientHttpProxyError) as error:
            # Not chained, since aiohttp's errors quote the proxy's URL with its password.
            raise self._unreachable(error) from None
        except TimeoutError as error:
            kind = UnreachableError if isinstance(error, aiohttp.ConnectionTimeoutError) else EngineError
            raise kind(f"The {self._role} at {self.name} did not answer in time{self._via}.") from error
        except aiohttp.ClientError as error:
            raise EngineError(f"The connection to the {self._role} at {self.name}{self._via} broke off.") from error

    def _refusal(self, response: aiohttp.ClientResponse, data: bytes, path: str) -> EngineError:
        status, why = response.status, self._explain(data)
        if status == 402 or _NO_CREDIT.search(data):
            return self._no_credit(data)
        said = f"answered {path} with {status}{self._via}: {why}"
        if status == 401 or (status == 403 and not (data.strip() or self._headers or self._proxy)):
            advice = f"check the key in {self._key_name}" if self._headers else f"set {self._key_name} to its key"
            said = f"refused access{self._via} ({why}): {advice}"
        error = RefusedError(f"The {self._role} at {self.name} {said}.", status, _retry_after(response))
        error.lasting = response.headers.get("X-Should-Retry", "").lower() == "false"
        return error

    def _no_credit(self, data: bytes) -> EngineError:
        error = EngineError(f"The account for the {self._role} at {self.name} has no credit: {self._explain(data)}.")
        error.lasting = True
        return error

    def _unreachable(self, cause: aiohttp.ClientError) -> UnreachableError:
        lasting = isinstance(cause, aiohttp.ClientSSLError)
        if isinstance(cause, aiohttp.ClientConnectorCertificateError):
            fault = str(getattr(cause.certificate_error, "verify_message", "it can't be verified")).rstrip(".")
            why = f"its certificate is not trusted ({fault})"
            why += ", so set SSL_CERT_FILE to its authority's" * bool(re.search("self.signed|issuer", fault))
        elif isinstance(cause, ssl.SSLError):
            why = "the TLS handshake failed, so check whether its URL should start with http://"
        elif isinstance(cause, aiohttp.ClientHttpProxyError):
            why, lasting = f"the proxy answered {cause.status}", cause.status < 500
        elif self._proxy:
            why = "the proxy doesn't answer, so check its address, or add the host to NO_PROXY"
        elif isinstance(getattr(cause, "os_error", None), gaierror):
            why = "the host's name was not found"
        else:
            why = "check that it is running there"
        article = "an" if self._role == "engine" else "a"
        error = UnreachableError(f"Can't reach {article} {self._role} at {self.name}{self._via}: {why}.")
        error.lasting = lasting
        return error

    def _parse(self, data: bytes, path: str) -> Any:
        try:
            value = json.loads(data)
        except ValueError as error:
            raise EngineError(
                f"The {self._role} at {self.name} answered {path} with something that is not JSON."
            ) from error
        if isinstance(value, dict) and value.get("error"):
            if _NO_CREDIT.search(data):
                raise self._no_credit(data)
            raise EngineError(f"The {self._role} at {self.name} reported an error: {self._explain(data)}.")
        return value

    def _explain(self, data: bytes) -> str:
        reason: Any = data.decode(errors="replace")
        try:
            reason = json.loads(reason)
            while isinstance(reason, dict):
                reason = reason.get("error") or reason.get("message") or reason.get("detail")
        except ValueError:
            pass
        text = str(reason or "no reason given")
        for secret in self._secrets:
            # A short one may be part of any word.
            text = re.sub(re.escape(secret) if len(secret) > 7 else rf"(?<!\w){re.escape(secret)}(?!\w)", "[key]", text)
        words = ("[key]" if "****" in word else word for word in masked(text).split())  # OpenAI quotes a key's ends
        return " ".join(words)[:300].rstrip(".")
