"""One past recheck, and the fingerprint of its problem."""

import re
from dataclasses import dataclass
from functools import lru_cache
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from surefoot.control.protocols import Recheck
from surefoot.errors import SurefootError

FINGERPRINT_SIZE = 32
PRINT_BITS = np.uint16(0xF)
"""Of each place in a fingerprint, what is compared. It is too little to confirm a guessed pair of words."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Unit(Recheck):
    """A recheck whose outcome is known."""

    id: str
    necessary: bool
    """Whether the check found a mistake."""
    after: str = ""
    problem: str = ""
    """The problem's text. Only its fingerprint is stored."""
    model: str = ""
    labeller: str = ""
    chance: float = 1.0
    """The probability with which it was sampled. It counts for the inverse of that."""
    partial: bool = False
    """Whether steering could have kept other checks of its thought from running."""

    def __post_init__(self) -> None:
        for name in ("id", "onset", "before", "after", "problem", "model", "labeller"):
            if not isinstance(getattr(self, name), str):
                raise SurefootError(f"Unit {self.id!r}: {name} must be a string.")
        if self.necessary not in (True, False):
            raise SurefootError(f"Unit {self.id!r}: necessary must be True or False, not {self.necessary!r}.")
        if not 1e-6 <= self.chance <= 1:
            raise SurefootError(f"Unit {self.id!r}: chance must be from 0.000001 to 1, not {self.chance}.")
        if not all(0 <= count < 2**31 for count in (self.position, self.earlier, self.since_answer)):
            raise SurefootError(f"Unit {self.id!r}: position, earlier and since_answer must be counts.")


def situation(recheck: Recheck) -> tuple[int, int, int, int]:
    return int(recheck.answered), recheck.position, recheck.earlier, recheck.since_answer


@lru_cache(maxsize=256)
def fingerprint(problem: str) -> NDArray[np.uint16]:
    """A MinHash of word pairs: the share of places where two agree estimates how much wording they have in common."""
    words = re.findall(r"\w+", re.sub(r"\\[a-zA-Z]+", " ", problem).lower())
    pairs = [crc32(f"{a} {b}".encode(errors="replace")) for a, b in zip(words, [*words[1:], ""], strict=False)]
    if not pairs:
        return np.zeros(FINGERPRINT_SIZE, np.uint16)
    mixed = (np.array(pairs, np.uint64)[:, None] + np.uint64(1)) * _MULTIPLIERS
    return (mixed.min(axis=0) >> np.uint64(24)).astype(np.uint16)  # type: ignore[no-any-return]


_MULTIPLIERS = np.array([pow(0x9E3779B97F4A7C15, n + 1, 1 << 64) for n in range(FINGERPRINT_SIZE)], np.uint64)
