"""Policies that pay no heed to experience, for comparison."""

from dataclasses import dataclass, field, replace
from hashlib import blake2b

from surefoot.control.policies import Suppress
from surefoot.control.protocols import Estimate, Move, Recheck
from surefoot.text.sentences import Sentence


@dataclass(slots=True)
class SuppressBlindly:
    """Write the signal at a random share of the rechecks, whatever experience says. At a share of 1, Full-suppress."""

    share: float
    seed: int
    signal: str
    cooldown: int
    replaces: bool = field(default=False, init=False)
    _suppress: Suppress = field(init=False)

    def __post_init__(self) -> None:
        self._suppress = Suppress(0.5, self.signal, self.cooldown)

    def decide(self, recheck: Recheck, estimate: Estimate, onset: Sentence) -> Move:
        draw = int.from_bytes(blake2b(f"{self.seed} {recheck.earlier}".encode(), digest_size=4).digest()) / 2**32
        move = self._suppress.decide(recheck, Estimate(float(draw < self.share)), onset)
        if move.action == "cooldown":
            return move
        drawn = f"{'drawn' if move.action == 'suppress' else 'not drawn'} at a rate of {self.share:.2f}"
        return replace(move, reason="every recheck is suppressed" if self.share == 1 else drawn)


@dataclass(slots=True)
class EndBlindly:
    """End the thought at the first recheck after a candidate answer, whatever experience says."""

    closing: str
    replaces: bool = field(default=False, init=False)

    def decide(self, recheck: Recheck, estimate: Estimate, onset: Sentence) -> Move:
        if recheck.answered:
            return Move("end", "this is the first recheck after an answer", self.closing)
        return Move("keep", "no answer has been stated")


class Observe:
    """Leave every recheck alone."""

    replaces = False

    def decide(self, recheck: Recheck, estimate: Estimate, onset: Sentence) -> Move:
        return Move("keep", "this method does not act on rechecks")
