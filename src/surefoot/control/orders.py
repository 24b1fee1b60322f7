"""What a Generation asks of its driver. Each order is answered with its result, or has its failure thrown in."""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

from surefoot.control.legs import Delta, Leg, Written

T = TypeVar("T")
Purpose = Literal["probe", "suppress", "end", "go_on"]


class Declined(Exception):
    """No cut or probe is made, and the leg goes on. docs/proxy.md lists the reasons."""


@dataclass(frozen=True, slots=True)
class Start:
    """Open a leg. One that is running is cancelled, at the latest when the new one has been accepted."""

    leg: Leg


class Read:
    """Give `Generation.take` the running leg's deltas, until it has had enough. Tells whether the leg is over."""


class Peek:
    """Tells the deltas that have come and have not been taken."""


@dataclass(frozen=True, slots=True)
class Cancel:
    """Close the running leg, if there is one."""

    for_next: bool = False
    """Whether another is about to go on from its text."""


@dataclass(frozen=True, slots=True)
class Branch:
    """Run a probe, and give its deltas to `take` for as long as that returns true."""

    leg: Leg
    take: Callable[[Delta], bool]


@dataclass(frozen=True, slots=True)
class Plan:
    """Tells the Route on which a leg would go on from `written`, or raises Declined."""

    written: Written
    purpose: Purpose


class Route(NamedTuple):
    raw: bool
    """Whether its reply is bare text with the markers in it, whatever the first leg's was."""
    beside: bool
    """Whether it may be sent while the running leg is open. The driver closes that if it needs its place."""
    window: int | None


@dataclass(frozen=True, slots=True)
class Tokenize:
    """Tells the ids of some text, or None if the engine can't."""

    text: str
    kind: Literal["prompt", "output", "resume", "injected"] = "output"


@dataclass(frozen=True, slots=True)
class Compute:
    """Call `work` where blocking is fine, and tell its result."""

    work: Callable[[], object]


@dataclass(frozen=True, slots=True)
class Retry:
    """Wait, then get ready for another try, on another replica if there is one. Tells whether that worked."""

    pause: float


Order = Start | Read | Peek | Cancel | Branch | Plan | Tokenize | Compute | Retry
Orders = Generator[Order, Any, T]
