"""A server's address, and the proxy and the certificates that the usual variables choose for it.

aiohttp's `trust_env` is not used: it sends loopback requests to the proxy, and adds ~/.netrc to a bearer token.
"""

import os
import ssl
from contextlib import suppress
from ipaddress import ip_address, ip_network
from pathlib import Path
from urllib.parse import SplitResult, urlsplit
from urllib.request import getproxies, proxy_bypass

from surefoot.errors import EngineError

_BUNDLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")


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


def is_this_machine(server: SplitResult) -> bool:
    host = (server.hostname or "").rstrip(".")
    with suppress(ValueError):
        return ip_address(host).is_loopback or ip_address(host).is_unspecified
    return host == "localhost" or host.endswith(".localhost")


def proxy_for(server: SplitResult) -> str | None:
    """None for this machine, whose address would mean another to a proxy."""
    proxies = getproxies()
    scheme = server.scheme if server.scheme in proxies else "all"
    if scheme not in proxies or is_this_machine(server) or _exempt(server, proxies.get("no", "")):
        return None
    proxy = proxies[scheme] if "://" in proxies[scheme] else f"http://{proxies[scheme]}"
    with suppress(ValueError):
        if (parts := urlsplit(proxy)).scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return proxy
    raise EngineError(
        f"{scheme.upper()}_PROXY is not the URL of an HTTP proxy: change it, or add the host to NO_PROXY."
    )


def _exempt(server: SplitResult, listed: str) -> bool:
    for entry in listed.split(","):
        with suppress(ValueError):  # ranges, which curl knows and urllib doesn't
            if ip_address(server.hostname or "") in ip_network(entry.strip(), strict=False):
                return True
    return bool(proxy_bypass(server.netloc.rpartition("@")[2]))


def trusted() -> ssl.SSLContext:
    """The system's authorities, and those in the files that the variables name."""
    context = ssl.create_default_context()
    for path, name in {os.environ[name]: name for name in reversed(_BUNDLES) if os.environ.get(name)}.items():
        try:
            context.load_verify_locations(*((None, path) if Path(path).is_dir() else (path, None)))
        except OSError as error:
            raise EngineError(f"{name} names {path}, from which no certificates can be read.") from error
    return context
