"""What can go wrong with a request, as its client is told."""

from surefoot.errors import EngineError


class ProxyError(Exception):
    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        upstream: EngineError | None = None,
        headers: dict[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.upstream, self.headers = status, code, upstream, headers

    @classmethod
    def of(cls, fault: EngineError) -> "ProxyError":
        """The message never holds the upstream's address or its words."""
        code = "upstream_timeout" if fault.status == 504 else "upstream_error"
        return cls(fault.status, code, f"The upstream {fault.what}.", fault)
