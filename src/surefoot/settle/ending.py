"""End a thought once it has settled what was asked. docs/method.md gives the reasons."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numpy.typing import NDArray

from surefoot.control.events import TrialAnswer
from surefoot.control.policy import CLOSING, Deciding, End, Keep, Move, Observe, Thought
from surefoot.control.protocols import Estimate
from surefoot.control.request import Request
from surefoot.control.scope import Kind, Need, need_of
from surefoot.settle import features
from surefoot.settle.doubts import Doubt, grounds
from surefoot.settle.fit import MOST_STAKE, Fit, Rule, score
from surefoot.settle.watch import Watch

_PLANNED = "My plan is settled, so I will write the whole reply now."
CLOSINGS = {"call": "That is decided, so I will go ahead now.", "code": _PLANNED, "open": _PLANNED}
NO_PROGRESS = "I am getting no further, so I will reply now with the best that I have."
# For each degree of reflection: the logit of losing the answer below which a probe is worth its tokens, and how long
# after the last, in characters and as a share of the thought.
_WORTH_ASKING = ((-3, 600, 0.15), (-1, 150, 0.08), (0, 150, 0.02))
_AFTER_A_CALL = 600  # which is a far longer trial answer than a box
_REST = 150  # characters after an ending that was not applied, from the second on


def is_due(kind: Kind, reflection: int, logit: float, at: int, last: int) -> bool:
    """Whether to probe at this position, when the last probe was at `last`."""
    below, gap, share = _WORTH_ASKING[reflection]
    return logit < below and at - last >= max(gap, share * at, _AFTER_A_CALL * (kind == "call"))


def consents(kind: Kind, trial: TrialAnswer) -> bool:
    """Whether an ending may go by it. Only in mathematics has agreement been shown to make up for confidence."""
    return kind == "maths" or (trial.confidence or 0) > features.SURE


class _Risk(NamedTuple):
    """What one rule's head makes of ending here."""

    logit: float
    inputs: NDArray[Any]
    rule: Rule
    cutoff: float

    def __str__(self) -> str:
        return f"ending here has a {1 / (1 + math.exp(min(-self.logit, 50))):.1%} chance of losing the answer"


@dataclass
class EndWhenSettled(Observe):
    """The text says when to ask, and the model's trial answers say whether to end. It never writes a signal."""

    fit: Fit
    max_loss: float
    tau: float | None = None
    """If set, it ends only at a recheck that the pool puts above this."""
    probes_left: float = math.inf
    doubts: Mapping[Kind, Doubt] = field(default_factory=dict)
    grounds: NDArray[Any] | None = field(default=None, init=False)
    """Of its latest ending, unless that was of a loop."""
    _watch: Watch | None = field(default=None, init=False)
    _trials: features.Trials = field(default_factory=features.Trials, init=False)
    _judged: int = field(default=-1, init=False)
    _start: int = field(default=-1, init=False)
    _asked: int = field(default=0, init=False)
    _rest_until: int = field(default=0, init=False)
    _unanswered: bool = field(default=False, init=False)
    _unsure: bool = field(default=False, init=False)

    def need(self, request: Request) -> Need:
        """Reading a request takes milliseconds, so others ask the policy, which has as a rule done so."""
        return self._watch.need if self._watch else need_of(request)

    def closing(self, request: Request) -> str:
        return CLOSINGS.get(self.need(request).kind, CLOSING)

    def on_recheck(self, thought: Thought, estimate: Estimate) -> Move | Deciding | None:
        return self._consider(thought, estimate)

    def on_sentence(self, thought: Thought) -> Move | Deciding | None:
        return None if thought.sentence.end == self._judged else self._consider(thought, None)

    def _consider(self, thought: Thought, estimate: Estimate | None) -> Move | Deciding | None:
        """A thought that goes on is given a reason only at a recheck, or after a probe."""
        if self._watch is None:
            self._watch = Watch(thought)
            self._rules = self.fit.rules.get(self._watch.need.kind)
            self._cutoffs = [rule.bound.cutoff(self.max_loss) if rule else -math.inf for rule in self._rules or ()]
        step, rules, end = self._watch.step(thought, estimate), self._rules, thought.sentence.end
        if step.start != self._start:
            self._start, self._memory = step.start, features.no_memory()
        self._judged, cues = end, self.fit.cues.score(step.seen.wording)
        self._memory = features.remember(self._memory, features.signals(cues, step.seen.signs))
        if end < self._rest_until:
            return Keep("an ending has only just been passed over") if estimate else None
        if step.looping:
            self.grounds = None
            return self._end(thought, "the thought is repeating itself word for word", NO_PROGRESS)
        if step.held or not rules:
            return Keep(step.held or "the policy was not fitted to such requests", "abstain") if estimate else None
        if self.tau is not None and (not estimate or estimate.doubt or (estimate.p_unnecessary or 0) <= self.tau):
            return Keep(f"the pool does not put this check above τ = {self.tau:g}") if estimate else None
        self._described = described = features.describe(cues, self._memory, step.seen.facts)
        risk = _Risk(logit := rules.text.head.logit(described), described, rules.text, self._cutoffs[0])
        if not (rules.probed and step.answerable and self.probes_left > 0 and self._cutoffs[1] > -math.inf):
            return self._by_text(thought, risk, bool(estimate))
        if is_due(self._watch.need.kind, step.reflection, logit, end - self._start, self._asked):
            return self._by_probe(thought, rules.probed, risk, bool(estimate))
        if self._unanswered or not thought.can_probe:
            return self._by_text(thought, risk, bool(estimate))
        return Keep(f"it is too soon to ask: {risk}") if estimate else None

    def _by_text(self, thought: Thought, risk: _Risk, explain: bool) -> Move | None:
        if not self._unsure and (ending := self._settle(thought, risk, "by its text, ")):
            return ending
        if not explain:
            return None
        return Keep("the model was not sure, and can't be asked again" if self._unsure else str(risk))

    def _by_probe(self, thought: Thought, rule: Rule, by_text: _Risk, explain: bool) -> Deciding:
        need, at = self.need(thought.request), thought.sentence.end - self._start
        trial: TrialAnswer | None = yield need.probe(thought.format)
        self._unanswered, self._asked = trial is None, at
        if trial is None or not (trial.text or trial.answer):
            self.probes_left = 0 if trial else self.probes_left  # the next would fare no better
            return self._by_text(thought, by_text, explain or trial is not None)
        self.probes_left -= 1
        described, sure = self._trials.describe(trial, at, by_text.logit), (trial.confidence or 0) > features.SURE
        risk = _Risk(rule.head.logit(described), described, rule, self._cutoffs[1])
        self._unsure = trial.confidence is not None and not sure
        told = (
            "the model gave no confidence, and "
            if trial.confidence is None
            else f"the model is {'not ' * (not sure)}sure ({trial.confidence:.3f}), and "
        )
        return (consents(need.kind, trial) and self._settle(thought, risk, told)) or Keep(f"{told}{risk}")

    def _settle(self, thought: Thought, risk: _Risk, lead: str) -> End | None:
        """It is told that it has settled only if the estimate says so, without the late limit."""
        need, at = self.need(thought.request), thought.sentence.end - self._start
        if score(need.kind, risk.logit + need.caution - MOST_STAKE, at) >= risk.cutoff:
            return None  # as for most sentences, whatever the stake
        weighed = risk.rule.weighed(risk.logit, risk.inputs) + need.caution
        if score(need.kind, weighed, at) >= risk.cutoff:
            return None
        own = grounds(self._described, risk.logit, risk.inputs is not self._described)
        if need.kind in self.doubts and self.doubts[need.kind].holds(own):
            return None
        self.grounds = own
        if weighed < risk.cutoff:
            return self._end(thought, f"{lead}{risk}")
        return self._end(thought, f"the thought has run long, and {lead}{risk}", NO_PROGRESS)

    def _end(self, thought: Thought, reason: str, text: str | None = None) -> End:
        sentence = thought.sentence
        self._rest_until = sentence.end + _REST * bool(self._rest_until)
        text = text or self.closing(thought.request)
        return End(reason, text if sentence.whole else "\n```" * sentence.code + f"\n\n{text}")
