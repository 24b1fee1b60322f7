"""Which problems the shipped detector was trained on, by fingerprints like those that a pool keeps."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from surefoot.evaluate.benchmarks import BenchmarkSubset
from surefoot.experience.holdout import ALIKE
from surefoot.experience.units import PRINT_BITS, fingerprint
from surefoot.presets import DETECTOR

SEEN = DETECTOR.with_suffix(".problems")


def save_seen(problems: Iterable[str], path: Path) -> None:
    prints = [(fingerprint(each) & PRINT_BITS).astype(np.uint8) for each in sorted(set(problems)) if each.strip()]
    with path.open("wb") as file:
        np.save(file, np.array(prints))


def seen_notes(sets: Sequence[BenchmarkSubset]) -> list[str]:
    prints, notes = np.load(SEEN), []
    for chosen in sets:
        likeness = ((prints == fingerprint(each.problem) & PRINT_BITS).mean(axis=1).max() for each in chosen.problems)
        if count := sum(each >= ALIKE for each in likeness):
            notes.append(
                f"The shipped detector was trained on {count:,} of the first {len(chosen.problems):,} problems of "
                f"{chosen.name}, and was not retrained without them."
            )
    return notes
