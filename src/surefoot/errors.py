"""Errors whose message is one sentence, fit to show to the user."""

import re
from collections.abc import Mapping
from importlib.util import find_spec
from types import MappingProxyType
from typing import Any

_URL = re.compile(r"""(\b(?:https?|socks\w*|ftp):/+)(\S*[^\s"'.,)}\]])""", re.IGNORECASE)


class SurefootError(Exception):
    """Bad input or settings. The base of every error that surefoot raises on purpose."""


class EngineError(SurefootError):
    """The engine could not be reached, refused a request, or broke off its reply."""

    reply: Any = None
    """From `solve` and `asolve`: the Reply as far as it got, if it had begun."""
    lasting = False
    """Whether it is known that another try would fail too."""
    what = "failed"
    """What the server did, without its address or its words, so that any client of the proxy may be told."""
    status = 502
    said: Any = None
    """The error that it sent in mid-reply."""

    @property
    def blames_request(self) -> bool:
        return self.status < 500 and self.status not in (408, 429)


def broken(what: str, status: int = 502, said: Any = None) -> EngineError:
    error = EngineError(f"The engine {what}.")
    error.what, error.status, error.said = what, status, said
    return error


class UnreachableError(EngineError):
    """No connection was made, so nothing was sent."""

    what = "can't be reached"


class TooLongError(EngineError):
    """The prompt doesn't fit the engine's window."""


class TruncatedError(TooLongError):
    """The engine dropped the start of a prompt, and went on as if nothing were wrong."""


class RefusedError(EngineError):
    """The server answered, with an error status."""

    headers: Mapping[str, str] = MappingProxyType({})
    data = b""
    unpaid = False
    """Whether the account has no credit, whatever the status."""

    def __init__(self, message: str, status: int, retry_after: float = 0) -> None:
        super().__init__(message)
        self.status, self.retry_after, self.what = status, retry_after, f"answered with status {status}"


class UnansweredError(EngineError):
    """A judge replied, but with nothing that can be used."""


def is_rejection(error: BaseException) -> bool:
    """Whether a server blames the one request, and may well take others."""
    refused = isinstance(error, RefusedError) and error.status in (400, 413, 422) and not error.unpaid
    return refused or isinstance(error, UnansweredError)


def masked_url(url: str) -> str:
    """With *** for its user, password and query. It isn't parsed, since a password may hold any character."""
    scheme = found[0] if (found := re.match(r"[A-Za-z][A-Za-z0-9+]*:/+", url)) else ""
    user, at, rest = url[len(scheme) :].rpartition("@")
    if re.search(r"[?#]", user):  # which of the two marks is part of the secret can't be told
        return f"{scheme}***"
    return scheme + "***@" * bool(at) + re.sub(r"(?s)([?#]).+", r"\1***", rest)


def masked(text: str) -> str:
    """With each URL in it masked."""
    return _URL.sub(lambda found: masked_url(found[0]), text)


def require_extra(what: str, extra: str, *modules: str) -> None:
    if not all(map(find_spec, modules)):
        raise SurefootError(f"{what} needs the '{extra}' extra: pip install '.[{extra}]' in surefoot's folder.")


def risk_is_gone(given: str, instead: str) -> SurefootError:
    """For a setting of the first release. Its number meant something else, so it is not taken for the new one."""
    return SurefootError(
        f"{given} is gone: use {instead}, the share of all answers that may go from right to wrong (by default 0.02)."
    )
