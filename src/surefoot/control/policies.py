"""The paper's policy."""

from dataclasses import dataclass, field

from surefoot.control.policy import Keep, Move, Observe, Signal, Thought
from surefoot.control.protocols import Estimate


@dataclass
class Suppress(Observe):
    """The paper's rule: write the signal when the estimate is above τ, then rest for some steps."""

    tau: float
    signal: str
    cooldown: int
    _rest_until: int = field(default=0, init=False)

    def on_recheck(self, thought: Thought, estimate: Estimate) -> Move:
        if thought.sentence.step < self._rest_until:
            return Keep(f"within {self.cooldown} steps of the last signal", "cooldown")
        move = self._choose(thought, estimate)
        if isinstance(move, Signal):
            self._rest_until = thought.sentence.step + self.cooldown
        return move

    def _choose(self, thought: Thought, estimate: Estimate) -> Move:
        if estimate.doubt or (p := estimate.p_unnecessary) is None:
            return Keep(estimate.doubt or "no estimate", "abstain")
        if p <= self.tau:
            return Keep(f"checks like this can matter: {p:.2f} is not above τ = {self.tau:g}")
        return Signal(self.signal, f"checks like this seldom find anything: {p:.2f} is above τ = {self.tau:g}")
