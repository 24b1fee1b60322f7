"""Who may use the proxy: whoever has its key, and with no key set, any client but a web page.

A browser lets every page send requests to loopback and to the local network. It says which page that is, unless the
page's own name has been pointed at the proxy's address, and then that name is the request's Host.
"""

import hashlib
import hmac
from collections.abc import Iterable, Mapping
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import NamedTuple
from urllib.parse import urlsplit

from surefoot.errors import SurefootError
from surefoot.serve.errors import ProxyError

ANY = "*"
_PRIVATE = (".localhost", ".internal", ".local", ".home.arpa", ".svc")  # no one can register a name under these
_APPS = ("app", "file", "tauri", "vscode-file", "vscode-webview")  # the schemes of desktop programs' own pages
_PORTS = {"http": 80, "https": 443}


class _Site(NamedTuple):
    scheme: str = ""
    host: str = ""
    port: int | None = None


def _site(url: str) -> _Site:
    """Empty if it is not a URL."""
    try:
        parts = urlsplit(url)
        port = parts.port or _PORTS.get(parts.scheme)
    except ValueError:
        return _Site()
    return _Site() if "@" in parts.netloc else _Site(parts.scheme, (parts.hostname or "").removesuffix("."), port)


def _address(host: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(host)
    except ValueError:
        return None


def is_loopback(host: str) -> bool:
    return address.is_loopback if (address := _address(host)) else host.lower() == "localhost"


def _named_host(given: str) -> str:
    if given != ANY and (not (host := _site(f"//{given}").host) or any(sign in given for sign in "/*, ")):
        raise SurefootError("--allow-host takes a name such as llm.example.com, or *.")
    return ANY if given == ANY else host


def _named_origin(given: str) -> _Site | str:
    site = _site(given)
    if given != ANY and not (site.scheme and site.host and "*" not in given and given.rstrip("/").count("/") == 2):
        raise SurefootError("--allow-origin takes an origin such as https://chat.example.com, or *.")
    return ANY if given == ANY else site


def key_of(headers: Mapping[str, str]) -> str:
    scheme, _, token = headers.get("Authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else headers.get("X-Api-Key", "")


def client_of(key: str) -> str:
    """The id by which a key's client is known."""
    return hashlib.sha256(key.strip().encode(errors="replace")).hexdigest()[:12] if key.strip() else ""


def _has_key(keys: Iterable[str], headers: Mapping[str, str]) -> bool:
    given = key_of(headers).encode(errors="replace")
    return any(hmac.compare_digest(given, key.encode()) for key in keys)


class Gate:
    def __init__(
        self, keys: list[str], admin_key: str | None, address: str, hosts: tuple[str, ...], origins: tuple[str, ...]
    ) -> None:
        """`address` is where the proxy listens. Raises SurefootError for a host or an origin that is not one."""
        self._keys, self._admin_key = keys, admin_key
        self._hosts = {address.lower(), *map(_named_host, hosts)}
        self._origins = set(map(_named_origin, origins))

    def refusal(self, headers: Mapping[str, str], needs_key: bool = True) -> ProxyError | None:
        if _has_key(self._keys, headers):
            return None
        if needs_key and self.is_operator(headers):  # or it would be passed upstream
            return ProxyError(401, "invalid_api_key", "The operator's key is only for the proxy's own routes.")
        if self._keys and needs_key:
            return ProxyError(401, "invalid_api_key", "The API key is missing or wrong.")
        host = headers.get("Host")
        # With a key set, this is a health check or a preflight, and load balancers send those under any name.
        if host and not self._keys and not self._ours(_site(f"//{host}").host):
            return ProxyError(403, "host_not_allowed", "The request's Host is not one that --allow-host names.")
        if not self._welcome(headers, host or ""):
            return ProxyError(
                403, "origin_not_allowed", "The request is from a web page that --allow-origin does not name."
            )
        return None

    def is_operator(self, headers: Mapping[str, str]) -> bool:
        return _has_key([self._admin_key], headers) if self._admin_key else False

    def _ours(self, host: str) -> bool:
        """Whether no stranger's DNS can be behind the name."""
        if not self._hosts.isdisjoint((ANY, host)):
            return True
        return bool(host and ("." not in host or host.endswith(_PRIVATE) or _address(host)))

    def _welcome(self, headers: Mapping[str, str], host: str) -> bool:
        """Whether the page that sent the request may, if one did."""
        page, fetched = headers.get("Origin"), headers.get("Sec-Fetch-Site")
        if ANY in self._origins or (page is None and fetched in ("none", "same-origin")):
            return True
        # An image or a link has no Origin, and over plain HTTP to another machine no Sec-Fetch-Site either.
        if page is None and (page := headers.get("Referer")) is None:
            return fetched is None
        site = _site(page)
        if site in self._origins or site.scheme in _APPS:
            return True
        if site.scheme not in _PORTS:
            return False
        own = site == _site(f"{site.scheme}://{host}") and self._ours(site.host)  # such as an engine's chat page
        return own or is_loopback(site.host) or site.host.endswith(".localhost")
