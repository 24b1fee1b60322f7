"""A regression fitted to a pool: the chance that a recheck is unnecessary, from its wording and its situation."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from surefoot.control.protocols import Recheck
from surefoot.experience.fitting import logistic
from surefoot.experience.marks import marks, tail
from surefoot.experience.table import PRIOR, Table
from surefoot.experience.units import situation
from surefoot.text.terms import LEFT_OUT, phrases

FIELDS = {"phrases": 1.0, "before": 0.5, "tail": 0.7, "marks": 0.15}
"""The length of each field's tf-idf vector. The marks' is a factor on the logarithms of their counts."""

_READERS = {"phrases": lambda recheck: phrases(recheck.onset), "tail": tail, "marks": marks}
_FOLDS = 5
_PENALTY = 0.35
_PRIOR_LOGIT = math.log(PRIOR / (1 - PRIOR))


@dataclass(frozen=True)
class LogisticModel:
    idf: NDArray[Any]
    """A row for each field, a column for each term of the vocabulary. 0 for a term too rare to learn from."""
    coefficients: NDArray[Any]
    rest: NDArray[Any]
    """Coefficients of the situation, then the intercept."""
    held_out: NDArray[Any]
    """Each unit's estimate by a fit that saw nothing of its problem."""

    def p_unnecessary(self, table: Table, recheck: Recheck, before: list[int]) -> float:
        logit = float(_situations(np.array([situation(recheck)]))[0] @ self.rest)
        for (name, length), idf, coefficients in zip(FIELDS.items(), self.idf, self.coefficients, strict=True):
            hashes = before if name == "before" else _READERS[name](recheck)
            if name == "marks":
                found, counts = np.unique(table.look_up(hashes), return_counts=True)
                logit += length * float(np.log1p(counts) @ coefficients[found])
            else:
                found = table.look_up(set(hashes))
                values = idf[found]
                logit += length * float(values @ coefficients[found]) / math.sqrt(values @ values + 1e-9)
        return float(logistic.sigmoid(logit))

    def of_units(self, own: Table, table: Table) -> NDArray[Any]:
        """The same for the units of another table, whose text is gone."""
        places = own.vocabulary.searchsorted(table.vocabulary).clip(max=len(own.vocabulary) - 1)
        known = own.vocabulary[places] == table.vocabulary
        logits = _situations(table.situation) @ self.rest
        for (name, length), idf, coefficients in zip(FIELDS.items(), self.idf, self.coefficients, strict=True):
            bags = table.bags[name]
            units, terms = bags.units(), places[bags.terms]
            if name == "marks":
                values = np.log1p(bags.counts.astype(float)) * known[bags.terms]
            else:
                values = idf[terms] * known[bags.terms]
                values = values / np.sqrt(np.bincount(units, values**2, len(table)) + 1e-9)[units]
            logits += length * np.bincount(units, values * coefficients[terms], len(table))
        return np.asarray(logistic.sigmoid(logits))

    @classmethod
    def fit(cls, table: Table) -> "LogisticModel":
        matrix, used, idf = _design(table)
        labels, weights = ~table.necessary, table.weights

        # A fit is overconfident on problems that it has not seen, the more so in a small pool. Scaling its logits
        # by how they did on held-out problems is what lets τ mean the same in every pool.
        logits = _held_out(matrix, table)
        slope, intercept = _calibrate(logits, labels, weights)

        fitted = np.zeros(used[-1] + 1)
        fitted[used] = logistic.fit(matrix, labels, weights, _penalty(matrix)) * slope
        fitted[-1] += intercept
        coefficients = fitted[: idf.size].reshape(idf.shape).astype(np.float32)
        held_out = logistic.sigmoid(logits * slope + intercept).astype(np.float32)
        return cls(idf.astype(np.float32), coefficients, fitted[idf.size :], held_out)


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


def _design(table: Table) -> tuple[logistic.Sparse, NDArray[Any], NDArray[Any]]:
    """The matrix, which of all the fields' columns it has, and the idf. Most columns would be empty."""
    size, width = len(table), len(table.vocabulary)
    idf = np.zeros((len(FIELDS), width))
    parts = []
    for number, (name, length) in enumerate(FIELDS.items()):
        bags = table.bags[name]
        units, terms = bags.units(), bags.terms.astype(np.int64)
        if name == "marks":
            values = length * np.log1p(bags.counts.astype(float))
        else:
            frequency = np.bincount(terms, minlength=width)
            frequency[table.look_up(LEFT_OUT)] = 0
            idf[number] = np.where(frequency >= 2, np.log(size / np.maximum(frequency, 1)) + 1, 0)
            values = idf[number, terms]
            values = length * values / np.sqrt(np.bincount(units, values**2, size) + 1e-9)[units]
        parts.append((units, terms + number * width, values))
    described = _situations(table.situation)
    units, columns = np.indices(described.shape).reshape(2, -1)
    parts.append((units, columns + idf.size, described.ravel()))
    rows, columns, values = map(np.concatenate, zip(*parts, strict=True))
    filled = values != 0
    used, columns = np.unique(columns[filled], return_inverse=True)
    return logistic.Sparse(rows[filled], columns, values[filled], (size, len(used))), used, idf


def _calibrate(logits: NDArray[Any], labels: NDArray[Any], weights: NDArray[Any]) -> tuple[float, float]:
    rows, columns = np.indices((len(logits), 2)).reshape(2, -1)
    matrix = logistic.Sparse(rows, columns, np.c_[logits, np.ones(len(logits))].ravel(), (len(logits), 2))
    slope, intercept = logistic.fit(matrix, labels, weights, np.array([1.0, 1e-3]))
    return (slope, intercept) if slope > 0 else (0.0, _PRIOR_LOGIT)  # a pool that predicts nothing says only its prior
