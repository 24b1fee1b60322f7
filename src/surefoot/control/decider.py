"""Turn sentences into decisions. Nothing here knows about chunks, so chunking can't change a decision."""

from collections.abc import Generator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from surefoot.control.events import Candidate, Decision, TrialAnswer
from surefoot.control.policy import End, Keep, Move, Policy, Signal, Thought, Work, overrides
from surefoot.control.probes import Probe
from surefoot.control.protocols import CONTEXT, Detector, Estimate, Estimator, Reading, Recheck
from surefoot.text.sentences import Sentence

NO_RECHECK = -1
"""The number of a decision that was not made at an onset."""
_UNREAD = Reading(0.0, False)  # a line of code, or one that the driver had no time for
_PASSED_OVER = Estimate(None, doubt="it came too late to be looked up")
_LEFT_ALONE = Keep()
_NO_ESTIMATE = Estimate(None, doubt="it is no recheck")


class Judgement(NamedTuple):
    events: list[Candidate | Decision]
    move: Signal | End | None = None
    """What the last of the events decided to write."""


Judging = Generator[Work, Any, Judgement | None]
"""Yields slow work, and is sent its result."""
_Asking = Generator[Work, Any, tuple[Move, TrialAnswer | None]]


class Decider:
    def __init__(self, detector: Detector, estimator: Estimator, policy: Policy, thought: Thought) -> None:
        self._reader, self._slow_reader = detector.reader(), detector.slow
        self._estimator, self._policy, self._thought = estimator, policy, thought
        self._reads_sentences = overrides(policy, "on_sentence")
        self.ended = False
        self._resting = False  # from a move that was not applied to the end of its sentence
        self._in_call = False
        self._before = ""
        self._position = self._since_answer = 0
        self._open: tuple[Estimate, Move] | None = None  # of the recheck that the last sentence announced

    def reopen(self) -> None:
        """The last move was not applied, so the thought goes on."""
        self.ended, self._resting = False, True

    def judge(self, sentence: Sentence) -> Judging:
        thought, events, reading = self._thought, list[Candidate | Decision](), _UNREAD
        opened, self._open, self._resting = self._open, None, False
        thought.sentence, self._in_call = sentence, thought.format.in_call(self._in_call, sentence.text)
        if self._policy.remembers:
            thought.sentences.append(sentence)
        if not sentence.code:
            read = self._reader.read
            reading = ((yield partial(read, sentence)) or _UNREAD) if self._slow_reader else read(sentence)
        thought.reading = reading
        if (stated := reading.candidate) and not thought.candidate:
            thought.candidate = stated
            events.append(Candidate(stated.start, stated.end, stated.text))
        move: Move | None = None
        if reading.onset:
            estimate, move = opened or ((yield from self._estimate(sentence)), None)
            trial = None
            if move is None or move.action == "cooldown":  # which may have run out since its first sentence
                move, trial = yield from self._at_onset(sentence, estimate)
            events.append(_decision(sentence, thought.rechecks - 1, reading.score, estimate, move, trial))
            self._open = (estimate, move) if isinstance(move, Keep) else None
        self._before = f"{self._before}{sentence.text} "[-CONTEXT:]
        self._position += len(sentence.text) + 1
        if isinstance(move, Signal | End):
            return Judgement(events, move)
        if self._reads_sentences and not self.ended and (decided := self._policy.on_sentence(thought)):
            judgement = yield from self._elsewhere(decided, events)
            if judgement and judgement.move:
                self._open = None
            return judgement
        return Judgement(events) if events else None

    def glance(self, start: int, text: str) -> Judging:
        """Show the policy a sentence that is still being written."""
        if self.ended or self._resting:
            return None
        thought = self._thought
        thought.sentence = Sentence(text, start, start + len(text), thought.sentence.step, False, False, False)
        return (yield from self._elsewhere(self._policy.on_text(thought), []))

    def _estimate(self, onset: Sentence) -> Generator[Work, Any, Estimate]:
        thought = self._thought
        recheck = Recheck(
            onset=onset.text,
            before=self._before,
            position=self._position,
            answered=bool(thought.candidate),
            earlier=thought.rechecks,
            since_answer=self._since_answer,
        )
        thought.rechecks += 1
        self._since_answer += recheck.answered
        look_up = partial(self._estimator.estimate, recheck)
        return ((yield look_up) or _PASSED_OVER) if self._estimator.slow else look_up()

    def _at_onset(self, sentence: Sentence, estimate: Estimate) -> _Asking:
        if self.ended:
            return Keep("the thought would have been ended before this", "after_end"), None
        if not sentence.whole or self._in_call:
            return Keep("the sentence stops inside a formula, code or a call, or has no end", "abstain"), None
        return (yield from self._resolve(self._policy.on_recheck(self._thought, estimate)))

    def _elsewhere(self, decided: object, events: list[Candidate | Decision]) -> Judging:
        move, trial = yield from self._resolve(decided)
        place = self._thought.sentence
        if isinstance(move, Keep):
            if trial and move is not _LEFT_ALONE:
                events = _with(events, place, move, trial)
            return Judgement(events) if events else None
        if move.at is not None:
            place = place._replace(text=place.text[: move.at - place.start], end=move.at)
        return Judgement(_with(events, place, move, trial), move)

    def _resolve(self, decided: Any) -> _Asking:
        """What a hook returned, as a move and the last trial answer on the way to it."""
        result = trial = None
        while isinstance(decided, Generator):
            try:
                work = decided.send(result)
            except StopIteration as done:
                decided = done.value
                break
            if isinstance(work, Probe):
                result = yield from self._probe(work)
                trial = result or trial
            elif callable(work):
                result = yield work
            else:
                raise TypeError(f"a policy can yield only a Probe or a function, not {type(work).__name__}")
        if not isinstance(decided, Move | None):
            raise TypeError(f"a policy must return a Keep, a Signal, an End or None, not {type(decided).__name__}")
        texts = (getattr(decided, "reason", ""), getattr(decided, "text", ""), getattr(decided, "answer", None) or "")
        if not all(isinstance(each, str) for each in texts):
            raise TypeError("a move's reason, text and answer must be text")
        move = _LEFT_ALONE if decided is None or (self._in_call and not isinstance(decided, Keep)) else decided
        self.ended = isinstance(move, End)
        return move, trial

    def _probe(self, probe: Probe) -> Generator[Work, Any, TrialAnswer | None]:
        thought, errors = self._thought, list[Exception]()
        at = thought.sentence.end if probe.at is None else probe.at
        if not 0 <= at <= thought.sentence.end:
            raise ValueError("a probe's `at` must lie in the thought so far")

        def enough(text: str) -> bool:
            try:
                return bool(probe.enough and probe.enough(text))
            except Exception as error:  # which is the policy's, and must not be taken for the driver's
                errors.append(error)
                return True

        trial: TrialAnswer | None = yield replace(probe, at=at, enough=enough)
        if errors:
            raise errors[0]
        if trial:
            thought.probes.append((at, trial))
        return trial


def _with(
    events: list[Candidate | Decision], place: Sentence, move: Move, trial: TrialAnswer | None
) -> list[Candidate | Decision]:
    """If the sentence is an onset that was kept without a probe, this takes the place of that decision."""
    if events and isinstance(kept := events[-1], Decision) and kept.end == place.end and not kept.trial:
        return [*events[:-1], replace(kept, action=move.action, reason=move.reason, trial=trial)]
    return [*events, _decision(place, NO_RECHECK, 0.0, _NO_ESTIMATE, move, trial)]


def _decision(
    sentence: Sentence, recheck: int, score: float, estimate: Estimate, move: Move, trial: TrialAnswer | None
) -> Decision:
    return Decision(
        *(sentence.start, sentence.end, sentence.text, recheck, score),
        *(estimate.p_unnecessary, estimate.vote, estimate.neighbours, move.action, move.reason),
        familiar=not estimate.doubt,
        trial=trial,
    )
