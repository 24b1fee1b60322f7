"""The public Policy: what it sees, and what it may ask for. docs/policies.md has an example."""

from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from surefoot.control.events import TrialAnswer
from surefoot.control.probes import Probe
from surefoot.control.protocols import Estimate, Reading
from surefoot.control.request import Request
from surefoot.text.formats import FORMATS, Format
from surefoot.text.sentences import Sentence

CLOSING = "That is already settled, so I will give the final answer now."
_CHARACTERS_A_TOKEN = 4


@dataclass(frozen=True, slots=True)
class Keep:
    """Let the model go on. Returning None does the same, with no reason given."""

    reason: str = "the policy leaves it alone"
    action: Literal["keep", "abstain", "cooldown", "after_end"] = "keep"


@dataclass(frozen=True, slots=True)
class Signal:
    """Write `text` into the thought, and let the model go on from there."""

    text: str
    reason: str = "the policy writes a signal"
    at: int | None = None
    """Where in the output, if not after the sentence. Then `text` is written as it is, with no space before it."""
    action: ClassVar[Literal["suppress"]] = "suppress"


@dataclass(frozen=True, slots=True)
class End:
    """Write `text` as the last words of the thought, close it, and let the model answer."""

    reason: str = "the policy ends the thought"
    text: str = CLOSING
    at: int | None = None
    answer: str | None = None
    """The whole answer, if the model is not to write one."""
    action: ClassVar[Literal["end"]] = "end"


Move = Keep | Signal | End
Work = Probe | Callable[[], object]
"""What a policy yields, to be sent its result. A function is slow work, which a server runs on another thread."""
Deciding = Generator[Work, Any, Move | None]


@dataclass(slots=True)
class Thought:
    """What a policy knows at one point of a reply."""

    request: Request
    count: Callable[[], int] | None = field(default=None, repr=False)
    format: Format = FORMATS[0]
    sentence: Sentence = Sentence("", 0, 0, 0, False, False, False)  # noqa: RUF009 - it is a tuple
    """The latest. Its offsets index the output."""
    reading: Reading = Reading(0.0, False)  # noqa: RUF009 - so is this
    """What the detector made of the latest finished one."""
    sentences: list[Sentence] = field(default_factory=list)
    """All the finished ones, if the policy `remembers`."""
    candidate: Sentence | None = None
    """Where it first stated an answer, once that is known."""
    rechecks: int = 0
    """How many have begun."""
    can_probe: bool = True
    """If so, a probe may still go unanswered."""
    probes: list[tuple[int, TrialAnswer]] = field(default_factory=list)
    """Those that were made, each with its offset."""

    @property
    def text(self) -> str:
        """Its finished sentences, with a blank line before each step. Nothing that was injected is in it."""
        return "".join(("\n\n" if each.first else " ") + each.text for each in self.sentences).lstrip()

    @property
    def tokens(self) -> int:
        """Of the output so far. Where there is no engine to count them, an estimate."""
        return self.count() if self.count else self.sentence.end // _CHARACTERS_A_TOKEN


class Policy:
    """Decides what is done to a thought. One is made for each reply, so it can keep its state on `self`.

    Override any of the three hooks. Each returns a Keep, a Signal, an End or None, and may first yield Probes.
    This class itself leaves every thought alone.
    """

    takes_back: ClassVar[bool] = False
    """Whether a move's `at` may lie before the sentence's end. Each sentence is then held until it has been judged."""
    remembers: ClassVar[bool] = True
    """Whether `thought.text` and `thought.sentences` are kept."""

    def on_recheck(self, thought: Thought, estimate: Estimate) -> Move | Deciding | None:
        """`thought.sentence` starts a recheck."""
        return None

    def on_sentence(self, thought: Thought) -> Move | Deciding | None:
        """A sentence is finished, and nothing has been written after it."""
        return None

    def on_text(self, thought: Thought) -> Move | Deciding | None:
        """The unfinished sentence has grown. This is called for about every token, so it must be quick."""
        return None


def overrides(policy: Policy, hook: str) -> bool:
    return getattr(type(policy), hook) is not getattr(Policy, hook)


class Observe(Policy):
    """Only notes the rechecks."""

    remembers = False
