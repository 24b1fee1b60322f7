"""A pool's units in columns, with their terms as hashes."""

from array import array
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from surefoot.errors import SurefootError
from surefoot.experience.marks import marks, tail
from surefoot.experience.units import FINGERPRINT_SIZE, Unit, fingerprint, situation
from surefoot.records.archive import Arrays, require
from surefoot.text.terms import hashed, phrases, terms

PRIOR = 0.7
"""The share of unnecessary rechecks that every estimate assumes: that of the paper's pool."""
SERVED = "text signs, while serving"
"""The labeller of the units that a proxy has learned."""
FIELDS = ("onset", "before", "after", "phrases", "tail", "marks")
# Keys of a pool's file, in its header and among its arrays. They are also the names of a table's fields.
_LISTED = ("window", "ids", "models", "labellers", "texts")
_COLUMNS = ("necessary", "chance", "partial", "situation", "problem", "vocabulary")


@dataclass(frozen=True)
class Bags:
    """Term counts of one field. Unit i has the next `lengths[i]` entries, in order of hash, not of the text."""

    lengths: NDArray[Any]
    terms: NDArray[Any]
    """Indexes into the table's vocabulary."""
    counts: NDArray[Any]

    def units(self) -> NDArray[Any]:
        return np.repeat(np.arange(len(self.lengths), dtype=np.int32), self.lengths)


@dataclass(frozen=True)
class Table:
    window: int
    """Characters kept on each side of an onset."""
    ids: list[str]
    models: list[str]
    labellers: list[str]
    texts: list[tuple[str, str, str]] | None
    """Before, onset and after."""
    necessary: NDArray[Any]
    chance: NDArray[Any]
    partial: NDArray[Any]
    situation: NDArray[Any]
    problem: NDArray[Any]
    vocabulary: NDArray[Any]
    bags: dict[str, Bags]

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def weights(self) -> NDArray[Any]:
        """Each unit's weight, with the commoner class scaled down until the two stand at 7:3."""
        kind = self.necessary.astype(int)
        inverse, worth = 1 / self.chance.astype(float), np.ones(len(self))
        if (served := self.served).any():
            # Together they count for their effective sample size, or one rarely drawn label would outweigh all else.
            worth[served] = inverse[served] = inverse[served] * inverse[served].sum() / (inverse[served] ** 2).sum()
        counts = np.bincount(kind, worth, 2)
        shares = np.array([PRIOR, 1 - PRIOR])
        # Chances only weigh a class's units against each other: a vote of 30 must stay about 30 units wide.
        mass = shares * (counts / shares).min()
        return inverse * (mass / np.bincount(kind, inverse, 2))[kind]  # type: ignore[no-any-return]

    @property
    def served(self) -> NDArray[Any]:
        return np.array([labeller == SERVED for labeller in self.labellers], bool)

    @cached_property
    def groups(self) -> NDArray[Any]:
        """A number for each problem. Units that name no problem stand alone."""
        mixed = self.problem.astype(np.uint64) @ np.cumprod(np.full(FINGERPRINT_SIZE, 65599, np.uint64))
        return np.unique(np.where(mixed == 0, np.arange(len(self), dtype=np.uint64), mixed), return_inverse=True)[1]

    def look_up(self, hashes: Iterable[int]) -> NDArray[Any]:
        """Vocabulary indexes of those hashes that the pool has."""
        wanted = np.fromiter(hashes, np.uint32)
        found = self.vocabulary.searchsorted(wanted)
        return found[self.vocabulary.take(found, mode="clip") == wanted]  # type: ignore[no-any-return]

    def only(self, chosen: NDArray[Any]) -> "Table":
        """The units that a mask chooses, with the same vocabulary."""
        picked: dict[str, Any] = {name: getattr(self, name)[chosen] for name in _COLUMNS if name != "vocabulary"}
        for name in ("ids", "models", "labellers", "texts"):
            picked[name] = getattr(self, name) and list(compress(getattr(self, name), chosen))
        bags = {}
        for field, whole in self.bags.items():
            entries = chosen.repeat(whole.lengths)
            bags[field] = Bags(whole.lengths[chosen], whole.terms[entries], whole.counts[entries])
        return replace(self, bags=bags, **picked)

    @classmethod
    def of(cls, units: Iterable[Unit], window: int, keep_text: bool) -> "Table":
        ids: dict[str, None] = {}
        models, labellers, texts, necessary, chance, partial, situations, problems = [], [], [], [], [], [], [], []
        raw = {field: (array("I"), array("I"), array("B")) for field in FIELDS}
        for unit in units:
            if unit.id in ids:
                raise SurefootError(f"Two units have the id {unit.id!r}.")
            ids[unit.id] = None
            before, after = unit.before[-window:], unit.after[:window]
            found = [hashed(terms(text)) for text in (unit.onset, before, after)]
            found += phrases(unit.onset), tail(unit), marks(unit)
            for (lengths, hashes, counts), field in zip(raw.values(), found, strict=True):
                bag = sorted(Counter(field).items())
                lengths.append(len(bag))
                hashes.extend([term for term, _ in bag])
                counts.extend([min(count, 255) for _, count in bag])
            if keep_text:
                texts.append((before, unit.onset, after))
            models.append(unit.model)
            labellers.append(unit.labeller)
            necessary.append(unit.necessary)
            chance.append(unit.chance)
            partial.append(unit.partial)
            situations.append(situation(unit))
            problems.append(fingerprint(unit.problem))
        vocabulary = np.unique(np.concatenate([np.array(hashes, np.uint32) for _, hashes, _ in raw.values()]))
        index_type = np.min_scalar_type(len(vocabulary))
        bags = {
            field: Bags(np.array(lengths), vocabulary.searchsorted(hashes).astype(index_type), np.array(counts))
            for field, (lengths, hashes, counts) in raw.items()
        }
        return cls(
            *(window, list(ids), models, labellers, texts if keep_text else None),
            necessary=np.array(necessary, bool),
            chance=np.array(chance, np.float32),
            partial=np.array(partial, bool),
            situation=np.array(situations, np.int32),
            problem=np.array(problems, np.uint16),
            vocabulary=vocabulary,
            bags=bags,
        )

    def pack(self) -> tuple[dict[str, Any], Arrays]:
        header = {name: getattr(self, name) for name in _LISTED}
        arrays = {name: getattr(self, name) for name in _COLUMNS}
        for field, bags in self.bags.items():
            arrays |= {f"{field}.lengths": bags.lengths, f"{field}.terms": bags.terms, f"{field}.counts": bags.counts}
        return header, arrays

    @classmethod
    def unpack(cls, header: dict[str, Any], arrays: Arrays) -> "Table":
        if header["version"] == 1:
            arrays = _added_in_version_2(len(header["ids"])) | arrays
        columns: dict[str, Any] = {
            name: (header if name in _LISTED else arrays)[name] for name in (*_LISTED, *_COLUMNS)
        }
        table = cls(
            **columns,
            bags={f: Bags(arrays[f"{f}.lengths"], arrays[f"{f}.terms"], arrays[f"{f}.counts"]) for f in FIELDS},
        )
        size = len(table)
        require(isinstance(table.window, int) and table.window > 0 and table.necessary.dtype == bool)
        require(table.partial.shape == (size,) and table.partial.dtype == bool)
        require(len(table.models) == len(table.labellers) == size and len(table.texts or table.ids) == size)
        require(table.necessary.shape == table.chance.shape == (size,) and (table.chance > 0).all())
        require(table.situation.shape == (size, 4) and table.problem.shape == (size, FINGERPRINT_SIZE))
        for bags in table.bags.values():
            require(
                all(column.dtype.kind == "u" and column.ndim == 1 for column in (bags.lengths, bags.terms, bags.counts))
            )
            require(len(bags.lengths) == size and bags.lengths.sum() == len(bags.terms) == len(bags.counts))
            require(bags.terms.max(initial=0) < len(table.vocabulary))
        return table


def _added_in_version_2(size: int) -> Arrays:
    sizes = {"lengths": size, "terms": 0, "counts": 0}
    empty = {f"{field}.{name}": np.zeros(n, np.uint8) for field in ("tail", "marks") for name, n in sizes.items()}
    return empty | {"partial": np.zeros(size, bool)}
