"""Grade in worker processes, so that an answer that hangs the grader costs one timeout and nothing more."""

import json
import re
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from surefoot.errors import SurefootError, require_extra
from surefoot.grading import words
from surefoot.grading.own import OwnGrader
from surefoot.grading.tasks import TASKS
from surefoot.records.runs import Problem, Verdict
from surefoot.text.boxes import last_box

SECONDS = 10.0
_START_SECONDS = 300.0
_TAIL = 2000  # characters of an answer with no box in which one is looked for
_VERBATIM = ("tools", "json", "code")  # in which a tag may be data
_LETTER = re.compile(r"\(?([A-J])\)?")
_FORMULA = re.compile(r"[A-Z]\s*[-+*/^]\s*(?:[A-Z]\b|\d)")
_PRODUCT = r"[xyz]+$|[abc]{2}$|abc$|[mn]+$|[pq]+$|pi$|[b-df-hj-np-tv-xz]{2}$"
_WORDS = re.compile(rf"(?!{_PRODUCT})[^\W\d_]{{2,}}(?:[ '-][^\W\d_]+)*")


class Grade(NamedTuple):
    verdict: Verdict
    given: str = ""


class _Worker:
    def __init__(self) -> None:
        self.overdue = False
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
        timer = threading.Timer(seconds, self._expire)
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

    def _expire(self) -> None:
        self.overdue = True
        self.process.kill()

    def stop(self) -> None:
        self.process.kill()
        with suppress(OSError):
            self.process.__exit__(None, None, None)


class Grader:
    """A context manager. Its methods may be called from any thread."""

    def __init__(
        self, workers: int = 1, seconds: float = SECONDS, run_code: bool = False, own: OwnGrader | None = None
    ) -> None:
        require_extra("Grading", "eval", "math_verify")
        self.seconds, self._run_code, self._own, self._closed = seconds, run_code, own, False
        self._turn = threading.Lock()  # a user's grader need not be safe for threads
        # A task may wait for Math-Verify, whose threads run only `_judge` and so wait for no pool.
        self._tasks = ThreadPoolExecutor(workers, "surefoot-grader")
        self._maths = ThreadPoolExecutor(workers, "surefoot-math-verify")
        self._workers: dict[int, _Worker] = {}  # by thread

    def __enter__(self) -> "Grader":
        return self

    def __exit__(self, *_: object) -> None:
        self._closed = True
        for pool in (self._tasks, self._maths):
            pool.shutdown(wait=False, cancel_futures=True)
        for worker in list(self._workers.values()):
            worker.process.kill()
        for pool in (self._tasks, self._maths):
            pool.shutdown()
        for worker in self._workers.values():
            worker.stop()

    def may_grade(self, problem: Problem) -> bool:
        return bool(not problem.tests or self._run_code or self._own)

    def admit(self, problem: Problem) -> None:
        if not self.may_grade(problem):
            raise SurefootError(
                "Grading these problems runs the model's code with your rights, and in no sandbox: give --run-code."
            )

    def grade_problem(self, problem: Problem, answer: str, complete: bool = True, raw: str = "") -> "Future[Grade]":
        """`answer` is what follows the thinking in `raw`."""
        if problem.task == "math" and problem.answer and not self._own:
            return self.grade(answer, problem.answer, complete)
        return self._tasks.submit(self._by_task, problem, answer, complete, raw)

    def _by_task(self, problem: Problem, answer: str, complete: bool, raw: str) -> Grade:
        task = TASKS[problem.task]
        given = task.read(problem, answer if problem.task in _VERBATIM else words.unwrapped(answer), complete, raw)
        if not problem.has_reference:
            return Grade("no_reference", given)
        if self._own and answer.strip():
            with self._turn:
                return Grade("correct" if self._own.accepts(answer.strip(), problem) else "wrong", given)
        return Grade(task.judge(problem, given, self), given) if given and not self._own else Grade("no_answer")

    def grade(self, answer: str, reference: str, complete: bool = True) -> "Future[Grade]":
        """Grade the last box of `answer`. With none, a value is looked for, unless the answer was cut short."""
        box = last_box(answer := words.unwrapped(answer))
        if box == "" or (box is None and not (complete and answer.strip())):
            return _ready(Grade("no_answer"))
        formula = box and _FORMULA.match(box) and words.stated(answer)[:1] == [words.plain(box)]
        if (letter := _LETTER.fullmatch(words.plain(reference))) and not formula:
            if chosen := words.letter_in(answer, complete=complete):
                return _ready(Grade("correct" if chosen == letter[1] else "wrong", chosen))
            if box is None:
                return _ready(Grade("no_answer"))
        elif _WORDS.fullmatch(words.plain(reference)) and (box is None or words.plain(box).replace(" ", "").isalpha()):
            given = words.words_in(answer)[-_TAIL:]  # Math-Verify would take the letters for factors, in any order
            return _ready(Grade("correct" if words.normal(given) == words.normal(reference) else "wrong", given))
        if box == reference:
            return _ready(Grade("correct", box))
        return self._maths.submit(self._judge, reference, box or answer[-_TAIL:], box is not None)

    def same(self, first: str, second: str) -> bool:
        return self._maths.submit(self._judge, first, second, True).result().verdict == "correct"

    def _judge(self, reference: str, given: str, boxed: bool, again: bool = True) -> Grade:
        thread = threading.get_ident()
        if thread not in self._workers:
            self._workers[thread] = _Worker()
            if self._workers[thread].ask(None, _START_SECONDS) is None:
                self._workers.pop(thread).stop()
                raise SurefootError("Math-Verify can't be loaded: see what `python -c 'import math_verify'` says.")
        result = self._workers[thread].ask([reference, given, boxed], self.seconds)
        if result is None:
            (worker := self._workers.pop(thread)).stop()
            if again and not (worker.overdue or self._closed):  # it was killed, perhaps before it was asked
                return self._judge(reference, given, boxed, again=False)
            return Grade("grader_error", given if boxed else "")
        return Grade(*result)


def _ready(grade: Grade) -> "Future[Grade]":
    future: Future[Grade] = Future()
    future.set_result(grade)
    return future
