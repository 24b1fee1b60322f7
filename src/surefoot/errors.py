"""Errors whose message is one sentence, fit to show to the user."""

from importlib.util import find_spec
from typing import Any


class SurefootError(Exception):
    """Bad input or settings. The base of every error that surefoot raises on purpose."""


class EngineError(SurefootError):
    """The engine could not be reached, refused a request, or broke off its reply."""

    reply: Any = None
    """From `solve` and `asolve`: the Reply as far as it got, if it had begun."""


class TooLongError(EngineError):
    """The prompt doesn't fit the engine's window."""


class RefusedError(EngineError):
    """The server answered, with an error status."""

    def __init__(self, message: str, status: int, retry_after: float = 0) -> None:
        super().__init__(message)
        self.status, self.retry_after = status, retry_after


def is_rejection(error: Exception) -> bool:
    """Whether a server blames the one request, and may well take others."""
    return isinstance(error, RefusedError) and error.status in (400, 413, 422)


def require_extra(what: str, extra: str, *modules: str) -> None:
    if not all(map(find_spec, modules)):
        raise SurefootError(f"{what} needs the '{extra}' extra: pip install '.[{extra}]' in surefoot's folder.")
