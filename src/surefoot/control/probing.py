"""Ask the model for its answer on a side branch, where the text leaves it open whether it has one."""

import math
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

from surefoot.control.events import Probe, Probed
from surefoot.control.exits import DEER_PROBE, PROBE_TOKENS, Trial
from surefoot.control.protocols import Estimate, Reading, Work
from surefoot.text.boxes import closing_brace, rest_of_box

ANSWER_PROBE = DEER_PROBE + "{"


@dataclass(frozen=True, kw_only=True)
class Doubts:
    """When a preset probes, and what it takes for a sure answer."""

    answered: float
    """The tracker's least chance that an answer has been stated."""
    sure: float
    """The least chance of any token of the trial answer."""
    most: int


class Prober:
    """Holds the state of one request. `tau` is the estimate above which a thought that has an answer is ended."""

    def __init__(self, doubts: Doubts, tau: float) -> None:
        self._doubts, self._tau, self._left = doubts, tau, doubts.most
        self.trials: list[Trial] = []

    def wonders(self, reading: Reading) -> bool:
        return self._left > 0 and reading.answered >= self._doubts.answered

    def finds_answer(self, keep: int, if_answered: Estimate) -> Generator[Work, Any, bool]:
        """No probe is spent where the thought would go on whatever it showed."""
        if if_answered.doubt or (if_answered.p_unnecessary or 0) <= self._tau:
            return False
        probed: Probed | None = yield Probe(
            keep, ANSWER_PROBE, PROBE_TOKENS, logprobs=True, enough=_closed, optional=True
        )
        if probed is None:
            return False
        self._left = self._left - 1 if probed.logprobs else 0  # the next would fare no better
        confidence = _confidence(probed)
        self.trials.append(Trial(keep, probed.text, f"confidence {confidence:.3f}"))
        return confidence >= self._doubts.sure


def _closed(text: str) -> bool:
    return closing_brace(text, depth=1) is not None


def _confidence(probed: Probed) -> float:
    if not (probed.logprobs and rest_of_box(probed.text)):
        return 0.0
    # The token that closes the box tells mostly of the spacing after it.
    return math.exp(min(probed.logprobs[:-1] or probed.logprobs))
