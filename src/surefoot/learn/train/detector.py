"""Train the stacked detector."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier

from surefoot.detect import features
from surefoot.detect.detector import Cues, Head, StackedDetector, may_be_onset
from surefoot.experience.fitting.logistic import sigmoid
from surefoot.learn.sources.corpus import LabelledTrace
from surefoot.learn.train.recipes import onsets_of, prose, starts
from surefoot.presets import Steering
from surefoot.text.sentences import Sentence

BUCKETS = 1 << 18
INNER_FOLDS = 4
NETWORKS = 3  # averaged, which is the same as one wider network
MOST_RETHINKS = 0.03
"""The share of rethinks on which the onset threshold may fire."""
ANSWERED_THRESHOLD = 0.9
"""High, since ending a thought that has no answer costs far more than one more recheck."""


@dataclass
class _Table:
    """One row for each sentence of each trace."""

    sentences: list[Sentence]
    trace: NDArray[Any]
    wording: Any
    labels: dict[str, NDArray[Any]]


def train_detector(traces: Sequence[LabelledTrace]) -> StackedDetector:
    """What the labels give no example of, such as a rethink, is taken over from the shipped detector."""
    table = _tabulate(traces)
    # The second stage must see the first as it will be in use: on problems that it was not fitted to.
    fold = np.array([trace.fold(INNER_FOLDS, salt=1) for trace in traces])[table.trace]
    scores = np.zeros((len(fold), len(features.CUES)))
    for held_out in np.unique(fold):
        cues = _fit_cues(table, fold != held_out)
        scores[fold == held_out] = table.wording[fold == held_out] @ (cues.weights * cues.step) + cues.bias
    context = _describe(table, scores)
    labels = table.labels

    asked = may_be_onset(scores.T)
    heads = dict(Steering.of().detector.heads)
    if _mixed(labels["onset"][asked]):
        layers, chances = fit_head(context, labels["onset"], asked, 1.0 + labels["rethink"], penalty=0.05)
        rethink = labels["rethink"]
        heads["onset"] = Head(*layers, best_threshold(chances * asked, labels["onset"], rethink, rethink.sum())[1])

    # Long traces have most of the onsets, but a thought is ended only once.
    weight = 3 / np.sqrt(np.bincount(table.trace, labels["onset"]) + 1)[table.trace]
    if _mixed(labels["after_answer"][labels["onset"]]):
        layers, _ = fit_head(context, labels["after_answer"], labels["onset"], weight, penalty=1.0)
        heads["answered"] = Head(*layers, ANSWERED_THRESHOLD)
    return StackedDetector(_fit_cues(table, fold >= 0), heads)


def _mixed(labels: NDArray[Any]) -> bool:
    return bool(labels.any() and not labels.all())


def _label(trace: LabelledTrace, sentence: Sentence) -> dict[str, bool]:
    onset, rethink = starts(sentence, onsets_of(trace)), starts(sentence, trace.rethinks)
    return {
        "onset": onset,
        "rethink": rethink,
        "answer": trace.answered_by(sentence.end) and not trace.answered_by(sentence.start),
        "checking": any(check.onsets[0][1] <= sentence.start < check.end for check in trace.rechecks),
        "verdict": any(sentence.start < check.end <= sentence.end for check in trace.rechecks),
        "onset_not_rethink": onset,
        "reflective": onset or rethink or starts(sentence, trace.corrections),
        "after_answer": trace.answered_by(sentence.start),
    }


def matrix_of(hashes: Sequence[NDArray[Any]]) -> Any:
    """A sparse row for each sentence, scaled as `Cues.score` scales it."""
    counts = np.array([len(row) for row in hashes])
    values, columns = np.repeat(features.scale(counts), counts), np.concatenate(hashes) & (BUCKETS - 1)
    matrix = sparse.csr_matrix((values, columns, np.r_[0, counts.cumsum()]), (len(hashes), BUCKETS))
    matrix.sum_duplicates()
    return matrix


def _tabulate(traces: Sequence[LabelledTrace]) -> _Table:
    rows = [(i, sentence) for i, trace in enumerate(traces) for sentence in prose(trace)]
    wording = matrix_of([np.array(features.wording(features.normalise(sentence))) for _, sentence in rows])
    labelled = [_label(traces[i], sentence) for i, sentence in rows]
    labels = {name: np.array([row[name] for row in labelled]) for name in labelled[0]}
    return _Table([sentence for _, sentence in rows], np.array([i for i, _ in rows]), wording, labels)


def _fit_cues(table: _Table, rows: NDArray[Any]) -> Cues:
    # Only the first answer is labelled, so what follows it is no evidence either way.
    among = {"answer": ~table.labels["after_answer"], "onset_not_rethink": table.labels["reflective"]}
    weights, bias = [], []
    for number, cue in enumerate(features.CUES):
        used = rows & among.get(cue, True)
        if not _mixed(table.labels[cue][used]):
            shipped = Steering.of().detector.cues
            weights.append(shipped.weights[:, number] * shipped.step[number])
            bias.append(shipped.bias[number])
            continue
        model = LogisticRegression(C=0.25, solver="liblinear", dual=True, tol=1.0, random_state=0)
        model.fit(table.wording[used], table.labels[cue][used])
        weights.append(model.coef_[0])
        bias.append(model.intercept_[0])
    return rounded(weights, bias)


def rounded(weights: Sequence[NDArray[Any]], bias: Sequence[float]) -> Cues:
    matrix = np.array(weights).T
    step = np.abs(matrix).max(axis=0) / 127
    return Cues(np.ascontiguousarray(np.round(matrix / step), np.int8), step, np.array(bias))


def _describe(table: _Table, scores: NDArray[Any]) -> NDArray[Any]:
    described = np.empty((len(scores), features.CONTEXT_SIZE))
    for row, (sentence, cues) in enumerate(zip(table.sentences, scores, strict=True)):
        if row == 0 or table.trace[row] != table.trace[row - 1]:
            context = features.Context()
        described[row] = context.describe(sentence, cues)
        context.add(sentence, cues)
    return described


def fit_head(
    context: NDArray[Any], label: NDArray[Any], rows: NDArray[Any], weight: NDArray[Any], penalty: float, **shape: Any
) -> tuple[tuple[NDArray[Any], NDArray[Any], NDArray[Any], float], NDArray[Any]]:
    """A head's layers, with the standardisation folded in, and its chance for every row.

    `shape` is for each network.
    """
    shape = {"hidden_layer_sizes": (12,), "max_iter": 25} | shape
    mean, spread = context[rows].mean(axis=0), context[rows].std(axis=0) + 1e-6
    standard = (context[rows] - mean) / spread
    networks = []
    for seed in range(NETWORKS):
        network = MLPClassifier(alpha=penalty, learning_rate_init=0.003, random_state=seed, **shape)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # stopping early is meant
            networks.append(network.fit(standard, label[rows], sample_weight=weight[rows]))
    inner = np.hstack([network.coefs_[0] for network in networks]) / spread[:, None]
    inner_bias = np.concatenate([network.intercepts_[0] for network in networks]) - mean @ inner
    outer = np.concatenate([network.coefs_[1][:, 0] for network in networks]) / NETWORKS
    bias = float(np.mean([network.intercepts_[1][0] for network in networks]))
    logits = np.maximum(context @ inner + inner_bias, 0) @ outer + bias
    return (inner, inner_bias, outer, bias), sigmoid(logits)


def best_threshold(
    chances: NDArray[Any], onset: NDArray[Any], rethink: NDArray[Any], rethinks: int
) -> tuple[tuple[bool, float], float]:
    """A merit, and the threshold with the best F1 of those that spare enough `rethinks`. Not all need have chances."""

    def merit(threshold: float) -> tuple[bool, float]:
        fired = chances > threshold
        f1 = 2 * (fired & onset).sum() / max(fired.sum() + onset.sum(), 1)
        return (fired & rethink).sum() <= MOST_RETHINKS * rethinks, f1

    best = max((percent / 100 for percent in range(20, 95, 2)), key=merit)
    return merit(best), best
