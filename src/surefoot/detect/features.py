"""What the detector sees. Training and inference both go through here. A change needs a new NAME."""

import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from surefoot.text.sentences import Sentence
from surefoot.text.terms import ngrams

NAME = "cues-1"
CUES = ("onset", "rethink", "answer", "checking", "verdict", "onset_not_rethink", "after_answer")
"""What the first stage scores a sentence's wording for."""
CONTEXT_SIZE = 6 * len(CUES) + 6
EncoderInput = tuple[str, str]
"""What an encoder reads: the text before a sentence, and the sentence."""

_READ = 400  # characters of a sentence
_TOKEN = re.compile(rb"[a-z]{2,}(?:'[a-z]+)?|\b[ai]\b|[?,:\"=]|#")
_FORMULA = re.compile(rb"(?:\\(?!boxed)[a-z]+|[0-9$^+*/<>(\x80-\xff]|\b[b-hj-z]\b)(?:[^a-z?,:\"=]|\\[a-z]+|\b[a-z]\b)*")
_PLAIN_ANSWER = re.compile(
    rb"(?:answer (?:is|should be|would be|must be|will be|=)[ :*]*(?:(?:indeed|just|simply|approximately) )?|\\boxed)"
    rb"(?:[-(\[{$ ]|\\[a-z]*)*[0-9](?![0-9]*[- ]digit)"
)
_SUPPOSING = re.compile(rb"\?|\b(?:if|whether|suppose|unless|not|format|example|like|says?|said|claims?)\b")
_SEVERAL_PARTS = re.compile(rb"\bparts? \(?[a-d]\b|\b(?:two|three|four|five) questions\b")
# The memory's rows: the last sentence, the one before it, a quick average, a slow average, and the sum.
_DECAY = np.array([[0, 0, 0, 0, 0], [1, 0, 0, 0, 0], [0, 0, 0.75, 0, 0], [0, 0, 0, 0.96, 0], [0, 0, 0, 0, 1]])
_INTAKE = np.array([[1], [0], [0.25], [0.04], [1]])
_ANSWER = CUES.index("answer")


def normalise(sentence: Sentence) -> bytes:
    return sentence.text[:_READ].lower().replace("’", "'").encode(errors="replace")


def questions(sentences: Iterable[Sentence], context: int) -> Iterator[EncoderInput]:
    before = ""
    for sentence in sentences:
        question, before = question_for(sentence, before, context)
        yield question


def question_for(sentence: Sentence, before: str, context: int) -> tuple[EncoderInput, str]:
    """And what the next sentence has before it."""
    if not context:
        return ("", sentence.text[:_READ]), ""
    before += "\n" * sentence.first
    return (before, sentence.text[:_READ]), f"{before} {sentence.text}"[-context:]


def plainly_answers(text: bytes) -> bool:
    """Whether a sentence gives a value as the answer in so many words."""
    return (b"answer" in text or b"boxed" in text) and bool(_PLAIN_ANSWER.search(text)) and not _SUPPOSING.search(text)


def has_several_parts(text: bytes) -> bool:
    """Whether a sentence shows that the problem asks for several answers, of which one is not enough."""
    return (b"part" in text or b"questions" in text) and bool(_SEVERAL_PARTS.search(text))


def wording(text: bytes) -> list[int]:
    """Hashes of a sentence's word 1- to 3-grams, with each run of mathematics as one word, and of its opening."""
    words = _TOKEN.findall(_FORMULA.sub(b" # ", text))
    return list({*ngrams(words, 3, 0), *ngrams(words[:7], 1, 5)})


def scale(count: Any) -> Any:
    """Damps the sum over a long sentence's features."""
    return (32 / (count + 4)) ** 0.5


class Context:
    """A fixed-size memory of what one thought's sentences have sounded like."""

    def __init__(self) -> None:
        self._memory = np.zeros((len(_DECAY), len(CUES)))
        self._index = 0
        self._position = 0
        self._last_length = 0
        self.best_answer = -10.0
        """The highest score for the answer cue so far, and its sentence."""
        self.best_sentence: Sentence | None = None

    def describe(self, sentence: Sentence, cues: NDArray[Any]) -> NDArray[Any]:
        """The second stage's input for the sentence that is about to be added."""
        sizes = map(math.log1p, (self._index, self._position, len(sentence.text), self._last_length))
        return np.concatenate((cues, np.log(self._memory + 0.01).ravel(), (sentence.first, self.best_answer, *sizes)))

    def add(self, sentence: Sentence, cues: NDArray[Any]) -> None:
        self._memory = _DECAY.dot(self._memory) + _INTAKE / (1 + np.exp(-cues))
        if cues[_ANSWER] > self.best_answer:
            self.best_answer, self.best_sentence = float(cues[_ANSWER]), sentence
        self._index += 1
        self._last_length = len(sentence.text)
        self._position += self._last_length
