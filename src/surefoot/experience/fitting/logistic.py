"""Weighted logistic regression in numpy, so that building a pool needs nothing beyond the base install."""

from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[Any]


@dataclass(frozen=True)
class Sparse:
    rows: Vector
    columns: Vector
    values: Vector
    shape: tuple[int, int]

    def times(self, vector: Vector) -> Vector:
        return np.bincount(self.rows, self.values * vector.take(self.columns), self.shape[0])

    def transposed_times(self, vector: Vector) -> Vector:
        return np.bincount(self.columns, self.values * vector.take(self.rows), self.shape[1])


def sigmoid(logits: Any) -> Any:
    return 0.5 + 0.5 * np.tanh(0.5 * logits)


def fit(matrix: Sparse, labels: Vector, weights: Vector, penalty: Vector, steps: int = 60) -> Vector:
    """Minimise the weighted log loss plus `penalty` · coefficients² / 2, by L-BFGS."""

    def evaluate(point: Vector) -> tuple[float, Vector]:
        logits = matrix.times(point)
        loss = weights @ (np.logaddexp(0, logits) - labels * logits) + penalty @ point**2 / 2
        return loss, matrix.transposed_times(weights * (sigmoid(logits) - labels)) + penalty * point

    point = np.zeros(matrix.shape[1])
    loss, gradient = evaluate(point)
    history: deque[tuple[Vector, Vector]] = deque(maxlen=10)
    for _ in range(steps):
        move = -_solve(gradient, history)
        for _ in range(30):
            new_loss, new_gradient = evaluate(point + move)
            if new_loss <= loss + 1e-4 * (gradient @ move):
                break
            move /= 2
        if loss - new_loss <= 1e-7 * loss:
            break
        history.append((move, new_gradient - gradient))
        point, loss, gradient = point + move, new_loss, new_gradient
    return point


def _solve(gradient: Vector, history: deque[tuple[Vector, Vector]]) -> Vector:
    """The gradient times the inverse curvature that the recent moves suggest."""
    if not history:
        return gradient / max(float(np.linalg.norm(gradient)), 1.0)
    result, shares = gradient.copy(), []
    for move, change in reversed(history):
        shares.append(move @ result / (move @ change))
        result -= shares[-1] * change
    move, change = history[-1]
    result *= move @ change / (change @ change)
    for (move, change), share in zip(history, reversed(shares), strict=True):
        result += (share - change @ result / (move @ change)) * move
    return result
