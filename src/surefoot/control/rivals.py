"""Published methods and blind baselines, for comparison. docs/evaluation.md says where each departs from its source."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from hashlib import blake2b

from surefoot.control.events import TrialAnswer
from surefoot.control.policies import Suppress
from surefoot.control.policy import Deciding, End, Keep, Move, Observe, Signal, Thought
from surefoot.control.probes import DEER_PROBE, Probe
from surefoot.control.protocols import Estimate
from surefoot.text.boxes import closing_brace

DEER_TRIGGER = "Wait"
"""From Yang et al., "Dynamic Early Exit in Reasoning Models" (arXiv 2504.15895)."""
DYNASOR_PROBE = "... Oh, I suddenly got the answer to the whole problem, **Final Answer**\n\n\\[ \\boxed{"
DYNASOR_UNSURE = ("wait", "hold", "but", "okay", "no", "hmm")
"""Both from Dynasor (github.com/hao-ai-lab/Dynasor)."""
STEP_PROBE = "\nThe result of that last step is \\boxed{"
OUT_OF_TIME = "\n\nMy time to think is up, so I will answer from what I have so far."
DIFFICULTY_PROBE = (
    "Before I start, one question. Is this problem so tricky that a first attempt is likely to go wrong? Yes or no:"
)


@dataclass
class SuppressBlindly(Suppress):
    """Write the signal at a random share of the rechecks, whatever experience says. At a share of 1, Full-suppress."""

    share: float = 1.0
    seed: int = 0

    def _choose(self, thought: Thought, estimate: Estimate) -> Move:
        draw = int.from_bytes(blake2b(f"{self.seed} {thought.rechecks - 1}".encode(), digest_size=4).digest()) / 2**32
        drawn = "every recheck is suppressed" if self.share == 1 else f"drawn at a rate of {self.share:.2f}"
        return Signal(self.signal, drawn) if draw < self.share else Keep(f"not {drawn}")


class SkipWhenSure(Suppress):
    """Skip one recheck where experience allows it, and the model is sure of the step that it would check."""

    def on_recheck(self, thought: Thought, estimate: Estimate) -> Deciding:  # type: ignore[override]
        resting, move = self._rest_until, super().on_recheck(thought, estimate)
        if not isinstance(move, Signal):
            return move
        trial = yield Probe(STEP_PROBE, optional=False)
        if trial and (trial.confidence or 0) > 0.99:
            return move
        self._rest_until = resting
        return Keep("the model is not sure of the step")


class EndBlindly(Observe):
    """End the thought at the first recheck after a candidate answer, whatever experience says."""

    def on_recheck(self, thought: Thought, estimate: Estimate) -> Move:
        if thought.candidate:
            return End("this is the first recheck after an answer")
        return Keep("no answer has been stated")


@dataclass
class Budget(Observe):
    """End the thought after so many tokens, wherever it stands."""

    tokens: int

    def on_text(self, thought: Thought) -> Move | None:
        spent = thought.tokens >= self.tokens
        return End(f"the budget of {self.tokens} tokens is spent", OUT_OF_TIME, thought.sentence.end) if spent else None


@dataclass(kw_only=True)
class Prober(Observe):
    findings: list[str] = field(default_factory=list)
    """What it made of each probe, for the run's record."""


@dataclass(kw_only=True)
class Deer(Prober):
    """At each "Wait", ask for the answer on a side branch, and end the thought if the model is sure of it."""

    takes_back = True
    threshold: float
    limit: int
    qwen3: bool = False
    """The form whose probe must run on to the end of the thought."""
    most: int = 10
    _seen: int = 0

    def on_sentence(self, thought: Thought) -> Deciding:
        text, start, *_ = thought.sentence
        closer = thought.format.closers[0]
        while len(self.findings) < self.most and (at := text.find(DEER_TRIGGER, max(self._seen - start, 0))) >= 0:
            self._seen = start + at + 1
            trial = yield Probe(DEER_PROBE, enough=partial(self._enough, closer), at=start + at, optional=False)
            if trial:
                self.findings.append(f"confidence {(sure := self.confidence(trial, closer)):.3f}")
                if sure > self.threshold:
                    return End(
                        f"the trial answer's confidence of {sure:.3f} is above {self.threshold:g}", "", start + at
                    )
        return None

    def on_text(self, thought: Thought) -> Deciding:
        move = yield from self.on_sentence(thought)
        if move is None and thought.tokens >= self.limit:
            return End(f"the thinking has reached its limit of {self.limit} tokens", "")
        return move

    def _enough(self, closer: str, text: str) -> bool:
        return closer in text if self.qwen3 else closing_brace(text) is not None

    def confidence(self, trial: TrialAnswer, closer: str) -> float:
        logprobs = trial.logprobs[1:]  # the first token is the opening brace
        if not logprobs or (self.qwen3 and closer not in trial.text):
            return 0.0
        return math.exp(sum(logprobs) / len(logprobs)) if self.qwen3 else sum(map(math.exp, logprobs)) / len(logprobs)


@dataclass(kw_only=True)
class Dynasor(Prober):
    """Ask for the answer every so many tokens, and give it once it has come back the same several times running."""

    window: int
    every: int
    same: Callable[[str, str], bool]
    """Whether two answers are mathematically equal. It may be slow."""
    _asked_at: int = 0
    _answers: list[str] = field(default_factory=list)

    def on_text(self, thought: Thought) -> Deciding:
        if thought.tokens < self._asked_at + self.every:
            return None
        self._asked_at, answers = thought.tokens, self._answers
        trial = yield Probe(DYNASOR_PROBE, temperature=0.6, logprobs=False, enough=None, optional=False)
        if trial is None:
            return None
        answer = trial.answer
        sure = bool(answer) and not any(word in trial.text.lower() for word in DYNASOR_UNSURE)
        if not sure or (answers and answer != answers[-1] and not (yield partial(self.same, answers[-1], answer))):
            answers.clear()
        if sure:
            answers.append(answer)
        self.findings.append(f"{len(answers)} of {self.window} alike" if sure else "unsure")
        if len(answers) < self.window:
            return None
        return End(f"{self.window} trial answers in a row agree", "", answer=f"The answer is $\\boxed{{{answer}}}$.")


@dataclass(kw_only=True)
class FirstTry(Prober):
    """End the thought at its first candidate answer. If selective, a problem that looks hard gets three."""

    takes_back = True
    selective: bool
    states_answer: Callable[[str], bool]
    """For the candidates after the first, which the detector doesn't report."""
    _allowed: int = 0
    _candidates: int = 0

    def on_text(self, thought: Thought) -> Deciding:
        if not self._allowed:
            self._allowed, start = 1, thought.sentence.start
            asking = Probe(f"\n{DIFFICULTY_PROBE}", 3, logprobs=False, enough=None, at=start, optional=False)
            if self.selective and (trial := (yield asking)):
                self._allowed = 3 if "yes" in trial.text.lower() else 1
                self.findings.append(f"candidates allowed: {self._allowed}")
        return None

    def on_sentence(self, thought: Thought) -> Deciding:
        yield from self.on_text(thought)
        sentence, first = thought.sentence, thought.candidate
        if not (first and (not self._candidates or self.states_answer(sentence.text))):
            return None
        self._candidates += 1
        if self._candidates < self._allowed:
            return None
        # An answer that was not stated in so many words is recognised only by the recheck that follows it.
        earlier = self._candidates == 1 and first.start < sentence.start
        return End(f"candidate answer {self._candidates} has been stated", "", sentence.start if earlier else None)
