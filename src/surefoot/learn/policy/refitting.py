"""Fit a head's outer layer again, held near to what it was, so that few thoughts move it little."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from surefoot.detect.detector import Head
from surefoot.experience.fitting.logistic import sigmoid
from surefoot.learn.policy.calibration import Chances
from surefoot.learn.policy.examples import FOLDS

_RIDGES = (300.0, 30.0, 3.0)
_WORTH = 5
"""How many independent cases all the sentences of one problem count for."""
_MOST_ROWS = 60  # of a thought


def refit(head: Head, taught: Sequence[Chances], asked: Sequence[Chances]) -> tuple[Head, list[NDArray[Any]]]:
    """The head fitted on `taught`, and the logits of each of `asked` by a fit that saw nothing of its problem."""
    thoughts = Counter(each.example.problem for each in taught)
    picked = [(each, rows) for each in taught if len(rows := _spread(np.flatnonzero(each.allowed | each.probed)))]
    if not picked:
        return head, [head.logits(each.inputs) for each in asked]
    sizes = [len(rows) for _, rows in picked]
    hidden = np.concatenate([head.hidden(each.inputs[rows]) for each, rows in picked])
    matrix, start = np.column_stack([hidden, np.ones(len(hidden))]), np.append(head.outer, head.bias)
    lost = np.concatenate([each.example.lost[each.rows[rows]] for each, rows in picked])
    weights = np.repeat([_WORTH / len(rows) / thoughts[each.example.problem] for each, rows in picked], sizes)
    folds = np.repeat([each.example.fold(FOLDS) for each, _ in picked], sizes)

    def without(fold: int, ridge: float) -> NDArray[Any]:
        kept = folds != fold
        return near(start, matrix[kept], lost[kept], weights[kept], np.append(np.full(len(head.outer), ridge), 1))

    def as_head(point: NDArray[Any]) -> Head:
        return replace(head, outer=point[:-1], bias=float(point[-1]))

    tried = {ridge: np.array([without(fold, ridge) for fold in range(FOLDS)]) for ridge in _RIDGES}
    ridge = min(tried, key=lambda each: _log_loss((matrix * tried[each][folds]).sum(1), lost, weights))
    heads = list(map(as_head, tried[ridge]))
    return as_head(without(FOLDS, ridge)), [heads[each.example.fold(FOLDS)].logits(each.inputs) for each in asked]


def _spread(rows: NDArray[Any]) -> NDArray[Any]:
    return rows[:: len(rows) // _MOST_ROWS + 1]


def _log_loss(logits: NDArray[Any], lost: NDArray[Any], weights: NDArray[Any]) -> float:
    return float(weights @ (np.logaddexp(0, logits) - lost * logits))


def near(
    start: NDArray[Any], matrix: NDArray[Any], lost: NDArray[Any], weights: NDArray[Any], ridge: NDArray[Any]
) -> NDArray[Any]:
    """Minimise the log loss plus `ridge` · (point − start)² / 2, by Newton's method, which suits so few columns."""

    def loss(point: NDArray[Any]) -> float:
        return _log_loss(matrix @ point, lost, weights) + float(ridge @ (point - start) ** 2) / 2

    point = start
    for _ in range(50):
        chances, before = sigmoid(matrix @ point), loss(point)
        gradient = matrix.T @ (weights * (chances - lost)) + ridge * (point - start)
        move = np.linalg.solve((matrix.T * (weights * chances * (1 - chances))) @ matrix + np.diag(ridge), gradient)
        while gradient @ move > 1e-4 and loss(point - move) > before:
            move /= 2
        if gradient @ move <= 1e-4:
            break
        point = point - move
    return point
