"""What the detector sees. Training and inference both go through here. A change needs a new NAME."""

import math
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from surefoot.text.sentences import Sentence
from surefoot.text.terms import ngrams

NAME = "cues-1"
CUES = ("onset", "rethink", "answer", "checking", "verdict", "onset_not_rethink")
"""What the first stage scores a sentence's wording for."""
CONTEXT_SIZE = 5 * len(CUES) + 13

_READ = 400  # characters of a sentence
_TOKEN = re.compile(rb"[a-z]{2,}(?:'[a-z]+)?|\b[ai]\b|[?,:\"=]|#")
_FORMULA = re.compile(rb"(?:\\(?!boxed)[a-z]+|[0-9$^+*/<>(\x80-\xff]|\b[b-hj-z]\b)(?:[^a-z?,:\"=]|\\[a-z]+|\b[a-z]\b)*")
_NUMBER = re.compile(rb"[0-9]+(?:\.[0-9]+)?")
_CONTENT = re.compile(rb"\b([a-z]{4,5}|[b-hj-z]\b)")
_GOAL = re.compile(rb"\b(?:find|determine|how m[a-z]+|what|compute|calculate|figure out|asks?|asking|evaluate)\b")
_FILLER = frozenset(b"that this with have from then they there their which would will need first".split())
_REMEMBERED = 256  # numbers
_GOAL_SENTENCES = 12


def _stems(text: bytes) -> set[bytes]:
    return set(_CONTENT.findall(text)) - _FILLER


def normalise(sentence: Sentence) -> bytes:
    return sentence.text[:_READ].lower().replace("’", "'").encode(errors="replace")


def wording(text: bytes) -> list[int]:
    """Hashes of a sentence's word 1- to 3-grams, with each run of mathematics as one word, and of its opening."""
    words = _TOKEN.findall(_FORMULA.sub(b" # ", text))
    return list({*ngrams(words, 3, 0), *ngrams(words[:7], 1, 5)})


def scale(count: Any) -> Any:
    """Damps the sum over a long sentence's features."""
    return (32 / (count + 4)) ** 0.5


class Context:
    """A fixed-size memory of one thought: what the last sentences sounded like, and what the problem asks for."""

    def __init__(self) -> None:
        self._memory = np.zeros((4, len(CUES)))  # the last sentence, the one before, a quick and a slow average
        self._index = 0
        self._position = 0
        self._best_answer = 0.0
        self._onsets = 0.0
        self._goal: set[bytes] = set()
        self._goal_count = 0
        self._last_text = b""
        self._numbers: dict[bytes, None] = {}

    def describe(self, sentence: Sentence, text: bytes, cues: NDArray[Any]) -> NDArray[Any]:
        """The second stage's input for the sentence that is about to be added."""
        numbers = _NUMBER.findall(text)
        shared = len(self._goal & _stems(text))
        facts = (
            sentence.first,
            math.sqrt(self._best_answer),
            shared / (len(self._goal) + 1),
            len(self._goal & _stems(self._last_text)) / (len(self._goal) + 1),
            bool(numbers) and numbers[-1] not in self._numbers,
            bool(numbers) and numbers[-1] in self._last_text,
            *map(math.log1p, (shared, len(self._goal), self._onsets, self._index, self._position, len(text))),
            math.log1p(len(numbers)),
        )
        return np.concatenate((cues, np.sqrt(self._memory).ravel(), facts))

    def add(self, text: bytes, cues: NDArray[Any]) -> None:
        chances = 0.5 + 0.5 * np.tanh(0.5 * cues)
        self._memory = _DECAY @ self._memory + _INTAKE * chances
        onset, _, answer, *_ = chances.tolist()
        self._onsets += onset
        self._best_answer = max(self._best_answer, answer)
        # Thoughts open by restating the question, and a candidate answer tends to repeat its words.
        if self._index < _GOAL_SENTENCES and self._goal_count < 2 and (goal := _GOAL.search(text)):
            self._goal |= _stems(text[goal.end() : goal.end() + 120])
            self._goal_count += 1
        if len(self._numbers) > _REMEMBERED:
            self._numbers = dict.fromkeys(list(self._numbers)[-_REMEMBERED // 2 :])
        self._numbers.update(dict.fromkeys(_NUMBER.findall(text)))
        self._index += 1
        self._position += len(text)
        self._last_text = text


_DECAY = np.array([[0, 0, 0, 0], [1, 0, 0, 0], [0, 0, 0.8, 0], [0, 0, 0, 0.97]])
_INTAKE = np.array([[1], [0], [0.2], [0.03]])
