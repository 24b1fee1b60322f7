"""What the Controller needs from a detector, an estimator and a policy."""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from surefoot.control.events import Action, Neighbour, Probe, TrialAnswer
from surefoot.text.sentences import Sentence

CONTEXT = 1200
"""Characters of earlier thinking that come with a recheck."""


class Reading(NamedTuple):
    score: float
    onset: bool
    candidate: Sentence | None = None
    """This sentence or an earlier one, the first time that the thought is known to have stated an answer."""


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
    more_to_do: bool = False
    """Whether the thought has spoken of something else that the request wants."""


@dataclass(frozen=True, slots=True)
class Estimate:
    p_unnecessary: float | None
    vote: float | None = None
    neighbours: tuple[Neighbour, ...] = ()
    doubt: str | None = None
    """Why the estimate should not be acted on. Always set when there is none."""


class Estimator(Protocol):
    slow: bool

    def estimate(self, recheck: Recheck) -> Estimate: ...


@dataclass(frozen=True, slots=True)
class Move:
    action: Action
    reason: str
    text: str = ""
    """What to write for `suppress` or `end`. For `end` the Controller adds the model's closing marker."""
    replace: bool = False
    """Write it in place of the onset sentence, not after it."""
    trial: TrialAnswer | None = None


Work = Callable[[], object] | Probe
"""What a Controller can't do at once. It is yielded, and its result is sent back."""
Deciding = Generator[Work, Any, Move]


class Policy(Protocol):
    """Holds the state of one request. It learns of its decisions only, never of whether they were applied."""

    replaces: bool
    """Whether it may replace an onset, so that each sentence must be held back until it is judged."""

    def decide(self, recheck: Recheck, estimate: Estimate, onset: Sentence) -> Move | Deciding:
        """One that needs a probe is a generator."""


@dataclass(frozen=True, slots=True)
class Exit:
    """End the thought after `keep` characters of the output, with `closing` as its last words."""

    keep: int
    reason: str
    closing: str = ""
    answer: str | None = None
    """The whole answer, if the model is not to write one."""


Looking = Generator[Work, Any, Exit | None]


class ExitRule(Protocol):
    """Ends a thought by something other than its rechecks. Holds the state of one request."""

    def look(self, start: int, text: str, reading: Reading | None) -> Looking:
        """See a sentence and its reading, or with no reading what there is of an unfinished one.

        An exit must not fall before `start`.
        """
