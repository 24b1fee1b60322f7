"""Join tables, remove their duplicates, and thin them to a size and a balance. None of it needs their text."""

from collections.abc import Sequence
from dataclasses import replace
from hashlib import blake2b
from typing import Any

import numpy as np
from numpy.typing import NDArray

from surefoot.errors import SurefootError
from surefoot.experience.table import FIELDS, Bags, Table
from surefoot.experience.units import PRINT_BITS
from surefoot.text.terms import LEFT_OUT

_WINDOW = ("before", "onset", "after")


def joined(tables: Sequence[Table]) -> Table:
    if len(windows := sorted({table.window for table in tables})) > 1:
        raise SurefootError(f"Pools with windows of {' and '.join(map(str, windows))} characters can't be merged.")
    vocabulary = np.unique(np.concatenate([table.vocabulary for table in tables]))
    moves = [vocabulary.searchsorted(each.vocabulary).astype(np.min_scalar_type(len(vocabulary))) for each in tables]
    bags = {}
    for field in FIELDS:
        own = [table.bags[field] for table in tables]
        columns = [(each.lengths, move[each.terms], each.counts) for each, move in zip(own, moves, strict=True)]
        bags[field] = Bags(*map(np.concatenate, zip(*columns, strict=True)))
    merged: dict[str, Any] = {"texts": None}
    for name in ("ids", "models", "labellers"):
        merged[name] = [value for table in tables for value in getattr(table, name)]
    for name in ("necessary", "chance", "partial", "situation", "problem"):
        merged[name] = np.concatenate([getattr(table, name) for table in tables])
    if any(table.texts for table in tables):
        merged["texts"] = [text for table in tables for text in table.texts or [("", "", "")] * len(table)]
    return Table(window=windows[0], vocabulary=vocabulary, bags=bags, **merged)


def contents(table: Table) -> NDArray[np.uint64]:
    """A hash for each unit, of the terms in its window."""
    digests = [blake2b(digest_size=8) for _ in range(len(table))]
    for field in _WINDOW:
        bags, at = table.bags[field], 0
        entries = table.vocabulary[bags.terms].astype("<u8") << np.uint64(8) | bags.counts
        for digest, length in zip(digests, bags.lengths.tolist(), strict=True):
            digest.update(entries[at : at + length].tobytes() + b"|")
            at += length
    return np.frombuffer(b"".join(digest.digest() for digest in digests), "<u8")


def distinct(table: Table) -> tuple[Table, int]:
    """Of units that are the same recheck, the last stays. Also returns how many of the others had another label.

    They are if they have the same window, or the same id, problem and place. Two windows that have lost their rare
    terms may only look the same.
    """
    keys = [
        name.encode(errors="replace") + bytes(problem & PRINT_BITS) + bytes(place)
        for name, problem, place in zip(table.ids, table.problem, table.situation, strict=True)
    ]
    hashes, left_out = contents(table).copy(), table.look_up(LEFT_OUT)
    lossy = np.concatenate(
        [bags.units()[np.isin(bags.terms, left_out)] for bags in map(table.bags.__getitem__, _WINDOW)]
    )
    for number in np.unique(lossy).tolist():
        hashes[number] ^= np.frombuffer(blake2b(keys[number], digest_size=8).digest(), "<u8")[0]
    last = {key: number for number, key in enumerate(keys)}
    hashes = hashes[[last[key] if table.problem[number].any() else number for number, key in enumerate(keys)]]
    _, from_end, group = np.unique(hashes[::-1], return_index=True, return_inverse=True)
    survivor = (len(table) - 1 - from_end)[group[::-1]]
    kept = survivor == np.arange(len(table))
    ids: dict[str, None] = {}
    for number in np.flatnonzero(kept).tolist():
        name = table.ids[number]
        while name in ids:
            name += f"-{int(hashes[number]) & 0xFFFF:04x}"
        ids[name] = None
    return replace(table.only(kept), ids=list(ids)), int((table.necessary != table.necessary[survivor]).sum())


def thinned(table: Table, unnecessary: float | None, size: int | None) -> Table:
    """At most `size` units, of which the share `unnecessary` are so. Content decides which, and not order or luck."""
    have = np.bincount(table.necessary, minlength=2)
    shares = have / have.sum() if unnecessary is None else np.array([unnecessary, 1 - unnecessary])
    total = len(table) if unnecessary is None else int((have / shares).min() + 1e-6)
    total = min(total, size or total)
    first = min(round(total * shares[0]), have[0])
    wanted = np.array([first, min(total - first, have[1])])
    order, kept = np.argsort(contents(table), kind="stable"), np.zeros(len(table), bool)
    for label, count in enumerate(wanted):
        kept[order[table.necessary[order] == label][:count]] = True
    chance = table.chance * (wanted / np.maximum(have, 1))[table.necessary.astype(int)]
    return replace(table, chance=chance.clip(1e-6).astype(np.float32)).only(kept)


def trimmed(table: Table) -> Table:
    """Without the terms that no unit has any more."""
    used = np.zeros(len(table.vocabulary), bool)
    for bags in table.bags.values():
        used[bags.terms] = True
    move = (used.cumsum() - used).astype(np.min_scalar_type(used.sum()))
    moved = {field: replace(bags, terms=move[bags.terms]) for field, bags in table.bags.items()}
    return replace(table, vocabulary=table.vocabulary[used], bags=moved)
