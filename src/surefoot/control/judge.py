"""Turn sentences into decisions. Nothing here knows about chunks, so chunking can't change a decision."""

from collections.abc import Generator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from surefoot.control.events import Candidate, Decision
from surefoot.control.protocols import (
    CONTEXT,
    Deciding,
    Detector,
    Estimate,
    Estimator,
    Exit,
    ExitRule,
    Move,
    Policy,
    Reading,
    Recheck,
    Work,
)
from surefoot.text.asks import has_more_to_do
from surefoot.text.sentences import Sentence

_UNREAD = Reading(0.0, False)  # a line of code, or one that the driver had no time for
_PASSED_OVER = Estimate(None, doubt="it came too late to be looked up")


class Verdict(NamedTuple):
    candidate: Candidate | None
    decision: Decision | None
    move: Move | None
    """Set if there is something to write."""
    exit: Exit | None = None


Judging = Generator[Work, Any, Verdict | None]
"""Yields slow work, and is sent its result."""


class Judge:
    def __init__(self, detector: Detector, estimator: Estimator, policy: Policy, rule: ExitRule | None) -> None:
        self._reader = detector.reader()
        self._slow_reader = detector.slow
        self._estimator = estimator
        self._policy = policy
        self._rule = rule
        self.ended = False
        self._before = ""
        self._position = 0
        self._answered = False
        self._more_to_do = False
        self._rechecks = 0
        self._since_answer = 0
        self._open: tuple[Recheck, Estimate, Move] | None = None  # the recheck that the last sentence announced

    def judge(self, sentence: Sentence) -> Judging:
        candidate = decision = write = leave = None
        reading = _UNREAD
        opened, self._open = self._open, None
        if not sentence.code:
            read = self._reader.read
            reading = ((yield partial(read, sentence)) or _UNREAD) if self._slow_reader else read(sentence)
            self._more_to_do = self._more_to_do or has_more_to_do(sentence.text)
            if (stated := reading.candidate) and not self._answered:
                self._answered = True
                candidate = Candidate(stated.start, stated.end, stated.text)
            if reading.onset:
                recheck, estimate, move = opened or (yield from self._weigh(sentence, reading))
                if opened and move.action == "cooldown":  # which may have run out since its first sentence
                    move = yield from self._decide(sentence, recheck, estimate)
                decision = Decision(
                    *(sentence.start, sentence.end, sentence.text, self._rechecks - 1, reading.score),
                    *(estimate.p_unnecessary, estimate.vote, estimate.neighbours, move.action, move.reason),
                    familiar=not estimate.doubt,
                    trial=move.trial,
                )
                if move.action in ("suppress", "end"):
                    write = move
                else:
                    self._open = recheck, estimate, replace(move, trial=None)
        self._before = f"{self._before}{sentence.text} "[-CONTEXT:]
        self._position += len(sentence.text) + 1
        if self._rule and not (write or self.ended):
            leave = yield from self._rule.look(sentence.start, sentence.text, reading)
            self.ended = leave is not None
        return Verdict(candidate, decision, write, leave) if candidate or decision or leave else None

    def glance(self, start: int, unfinished: str) -> Judging:
        """Show the exit rule a sentence that is still being written."""
        if self._rule and not self.ended and (leave := (yield from self._rule.look(start, unfinished, None))):
            self.ended = True
            return Verdict(None, None, None, leave)
        return None

    def _weigh(self, sentence: Sentence, reading: Reading) -> Generator[Work, Any, tuple[Recheck, Estimate, Move]]:
        recheck = Recheck(
            onset=sentence.text,
            before=self._before,
            position=self._position,
            answered=self._answered,
            earlier=self._rechecks,
            since_answer=self._since_answer,
            more_to_do=self._more_to_do,
        )
        self._rechecks += 1
        self._since_answer += self._answered
        estimate = yield from self._estimate(recheck)
        return recheck, estimate, (yield from self._decide(sentence, recheck, estimate))

    def _estimate(self, recheck: Recheck) -> Generator[Work, Any, Estimate]:
        look_up = partial(self._estimator.estimate, recheck)
        return ((yield look_up) or _PASSED_OVER) if self._estimator.slow else look_up()

    def _decide(self, sentence: Sentence, recheck: Recheck, estimate: Estimate) -> Deciding:
        if self.ended:
            return Move("after_end", "the thought would have been ended before this")
        if not sentence.whole:
            return Move("abstain", "the sentence stops inside a formula or code, or has no end")
        decided = self._policy.decide(recheck, estimate, sentence)
        move = decided if isinstance(decided, Move) else (yield from decided)
        self.ended = move.action == "end"
        return move
