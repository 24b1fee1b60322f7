"""What a pool leaves out if it keeps no text. A hash is no secret: anyone can hash a guessed name and look for it."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from surefoot.experience.combine import trimmed
from surefoot.experience.table import Bags, Table
from surefoot.experience.units import PRINT_BITS
from surefoot.text.terms import KIND, LEFT_OUT, WORD

FEWEST_PROBLEMS = 5
"""In which a term must occur to be kept."""


def without_text(table: Table) -> Table:
    """Of a unit's rare terms only their number stays, since lengths and familiarity depend on it."""
    if not table:
        return table
    table = replace(table, texts=None, problem=table.problem & PRINT_BITS)
    worded = {name: bags for name, bags in table.bags.items() if name != "marks"}  # marks are a fixed list
    owners, width = _owners(table), len(table.vocabulary)
    pairs = np.unique(np.concatenate([owners[bags.units()] * width + bags.terms for bags in worded.values()]))
    rare = np.bincount(pairs % width, minlength=width) < FEWEST_PROBLEMS
    vocabulary = np.union1d(table.vocabulary, np.array(LEFT_OUT, np.uint32))
    same = vocabulary.searchsorted(table.vocabulary)
    moves = np.where(rare, vocabulary.searchsorted(np.array(LEFT_OUT)[table.vocabulary & KIND]), same)
    once = (
        rare & (table.vocabulary & KIND == WORD) & (table.vocabulary != LEFT_OUT[WORD])
    )  # as familiarity counts words
    bags = {name: replace(each, terms=same[each.terms]) for name, each in table.bags.items()}
    bags |= {name: _moved(each, moves, np.where(once[each.terms], 1, each.counts)) for name, each in worded.items()}
    return trimmed(replace(table, vocabulary=vocabulary, bags=bags))


def _owners(table: Table) -> NDArray[Any]:
    """A number for each problem. Units that name none go by their thought, which is their id to the last colon."""
    thoughts = np.unique([name.rpartition(":")[0] or name for name in table.ids], return_inverse=True)[1]
    return np.where(table.problem.any(axis=1), table.groups, len(table) + thoughts).astype(np.int64)


def _moved(bags: Bags, moves: NDArray[Any], counts: NDArray[Any]) -> Bags:
    width = int(moves.max(initial=0)) + 1
    entries, merged = np.unique(bags.units().astype(np.int64) * width + moves[bags.terms], return_inverse=True)
    lengths = np.bincount(entries // width, minlength=len(bags.lengths)).astype(np.uint32)
    return Bags(lengths, entries % width, np.bincount(merged, counts).clip(max=255).astype(np.uint8))
