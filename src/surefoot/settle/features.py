"""What the estimate sees. Training and inference both go through here. A change needs a new NAME."""

import math
import re
from collections import Counter
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from surefoot.control.events import TrialAnswer
from surefoot.control.policy import Thought
from surefoot.control.protocols import Estimate
from surefoot.control.scope import KINDS, VALUES, Need
from surefoot.detect import features as detected

NAME = "settled-1"
CUES = ("settled", "settling", "circling", "closing", "right", "just_settled", "far_off")
"""What the first stage scores a sentence's wording for."""
SIGNS = 5
FACTS = 28
EXPERIENCE = slice(-2, None)
"""Where the pool's estimates are among the facts."""
TRIAL_SIZE = 13
SURE = 0.99
# The memory's rows: the last sentence, the one before it, a quick average, a slow average, and the sum.
_DECAY = np.array([[0, 0, 0, 0, 0], [1, 0, 0, 0, 0], [0, 0, 0.75, 0, 0], [0, 0, 0, 0.95, 0], [0, 0, 0, 0, 1]])
_INTAKE = np.array([[1], [0], [0.25], [0.05], [1]])
SIZE = len(CUES) + len(_DECAY) * (len(CUES) + SIGNS) + FACTS

_NUMBER = re.compile(r"\d+(?:\.\d+)?")
_WIDE = re.compile(r"[^\x00-\x7f]{2,}")
_SEEN = 1 << 13  # places for n-grams, where a new one takes an old one's, so that memory is flat
_MOST_NUMBERS = 2_000
_PRIOR = 0.7


class Observation(NamedTuple):
    """All of a sentence that needs no fit."""

    wording: NDArray[Any]
    signs: tuple[float, ...]
    """These are remembered, beside the cues."""
    facts: tuple[float, ...]


class Course:
    """How the work on one request, or on one part of it, has gone so far."""

    def __init__(self, need: Need, start: int) -> None:
        self.start = start
        self._request = (
            need.kind in VALUES,
            *(need.kind == kind for kind in KINDS if kind not in VALUES),
            *need.traits,
        )
        self._seen = np.zeros(_SEEN, np.uint32)
        self._numbers: dict[str, int] = {}  # how many sentences have ended on each
        self._answer, self._answer_at, self._candidate_at = "", 0, 0
        self._sentences = self._repeats = self._changes = self._answers = self._rechecks = self._code = 0
        self._last = self._mean = _PRIOR

    def observe(self, thought: Thought, estimate: Estimate | None) -> Observation:
        """`estimate` comes with the sentence that starts a recheck."""
        sentence, reading = thought.sentence, thought.reading
        text, end, wide = sentence.text[:400], sentence.end - self.start, 0
        hashes = reading.wording or detected.wording(detected.normalise(sentence))
        if not text.isascii():
            pairs = [run[at : at + 2] for run in _WIDE.findall(text) for at in range(len(run) - 1)]
            hashes, wide = [*hashes, *{crc32(pair.encode(errors="replace")) for pair in pairs}], len(pairs)
        wording = np.array(hashes, np.uint32)
        places = wording >> 19
        novelty = np.count_nonzero(self._seen.take(places) != wording) / len(hashes)
        self._seen.put(places, wording)
        self._sentences += 1
        self._code += sentence.code
        if reading.candidate and not self._candidate_at:
            self._candidate_at = end
        if estimate:
            self._rechecks += 1
            self._last = _PRIOR if estimate.doubt or estimate.p_unnecessary is None else estimate.p_unnecessary
            self._mean += 0.3 * (self._last - self._mean)
        numbers = _NUMBER.findall(text)
        new, again = self._count(numbers, text, end) if numbers else (0, 0)
        counts = (
            *(len(text), end, self._sentences, self._code, self._rechecks, new, len(numbers), again),
            *(self._repeats, self._changes, self._answers, self._answer_at and end - self._answer_at),
            self._candidate_at and end - self._candidate_at + 1,
        )
        return Observation(
            wording,
            (novelty, reading.score, min(new, 2) / 2, bool(numbers), bool(numbers) and numbers[-1] == self._answer),
            (
                *map(math.log1p, counts),
                *(novelty, reading.score, sentence.first, wide / len(text), text.endswith("?")),
                *self._request,
                *(self._last, self._mean),
            ),
        )

    def _count(self, numbers: list[str], text: str, end: int) -> tuple[int, int]:
        """How many of them are new, and how many sentences before this one ended on its last."""
        known, last = self._numbers, numbers[-1]
        if len(known) > _MOST_NUMBERS:
            known.clear()
        before = len(known)
        for number in numbers:
            known.setdefault(number, 0)
        known[last] += 1
        if "nswer" in text or "boxed" in text:
            self._answers += 1
            if last != self._answer:
                self._answer, self._answer_at, self._repeats, self._changes = last, end, 0, self._changes + 1
            self._repeats += 1
        return len(known) - before, known[last] - 1


def no_memory() -> NDArray[Any]:
    return np.zeros((len(_DECAY), len(CUES) + SIGNS))


def signals(cues: NDArray[Any], signs: Any) -> NDArray[Any]:
    return np.concatenate((1 / (1 + np.exp(-cues)), signs), axis=-1)


def remember(memory: NDArray[Any], signals: NDArray[Any]) -> NDArray[Any]:
    return _DECAY.dot(memory) + _INTAKE * signals  # type: ignore[no-any-return]


def describe(cues: NDArray[Any], memory: NDArray[Any], facts: Any) -> NDArray[Any]:
    """The second stage's input, for one sentence or a row for each of many."""
    return np.concatenate((cues, np.log(memory + 0.02).reshape(*cues.shape[:-1], -1), facts), axis=-1)


class Trials:
    """What the probes of one thought have said."""

    def __init__(self) -> None:
        self._times = Counter[str]()
        self._best: dict[str, float] = {}
        self._answer: str | None = None
        self._run = self._since = 0

    def describe(self, trial: TrialAnswer, at: int, logit: float) -> NDArray[Any]:
        """Take in one more. `logit` is what the text alone says at that place."""
        answer, confidence = "".join(trial.answer.split()), trial.confidence or 0.0
        if answer != self._answer or not answer:
            self._answer, self._run, self._since = answer, 0, at
        self._run += 1
        self._times[answer] += bool(answer)
        best, times, total = self._best.get(answer, 0.0), self._times[answer], self._times.total()
        self._best[answer] = max(best, confidence)
        counts = (at, self._run, (at - self._since) / 500, times, len(self._times), total)
        sureness = (trial.confidence is None, _sureness(confidence), confidence > SURE, confidence > 0.95)
        return np.array((logit, *sureness, _sureness(best), times / (total + 1), *map(math.log1p, counts)))


def _sureness(confidence: float) -> float:
    return -math.log(1.0005 - min(confidence, 1))
