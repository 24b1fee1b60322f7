"""Whether a cut is worth what it costs, which is a place in the queue and perhaps a whole prefill."""

import time

FREE_SECONDS = 0.25
"""A wait this short is always worth it."""
HALF_LIFE = 60.0
"""Slow resumes are forgotten at this rate, or nothing would ever show that they are quick again."""

# The tokens that a cut is taken to save, as a share of the thought so far. Both are on the low side: in the corpus,
# what follows the first answer is 0.75 of what precedes it, and the paper's signals save 9%.
_SHARE = {"end": 0.5, "suppress": 0.1, "probe": 0.1}


class CutCost:
    """What one replica's recent waits for a first token say about the next."""

    def __init__(self) -> None:
        self._waiting: dict[object, float] = {}  # since when, oldest first
        self._last_wait = 0.0
        self._resume = 0.0
        self._resumed_at = 0.0

    def sent(self, leg: object) -> None:
        self._waiting[leg] = time.monotonic()

    def dropped(self, leg: object) -> None:
        self._waiting.pop(leg, None)

    def heard(self, leg: object, resumed: bool) -> float:
        """A leg has had its first token. Returns how long that took."""
        now = time.monotonic()
        self._last_wait = wait = now - self._waiting.pop(leg, now)
        if resumed:
            self._resume, self._resumed_at = (self._resume_wait(now) + wait) / 2, now
        return wait

    def is_worth_it(self, purpose: str, seconds: float, queues: bool) -> bool:
        """`seconds` is how long the thought has taken, and `queues` whether a resume goes to the back of the queue."""
        now = time.monotonic()
        cost = self._resume_wait(now)
        if queues and self._waiting:
            cost = max(cost, self._last_wait, now - next(iter(self._waiting.values())))
        return cost <= max(FREE_SECONDS, _SHARE[purpose] * seconds)

    def _resume_wait(self, now: float) -> float:
        return float(self._resume * 0.5 ** ((now - self._resumed_at) / HALF_LIFE))
