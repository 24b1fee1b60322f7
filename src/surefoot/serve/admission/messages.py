"""What a worker and the desk tell each other. A lane is one queue of an engine: a replica, or a rank of one."""

from enum import IntEnum

from msgspec import Struct


class Precedence(IntEnum):
    BEGUN = 0
    """A reply that has had a seat, and needs another."""
    NEW = 1
    SPARE = 2
    """Work for which no one waits. It gets only what no client wants, and gives that back when one does."""
    IDLE = 3
    """Spare work that also keeps away from a few clients, whom one more stream would slow down."""


class Ask(Struct, tag=True):
    """If it is sent again while it waits, it keeps its turn."""

    id: int
    lanes: dict[str, int | None]
    """The best first, each with its room if its engine tells."""
    since: float
    turn: Precedence = Precedence.NEW
    client: str = ""
    patience: float | None = None
    """Without any, it is never refused."""
    follows: str = ""
    """The conversation as it was one turn ago, whose lane has it cached."""
    chat: str = ""


class Leave(Struct, tag=True):
    """Gives up a seat, or the wait for one."""

    id: int
    served: bool = False


class Gauged(Struct, tag=True):
    lane: str
    running: int | None = None
    """None if the engine no longer tells."""
    waiting: int = 0


class Granted(Struct, tag=True):
    id: int
    lane: str


class Refused(Struct, tag=True):
    id: int
    retry_after: int


class Revoked(Struct, tag=True):
    id: int


class State(Struct, tag=True):
    lane: str
    room: int | None = None
    full: bool = False
    wait: float | None = None
    """Seconds that a new leg would spend in the engine's own queue. None if that is not known."""
    read_at: float = 0.0


ToDesk = Ask | Leave | Gauged
ToWorker = Granted | Refused | Revoked | State
