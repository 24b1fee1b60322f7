"""The stream side of steering: what is released, what is held, and what becomes of a proposal."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from surefoot.control.events import Conclusion, Decision, Event, Failure, Outcome, Probe, Question, Steer, Text
from surefoot.control.judge import Judge, Judging, Verdict
from surefoot.control.protocols import Detector, Estimator, Exit, ExitRule, Policy
from surefoot.errors import SurefootError
from surefoot.text.sentences import Sentences
from surefoot.text.thinking import Format, Part, Splitter

NO_RECHECK = -1
"""The number of a decision that an exit rule made."""


class _Raised(NamedTuple):
    error: Exception


def _capture(work: Callable[[], object]) -> object:
    try:
        return work()
    except Exception as error:
        return _Raised(error)


class BaseController:
    """One request's Controller, with its parts given. `surefoot.Controller` builds the parts from a preset."""

    def __init__(
        self,
        detector: Detector,
        estimator: Estimator,
        policy: Policy,
        *,
        opened: Format | None = None,
        shadow: bool = False,
        strict: bool = False,
        can_cut: bool = True,
        defer: bool = False,
        rule: ExitRule | None = None,
        probes: bool = False,
    ) -> None:
        """`probes` is whether the driver answers a Probe. In shadow it is asked even when the thought is over."""
        self._replaces = policy.replaces or rule is not None
        if self._replaces and not can_cut:
            raise SurefootError("This preset replaces text, which needs a driver that can cut the output.")
        self._judge: Judge | None = Judge(detector, estimator, policy, rule)
        self._probes = probes
        self._shadow, self._strict, self._can_cut, self._defer = shadow, strict, can_cut, defer
        self._has_rule = rule is not None
        self._unseen = False  # the unfinished sentence has grown since the rule saw it
        self._splitter = Splitter(opened)
        self._sentences = Sentences(eager=not can_cut)
        self._queue: deque[tuple[Part, str]] = deque()  # split, but not yet read
        self._held = ""  # thinking that was read, but not released
        self._skip = 0  # how much of self._held has been released after all; saves copying a long piece
        self._released = 0
        self._in_thought = False
        self._flowing = False  # in mid-thought with nothing pending, so that most pieces can go straight through
        self._may_cut = True
        self._closed = False
        self._proposal: Steer | None = None
        self._asking: Judging | None = None

    def feed(self, text: str) -> list[Event]:
        """Take the next piece of the model's raw output. Feeding declines a proposal that is still open."""
        if self._closed:
            raise SurefootError("This Controller is closed: make a new one for each request.")
        if self._flowing and "<" not in text and self._sentences.push_plain(text):
            if self._held:
                text, self._skip = self._held[self._skip :] + text, 0
            words = text.rstrip() if self._may_cut else text
            self._held = text[len(words) :]
            self._released += len(words)
            return [Text(words, "thinking")] if words else []
        self._queue.extend(self._splitter.feed(text))
        return self.decline() if self._proposal else self._advance([])

    def close(self) -> list[Event]:
        """The output is over: release everything that is held."""
        self._closed = True
        self._queue.extend(self._splitter.close())
        return self.decline() if self._proposal else self._advance([])

    def accept(self) -> list[Event]:
        """Apply the open proposal. Unreleased text is dropped, and the model must go on from the released text."""
        steer = self._take_proposal()
        self._held, self._skip = "", 0
        self._queue.clear()
        self._splitter.rewind()
        events: list[Event] = [Outcome(steer.decision, "applied")]
        events += [Text(text, part, injected=True) for part, text in self._splitter.feed(steer.text)]
        self._released += len(steer.text)
        self._in_thought = False
        return events

    def decline(self) -> list[Event]:
        """Leave the output as the model wrote it."""
        return self._advance([Outcome(self._take_proposal().decision, "declined")])

    def reply(self, result: object) -> list[Event]:
        """Answer the open Question with what its `ask` returned, or the open Probe with what was generated.

        None passes it over.
        """
        if self._asking is None:
            raise SurefootError("There is no open question to reply to.")
        judging, self._asking = self._asking, None
        events: list[Event] = []
        self._pursue(judging, result, events)
        return self._advance(events)

    def _take_proposal(self) -> Steer:
        if self._proposal is None:
            raise SurefootError("There is no open proposal to accept or decline.")
        steer, self._proposal = self._proposal, None
        return steer

    def _advance(self, events: list[Event]) -> list[Event]:
        """Work through what has been fed, until it runs out or the driver must respond."""
        sentences, queue = self._sentences, self._queue
        self._flowing = False
        while not (self._proposal or self._asking):
            if sentence := sentences.pull():
                if self._judge:
                    self._pursue(self._judge.judge(sentence), None, events)
            elif self._in_thought and queue and queue[0][0] == "thinking":
                text = queue.popleft()[1]
                sentences.push(text)
                self._unseen = self._has_rule
                self._held, self._skip = self._held[self._skip :] + text, 0
            elif self._in_thought and (queue or self._closed):
                sentences.close()
                self._in_thought = False
            elif self._in_thought and self._unseen and self._judge:
                self._unseen = False
                self._pursue(self._judge.glance(sentences.start, sentences.unread), None, events)
            elif self._in_thought:
                self._release(safe := self._safe(), events)
                self._may_cut = safe is not None
                self._flowing = not (self._replaces or self._splitter.holding)
                break
            else:
                self._release(None, events)
                if not queue:
                    break
                if queue[0][0] == "thinking":
                    sentences.restart(self._released)
                    self._in_thought = True
                else:
                    part, text = queue.popleft()
                    self._released += len(text)
                    events.append(Text(text, part))
        return events

    def _safe(self) -> int | None:
        """The offset before which no cut can fall. None if none can fall anywhere."""
        if self._shadow or not self._can_cut or self._judge is None or self._judge.ended:
            return None
        return self._sentences.start if self._replaces else self._sentences.settled

    def _release(self, upto: int | None, events: list[Event]) -> None:
        end = len(self._held) if upto is None else self._skip + upto - self._released
        if end > self._skip:
            text = self._held[self._skip : end]
            self._skip = end
            self._released += len(text)
            events.append(Text(text, "thinking"))

    def _pursue(self, judging: Judging, result: object, events: list[Event]) -> None:
        try:
            while True:
                work = judging.throw(result.error) if isinstance(result, _Raised) else judging.send(result)
                if isinstance(work, Probe) and not (self._probes and (self._shadow or not self._too_late())):
                    result = None
                    continue
                if isinstance(work, Probe) or self._defer:
                    self._asking = judging
                    events.append(work if isinstance(work, Probe) else Question(partial(_capture, work)))  # type: ignore[arg-type]
                    return
                result = work()
        except StopIteration as done:
            verdict = done.value
        except Exception as error:
            self._judge = None
            if self._strict:
                raise
            events.append(Failure(f"{type(error).__name__}: {error}"))
            return
        if verdict:
            self._announce(verdict, events)

    def _announce(self, verdict: Verdict, events: list[Event]) -> None:
        candidate, decision, move, leave = verdict
        if leave:
            self._leave(leave, [event for event in (candidate, decision) if event], events)
            return
        if candidate:
            self._release(candidate.end, events)
            events.append(candidate)
        if decision is None:
            return
        keep = decision.start if move and move.replace else decision.end
        self._release(keep, events)
        events.append(decision)
        if move is None:
            return
        assert self._splitter.format
        if self._passes(decision, events):
            return
        if not self._can_cut:  # whitespace that came with the full stop has to stay
            self._release(None, events)
        spaced = move.replace or self._released > keep
        text = move.text if spaced else f" {move.text}"
        if move.action == "end":
            text += self._splitter.format.ending
        self._proposal = Steer(self._released, text, decision)
        events.append(self._proposal)

    def _leave(self, leave: Exit, seen: list[Event], events: list[Event]) -> None:
        self._release(leave.keep, events)
        decision = Decision(leave.keep, leave.keep, "", NO_RECHECK, 0.0, None, None, (), "end", leave.reason)
        events += [*seen, decision]
        if not self._passes(decision, events):
            assert self._splitter.format
            text = leave.closing + self._splitter.format.ending + (leave.answer or "")
            self._proposal = (Steer if leave.answer is None else Conclusion)(self._released, text, decision)
            events.append(self._proposal)

    def _passes(self, decision: Decision, events: list[Event]) -> bool:
        """Whether a decision goes by without a proposal."""
        passes = self._shadow or self._too_late()
        if passes:
            events.append(Outcome(decision, "shadow" if self._shadow else "late"))
        return passes

    def _too_late(self) -> bool:
        if not (self._in_thought and self._splitter.thinking) or self._closed:
            return True
        if self._can_cut:
            return any(part != "thinking" for part, _ in self._queue)
        return bool(self._queue or self._splitter.holding or self._sentences.unread.strip())
