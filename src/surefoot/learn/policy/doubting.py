"""Learn from audits which of a policy's endings change answers on this traffic."""

import math
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from surefoot.control.scope import KINDS, Kind
from surefoot.learn.policy.examples import FOLDS
from surefoot.learn.policy.refitting import near
from surefoot.records.locks import locked_file
from surefoot.report import intervals
from surefoot.settle.doubts import SIZE, Doubt, Doubts, Endings

TOO_OFTEN = 0.1
"""The share of answers that endings must clearly change, beyond noise, for their like to be held back."""
MOST_AUDITS = 5_000
"""Of a kind. The oldest give way, so a doubt lapses once its evidence has gone, and is then tried anew."""
_MARKS = (0.15, 0.3, 0.5)  # chances of a change above which to hold, the most cautious first
_RIDGE = 10.0


def doubt_of(audited: Endings) -> Doubt | None:
    """It must hold for requests that its fit did not see. One that is sent many times counts once."""
    _, problems, counts = np.unique(audited.problems, return_inverse=True, return_counts=True)
    weights, folds = 1 / counts[problems], audited.problems % FOLDS
    if len(set(folds[audited.excess > 0])) < 2:
        return None
    mean, spread = audited.grounds.mean(axis=0), np.maximum(audited.grounds.std(axis=0), 0.01)
    matrix = np.column_stack([(audited.grounds - mean) / spread, np.ones(len(folds))])
    changed, ridge = np.maximum(audited.excess, 0), np.append(np.full(SIZE, _RIDGE), 0.01)

    def without(fold: int) -> NDArray[Any]:
        kept = folds != fold
        return near(np.zeros(SIZE + 1), matrix[kept], changed[kept], weights[kept], ridge)

    logits = (matrix * np.array([without(fold) for fold in range(FOLDS)])[folds]).sum(axis=1)
    for mark in (math.log(chance / (1 - chance)) for chance in _MARKS):
        held = logits > mark
        sums, sizes = (np.bincount(problems[held], each[held]) for each in (audited.excess * weights, weights))
        if (interval := intervals.of_mean(sums[sizes > 0], sizes[sizes > 0], -1)) and interval[0] > TOO_OFTEN:
            point = without(FOLDS)
            return Doubt(point[:-1] / spread, float(point[-1] - point[:-1] @ (mean / spread) - mark))
    return None


def taught(doubts: Doubts, endings: Iterable[dict[str, Any]]) -> Doubts:
    """Each ending is as the proxy wrote it. One that is known already, or is not whole, adds nothing."""
    new: dict[Kind, list[tuple[Any, ...]]] = defaultdict(list)
    for ending in endings:
        match ending:
            case {"kind": kind, "grounds": list(), "excess": float(), "problems": int(), "ids": int()}:
                if kind in KINDS and len(ending["grounds"]) == SIZE and np.isfinite(ending["grounds"]).all():
                    new[kind].append(tuple(ending[name] for name in Endings._fields))
    audited, held = dict(doubts.audited), dict(doubts.held)
    for kind, rows in new.items():
        parts = [audited[kind]] if kind in audited else []
        parts.append(Endings(*map(np.array, zip(*rows, strict=True))))
        whole = Endings(*map(np.concatenate, zip(*parts, strict=True)))
        kept = np.sort(np.unique(whole.ids, return_index=True)[1])[-MOST_AUDITS:]
        audited[kind] = Endings(whole.grounds[kept].astype(np.float32), *(each[kept] for each in whole[1:]))
        held.pop(kind, None)
        if doubt := doubt_of(audited[kind]):
            held[kind] = doubt
    return Doubts(audited, held)


def learn_doubts(file: Path, endings: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """Returns fields for the log."""
    with locked_file(file):
        doubts = taught(Doubts.load(file) if file.exists() else Doubts(), endings)
        doubts.save(file)
    shares = {kind: float(doubt.holds(doubts.audited[kind].grounds).mean()) for kind, doubt in doubts.held.items()}
    audits = sum(len(each.ids) for each in doubts.audited.values())
    return {"audits": audits, "held": {kind: round(share, 3) for kind, share in shares.items()}}
