"""The detector: linear scores for a sentence's wording, then a small network that weighs them in context."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from surefoot.control.protocols import Reading
from surefoot.detect import features
from surefoot.errors import SurefootError, require_extra
from surefoot.records import archive
from surefoot.text.sentences import Sentence

if TYPE_CHECKING:
    from surefoot.detect.encoder import Encoder

VERSION = 2
FLOOR = -4.5
"""A sentence whose wording scores below this for a cue is not an onset, or not an answer, whatever its context."""
HEADS = ("onset", "answered")
"""Whether a sentence starts a recheck; and, asked only at an onset, whether a candidate answer came before it."""
_ONSET, _NOT_RETHINK = map(features.CUES.index, ("onset", "onset_not_rethink"))


def may_be_onset(cues: NDArray[Any]) -> Any:
    """Wording that sounds like a rethink has a veto: after an answer, context alone would call most things rechecks."""
    return (cues[_ONSET] > FLOOR) & (cues[_NOT_RETHINK] > -0.5)


@lru_cache(maxsize=1024)
def _shares(count: int) -> NDArray[Any]:
    """A product with these is the quickest scaled sum."""
    return np.full(count, features.scale(count))


@dataclass(frozen=True)
class Cues:
    """The first stage: a row of weights for each bucket of hashed n-grams."""

    weights: NDArray[np.int8]
    step: NDArray[Any]
    bias: NDArray[Any]

    def score(self, hashes: list[int] | NDArray[Any]) -> NDArray[Any]:
        rows = self.weights.take(np.asarray(hashes) & (len(self.weights) - 1), axis=0)
        return _shares(len(hashes)).dot(rows) * self.step + self.bias  # type: ignore[no-any-return]

    def pack(self, lead: str) -> archive.Arrays:
        return {f"{lead}weights": self.weights, f"{lead}step": self.step, f"{lead}bias": self.bias}

    @classmethod
    def unpack(cls, arrays: archive.Arrays, lead: str, count: int) -> "Cues":
        cues = cls(*(arrays[lead + name] for name in ("weights", "step", "bias")))
        archive.require(len(cues.weights).bit_count() == 1 and cues.score([0]).shape == (count,))
        return cues


@dataclass(frozen=True)
class Head:
    """The second stage for one question: a network with one hidden layer."""

    inner: NDArray[Any]
    inner_bias: NDArray[Any]
    outer: NDArray[Any]
    bias: float
    threshold: float = 0.5

    def hidden(self, context: NDArray[Any]) -> NDArray[Any]:
        return np.maximum(context.dot(self.inner) + self.inner_bias, 0)  # type: ignore[no-any-return]

    def logits(self, contexts: NDArray[Any]) -> Any:
        return self.hidden(contexts).dot(self.outer) + self.bias

    def logit(self, context: NDArray[Any]) -> float:
        return float(self.logits(context))

    def chance(self, context: NDArray[Any]) -> float:
        return 0.5 + 0.5 * math.tanh(0.5 * self.logit(context))

    def pack(self, lead: str) -> tuple[dict[str, Any], archive.Arrays]:
        layers = {f"{lead}inner": self.inner, f"{lead}inner_bias": self.inner_bias, f"{lead}outer": self.outer}
        return {"bias": self.bias, "threshold": self.threshold}, layers

    @classmethod
    def unpack(cls, numbers: dict[str, Any], arrays: archive.Arrays, lead: str, size: int) -> "Head":
        inner, inner_bias, outer = (arrays[lead + layer] for layer in ("inner", "inner_bias", "outer"))
        head = cls(inner, inner_bias, outer, float(numbers["bias"]), float(numbers["threshold"]))
        archive.require(math.isfinite(head.logit(np.zeros(size))))  # which raises if the shapes don't fit
        return head


@dataclass
class StackedDetector:
    cues: Cues
    heads: dict[str, Head]
    credit: str = ""
    encoder: "Encoder | None" = None
    """If there is one, it finds the onsets, with the onset head or in its place."""

    @property
    def slow(self) -> bool:
        return self.encoder is not None

    def reader(self) -> "_Reader":
        return _Reader(self, {})

    def read_all(self, sentences: Sequence[Sentence]) -> list[Reading]:
        """What a reader would say of a whole thought, with an encoder's work done in batches."""
        known = {}
        if self.encoder:
            asked = [question for _, question in self.asked(sentences)]
            known = dict(zip(asked, self.encoder.chances(asked).tolist(), strict=True))
        return list(map(_Reader(self, known).read, sentences))

    def asked(self, sentences: Sequence[Sentence]) -> list[tuple[Sentence, features.EncoderInput]]:
        """Those that the encoder is asked about."""
        assert self.encoder
        pairs = zip(sentences, features.questions(sentences, self.encoder.context), strict=True)
        return [pair for pair in pairs if self.asks(self.cues.score(features.wording(features.normalise(pair[0]))))]

    def asks(self, cues: NDArray[Any]) -> bool:
        return self.encoder is not None and (self.encoder.weight is None or cues[_ONSET] > FLOOR)

    def pack(self) -> tuple[dict[str, Any], archive.Arrays]:
        arrays, numbers = self.cues.pack("cues."), {}
        for name, head in self.heads.items():
            numbers[name], layers = head.pack(f"{name}.")
            arrays |= layers
        header: dict[str, Any] = {"features": features.NAME, "heads": numbers, "credit": self.credit}
        if self.encoder:
            header["encoder"], weights = self.encoder.pack()
            arrays |= weights
        return header, arrays

    @classmethod
    def unpack(cls, header: dict[str, Any], arrays: archive.Arrays, path: Path) -> "StackedDetector":
        if header["features"] != features.NAME:
            raise SurefootError(f"The detector {path} uses features that this release lacks: upgrade surefoot.")
        cues = Cues.unpack(arrays, "cues.", len(features.CUES))
        heads = {name: Head.unpack(header["heads"][name], arrays, f"{name}.", features.CONTEXT_SIZE) for name in HEADS}
        encoder = None
        if "encoder" in header:
            require_extra(f"The detector {path}", "transformers", "torch", "transformers")
            from surefoot.detect.encoder import Encoder

            encoder = Encoder.unpack(header["encoder"], arrays)
        return cls(cues, heads, header["credit"], encoder)

    def save(self, path: Path) -> None:
        archive.write(path, "detector", VERSION, *self.pack())

    @classmethod
    def load(cls, path: Path) -> "StackedDetector":
        with archive.read(path, "detector", VERSION) as (header, arrays):
            return cls.unpack(header, arrays, path)


class _Reader:
    def __init__(self, detector: StackedDetector, known: dict[features.EncoderInput, float]) -> None:
        self._detector, self._known = detector, known
        self._cues, self._before = detector.cues, ""
        self._onset, self._answer = detector.heads["onset"], detector.heads["answered"]
        self._context = features.Context()
        self._seeking = True  # a candidate answer

    def read(self, sentence: Sentence) -> Reading:
        text = features.normalise(sentence)
        cues = self._cues.score(wording := features.wording(text))
        context, score, candidate = self._context, 0.0, None
        encoder, possible = self._detector.encoder, may_be_onset(cues)
        if encoder or possible:
            described = context.describe(sentence, cues)
        if possible:
            score = self._onset.chance(described)
        if encoder:
            question, self._before = features.question_for(sentence, self._before, encoder.context)
            if self._detector.asks(cues):
                own = self._known[question] if question in self._known else encoder.chances([question])[0]
                score = float(encoder.blend(own, score))
        onset = score > (encoder or self._onset).threshold
        self._seeking = self._seeking and not features.has_several_parts(text)
        if self._seeking:
            # A bare "so 25 - 20 = 5" shows itself to be the answer only by what the model does next.
            if onset and context.best_answer > FLOOR:
                answered = self._answer.chance(described)
                candidate = context.best_sentence if answered > self._answer.threshold else None
            elif not onset and features.plainly_answers(text):
                candidate = sentence
            self._seeking = candidate is None
        context.add(sentence, cues)
        return Reading(score, onset, candidate, wording)
