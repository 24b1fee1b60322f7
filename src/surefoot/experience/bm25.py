"""BM25 over a pool (Lucene's variant, k1 = 1.5, b = 0.75), with every term's scores worked out in advance."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from surefoot.experience.table import Table

K1, B = 1.5, 0.75
_DENSE_SHARE = 16  # a term in over 1/16 of the units gets a full row: adding one is quicker than scattering


class Index:
    """A unit's document is its whole window: the text before, the onset and the text after."""

    def __init__(self, table: Table) -> None:
        self._size = size = len(table)
        terms, units, counts = _postings(table)
        lengths = np.bincount(units, counts, size)
        frequency = np.bincount(terms, minlength=len(table.vocabulary))
        idf = np.log1p((size - frequency + 0.5) / (frequency + 0.5)).astype(np.float32)
        damping = (K1 * (1 - B + B * lengths / max(lengths.mean(), 1e-9))).astype(np.float32)
        scores = idf.repeat(frequency) * counts / (counts + damping.take(units))

        dense = frequency * _DENSE_SHARE > size
        in_dense = dense.repeat(frequency)
        self._row = np.where(dense, dense.cumsum() - 1, -1)
        self._dense = np.zeros((dense.sum(), size), np.float32)
        self._dense[self._row[dense].repeat(frequency[dense]), units[in_dense]] = scores[in_dense]
        self._units, self._scores = units[~in_dense], scores[~in_dense]
        self._starts = np.r_[0, (frequency * ~dense).cumsum()]

    def scores(self, query: NDArray[Any]) -> NDArray[Any]:
        """Each unit's score for a query of vocabulary indexes, in which a repeated term counts each time."""
        total = np.zeros(self._size, np.float32)
        rows = self._row[query]
        for row in rows[rows >= 0].tolist():
            total += self._dense[row]
        rare = query[rows < 0]
        starts = self._starts[rare]
        lengths = self._starts[rare + 1] - starts
        entries = np.arange(lengths.sum()) + (starts - lengths.cumsum() + lengths).repeat(lengths)
        np.add.at(total, self._units[entries], self._scores[entries])
        return total


def _postings(table: Table) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Term, unit and count, ordered by term, with the three fields of a unit added up."""
    fields = [table.bags[field] for field in ("before", "onset", "after")]
    # One sort of packed integers is several times quicker than an argsort and three gathers.
    packed = np.concatenate([bags.terms.astype(np.int64) << 36 | bags.units() * 256 | bags.counts for bags in fields])
    packed.sort()
    pairs = packed >> 8
    firsts = np.flatnonzero(np.diff(pairs, prepend=-1))
    counts = np.add.reduceat(packed & 255, firsts).astype(np.float32)
    pairs = pairs[firsts]
    return pairs >> 28, (pairs & (1 << 28) - 1).astype(np.int32), counts
