"""The ways to train a detector, and the instances that each learns from."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass

from surefoot.detect.features import EncoderInput, questions
from surefoot.errors import SurefootError
from surefoot.learn.sources.corpus import LabelledTrace, Span
from surefoot.records.replies import digest
from surefoot.text.sentences import Sentence, split

PARTS = 10
"""Of the problems. One is for testing, one for validation, and the rest for training."""
PAPER_INSTANCES = 4245
_SOUNDS_LIKE_ONE = re.compile(r"\b(?:wait|hold on|(?:re-?|double.)?check|verif|confirm|sure|again|correct)", re.I)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    encoder: str = "FacebookAI/roberta-base"
    instances: int | None
    """Drawn at the paper's ratios, over all three splits. None for every sentence that the first stage lets by."""
    context: int
    epochs: int = 3
    learning_rate: float = 2e-5
    batch: int
    seed: int = 0
    bare: bool = False
    """Use it as the paper does: on every sentence, by itself, with a threshold of 0.5."""


LINEAR = "linear"
RECIPES = {
    "roberta": Recipe(instances=PAPER_INSTANCES, context=0, batch=16),
    "roberta-context": Recipe(instances=None, context=300, batch=32),
}


def divide(
    traces: Sequence[LabelledTrace], part: int = 0
) -> tuple[list[LabelledTrace], list[LabelledTrace], list[LabelledTrace]]:
    """Training, validation and test traces, with no problem in two of them."""
    problems = sorted({trace.problem_id for trace in traces if onsets_of(trace)}, key=digest)
    if len(problems) < PARTS:
        raise SurefootError(f"Training needs rechecks on at least {PARTS} problems, and there are {len(problems)}.")
    problems += sorted({trace.problem_id for trace in traces}.difference(problems), key=digest)
    parts = {problem: (rank - part) % PARTS for rank, problem in enumerate(problems)}
    test, validation, training = ([each for each in traces if min(parts[each.problem_id], 2) == n] for n in range(3))
    return training, validation, test


def prose(trace: LabelledTrace) -> list[Sentence]:
    """The sentences that a detector reads."""
    return [sentence for sentence in split(trace.thinking) if not sentence.code]


def onsets_of(trace: LabelledTrace) -> list[Span]:
    return [span for check in trace.rechecks for span in check.onsets]


def starts(sentence: Sentence, spans: Sequence[Span] | None) -> bool:
    return any(sentence.start <= start < sentence.end for start, _ in spans or ())


def paper_like(traces: Sequence[LabelledTrace], size: int, context: int, seed: int) -> list[tuple[EncoderInput, bool]]:
    """A quarter onsets, and the negatives half hard and half easy. Fewer than `size`, if onsets run out.

    Hard ones are those that a judge's filter turned down, and after them those that merely sound like a recheck.
    """
    onsets: list[EncoderInput] = []
    rejected, alike, others = onsets.copy(), onsets.copy(), onsets.copy()
    for trace in traces:
        sentences, spans = prose(trace), onsets_of(trace)
        for sentence, question in zip(sentences, questions(sentences, context), strict=True):
            if starts(sentence, spans):
                onsets.append(question)
            elif starts(sentence, trace.rejected):
                rejected.append(question)
            else:
                (alike if _SOUNDS_LIKE_ONE.search(sentence.text) else others).append(question)
    shuffler = random.Random(seed)
    for kind in (onsets, rejected, alike):
        shuffler.shuffle(kind)
    positives = min(max(round(size / 4), 1), len(onsets))
    hard = (rejected + alike)[: 3 * positives // 2]
    others += alike[max(len(hard) - len(rejected), 0) :]
    easy = shuffler.sample(others, min(3 * positives - len(hard), len(others)))
    return [(question, True) for question in onsets[:positives]] + [(question, False) for question in hard + easy]
