"""Learn from the replies that a proxy serves: label their rechecks by text signs, and grow each model's pool."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any

from surefoot.detect.detector import StackedDetector
from surefoot.experience import combine
from surefoot.experience.pool import VERSION, Experience, Pool, credit_of, experience_of
from surefoot.experience.privacy import without_text
from surefoot.experience.table import SERVED, Table
from surefoot.experience.units import Unit
from surefoot.learn.labels.episodes import breaks_off, detect, episodes
from surefoot.learn.labels.heuristic_labeller import outcome_of
from surefoot.learn.labels.signs import signs
from surefoot.learn.sources.corpus import LabelledRecheck, LabelledTrace, Labels, units_of
from surefoot.learn.sources.imports import rollout_of
from surefoot.learn.train.comparison import compare_pools
from surefoot.presets import Steering, policy_file
from surefoot.records import archive
from surefoot.records.lessons import LearnFolder
from surefoot.records.locks import locked_file
from surefoot.records.rows import Row
from surefoot.records.served import located

MOST_UNITS = 30_000
"""Of those learned so. The oldest give way."""
_FRESH = 0.2
"""The share of the waiting units that must be new for another comparison. One in every round would be won by luck."""


def units_in(reply: Row, detector: StackedDetector) -> Iterator[Unit]:
    """The rechecks of a recorded reply that ran with a known chance.

    Those that are over before the first place where it may be cut always run. The rest do only if it goes unsteered.
    """
    rollout, fields = rollout_of(reply, ""), reply.fields
    thinking, drawn = rollout.thinking, fields["status"] in ("control", "shadow")
    held_until, familiar = _decided(reply)
    sentences, onsets, first_answer = detect(thinking, detector)
    if "prompt" in fields:
        rollout.problem = str(fields["prompt"])
    labels = Labels(id=rollout.id, labeller=SERVED, rechecks=[], first_answer=first_answer)
    ends = {}
    for each in episodes(sentences, onsets):
        ends[each.onsets[0][0]] = each.end
        outcome = outcome_of(signs(thinking, each), None, breaks_off(each, sentences, rollout.finish))
        labels.rechecks.append(LabelledRecheck(each.onsets, each.end, outcome))
    for unit in units_of([LabelledTrace.of(rollout, labels)]):
        skippable = ends[unit.position] > held_until
        # The signs know only English mathematics, and would call every other check unnecessary.
        if unit.position in familiar and (drawn or not skippable):
            yield replace(unit, chance=fields["unsteered_share"] if skippable else 1.0, partial=not drawn)


def _decided(reply: Row) -> tuple[int, set[int]]:
    """Up to where the thought could not have been ended, and where the rechecks start that were familiar.

    It may be ended between two rechecks, of which the decisions tell nothing. So an abstention counts only if it is
    for the request's sake, which has then held the thought open from its start. One inside a list or a draft has not.
    """
    decisions = list(located(reply.fields, reply.where))
    abstained = takewhile(lambda each: each["action"] == "abstain", decisions)
    held = (each["start"] for each in abstained if "request" in each.get("reason", ""))
    return max(held, default=0), {each["start"] for each in decisions if each["familiar"]}


def grown(pool: Pool, units: Table) -> Pool:
    table = without_text(_newest(combine.joined([experience_of(pool).table, units])))
    return Pool(Experience(table, "The pool"), credit_of(pool))


def _newest(table: Table) -> Table:
    table, _ = combine.distinct(table)
    learned = table.served
    newer = learned[::-1].cumsum()[::-1]
    return combine.trimmed(table.only(~learned | (newer <= MOST_UNITS)))


def learn(lessons: LearnFolder, model: str, replies: list[Row]) -> dict[str, Any]:
    """Take the units of one model's replies. They wait, as hashes, until they make a pool that beats the present one.

    Doing so twice adds nothing more. Returns fields for the log.
    """
    given, file, store = _loaded(replies[-1].fields["files"]), lessons.pool(model), lessons.untried(model)
    units, unusable = _units_of(replies, given.detector)
    with locked_file(file):
        pool = Pool.load(file) if file.exists() else given.pool
        present = experience_of(pool).table
        waiting, fresh = _untried(store, present.window)
        known = {*present.ids, *(name for table in waiting for name in table.ids)}
        new = [unit for unit in units if unit.id not in known]
        logged: dict[str, Any] = {"replies": len(replies), "unusable": unusable, "added": len(new), "used": False}
        if not new:
            return logged | {"units": len(pool)}
        untried = _newest(combine.joined([*waiting, Table.of(new, present.window, keep_text=False)]))
        if (fresh := fresh + len(new)) >= _FRESH * len(untried):
            challenger, fresh = grown(pool, untried), 0
            wins, logged["why"] = compare_pools(challenger, pool)
            if wins:
                challenger.save(file)
                store.unlink(missing_ok=True)
                return logged | {"used": True, "units": len(challenger)}
        header, arrays = untried.pack()
        archive.write(store, "units", VERSION, header | {"fresh": fresh}, arrays)
        return logged | {"units": len(pool), "untried": len(untried)}


def _loaded(files: dict[str, Any]) -> Steering:
    """A policy file may hold the detector. It may not bound the usual max_loss, and none is used here."""
    policy = policy_file(files.get("policy"))
    return Steering.of(pool=files.get("pool"), detector=files.get("detector"), policy=policy, max_loss=0.25)


def _units_of(replies: Iterable[Row], detector: StackedDetector) -> tuple[list[Unit], int]:
    """Also how many replies could never be learned from, for a missing field or text that is no Unicode."""
    units: dict[str, Unit] = {}
    unusable = 0
    for reply in replies:
        try:
            units |= {unit.id: unit for unit in units_in(reply, detector)}
        except Exception:  # whatever is wrong with it, it would fail every round, and hold back the others
            unusable += 1
    return list(units.values()), unusable


def _untried(store: Path, window: int) -> tuple[list[Table], int]:
    """The units that wait, if any fit a pool of that window, and how many have come since the last comparison."""
    if not store.exists():
        return [], 0
    with archive.read(store, "units", VERSION) as (header, arrays):
        table = Table.unpack(header, arrays)
        return ([table], int(header["fresh"])) if table.window == window else ([], 0)
