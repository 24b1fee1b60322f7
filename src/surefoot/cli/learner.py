"""The process that learns beside `serve --learn`, so that labelling and fitting never hold up a stream."""

import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import wait

from surefoot.errors import SurefootError
from surefoot.evaluate.store import locked
from surefoot.records.lessons import Lessons
from surefoot.serve.journal import log

PAUSE = 60.0
"""The least seconds between rounds."""
_REST = 4  # times as long as the last round took
_SETTLE_SECONDS = 1.0  # for a worker that had the file open as it was renamed


@contextmanager
def learning(lessons: Lessons) -> Iterator[None]:
    with locked(lessons.path, "proxy", 0o700):
        process = multiprocessing.get_context("spawn").Process(target=_keep_learning, args=(lessons,), daemon=True)
        process.start()
        try:
            yield
        finally:
            process.terminate()  # a round that is cut short is done again at the next start
            process.join()


def _keep_learning(lessons: Lessons) -> None:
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


def learn_round(lessons: Lessons) -> None:
    """A batch that fails is dropped all the same, or the replies' text would pile up."""
    from surefoot.study.online import learn, replies_in

    with _logging_failure(None):
        if not lessons.batch.exists():
            if not (lessons.waiting.exists() and lessons.waiting.stat().st_size):
                return
            lessons.waiting.rename(lessons.batch)
            time.sleep(_SETTLE_SECONDS)
        for model, replies in replies_in(lessons.batch).items():
            with _logging_failure(model):
                log("learned", model=model, **learn(lessons.pool(model), replies), pool=str(lessons.pool(model)))
    with suppress(OSError):
        lessons.batch.unlink()


@contextmanager
def _logging_failure(model: str | None) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        ours = isinstance(error, SurefootError | OSError)  # another's message may quote a reply
        log("learning_failed", model=model, error=str(error) if ours else type(error).__name__)
