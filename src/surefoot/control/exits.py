"""Published ways to end a thought early, for comparison. docs/evaluation.md says where each departs from its source."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from surefoot.control.events import Probe, Probed
from surefoot.control.protocols import Exit, Looking, Reading
from surefoot.text.boxes import closing_brace, rest_of_box

DEER_TRIGGER, DEER_PROBE = "Wait", "\n**Final Answer**\n\\boxed"
"""From Yang et al., "Dynamic Early Exit in Reasoning Models" (arXiv 2504.15895)."""
DYNASOR_PROBE = "... Oh, I suddenly got the answer to the whole problem, **Final Answer**\n\n\\[ \\boxed{"
DYNASOR_UNSURE = ("wait", "hold", "but", "okay", "no", "hmm")
"""Both from Dynasor (github.com/hao-ai-lab/Dynasor)."""
OUT_OF_TIME = "\n\nMy time to think is up, so I will answer from what I have so far."
DIFFICULTY_PROBE = (
    "Before I start, one question. Is this problem so tricky that a first attempt is likely to go wrong? Yes or no:"
)
PROBE_TOKENS = 20


class Trial(NamedTuple):
    """A probe that was made."""

    at: int
    text: str
    finding: str


@dataclass(kw_only=True)
class Rule:
    length: Callable[[], int]
    """Tokens of output so far, which only the driver knows."""
    trials: list[Trial] = field(default_factory=list)

    def look(self, start: int, text: str, reading: Reading | None) -> Looking:
        raise NotImplementedError


@dataclass(kw_only=True)
class Budget(Rule):
    """End the thought after so many tokens, wherever it stands."""

    tokens: int

    def look(self, start: int, text: str, reading: Reading | None) -> Looking:
        yield from ()
        if reading is None and self.length() >= self.tokens:
            return Exit(start + len(text), f"the budget of {self.tokens} tokens is spent", OUT_OF_TIME)
        return None


@dataclass(kw_only=True)
class Deer(Rule):
    """At each "Wait", ask for the answer on a side branch, and end the thought if the model is sure of it."""

    threshold: float
    limit: int
    closer: str | None = None
    """Set for the form made for Qwen3, whose probe must run on to this marker."""
    most: int = 10
    _seen: int = 0

    def look(self, start: int, text: str, reading: Reading | None) -> Looking:
        while len(self.trials) < self.most and (at := text.find(DEER_TRIGGER, max(self._seen - start, 0))) >= 0:
            keep = start + at
            self._seen = keep + 1
            probed = yield Probe(keep, DEER_PROBE, PROBE_TOKENS, logprobs=True, enough=self._enough)
            if probed is None:
                continue
            confidence = self._confidence(probed)
            self.trials.append(Trial(keep, probed.text, f"confidence {confidence:.3f}"))
            if confidence > self.threshold:
                return Exit(keep, f"the trial answer's confidence of {confidence:.3f} is above {self.threshold:g}")
        if reading is None and self.length() >= self.limit:
            return Exit(start + len(text), f"the thinking has reached its limit of {self.limit} tokens")
        return None

    def _enough(self, text: str) -> bool:
        return self.closer in text if self.closer else closing_brace(text) is not None

    def _confidence(self, probed: Probed) -> float:
        logprobs = probed.logprobs[1:]  # the first token is the opening brace
        if not logprobs or (self.closer and self.closer not in probed.text):
            return 0.0
        if self.closer:
            return math.exp(sum(logprobs) / len(logprobs))
        return sum(map(math.exp, logprobs)) / len(logprobs)


@dataclass(kw_only=True)
class Dynasor(Rule):
    """Ask for the answer every so many tokens, and give it once it has come back the same several times running."""

    window: int
    every: int
    same: Callable[[str, str], bool]
    """Whether two answers are mathematically equal. It may be slow."""
    _asked_at: int = 0
    _answers: deque[str] = field(default_factory=deque)

    def look(self, start: int, text: str, reading: Reading | None) -> Looking:
        if reading is not None or self.length() < self._asked_at + self.every:
            return None
        self._asked_at, keep, answers = self.length(), start + len(text), self._answers
        probed = yield Probe(keep, DYNASOR_PROBE, PROBE_TOKENS, temperature=0.6)
        if probed is None:
            return None
        answer = rest_of_box(probed.text)
        sure = bool(answer) and not any(word in probed.text.lower() for word in DYNASOR_UNSURE)
        if not sure or (answers and answer != answers[-1] and not (yield partial(self.same, answers[-1], answer))):
            answers.clear()
        if sure:
            answers.append(answer)
        self.trials.append(Trial(keep, probed.text, f"{len(answers)} of {self.window} alike" if sure else "unsure"))
        if len(answers) < self.window:
            return None
        return Exit(keep, f"{self.window} trial answers in a row agree", answer=f"The answer is $\\boxed{{{answer}}}$.")


@dataclass(kw_only=True)
class FirstTry(Rule):
    """End the thought at its first candidate answer. If selective, a problem that looks hard gets three."""

    selective: bool
    states_answer: Callable[[str], bool]
    """For the candidates after the first, which the detector doesn't report."""
    _allowed: int | None = None
    _candidates: int = 0

    def look(self, start: int, text: str, reading: Reading | None) -> Looking:
        if self._allowed is None:
            self._allowed = 1
            if self.selective and (probed := (yield Probe(start, f"\n{DIFFICULTY_PROBE}", 3))):
                self._allowed = 3 if "yes" in probed.text.lower() else 1
                self.trials.append(Trial(start, probed.text, f"candidates allowed: {self._allowed}"))
        if reading is None or not (self.states_answer(text) if self._candidates else reading.candidate):
            return None
        self._candidates += 1
        if self._candidates < self._allowed:
            return None
        # An answer that was not stated in so many words is recognised only by the recheck that follows it.
        earlier = self._candidates == 1 and reading.candidate is not None and reading.candidate.start < start
        return Exit(start if earlier else start + len(text), f"candidate answer {self._candidates} has been stated")
