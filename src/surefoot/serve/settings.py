"""What the operator chose, checked before anything listens."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from surefoot.engines.network import server_root
from surefoot.engines.template import ChatTemplate
from surefoot.errors import SurefootError
from surefoot.jobs.judge import JudgeSettings
from surefoot.presets import policy_file
from surefoot.records.lessons import LearnFolder
from surefoot.serve.gate import Gate, is_loopback
from surefoot.serve.replicas.listed import read_upstreams

_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_RANGES = {
    "port": (0, 65535),
    "workers": (1, 256),
    "control": (0, 1),
    "audit": (0, 1),
    "keep_text": (0, 365),
    "room": (0, 1 << 20),
    "queue": (0, 1 << 20),
    "drain": (0, 86400),
    "window": (256, 1 << 22),
    "slots": (1, 256),
}
_SHORTEST_ADMIN_KEY = 16
EXPLORED = 0.05
"""The share of requests that a proxy which learns leaves unsteered, unless it is told another."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    upstream: tuple[str, ...] = ()
    upstream_file: str | None = None
    """More upstreams, which are read again when they change."""
    room: int | None = None
    """The requests that each engine is given at once. None to find that out, and 0 to hold none back."""
    queue: int = 4096
    model: str | None = None
    """For the embedded engine, which is then the one upstream."""
    window: int = 16384
    slots: int = 1
    chat_template: str | None = None
    host: str = "127.0.0.1"
    port: int = 8400
    open: bool = False
    """Whether it may listen beyond loopback with no key."""
    allow_host: tuple[str, ...] = ()
    allow_origin: tuple[str, ...] = ()
    workers: int = 1
    steering: dict[str, Any] = field(default_factory=dict)
    """Arguments of `Steering.of`, for every model."""
    models: dict[str, dict[str, Any]] = field(default_factory=dict)
    """What differs from those, by model."""
    shadow: bool = False
    control: float = 0.0
    audit: float = 0.0
    audits_give_way: bool = True
    """To clients. `surefoot audit` has none."""
    guard: bool = True
    """Whether audits may tighten or stop the steering."""
    judge: JudgeSettings | None = None
    state: str | None = None
    """The file of sums, guards and controls. Without one, nothing outlasts the proxy."""
    usual_state: bool = False
    """Whether `workers.serve` is to choose that file, in the user's own folder."""
    keep_text: float = 0.0
    """Days."""
    record: str | None = None
    learn: str | None = None
    timeout: float = 600.0
    drain: float = 120.0
    max_body: float = 32.0
    """Megabytes."""
    own_key: str | None = field(default=None, repr=False)
    """The clients' keys, one on each line."""
    admin_key: str | None = field(default=None, repr=False)
    upstream_key: str | None = field(default=None, repr=False)
    unnamed_file: str | None = None
    """The file of settings that was found in the folder, for the log."""
    check_seconds: float = 5.0
    """Between health checks, and between looks at the files of pools, detectors and policies."""

    def __post_init__(self) -> None:
        if not (self.upstream or self.upstream_file or self.model):
            raise SurefootError("Give --upstream the URL of a server, or --model a model to run here.")
        object.__setattr__(self, "upstream", tuple(dict.fromkeys(map(self._root, self.upstream))))
        for name, (low, high) in _RANGES.items():
            if not low <= (getattr(self, name) or 0) <= high:
                raise SurefootError(f"{name} must be from {low} to {high}, not {getattr(self, name)}.")
        for name in ("timeout", "max_body"):
            if not 0 < getattr(self, name) < math.inf:
                raise SurefootError(f"{name} must be above 0, not {getattr(self, name)}.")
        if self.shadow and self.control:
            raise SurefootError("--shadow steers nothing, so it has no control group: leave out one of the two.")
        if self.shadow and self.audit:
            raise SurefootError("--shadow steers nothing, so it has nothing to audit: leave out one of the two.")
        if self.learn and (policy := self.steering.get("policy")) and not policy_file(policy):
            raise SurefootError("--learn can't tell which checks a policy of your own skips: leave out one of the two.")
        if self.learn and not self.shadow and self.control < 0.001:
            raise SurefootError("--learn needs some skipped checks to run: give --control a share of 0.001 or more.")
        self._check_keys()
        if not (is_loopback(self.host) or self.own_key or self.open):
            raise SurefootError(
                f"Anyone who can reach {self.host or 'this machine'} could use every route of the upstreams: "
                "set SUREFOOT_SERVE_KEY, or give --open if that is meant."
            )
        self.gate()

    def _check_keys(self) -> None:
        if self.own_key and not (self.own_keys and all(map(_is_key, self.own_keys))):
            raise SurefootError("Each key in SUREFOOT_SERVE_KEY must be one line of ASCII, with no space around it.")
        for name, key in (("SUREFOOT_ADMIN_KEY", self.admin_key), ("SUREFOOT_API_KEY", self.upstream_key)):
            if key and not _is_key(key):
                raise SurefootError(f"{name} must be one line of ASCII, with no space around it.")
        if self.admin_key and len(self.admin_key) < _SHORTEST_ADMIN_KEY:
            raise SurefootError(f"SUREFOOT_ADMIN_KEY must have {_SHORTEST_ADMIN_KEY} characters or more.")
        if self.admin_key and self.admin_key in (*self.own_keys, self.upstream_key):
            raise SurefootError("SUREFOOT_ADMIN_KEY must differ from the clients' keys and from the upstreams'.")
        if self.keep_text and not self.admin_key:
            raise SurefootError("Only the operator may read kept text: set SUREFOOT_ADMIN_KEY, or drop --keep-text.")

    @property
    def own_keys(self) -> list[str]:
        return [line for line in (self.own_key or "").split("\n") if line]

    @property
    def mode(self) -> str:
        """Savings are added up apart for each, since groups of different times can't be set against each other."""
        return "shadow" if self.shadow else f"control {self.control:g}"

    def upstreams(self) -> tuple[str, ...]:
        """With those that the file has now. Blocks."""
        return (*self.upstream, *(read_upstreams(self.upstream_file, self._root) if self.upstream_file else ()))

    def gate(self) -> Gate:
        return Gate(self.own_keys, self.admin_key, self.host, self.allow_host, self.allow_origin)

    def template(self) -> ChatTemplate | None:
        return ChatTemplate(self.chat_template) if self.chat_template else None

    @property
    def replaces_keys(self) -> bool:
        """Whether upstreams get `upstream_key`, and never a client's."""
        return bool(self.own_key or self.model)

    @property
    def lessons(self) -> LearnFolder | None:
        return LearnFolder(Path(self.learn).expanduser().absolute()) if self.learn else None

    def _root(self, url: str) -> str:
        root = server_root(url)
        if "," in url or len(url.split()) > 1:
            raise SurefootError(
                "An upstream must be one URL: repeat --upstream, give a list in a file, or use commas in the variable."
            )
        if root is None:
            raise SurefootError("An upstream must be a URL such as http://127.0.0.1:8000.")
        if "@" in root.netloc:
            raise SurefootError("An upstream's URL can't hold a user name: put its key in SUREFOOT_API_KEY.")
        if root.port == self.port and root.hostname in (*_LOOPBACK, self.host):
            raise SurefootError(f"The upstream {root.geturl()} is where the proxy would listen: give another --port.")
        return root.geturl()


def _is_key(key: str) -> bool:
    return key.isascii() and key.isprintable() and key == key.strip()
