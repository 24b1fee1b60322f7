"""One recorded thought, read once and then played to any number of policies."""

from collections.abc import Iterator
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

from surefoot.control.controller import BaseController, Parts
from surefoot.control.decider import Decider, Judging
from surefoot.control.events import Decision, Text, TrialAnswer
from surefoot.control.policy import Observe, Policy, Thought, overrides
from surefoot.control.probes import Probe
from surefoot.control.protocols import Detector, Estimate, Estimator, Reading, Recheck
from surefoot.control.request import Request
from surefoot.run.replay import Answerer, simulate
from surefoot.text.formats import Format
from surefoot.text.sentences import Sentence


class Played(NamedTuple):
    decisions: list[Decision]
    probes: list[tuple[int, TrialAnswer]]
    unanswered: list[Probe]

    @property
    def end(self) -> int | None:
        return next((each.end for each in self.decisions if each.action == "end"), None)


class Playback:
    """Sentences, the detector's readings and estimates don't depend on the policy, so all policies share them."""

    slow = False

    def __init__(self, output: str, opened: Format | None, request: Request, detector: Detector) -> None:
        self._output, self._opened, self._request = output, opened, request
        self._reader, self._readings = detector.reader(), dict[int, Reading]()
        self._estimators: dict[Estimator, Any] = {}
        controller = BaseController(Parts(self, self, _Remember(), request), opened=opened, shadow=True, strict=True)
        self._spans, at = list[range](), 0
        for event in controller.feed(output) + controller.close():
            if isinstance(event, Text):
                self._spans += [range(at, at + len(event.text))] * (event.part == "thinking")
                at += len(event.text)
        self.sentences, self._format = controller.thought.sentences, controller.thought.format

    def reader(self) -> "Playback":
        return self

    def read(self, sentence: Sentence) -> Reading:
        if (reading := self._readings.get(sentence.start)) is None:
            reading = self._readings[sentence.start] = self._reader.read(sentence)
        return reading

    def estimate(self, recheck: Recheck) -> Estimate:
        """The first reading needs none."""
        return Estimate(None)

    def thinking_before(self, end: int | None) -> int:
        """Characters. With no end, of the whole thought."""
        return sum(len(span if end is None else span[: max(end - span.start, 0)]) for span in self._spans)

    def play(
        self, policy: Policy, estimator: Estimator, answerer: Answerer | None, stride: int | None, whole: bool = False
    ) -> Played:
        """With a `stride`, `on_text` is called every so many characters, and otherwise at each word.

        Only if `whole` is set need the decisions go on after an ending.
        """
        played = Played([], [], [])
        if estimator not in self._estimators:
            self._estimators[estimator] = SimpleNamespace(slow=False, estimate=cache(estimator.estimate))

        def answer(probe: Probe) -> TrialAnswer | None:
            if trial := answerer(probe) if answerer else None:
                played.probes.append((probe.at or 0, trial))
            elif not played.unanswered or played.unanswered[-1].text != probe.text:
                played.unanswered.append(probe)
            return trial

        parts, glances = Parts(self, self._estimators[estimator], policy, self._request), overrides(policy, "on_text")
        if glances and stride is None:
            events = simulate(self._output, self._opened, parts, answer)
            played.decisions.extend(event for event in events if isinstance(event, Decision))
            return played
        thought = Thought(self._request, format=self._format, can_probe=bool(answerer))
        decider = Decider(self, parts.estimator, policy, thought)
        for judging in self._steps(decider, stride if glances else None):
            try:
                work = next(judging)
                while True:
                    work = judging.send(answer(work) if isinstance(work, Probe) else work())
            except StopIteration as done:
                judgement = done.value
            if judgement:
                played.decisions.extend(event for event in judgement.events if isinstance(event, Decision))
                if judgement.move and (at := judgement.move.at) is not None:
                    _require_within(at, thought.sentence, policy.takes_back)
                if decider.ended and not whole:
                    break
        return played

    def _steps(self, decider: Decider, stride: int | None) -> Iterator[Judging]:
        due = stride or len(self._output)
        for sentence in self.sentences:
            while stride and due < sentence.end:
                yield decider.glance(sentence.start, sentence.text[: max(due - sentence.start, 0)])
                due += stride
            yield decider.judge(sentence)


def _require_within(at: int, sentence: Sentence, takes_back: bool) -> None:
    if not (sentence.start if takes_back else sentence.end) <= at <= sentence.end:
        raise ValueError("`at` must lie in the sentence, and before its end only if the policy sets `takes_back`")


class _Remember(Observe):
    remembers = True
