"""Follow one thought for all that no fit decides: the rules that hold it open, and loops."""

from typing import NamedTuple

from surefoot.control.policy import Thought
from surefoot.control.protocols import Estimate
from surefoot.control.scope import CHECKED, VALUES, need_of
from surefoot.settle.features import Course, Observation
from surefoot.text.asks import has_more_to_do
from surefoot.text.drafts import Drafts
from surefoot.text.parts import Agenda, turns_to_more
from surefoot.text.phrasebook import ALSO_ASKED
from surefoot.text.sentences import Sentence

LOOP, LOOP_IN_A_DRAFT = 1_500, 6_000
"""Characters of sentences on end that have each been written twice before."""
LAST_PART = 600
"""The least characters of thinking about the last of several parts."""
_CHECKS = 3  # which recheck may be the first that is dropped, where checking is the task
_MOST_SENTENCES = 2_000
_NEW_NUMBERS = 2  # which of an observation's signs counts them
_AFTER_A_NEW_NUMBER = 150  # characters, in a check or in a request with parts


class Step(NamedTuple):
    seen: Observation
    start: int
    """Of the work on the present part. Where it changes, the estimate forgets what came before."""
    held: str
    """Why the thought can't be ended here."""
    answerable: bool
    reflection: int
    """2 at a "Wait", 1 at any other start of a recheck, and otherwise 0."""
    looping: bool


class Watch:
    def __init__(self, thought: Thought) -> None:
        self.need = need = need_of(thought.request)
        self._begun = thought.sentence.start
        self._course, self._agenda, self._drafts = Course(need, self._begun), Agenda(need.parts), Drafts()
        self._answerable = need.answerable and not need.parts
        self._written: dict[int, int] = {}
        self._fresh_until = self._busy_until = 0

    def step(self, thought: Thought, estimate: Estimate | None) -> Step:
        sentence = thought.sentence
        text = sentence.text
        worked = bool(estimate or thought.reading.candidate or "=" in text)
        taken_up = self._agenda.takes_up(text, sentence.start - self._begun, sentence.step, worked)
        if self._answerable and self.need.kind != "call" and not sentence.code and has_more_to_do(text):
            self._answerable, taken_up = False, True
        if taken_up:
            self._course = Course(self.need, sentence.start)
        if taken_up or self._goes_on(sentence):
            self._busy_until = sentence.start + LAST_PART
        # What a thought about one value writes out is its working, and no draft.
        working = self._answerable and self.need.kind in VALUES
        drafting = not working and self._drafts.inside(sentence, lists=not self._answerable)
        unfinished = drafting or not sentence.whole or text.endswith((":", ","))
        seen = self._course.observe(thought, estimate)
        if seen.signs[_NEW_NUMBERS] and not self._answerable and (self.need.parts or self.need.least == CHECKED):
            self._busy_until = max(self._busy_until, sentence.end + _AFTER_A_NEW_NUMBER)
        looping = self._repeated(text, sentence.end) > (LOOP_IN_A_DRAFT if unfinished else LOOP)
        return Step(
            seen,
            self._course.start,
            self._held(thought) or "the thought is inside a draft, a list or a formula" * unfinished,
            self._answerable,
            2 if "Wait" in text or " wait" in text else int(thought.reading.onset),
            looping and not text.startswith(("```", "~~~")),  # a fence may open its block or close it
        )

    def _goes_on(self, sentence: Sentence) -> bool:
        """Whether the model turns to another part, whatever the agenda has made of its words so far."""
        if self.need.parts and sentence.first and turns_to_more(sentence.text):
            return True
        return " also " in sentence.text and bool(ALSO_ASKED.search(sentence.text.lower()))

    def _held(self, thought: Thought) -> str:
        """A hold that has lasted from the start names the request, which is how the proxy's learner knows it."""
        need, end = self.need, thought.sentence.end
        if need.barred:
            return need.barred
        if self._agenda.left:
            return "the thought has not come to every part of the request"
        if need.least == CHECKED and (end - self._begun < CHECKED or thought.rechecks < _CHECKS):
            return "the request needs the work to be checked"
        if end - self._begun < need.least:
            return "the request may need more than a first answer"
        return "the thought has only just come to something new" * (end < self._busy_until)

    def _repeated(self, text: str, end: int) -> int:
        """Characters since the last sentence that had not been written twice before."""
        written, key = self._written, hash(text)
        if len(written) > _MOST_SENTENCES:
            written.clear()
        times = written[key] = written.get(key, 0) + 1
        if times < 3:
            self._fresh_until = end
        return end - self._fresh_until
