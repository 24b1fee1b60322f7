"""Whether a cut or a probe is worth what it costs: a wait, and the tokens that the engine has to read again."""

import time
from collections import OrderedDict
from dataclasses import dataclass
from statistics import median_low
from typing import NamedTuple

FREE_SECONDS = 0.25
"""A wait this short is always worth it."""
FREE_TOKENS = 256
"""Caches keep whole blocks, or a state every so many tokens, so this much may be read again whatever the length."""
HALF_LIFE = 60.0
"""Costly resumes are forgotten at this rate, or nothing would ever show that they are cheap again."""

# The tokens that a cut is taken to save, as a share of the thought so far. Both are on the low side: in the corpus,
# what follows the first answer is 0.75 of what precedes it, and the paper's signals save 9%.
_SHARE = {"end": 0.5, "suppress": 0.1, "probe": 0.1}
_READING = 0.2  # what it is taken to cost a full engine to read a token, against generating one
_MOST_RESUMES = 9


class Size(NamedTuple):
    """Of a leg, in tokens."""

    prompt: int
    thought: int


@dataclass
class Resume:
    at: float
    wait: float
    size: Size
    reread: int | None = None

    def scale(self, size: Size) -> float:
        """How many times as much a resume of another size would read again."""
        if (self.reread or 0) <= FREE_TOKENS:
            return 1.0
        if (self.reread or 0) <= self.size.thought + FREE_TOKENS:  # the prompt was found
            return size.thought / max(1, self.size.thought)
        return sum(size) / max(1, sum(self.size))


class CutCost:
    """What the latest replies of one model on one replica say about the next resume.

    Each reply has one voice and the middle one counts, so that no single request changes how the others are steered.
    """

    def __init__(self) -> None:
        self._waiting: dict[object, float] = {}  # since when, by reply, oldest first
        self._served_up_to = 0.0
        self._running: set[object] = set()
        self._runs_several = False
        self._resumes: OrderedDict[object, Resume] = OrderedDict()

    def sent(self, reply: object) -> None:
        self._waiting.setdefault(reply, time.monotonic())
        self._running.discard(reply)

    def dropped(self, reply: object) -> None:
        self._waiting.pop(reply, None)
        self._running.discard(reply)

    def heard(self, reply: object) -> None:
        """A leg has had its first token."""
        self._served_up_to = max(self._served_up_to, self._waiting.pop(reply, 0.0))
        self._running.add(reply)
        self._runs_several |= len(self._running) > 1

    def resumed(self, reply: object, wait: float, size: Size) -> Resume:
        """What it read again is filled in later, if the engine tells."""
        self._resumes[reply] = resume = Resume(time.monotonic(), wait, size)
        self._resumes.move_to_end(reply)
        if len(self._resumes) > _MOST_RESUMES:
            self._resumes.popitem(last=False)
        return resume

    def queue_wait(self) -> float:
        """For an engine with no gauges. A leg that others have overtaken is in no queue, and one alone may not be."""
        queued = [since for since in self._waiting.values() if since > self._served_up_to][self._runs_several :]
        return time.monotonic() - queued[0] if queued else 0.0

    def expected(self, size: Size) -> tuple[float, float]:
        """Seconds until a resume's first token, and the tokens that it would read again."""
        now = time.monotonic()
        waits, rereads = [0.0] * (len(self._resumes) < 2), [0.0] * (len(self._resumes) < 2)
        for resume in self._resumes.values():
            weight = resume.scale(size) * 0.5 ** ((now - resume.at) / HALF_LIFE)
            waits.append(weight * resume.wait)
            rereads += [] if resume.reread is None else [weight * resume.reread]
        return median_low(waits), median_low(rereads + [0.0] * (len(rereads) < 2))

    def is_worth_it(self, purpose: str, seconds: float, size: Size, queue_wait: float, full: bool) -> bool:
        """`seconds` is how long the thought has taken. On a `full` engine, what is read again delays other replies."""
        (wait, reread), share = self.expected(size), _SHARE[purpose]
        if full and reread > max(FREE_TOKENS, share * size.thought / _READING):
            return False
        return max(wait, queue_wait) <= max(FREE_SECONDS, share * seconds)
