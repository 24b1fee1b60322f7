"""Grade in worker processes, so that an answer that hangs the grader costs one timeout and nothing more."""

import json
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from surefoot.errors import SurefootError, require_extra
from surefoot.records.runs import Verdict
from surefoot.text.boxes import last_box

SECONDS = 10.0
_START_SECONDS = 300.0
_TAIL = 2000  # characters of an answer with no box in which one is looked for


class Grade(NamedTuple):
    verdict: Verdict
    given: str = ""


class _Worker:
    def __init__(self) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("worker.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C is for the parent
        )

    def ask(self, task: list[Any] | None, seconds: float) -> Any:
        """None if it died, or was killed for taking too long."""
        assert self.process.stdin and self.process.stdout
        timer = threading.Timer(seconds, self.process.kill)
        timer.daemon = True
        timer.start()
        try:
            if task:
                self.process.stdin.write(json.dumps([seconds, *task]).encode() + b"\n")
                self.process.stdin.flush()
            return json.loads(self.process.stdout.readline())
        except (OSError, ValueError):
            return None
        finally:
            timer.cancel()

    def stop(self) -> None:
        self.process.kill()
        with suppress(OSError):
            self.process.__exit__(None, None, None)


class Grader:
    """A context manager. Its methods may be called from any thread."""

    def __init__(self, workers: int = 1, seconds: float = SECONDS) -> None:
        require_extra("Grading", "eval", "math_verify")
        self._seconds = seconds
        self._threads = ThreadPoolExecutor(workers)
        self._workers: dict[int, _Worker] = {}  # by thread

    def __enter__(self) -> "Grader":
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in list(self._workers.values()):
            worker.process.kill()
        self._threads.shutdown()
        for worker in self._workers.values():
            worker.stop()

    def grade(self, answer: str, reference: str, complete: bool = True) -> "Future[Grade]":
        """Grade the last box of `answer`. With none, a value is looked for, unless the answer was cut short."""
        box = last_box(answer)
        if box == "" or (box is None and not (complete and answer.strip())):
            return _ready(Grade("no_answer"))
        if box == reference:
            return _ready(Grade("correct", box))
        return self._threads.submit(self._judge, reference, box or answer[-_TAIL:], box is not None)

    def same(self, first: str, second: str) -> bool:
        return self._threads.submit(self._judge, first, second, True).result().verdict == "correct"

    def _judge(self, reference: str, given: str, boxed: bool) -> Grade:
        thread = threading.get_ident()
        if thread not in self._workers:
            self._workers[thread] = _Worker()
            if self._workers[thread].ask(None, _START_SECONDS) is None:
                self._workers.pop(thread).stop()
                raise SurefootError("Math-Verify can't be loaded: see what `python -c 'import math_verify'` says.")
        result = self._workers[thread].ask([reference, given, boxed], self._seconds)
        if result is None:
            self._workers.pop(thread).stop()
            return Grade("grader_error", given if boxed else "")
        return Grade(*result)


def _ready(grade: Grade) -> "Future[Grade]":
    future: Future[Grade] = Future()
    future.set_result(grade)
    return future
