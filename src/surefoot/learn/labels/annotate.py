"""Label the traces of a store that have no labels yet."""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice

from surefoot.errors import SurefootError, is_rejection
from surefoot.jobs.progress import Progress
from surefoot.learn.sources.corpus import LABELS, Labels, RawTrace, read_rollouts
from surefoot.learn.sources.store import CorpusStore
from surefoot.records import journal
from surefoot.run.tasks import together

_MOST_REJECTED = 20  # before the first is labelled


def unlabelled(store: CorpusStore, limit: int | None) -> Iterator[RawTrace]:
    return (each for each in islice(read_rollouts(store.folder), limit) if each.id not in store.labelled)


async def annotate(
    store: CorpusStore,
    label: Callable[[RawTrace], Awaitable[Labels]],
    workers: int,
    limit: int | None,
    progress: Progress,
) -> int:
    """Returns how many traces were rejected. Any other fault ends the run, once the work in hand is stored."""
    waiting, faults = unlabelled(store, limit), list[SurefootError]()
    rejected = 0

    async def work() -> None:
        nonlocal rejected
        while not faults and (rollout := next(waiting, None)):
            try:
                store.add_labels(await label(rollout))
                progress.done += 1
            except SurefootError as error:
                if is_rejection(error):
                    progress.say(f"Trace {rollout.id} is left without labels. {error}")
                    rejected += 1
                if not is_rejection(error) or (rejected >= _MOST_REJECTED and not store.labelled):
                    faults.append(error)

    planned = list(islice(store.traces, limit))
    async with progress.showing(len(planned), len(store.labelled.intersection(planned))), together() as group:
        for _ in range(workers):
            group.create_task(work())
    if faults:
        raise faults[0]
    return rejected


@dataclass
class LabelCounts:
    """Of all the labels in a store."""

    traces: int = 0
    outcomes: Counter[str] = field(default_factory=Counter)
    hard_negatives: int = 0
    faults: Counter[str] = field(default_factory=Counter)
    labellers: Counter[str] = field(default_factory=Counter)

    @classmethod
    def of(cls, store: CorpusStore) -> "LabelCounts":
        tally = cls()
        for _, labels in journal.read(store.folder / LABELS, Labels):
            tally.traces += 1
            tally.outcomes.update(check.outcome for check in labels.rechecks)
            tally.hard_negatives += len(labels.rejected)
            tally.faults.update(labels.faults)
            tally.labellers[labels.labeller] += 1
        return tally
