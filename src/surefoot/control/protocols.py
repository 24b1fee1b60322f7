"""What the Controller needs from a detector and an estimator."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from surefoot.control.events import Neighbour
from surefoot.text.sentences import Sentence

CONTEXT = 1200
"""Characters of earlier thinking that come with a recheck."""


class Reading(NamedTuple):
    score: float
    onset: bool
    candidate: Sentence | None = None
    """This sentence or an earlier one, the first time that the thought is known to have stated an answer."""
    wording: Sequence[int] = ()
    """The sentence's hashed n-grams, so that a policy need not make them again."""


class Reader(Protocol):
    """Reads the sentences of one thought, in order."""

    def read(self, sentence: Sentence) -> Reading: ...


class Detector(Protocol):
    @property
    def slow(self) -> bool: ...

    def reader(self) -> Reader: ...


@dataclass(frozen=True, slots=True, kw_only=True)
class Recheck:
    """A recheck as it starts: everything that is known before its outcome."""

    onset: str
    before: str
    position: int = 0
    """Characters of thinking before the onset."""
    answered: bool = False
    """Whether a candidate answer had been stated."""
    earlier: int = 0
    """Rechecks before this one."""
    since_answer: int = 0
    """How many of those followed the candidate answer."""


@dataclass(frozen=True, slots=True)
class Estimate:
    """What experience says of a recheck."""

    p_unnecessary: float | None
    vote: float | None = None
    neighbours: tuple[Neighbour, ...] = ()
    doubt: str | None = None
    """Why the estimate should not be acted on. Always set when there is none."""


class Estimator(Protocol):
    slow: bool

    def estimate(self, recheck: Recheck) -> Estimate: ...
