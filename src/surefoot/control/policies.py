"""The presets' policies: the paper's signal, and the default's ending."""

from dataclasses import dataclass, field

from surefoot.control.events import TrialAnswer
from surefoot.control.policy import Deciding, End, Keep, Move, Observe, Signal, Thought
from surefoot.control.probes import Probe
from surefoot.control.protocols import Estimate
from surefoot.control.scope import why_open
from surefoot.text.asks import has_more_to_do

SURE = 0.99
"""The confidence above which a trial answer is the model's consent to an ending."""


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
        seldom = f"checks like this seldom find anything: {estimate.p_unnecessary or 0:.2f} is above τ = {self.tau:g}"
        return _may_matter(estimate, self.tau) or Signal(self.signal, seldom)


def _may_matter(estimate: Estimate, tau: float) -> Keep | None:
    if estimate.doubt or (p := estimate.p_unnecessary) is None:
        return Keep(estimate.doubt or "no estimate", "abstain")
    return Keep(f"checks like this can matter: {p:.2f} is not above τ = {tau:g}") if p <= tau else None


@dataclass(kw_only=True)
class EndWhenSure(Observe):
    """End the thought where the request, the text and the model all allow it. It never writes a signal."""

    tau: float
    tau_alone: float
    """What the estimate must pass, after a stated answer, where the model can't be asked."""
    needs_answer: bool
    """Whether a probe, too, must wait for a stated answer. A pool bounds the risk of no other ending."""
    probes_left: float
    _unsure: bool = field(default=False, init=False)
    _open: str | None = field(default=None, init=False)
    """Why the request needs the thought to run on. Empty if it doesn't, and None until it has been read."""
    _more_to_do: bool = field(default=False, init=False)

    def on_sentence(self, thought: Thought) -> None:
        self._more_to_do = self._more_to_do or (not thought.sentence.code and has_more_to_do(thought.sentence.text))

    def on_recheck(self, thought: Thought, estimate: Estimate) -> Deciding:
        self.on_sentence(thought)
        more = "the thought speaks of more to do than to find a value" * self._more_to_do
        if self._open is None:
            self._open = why_open(thought.request) or ""
        if why := self._open or more:
            return Keep(why, "abstain")
        if keep := _may_matter(estimate, self.tau):
            return keep
        if self.needs_answer and not thought.candidate:
            return Keep("no answer has been stated")
        p = estimate.p_unnecessary or 0.0
        trial: TrialAnswer | None = (yield Probe()) if self.probes_left > 0 else None
        if trial is None or trial.confidence is None:
            self.probes_left = 0 if trial else self.probes_left  # the next would fare no better
            return self._by_text(thought, p)
        self.probes_left -= 1
        self._unsure, sure = trial.confidence <= SURE, f"sure of its answer ({trial.confidence:.3f})"
        if self._unsure:
            return Keep(f"probably unnecessary ({p:.2f}), but the model is not {sure}")
        return End(f"checks like this seldom find anything ({p:.2f}), and the model is {sure}")

    def _by_text(self, thought: Thought, p: float) -> Move:
        if self._unsure:
            return Keep("the model was not sure of its answer, and can't be asked again")
        if not thought.candidate:
            return Keep("there is no probe, and no answer has been stated")
        if p <= self.tau_alone:
            return Keep(f"with no probe, {p:.3f} is too little: it is not above {self.tau_alone:g}")
        return End(f"an answer is stated, and such checks hardly ever matter: {p:.3f} is above {self.tau_alone:g}")
