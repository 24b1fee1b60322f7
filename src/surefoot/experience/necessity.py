"""A regression fitted to a pool: the chance that a recheck is unnecessary, from its wording and its situation."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from surefoot.control.protocols import Recheck
from surefoot.experience import logistic
from surefoot.experience.table import PRIOR, Table
from surefoot.experience.units import situation
from surefoot.text.terms import phrases

_FIELDS = {"phrases": 1.0, "before": 0.7}  # the length of each field's tf-idf vector
_FOLDS = 5
_PENALTY = 0.35
_PRIOR_LOGIT = math.log(PRIOR / (1 - PRIOR))


@dataclass(frozen=True)
class Necessity:
    idf: NDArray[Any]
    """A row for each field, a column for each term of the vocabulary. 0 for a term too rare to learn from."""
    coefficients: NDArray[Any]
    rest: NDArray[Any]
    """Coefficients of the situation, then the intercept."""

    def p_unnecessary(self, table: Table, recheck: Recheck, before: list[int]) -> float:
        logit = float(_situations(np.array([situation(recheck)]))[0] @ self.rest)
        fields = zip(_FIELDS.values(), (phrases(recheck.onset), before), self.idf, self.coefficients, strict=True)
        for length, hashes, idf, coefficients in fields:
            found = table.look_up(set(hashes))
            values = idf[found]
            logit += length * float(values @ coefficients[found]) / math.sqrt(values @ values + 1e-9)
        return float(logistic.sigmoid(logit))

    @classmethod
    def fit(cls, table: Table) -> "Necessity":
        matrix, idf = _design(table)
        labels, weights = ~table.necessary, table.weights

        # A fit is overconfident on problems that it has not seen, the more so in a small pool. Scaling its logits
        # by how they did on held-out problems is what lets τ mean the same in every pool.
        slope, intercept = _calibrate(_held_out(matrix, table), labels, weights)

        fitted = logistic.fit(matrix, labels, weights, _penalty(matrix)) * slope
        fitted[-1] += intercept
        coefficients = fitted[: idf.size].reshape(idf.shape)
        return cls(idf.astype(np.float32), coefficients.astype(np.float32), fitted[idf.size :])


def held_out_logits(table: Table) -> NDArray[Any]:
    """Each unit's score from a fit that saw nothing of its problem."""
    return _held_out(_design(table)[0], table)


def _held_out(matrix: logistic.Sparse, table: Table) -> NDArray[Any]:
    logits = np.zeros(len(table))
    for fold in range(_FOLDS):
        unseen = table.groups % _FOLDS == fold
        fitted = logistic.fit(matrix, ~table.necessary, table.weights * ~unseen, _penalty(matrix))
        logits[unseen] = matrix.times(fitted)[unseen]
    return logits


def _penalty(matrix: logistic.Sparse) -> NDArray[Any]:
    return np.r_[np.full(matrix.shape[1] - 1, _PENALTY), 1e-3]  # type: ignore[no-any-return]


def _situations(rows: NDArray[Any]) -> NDArray[Any]:
    described = np.ones((len(rows), 5))
    described[:, 0] = rows[:, 0]
    described[:, 1:4] = np.log1p(rows[:, 1:] / (500, 1, 1))
    return described


def _design(table: Table) -> tuple[logistic.Sparse, NDArray[Any]]:
    size, width = len(table), len(table.vocabulary)
    idf = np.zeros((len(_FIELDS), width))
    parts = []
    for number, (field, length) in enumerate(_FIELDS.items()):
        units, terms = table.bags[field].units(), table.bags[field].terms.astype(np.int64)
        frequency = np.bincount(terms, minlength=width)
        idf[number] = np.where(frequency >= 2, np.log(size / np.maximum(frequency, 1)) + 1, 0)
        values = idf[number, terms]
        norms = np.sqrt(np.bincount(units, values**2, size) + 1e-9)
        parts.append((units, terms + number * width, length * values / norms[units]))
    described = _situations(table.situation)
    units, columns = np.indices(described.shape).reshape(2, -1)
    parts.append((units, columns + idf.size, described.ravel()))
    rows, columns, values = map(np.concatenate, zip(*parts, strict=True))
    return logistic.Sparse(rows, columns, values, (size, idf.size + described.shape[1])), idf


def _calibrate(logits: NDArray[Any], labels: NDArray[Any], weights: NDArray[Any]) -> tuple[float, float]:
    rows, columns = np.indices((len(logits), 2)).reshape(2, -1)
    matrix = logistic.Sparse(rows, columns, np.c_[logits, np.ones(len(logits))].ravel(), (len(logits), 2))
    slope, intercept = logistic.fit(matrix, labels, weights, np.array([1.0, 1e-3]))
    return (slope, intercept) if slope > 0 else (0.0, _PRIOR_LOGIT)  # a pool that predicts nothing says only its prior
