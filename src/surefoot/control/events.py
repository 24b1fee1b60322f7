"""What a Controller returns. Later releases may add events and fields: ignore those you don't know."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from surefoot.text.splitter import Part

Action = Literal["keep", "suppress", "end", "cooldown", "abstain", "after_end"]
Status = Literal["applied", "late", "declined", "shadow"]


@dataclass(slots=True, unsafe_hash=True)  # not frozen, which makes one several times as slow to build
class Text:
    """Released text, which is final. Joined in order, these are the whole output. Offsets index that string."""

    text: str
    part: Part
    injected: bool = False


@dataclass(frozen=True, slots=True)
class Candidate:
    """The thought has stated a candidate for the final answer, most likely in this sentence. Comes at most once."""

    start: int
    end: int
    sentence: str


@dataclass(frozen=True, slots=True)
class Neighbour:
    """A past recheck that resembles this one."""

    id: str
    label: Literal["necessary", "unnecessary"]
    score: float
    text: str | None


@dataclass(frozen=True, slots=True)
class TrialAnswer:
    """What the model gave as its answer on a side branch."""

    answer: str
    confidence: float | None
    """The mean probability of the answer's tokens. None if the engine gave no log-probabilities."""
    text: str = field(default="", compare=False, repr=False)
    """All that was generated, of which `answer` is what went into the box."""
    logprobs: tuple[float, ...] = field(default=(), compare=False, repr=False)

    def as_fields(self) -> dict[str, Any]:
        return {"answer": self.answer, "confidence": self.confidence}


@dataclass(frozen=True, slots=True)
class Decision:
    """What the policy makes of an onset, or does elsewhere. Without probes, chunking never changes one."""

    start: int
    end: int
    sentence: str
    recheck: int
    """Counts from 0. Adjacent onset sentences are one recheck, and share their number and estimate. Else -1."""
    score: float
    """The detector's probability that the sentence starts a recheck."""
    p_unnecessary: float | None
    """At a 7:3 prior. None if the pool has too little to go by."""
    vote: float | None
    neighbours: tuple[Neighbour, ...]
    action: Action
    reason: str
    familiar: bool = False
    """Whether the pool knows enough of such text for the estimate to be acted on."""
    trial: TrialAnswer | None = None
    """If a probe was made at the end of this sentence."""


@dataclass(frozen=True, slots=True)
class Steer:
    """A proposal: keep the first `keep` characters of the output, then write `text`. Always last in its list."""

    keep: int
    text: str
    decision: Decision


@dataclass(frozen=True, slots=True)
class Conclusion(Steer):
    """A proposal whose text holds the answer too, so that the model is not called again."""


@dataclass(frozen=True, slots=True)
class Outcome:
    """What became of a decision to suppress or end."""

    decision: Decision
    status: Status


@dataclass(frozen=True, slots=True)
class Question:
    """Slow work for the driver: call `ask` wherever blocking is fine, and pass the result to `reply`."""

    ask: Callable[[], object]


@dataclass(frozen=True, slots=True)
class Failure:
    """Detection, retrieval or the policy failed. The rest of the output passes through unsteered."""

    message: str


Event = Text | Candidate | Decision | Steer | Outcome | Question | Failure
