"""Learn from the replies that a proxy serves: label their rechecks by text signs, and add them to each model's pool."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from surefoot.detect.stacked import StackedDetector
from surefoot.errors import SurefootError
from surefoot.experience import combine
from surefoot.experience.pool import Experience, Pool, credit_of, experience_of
from surefoot.experience.table import Table
from surefoot.experience.units import Unit
from surefoot.presets import Steering
from surefoot.records.lessons import Lessons
from surefoot.records.rows import Row, read_rows
from surefoot.study.corpus import Check, Trace, units_of
from surefoot.study.episodes import breaks_off, episodes, survey
from surefoot.study.imports import rollout_of
from surefoot.study.signs import SIGNS, signs
from surefoot.study.unjudged import outcome_of

LABELLER = f"{SIGNS}, while serving"
MOST_UNITS = 30_000
"""Of those learned so. The oldest give way."""
MOST_REPLIES = 5_000
"""In one round. The rest are dropped, so that a busy proxy can't leave the learner behind."""


class Learned(NamedTuple):
    model: str
    replies: int
    added: int
    units: int


def units_in(reply: Row, detector: StackedDetector) -> Iterator[Unit]:
    """The rechecks of a recorded reply that ran with a known chance.

    Those before the first decision to act always run. The rest do only in a reply that was drawn to go unsteered.
    """
    rollout, fields = rollout_of(reply, ""), reply.fields
    thinking, drawn = rollout.thinking, fields["status"] in ("control", "shadow")
    acts_at, familiar = _decided(thinking, fields["decisions"])
    sentences, onsets, first_answer = survey(thinking, detector)
    checks = [
        Check(
            each.onsets, each.end, outcome_of(signs(thinking, each), None, breaks_off(each, sentences, rollout.finish))
        )
        for each in episodes(sentences, onsets)
    ]
    named = {name: getattr(rollout, name) for name in ("id", "problem_id", "model", "dataset", "problem", "thinking")}
    for unit in units_of([Trace(**named, labeller=LABELLER, rechecks=checks, first_answer=first_answer)]):
        skippable = unit.position >= acts_at
        # The signs know only English mathematics, and would call every other check unnecessary.
        if unit.position in familiar and (drawn or not skippable):
            yield replace(unit, chance=fields["unsteered_share"] if skippable else 1.0, partial=not drawn)


def _decided(thinking: str, decisions: list[dict[str, Any]]) -> tuple[int, set[int]]:
    """Where the first recheck starts that was to be acted on, and where those start that were familiar."""
    at, acts_at, familiar = 0, len(thinking), set()
    for decision in decisions:
        if (start := thinking.find(decision["sentence"], at)) < 0:
            break
        at = start + len(decision["sentence"])
        if decision["action"] in ("suppress", "end"):
            acts_at = min(acts_at, start)
        if decision["familiar"]:
            familiar.add(start)
    return acts_at, familiar


def grown(pool: Pool, units: Iterable[Unit]) -> Pool:
    old = experience_of(pool).table
    table, _ = combine.distinct(combine.joined([old, Table.of(units, old.window, keep_text=False)]))
    learned = np.array(table.labellers) == LABELLER
    newer = learned[::-1].cumsum()[::-1]
    table = combine.trimmed(table.only(~learned | (newer <= MOST_UNITS)))
    return Pool(Experience(table, "The pool"), credit_of(pool))


def learn(lessons: Lessons, batch: Path) -> Iterator[Learned]:
    """Add a batch of replies to the pools. Doing so twice adds nothing more."""
    units: dict[str, dict[str, Unit]] = defaultdict(dict)
    replies: dict[str, int] = defaultdict(int)
    seeds = {}
    for reply in islice(read_rows(batch, lambda _: None), MOST_REPLIES):  # a line may have been cut short by a kill
        try:
            model, files = reply.fields["model"], reply.fields["files"]
            detector = Steering.of(detector=files["detector"]).detector
            units[model] |= {unit.id: unit for unit in units_in(reply, detector)}
        except (SurefootError, LookupError, TypeError):
            continue
        replies[model] += 1
        seeds[model] = files["pool"]
    for model, own in units.items():
        if own:
            file = lessons.pool(model)
            pool = grown(Pool.load(file) if file.exists() else Steering.of(pool=seeds[model]).pool, own.values())
            pool.save(file)
            yield Learned(model, replies[model], len(own), len(pool))
