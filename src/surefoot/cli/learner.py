"""The process that learns beside `serve --learn`, so that labelling and fitting never hold up a stream."""

import multiprocessing
import os
import signal
import sys
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path

from surefoot.errors import SurefootError
from surefoot.evaluate.store import locked
from surefoot.records.lessons import LearnFolder, drop, lessons_in
from surefoot.records.rows import Row
from surefoot.serve.children import kept_running
from surefoot.serve.observe.log import log
from surefoot.text.formats import OWN, Format, use_own

PAUSE = 60.0
"""The least seconds between rounds."""
MOST_REPLIES = 5_000
"""Of one model in one round. The older ones wait for the next."""
_REST = 4  # times as long as the last round took
_SETTLE_SECONDS = 1.0  # for a worker that had the file open as it was renamed


@contextmanager
def learning(lessons: LearnFolder) -> Iterator[None]:
    process: BaseProcess

    def start() -> None:
        nonlocal process
        new = multiprocessing.get_context("spawn").Process(target=_keep_learning, args=(lessons, OWN), daemon=True)
        new.start()
        process = new

    def ended() -> int | None:
        process.join()
        return process.exitcode

    with locked(lessons.path, "proxy"):
        start()
        try:
            with kept_running("learner", start, ended):
                yield
        finally:
            process.terminate()  # a round that is cut short is done again at the next start
            process.join()


def _keep_learning(lessons: LearnFolder, families: list[Format]) -> None:
    use_own(families)
    for name in ("SIGINT", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # so that a half-written pool is removed
    with suppress(AttributeError, OSError):
        os.nice(10)
    parent, pause = multiprocessing.parent_process(), 0.0
    assert parent
    while not wait([parent.sentinel], pause):
        started = time.monotonic()
        learn_round(lessons)
        pause = max(PAUSE, _REST * (time.monotonic() - started))


def learn_round(lessons: LearnFolder) -> None:
    """A reply is removed only once its units are stored, so those of a model that fails wait for the next round."""
    with _logging_failure(None):
        if lessons.take():
            time.sleep(_SETTLE_SECONDS)
        replies = defaultdict[str, deque[tuple[Path, Row]]](lambda: deque(maxlen=MOST_REPLIES))
        done: dict[Path, set[int]] = {batch: set() for batch in lessons.batches()}
        for batch, numbers in done.items():
            for number, fields in lessons_in(batch):
                if fields is None:  # cut short by a kill
                    numbers.add(number)
                else:
                    replies[fields["model"]].append((batch, Row(f"{batch}, line {number}", number, fields)))
        for model, own in replies.items():
            with _logging_failure(model):
                _learn(lessons, model, [row for _, row in own])
                for batch, row in own:
                    done[batch].add(row.number)
        for batch, numbers in done.items():
            drop(batch, numbers)


def _learn(lessons: LearnFolder, model: str, rows: list[Row]) -> None:
    from surefoot.learn.online import learn
    from surefoot.learn.policy.doubting import learn_doubts

    if endings := [row.fields["ending"] for row in rows if "ending" in row.fields]:
        log("learned_from_audits", model=model, **learn_doubts(lessons.doubts(model), endings))
    if replies := [row for row in rows if "ending" not in row.fields]:
        log("learned", model=model, **learn(lessons, model, replies), pool=str(lessons.pool(model)))


@contextmanager
def _logging_failure(model: str | None) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        ours = isinstance(error, SurefootError | OSError)  # another's message may quote a reply
        log("learning_failed", model=model, error=str(error) if ours else type(error).__name__)
