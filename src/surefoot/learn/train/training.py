"""Train a detector by a recipe."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from surefoot.detect.detector import StackedDetector
from surefoot.errors import require_extra
from surefoot.jobs.progress import Progress
from surefoot.learn.sources.corpus import LabelledTrace
from surefoot.learn.train.recipes import PARTS, Recipe, divide, onsets_of, paper_like, prose, starts

_WEIGHTS = (0.25, 0.5, 0.75, 1.0)


@dataclass(frozen=True)
class TrainingResult:
    detector: StackedDetector
    test: list[LabelledTrace]
    """Of problems that it has not seen."""
    paper_like: dict[str, tuple[int, int]] = field(default_factory=dict)
    """For the validation and the test split, how many instances the encoder alone got right, and of how many."""
    instances: int | None = None
    """How many the encoder learned from."""


def require_libraries(recipe: Recipe | None) -> None:
    require_extra("Training a detector", "train", "sklearn")
    if recipe:
        require_extra("Training an encoder", "transformers", "torch", "transformers")


def train(traces: Sequence[LabelledTrace], recipe: Recipe | None, checkpoint: Path, part: int = 0) -> TrainingResult:
    """With no recipe, the linear detector. An encoder has one beside it, which also tracks the answer."""
    require_libraries(recipe)
    from surefoot.learn.train.detector import train_detector

    training, validation, test = divide([trace for trace in traces if trace.wholly_read], part)
    progress = Progress("steps")
    if recipe is None:
        progress.say(f"Fitting the linear detector to {len(training) + len(validation):,} traces.")
        return TrainingResult(train_detector(training + validation), test)

    from surefoot.learn.train.finetune import fine_tune, pretrained

    encoder = pretrained(recipe, progress)  # first, so that a wrong name shows at once
    progress.say(f"Fitting the linear detector to {len(training):,} traces.")
    detector = replace(train_detector(training), encoder=encoder)
    if recipe.instances is None:
        asked = ((trace, *pair) for trace in training for pair in detector.asked(prose(trace)))
        examples = [(question, starts(sentence, onsets_of(trace))) for trace, sentence, question in asked]
    else:
        examples = paper_like(training, recipe.instances * (PARTS - 2) // PARTS, recipe.context, recipe.seed)
    progress.say(f"Fine-tuning {recipe.encoder} on {len(examples):,} instances, on {encoder.network.device}.")
    fine_tune(encoder, examples, recipe, checkpoint, progress)
    accuracies = {}
    for name, held_out in {"validation": validation, "test": test}.items() if recipe.instances else ():
        drawn = paper_like(held_out, (recipe.instances or 0) // PARTS, recipe.context, recipe.seed)
        said = encoder.chances([question for question, _ in drawn]) > 0.5
        accuracies[name] = int((said == [label for _, label in drawn]).sum()), len(drawn)
    if not recipe.bare:
        _calibrate(detector, validation)
    return TrainingResult(detector, test, accuracies, len(examples))


def _calibrate(detector: StackedDetector, traces: Sequence[LabelledTrace]) -> None:
    """Choose the encoder's weight and threshold at the natural ratio, which its instances may not have had."""
    from surefoot.learn.train.detector import best_threshold

    encoder, linear, rows = detector.encoder, replace(detector, encoder=None), []
    assert encoder
    for trace in Progress("validation traces").over(traces, len(traces)):
        sentences = prose(trace)
        asked, readings = detector.asked(sentences), dict(zip(sentences, linear.read_all(sentences), strict=True))
        for (each, _), chance in zip(asked, encoder.chances([question for _, question in asked]), strict=True):
            rows.append((chance, readings[each].score, starts(each, onsets_of(trace)), starts(each, trace.rethinks)))
    own, scores, onset, rethink = np.array(rows, float).reshape(-1, 4).T
    rethinks, tried = sum(len(trace.rethinks or ()) for trace in traces), []
    for weight in _WEIGHTS:
        encoder.weight = weight
        tried.append((*best_threshold(encoder.blend(own, scores), onset > 0, rethink > 0, rethinks), weight))
    _, encoder.threshold, encoder.weight = max(tried)
