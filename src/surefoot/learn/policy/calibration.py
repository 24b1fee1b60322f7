"""What a rule would save and lose at each cutoff, and the bound that follows from that."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from surefoot.learn.policy.examples import Example
from surefoot.run.replay import PROBE_COST
from surefoot.settle import features
from surefoot.settle.ending import consents, is_due
from surefoot.settle.fit import Bound

CUTOFFS = np.arange(-240, 1) / 20
_LENIENCY = 4 / 3
"""A margin on losses where an ending counts as right if the next trial answer is, which flatters it."""


class Chances(NamedTuple):
    """The sentences of one thought at which a rule is asked, and what its head reads at each."""

    example: Example
    rows: NDArray[Any]
    inputs: NDArray[Any]
    allowed: NDArray[Any]
    probed: bool


class Outcomes(NamedTuple):
    """Each has a value for each cutoff."""

    saved: NDArray[Any]
    lost: NDArray[Any]
    gained: NDArray[Any]
    kept: NDArray[Any]
    """Characters."""
    probes: NDArray[Any]


def by_text(example: Example, cues: NDArray[Any]) -> Chances:
    """Every sentence, of which those that the rules hold are not allowed."""
    memory, remembered = features.no_memory(), []
    starts = example.ends - example.positions
    for row, signals in enumerate(features.signals(cues, example.signs)):
        memory = features.remember(features.no_memory() if row and starts[row] != starts[row - 1] else memory, signals)
        remembered.append(memory)
    inputs = features.describe(cues, np.array(remembered), example.facts).astype(np.float32)
    return Chances(example, np.arange(len(cues)), inputs, example.free, False)


def by_probe(example: Example, logits: NDArray[Any]) -> Chances | None:
    """Where the policy would ask, given what the text says of each sentence. None if it would never."""
    if not (example.has_confidences and example.answerable[0]):
        return None
    rows, last = [], 0
    for row in np.flatnonzero(example.free & example.answerable).tolist():
        if is_due(example.kind, example.reflection[row], logits[row], example.positions[row], last):
            rows.append(row)
            last = example.positions[row]
    trials, asked = features.Trials(), list(zip(example.trials(rows), example.positions[rows].tolist(), strict=True))
    inputs = [trials.describe(trial, at, logits[row]) for row, (trial, at) in zip(rows, asked, strict=True)]
    allowed = np.array([consents(example.kind, trial) for trial, _ in asked], bool)
    return Chances(example, np.array(rows, int), np.reshape(inputs, (-1, features.TRIAL_SIZE)), allowed, True)


def outcomes(chances: Chances, logits: NDArray[Any]) -> Outcomes:
    """A loop is ended whatever the cutoff."""
    example, rows = chances.example, chances.rows
    scores = np.full(len(example.ends), np.inf)
    scores[rows[chances.allowed]] = example.scores(logits, rows)[chances.allowed]
    scores[example.looping] = -np.inf
    ended = np.searchsorted(-np.minimum.accumulate(scores), -CUTOFFS, "right")
    probes = np.searchsorted(rows, ended, "right") * chances.probed
    right = np.append(example.right_if_ended, example.right)[ended]
    kept = np.append(example.ends, example.length)[ended]
    saved = example.length - kept - PROBE_COST * probes
    return Outcomes(saved, example.right & ~right, right & (not example.right), kept, probes)


def bound_of(examples: Sequence[Example], held_out: Sequence[Outcomes]) -> Bound:
    """`held_out` is by fits that saw nothing of each thought's problem.

    Thoughts of one problem are far from independent, so the allowance for a new one is a problem's worth of losses.
    Where problems have unlike numbers of thoughts, the higher of the means by thought and by problem counts.
    """
    of_problem = np.unique([example.problem for example in examples], return_inverse=True)[1]
    counts = np.bincount(of_problem)
    problems, losses = len(counts), np.array([each.lost for each in held_out])
    lenient = 2 * sum(example.lenient for example in examples) > len(examples)
    lost = np.maximum.accumulate(np.maximum(losses.mean(axis=0), 1 / counts[of_problem] @ losses / problems))
    return Bound(problems, CUTOFFS, (problems * lost + 1) / (problems + 1) * (_LENIENCY if lenient else 1))


def index_of(bound: Bound, max_loss: float) -> int | None:
    """Of the cutoff for `max_loss`. None if there is none."""
    within = np.flatnonzero(CUTOFFS <= bound.cutoff(max_loss))  # noqa: SIM300
    return int(within[-1]) if len(within) else None
