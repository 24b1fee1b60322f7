"""What became of one request: the source of its log line, its metrics and its record."""

import secrets
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, Literal

from numpy.typing import NDArray

from surefoot.control.events import Decision
from surefoot.control.ledger import Ledger
from surefoot.control.legs import Delta
from surefoot.control.request import Request
from surefoot.engines.base import Body
from surefoot.presets import Steering

Status = Literal["steered", "watched", "control", "shadow", "forwarded", "refused"]
Result = Literal["ok", "error", "left"]


@dataclass(slots=True)
class ChoiceRecord:
    thinking: str = ""
    answer: str = ""
    finish: str | None = None
    decisions: list[tuple[Decision, str | None]] = field(default_factory=list)
    """Each with what became of it, if it was to suppress or end."""
    injected: list[str] = field(default_factory=list)
    start: int = 0
    """Of the thinking, among the offsets of the decisions."""
    grounds: NDArray[Any] | None = None
    """What the fitted policy's ending went by."""

    def acts(self) -> list[tuple[str, str]]:
        return [(decision.action, status) for decision, status in self.decisions if status]


@dataclass(slots=True)
class RequestRecord:
    method: str
    path: str
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    started: float = field(default_factory=monotonic)
    seconds: float = 0.0
    waited: float = 0.0
    """Of those, in the proxy's queue."""
    client: str = ""
    """A hash of its key, if it gave one."""
    kind: str = ""
    """Of task, if the request was read."""
    status: Status = "refused"
    reason: str | None = None
    result: Result = "left"
    code: int | None = None
    error: str | None = None
    model: str = ""
    """As its upstream lists it, so that a client can't make up labels for the metrics."""
    preset: str = ""
    operators: Steering | None = None
    """The operator's setting for the model, if the reply had that one, and so is evidence for the guard."""
    epoch: int = 0
    """Of its guard, when it was steered."""
    repeated: bool = False
    """Whether the guard has lately counted the same request, and so takes neither this reply nor its audit."""
    files: dict[str, str | None] = field(default_factory=dict)
    """The pool, detector and policy file that the operator gave for the model. Empty if the preset learns nothing."""
    upstream: str | None = None
    body: Body = field(default_factory=dict)
    request: Request = field(default_factory=Request)
    tokens: Ledger | None = None
    """Of a forwarded reply, as its end tells them, or estimated from its events. None if neither can be done."""
    generated: bool = False
    """Whether a reply that was passed back untouched is a model's output."""
    left_out: str | None = None
    """Why a reply in shadow has no estimate: the reason for which steering would forward it, or "unread"."""
    skippable: int = 0
    """In shadow, an estimate of the tokens that an ending would have saved, if no probe could be made."""
    skippable_upper: int = 0
    acted_upper: bool = False
    """Those two if every probe were sure."""
    choices: list[ChoiceRecord] = field(default_factory=list)
    moves: int = 0
    waits: list[float] = field(default_factory=list)
    resumed: list[Delta] = field(default_factory=list)
    warning: str | None = None

    def token_fields(self) -> dict[str, Any] | None:
        return self.tokens.as_fields() if self.tokens else None
