"""Learn from the replies that a proxy serves: label their rechecks by text signs, and add them to each model's pool."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from surefoot.detect.stacked import StackedDetector
from surefoot.errors import SurefootError
from surefoot.experience import combine
from surefoot.experience.pool import Experience, Pool, credit_of, experience_of
from surefoot.experience.table import SERVED, Table
from surefoot.experience.units import Unit
from surefoot.presets import DEFAULT, PRESETS, Steering
from surefoot.records.rows import Row, read_rows
from surefoot.study.corpus import Check, Trace, units_of
from surefoot.study.episodes import breaks_off, episodes, survey
from surefoot.study.imports import rollout_of
from surefoot.study.signs import signs
from surefoot.study.unjudged import outcome_of

MOST_UNITS = 30_000
"""Of those learned so. The oldest give way."""
MOST_REPLIES = 5_000
"""In one round. The rest are dropped, so that a busy proxy can't leave the learner behind."""


def units_in(reply: Row, detector: StackedDetector) -> Iterator[Unit]:
    """The rechecks of a recorded reply that ran with a known chance.

    Those before the first place where it may be cut always run. The rest are sure to only if it goes unsteered.
    """
    rollout, fields = rollout_of(reply, ""), reply.fields
    thinking, drawn = rollout.thinking, fields["status"] in ("control", "shadow")
    acts_at, familiar = _decided(thinking, fields["decisions"])
    sentences, onsets, first_answer, readings = survey(thinking, detector)
    if doubts := PRESETS[DEFAULT].doubts:  # an unsteered reply doesn't show what a probe would have found
        acts_at = min([acts_at, *(each.start for each, reading in readings if reading.answered >= doubts.answered)])
    if "prompt" in fields:
        rollout.problem = str(fields["prompt"])
    checks = [
        Check(
            each.onsets, each.end, outcome_of(signs(thinking, each), None, breaks_off(each, sentences, rollout.finish))
        )
        for each in episodes(sentences, onsets)
    ]
    named = {name: getattr(rollout, name) for name in ("id", "problem_id", "model", "dataset", "problem", "thinking")}
    for unit in units_of([Trace(**named, labeller=SERVED, rechecks=checks, first_answer=first_answer)]):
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
    learned = table.served
    newer = learned[::-1].cumsum()[::-1]
    table = combine.trimmed(table.only(~learned | (newer <= MOST_UNITS)))
    return Pool(Experience(table, "The pool"), credit_of(pool))


def replies_in(batch: Path) -> dict[str, list[Row]]:
    """By model. A line may have been cut short by a kill."""
    replies = defaultdict(list)
    for reply in islice(read_rows(batch, lambda _: None), MOST_REPLIES):
        if "files" in reply.fields:
            replies[reply.fields["model"]].append(reply)
    return replies


def learn(file: Path, replies: list[Row]) -> dict[str, int]:
    """Add one model's replies to its pool. Doing so twice adds nothing more. Returns counts for the log."""
    given = Steering.of(**replies[-1].fields["files"])
    units: dict[str, Unit] = {}
    for reply in replies:
        with suppress(SurefootError):  # text that is no Unicode
            units |= {unit.id: unit for unit in units_in(reply, given.detector)}
    pool = Pool.load(file) if file.exists() else given.pool
    if units:
        (pool := grown(pool, units.values())).save(file)
    return {"replies": len(replies), "added": len(units), "units": len(pool)}
