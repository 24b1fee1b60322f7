"""JSON over HTTP for the server adapters, with every fault turned into one sentence."""

import json
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import SplitResult, urlsplit

import aiohttp

from surefoot.errors import EngineError, RefusedError

CONNECT_SECONDS = 10.0
SILENCE_SECONDS = 600.0  # a CPU can take minutes over a long prompt before its first token
MAX_LINE_BYTES = 16 << 20  # the last line of a stream may repeat the whole prompt


def server_root(url: str) -> SplitResult | None:
    """The address of a server, given with or without its scheme and /v1. None if it is not one."""
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        return None
    if not usable or url.isalpha():  # a bare word is an engine's name, not its address
        return None
    return parts._replace(path=parts.path.rstrip("/").removesuffix("/v1"), query="", fragment="")


def without_credentials(parts: SplitResult) -> str:
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()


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
        self._key, self._role, self._key_name = api_key, role, key_name
        self._session = aiohttp.ClientSession(
            # llama.cpp drops reused connections, and closing one is how a leg is aborted.
            connector=aiohttp.TCPConnector(force_close=True, limit=0),
            timeout=aiohttp.ClientTimeout(connect=CONNECT_SECONDS, sock_read=SILENCE_SECONDS),
            headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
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
            if error.status in (401, 403, 429, 502, 503, 504):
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
                method, self._base + path, json=body, timeout=timeout, allow_redirects=False
            ) as response:
                if response.status in (401, 403):
                    raise RefusedError(
                        f"The {self._role} at {self.name} refused access: set {self._key_name} to its key.",
                        response.status,
                    )
                if response.status != 200:
                    why = self._explain(await response.content.read(4096))
                    raise RefusedError(
                        f"The {self._role} at {self.name} answered {path} with {response.status}: {why}.",
                        response.status,
                        _retry_after(response),
                    )
                yield response
        except aiohttp.ClientConnectorError as error:
            raise EngineError(
                f"Can't reach {'an' if self._role == 'engine' else 'a'} {self._role} at {self.name}: "
                "check that it is running there."
            ) from error
        except TimeoutError as error:
            raise EngineError(f"The {self._role} at {self.name} did not answer in time.") from error
        except aiohttp.ClientError as error:
            raise EngineError(f"The connection to the {self._role} at {self.name} broke off.") from error

    def _parse(self, data: bytes, path: str) -> Any:
        try:
            value = json.loads(data)
        except ValueError as error:
            raise EngineError(
                f"The {self._role} at {self.name} answered {path} with something that is not JSON."
            ) from error
        if isinstance(value, dict) and value.get("error"):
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
        if self._key:
            text = text.replace(self._key, "[key]")
        return " ".join(text.split())[:300].rstrip(".")
