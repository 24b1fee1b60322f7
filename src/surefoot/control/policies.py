"""When to suppress a recheck, and when to end the thought."""

from dataclasses import dataclass, field
from functools import cached_property

from surefoot.control.events import Action, Probed
from surefoot.control.probing import answer_probe, trial_answer
from surefoot.control.protocols import Deciding, Estimate, Move, Recheck
from surefoot.control.request import Request
from surefoot.control.scope import why_open
from surefoot.text.sentences import Sentence

CLOSING = "That is already settled, so I will give the final answer now."
SURE = 0.99
"""The confidence above which a trial answer is the model's consent to an ending."""


@dataclass(slots=True)
class Suppress:
    """The paper's rule: write the signal when the estimate is above τ, then rest for some steps."""

    tau: float
    signal: str
    cooldown: int
    replaces: bool = field(default=False, init=False)
    _rest_until: int = field(default=0, init=False)

    def decide(self, recheck: Recheck, estimate: Estimate, onset: Sentence) -> Move:
        p, step = estimate.p_unnecessary, onset.step
        if step < self._rest_until:
            return Move("cooldown", f"within {self.cooldown} steps of the last signal")
        if estimate.doubt or p is None:
            return Move("abstain", estimate.doubt or "no estimate")
        if p <= self.tau:
            return Move("keep", f"checks like this can matter: {p:.2f} is not above τ = {self.tau:g}")
        self._rest_until = step + self.cooldown
        return Move(
            "suppress", f"checks like this seldom find anything: {p:.2f} is above τ = {self.tau:g}", self.signal
        )


@dataclass(kw_only=True)
class EndWhenSure:
    """End the thought where the request, the text and the model all allow it. It never writes a signal."""

    request: Request
    tau: float
    tau_alone: float
    """What the estimate must pass, after a stated answer, where the model can't be asked."""
    needs_answer: bool
    """Whether a probe, too, must wait for a stated answer. A pool bounds the risk of no other ending."""
    probes_left: float
    replaces: bool = field(default=False, init=False)
    _unsure: bool = field(default=False, init=False)

    @cached_property
    def _open(self) -> str | None:
        return why_open(self.request)

    def decide(self, recheck: Recheck, estimate: Estimate, onset: Sentence) -> Deciding:
        p = estimate.p_unnecessary
        why = self._open or ("the thought speaks of more to do than to find a value" if recheck.more_to_do else None)
        if why or estimate.doubt or p is None:
            return Move("abstain", why or estimate.doubt or "no estimate")
        if p <= self.tau:
            return Move("keep", f"checks like this can matter: {p:.2f} is not above τ = {self.tau:g}")
        if self.needs_answer and not recheck.answered:
            return Move("keep", "no answer has been stated")
        probed: Probed | None = (yield answer_probe(onset.end)) if self.probes_left > 0 else None
        trial = None if probed is None else trial_answer(probed)
        if trial is None or trial.confidence is None:
            self.probes_left = 0 if trial else self.probes_left  # the next would fare no better
            action, reason = self._by_text(recheck, p)
        else:
            self.probes_left -= 1
            self._unsure = trial.confidence <= SURE
            action, reason = "end", f"checks like this seldom find anything ({p:.2f}), and the model is sure"
            if self._unsure:
                action, reason = "keep", f"probably unnecessary ({p:.2f}), but the model is not sure"
            reason += f" of its answer ({trial.confidence:.3f})"
        return Move(action, reason, CLOSING if action == "end" else "", trial=trial)

    def _by_text(self, recheck: Recheck, p: float) -> tuple[Action, str]:
        if self._unsure:
            return "keep", "the model was not sure of its answer, and can't be asked again"
        if not recheck.answered:
            return "keep", "there is no probe, and no answer has been stated"
        if p <= self.tau_alone:
            return "keep", f"with no probe, {p:.3f} is too little: it is not above {self.tau_alone:g}"
        return "end", f"an answer is stated, and such checks hardly ever matter: {p:.3f} is above {self.tau_alone:g}"
