"""Ask the model for its answer on a side branch, and read how sure it is."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from surefoot.control.events import TrialAnswer
from surefoot.control.legs import Delta
from surefoot.errors import broken
from surefoot.text.boxes import closing_brace, rest_of_box
from surefoot.text.formats import Format

DEER_PROBE = "\n**Final Answer**\n\\boxed"
"""From Yang et al., "Dynamic Early Exit in Reasoning Models" (arXiv 2504.15895)."""
ANSWER_PROBE = DEER_PROBE + "{"
LETTER_PROBE = "\n**Final Answer**\nThe letter of the correct option is \\boxed{"
FAILED = TrialAnswer("", None)
"""The reply to a probe that was sent and came to nothing."""
_ROUNDING = 1e-4  # by which an engine's log-probability may be above 0


def _box_closed(text: str) -> bool:
    return closing_brace(text, depth=1) is not None


@dataclass(frozen=True, slots=True)
class Probe:
    """A side branch, which no client sees: the thought so far, then `text`, then a few tokens of the model's.

    A policy yields it, and is sent a TrialAnswer, or None where no probe can be made.
    """

    text: str = ANSWER_PROBE
    max_tokens: int = 20
    temperature: float = 0.0
    logprobs: bool = True
    enough: Callable[[str], bool] | None = _box_closed
    """Whether what has been generated so far will do."""
    at: int | None = None
    """Where in the output it branches off, if not at the end of the sentence."""
    optional: bool = True
    """If not, an evaluation takes its failure for a fault of the engine, and tries again."""
    closers: tuple[str, ...] = ()
    """If there are any, the model must follow its box with one of them, or stop. Otherwise its confidence is 0."""
    whole: bool = False
    """Whether all that is generated is the answer, with no box. If that is empty or cut short, its confidence is 0."""

    @property
    def boxed(self) -> bool:
        return self.text.endswith(("\\boxed", "\\boxed{"))

    @property
    def only_for_confidence(self) -> bool:
        """If so, it fails on an engine that gives no log-probabilities."""
        return self.logprobs and (self.whole or bool(self.closers))

    def __post_init__(self) -> None:
        if not (isinstance(self.text, str) and self.max_tokens >= 1 and self.temperature >= 0):
            raise ValueError("a probe needs some text, a max_tokens of 1 or more, and a temperature of 0 or more")
        if not (isinstance(self.at, int | None) and (self.enough is None or callable(self.enough))):
            raise TypeError("a probe's `at` must be an offset, and its `enough` a function of the text")


def trial_answer(text: str, logprobs: Sequence[float]) -> TrialAnswer:
    """Its confidence is 0 if the box is empty or never closes."""
    answer = rest_of_box(text)
    if not logprobs or not all(each <= _ROUNDING for each in logprobs):  # raw logits would make any answer look sure
        return TrialAnswer(answer, None, text)
    chances = [math.exp(each) for each in of_the_answer(logprobs)]
    return TrialAnswer(answer, round(sum(chances) / len(chances), 9) if answer else 0.0, text, tuple(logprobs))


def of_the_answer(logprobs: Sequence[float]) -> Sequence[float]:
    """The token that closes the box tells mostly of the spacing after it."""
    return logprobs[:-1] or logprobs


def reply_probe(format: Format) -> Probe:
    """It leaves the thought, and lets the model choose whether to call a tool."""
    return Probe(format.ending_for(tools=True), max_tokens=256, enough=None, whole=True)


class ProbeReader:
    def __init__(self, probe: Probe) -> None:
        self._probe, self._text, self._logprobs = probe, "", list[float]()
        self.tokens = 0
        self.last = Delta()
        self._answered: int | None = None  # how many of the log-probabilities are the answer's
        self._complete = False

    def take(self, delta: Delta) -> bool:
        """Returns whether more is wanted."""
        probe = self._probe
        self._text += delta.content
        self._logprobs += delta.logprobs
        self.tokens += delta.tokens
        self.last = delta
        if self._answered is None and probe.enough and probe.enough(self._text):
            self._answered = self._least_sure_end(delta) if probe.closers else len(self._logprobs)
        told = self._answered is not None and (not probe.closers or self._closes() is not None)
        self._complete = bool(told or delta.finish or self.tokens >= probe.max_tokens)
        return not self._complete

    def _least_sure_end(self, delta: Delta) -> int:
        """A delta doesn't tell which of its tokens closed the box, and later ones must not make the answer surer."""
        end, known = closing_brace(self._text, depth=1), len(self._logprobs)
        if end in (None, len(self._text) - 1) or len(delta.logprobs) < 2:
            return known
        first, inside = known - len(delta.logprobs) + 1, self._text[len(self._text) - len(delta.content) : end]
        chances = [math.exp(min(each, 0)) for each in self._logprobs]
        ends = range(first, min(first + len(inside.encode(errors="replace")), known) + 1)
        return min(ends, key=lambda count: fmean(of_the_answer(chances[:count])))

    def _closes(self) -> bool | None:
        """None while there is no telling."""
        rest, closers = self._text[closing_brace(self._text, depth=1) :].lstrip("} \n.$*\\])"), self._probe.closers
        if rest.startswith(closers):
            return True
        return None if any(each.startswith(rest) for each in closers) else False

    def trial(self) -> TrialAnswer:
        if not self._complete:
            raise broken("broke off a probe before its end")
        trial = trial_answer(self._text, self._logprobs[: self._answered])
        probe, stopped = self._probe, self.last.finish not in (None, "", "length")
        if probe.whole:
            trial = replace(trial, answer=self._text.strip())
        if trial.confidence is None:
            return trial
        if probe.whole:
            done = trial.answer and (stopped or self._answered is not None)
            return replace(trial, confidence=round(fmean(map(math.exp, trial.logprobs)), 9) if done else 0.0)
        closes = self._closes() if probe.closers else True
        return trial if closes or (closes is None and stopped) else replace(trial, confidence=0.0)
