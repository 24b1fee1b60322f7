"""What can go wrong with a request, as its client is told."""

from collections.abc import Mapping
from typing import Any


class Fault(Exception):
    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status, self.code = status, code

    def body(self, ollama: bool) -> dict[str, Any]:
        if ollama:
            return {"error": str(self)}
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"error": {"message": str(self), "type": kind, "param": None, "code": self.code}}


class Broken(Fault):
    """An upstream did not give what it was asked for. The message never holds its address or its words."""

    def __init__(self, what: str, status: int = 502, said: Any = None) -> None:
        super().__init__(status, "upstream_timeout" if status == 504 else "upstream_error", f"The upstream {what}.")
        self._said = said

    @property
    def lasting(self) -> bool:
        """Whether asking again would get the same."""
        return self.status < 500 and self.status not in (408, 429)

    def body(self, ollama: bool) -> dict[str, Any]:
        return {"error": self._said} if isinstance(self._said, str if ollama else dict) else super().body(ollama)


class Unreachable(Broken):
    """Nothing was sent, so any request may go to another replica."""

    def __init__(self) -> None:
        super().__init__("can't be reached")


class Refused(Broken):
    """It answered with an error status. A client that has had nothing yet gets that answer as it stands."""

    def __init__(self, status: int, headers: Mapping[str, str], data: bytes) -> None:
        super().__init__(f"answered with status {status}", status)
        self.headers, self.data = headers, data


class Unsteerable(Exception):
    """The request is to be forwarded untouched. docs/proxy.md lists the reasons."""

    def __init__(self, reason: str) -> None:
        self.reason = reason
