"""A recorded thought as the policy would see it, sentence by sentence, with what an ending at each would do."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from surefoot.control.controller import Parts
from surefoot.control.events import TrialAnswer
from surefoot.control.policy import Observe, Thought
from surefoot.control.probes import Probe
from surefoot.control.protocols import Detector, Estimate, Estimator, Recheck
from surefoot.control.scope import Kind
from surefoot.experience.estimators import Regression
from surefoot.presets import Steering
from surefoot.records.grades import Grades, grades_of
from surefoot.records.traces import DEER, RecordedProbe, Trace
from surefoot.run.replay import recorded_answers, scene_of, simulate
from surefoot.settle.fit import score
from surefoot.settle.watch import Step, Watch

FOLDS = 5


@dataclass
class Example:
    """Each array has a row for each sentence."""

    id: str
    problem: str
    model: str
    kind: Kind
    caution: float
    length: int
    probes: list[RecordedProbe]
    offset: int
    """Of the thought in the output, which the probes' places index."""
    ends: NDArray[Any]
    positions: NDArray[Any]
    """From the start of the work on the present part."""
    wording: list[NDArray[Any]]
    signs: NDArray[Any]
    facts: NDArray[Any]
    free: NDArray[Any]
    answerable: NDArray[Any]
    reflection: NDArray[Any]
    looping: NDArray[Any]
    right: bool
    right_if_ended: NDArray[Any]
    lenient: bool
    labels: dict[str, Any]
    """The trace's `first`, `settled` and `loop`, if it was labelled, and `finished`."""

    @property
    def lost(self) -> NDArray[Any]:
        return ~self.right_if_ended & self.right  # type: ignore[no-any-return]

    @property
    def has_confidences(self) -> bool:
        return any(probe.kind == DEER and probe.confidence is not None for probe in self.probes)

    def scores(self, logits: NDArray[Any], rows: Any = slice(None)) -> NDArray[Any]:
        """What is set against a cutoff, at these sentences."""
        return score(self.kind, logits + self.caution, self.positions[rows])  # type: ignore[no-any-return]

    def fold(self, folds: int, salt: int = 0) -> int:
        """All thoughts of a problem share a fold."""
        return crc32(f"{salt} {self.problem}".encode(errors="replace")) % folds

    def trials(self, rows: list[int]) -> list[TrialAnswer]:
        answer = recorded_answers(self.probes)
        assert answer
        return [trial for row in rows if (trial := answer(Probe(at=int(self.ends[row]) + self.offset)))]


class _Recorder(Observe):
    def __init__(self) -> None:
        self.watch: Watch | None = None
        self.steps: dict[int, Step] = {}

    def on_recheck(self, thought: Thought, estimate: Estimate | None) -> None:
        self.watch = self.watch or Watch(thought)
        if thought.sentence.end not in self.steps:
            self.steps[thought.sentence.end] = self.watch.step(thought, estimate)

    def on_sentence(self, thought: Thought) -> None:
        self.on_recheck(thought, None)


class _Quick(Regression):
    """Without the vote, which takes most of the time and is only shown."""

    def _vote(self, recheck: Recheck, window: list[int]) -> Estimate:
        return Estimate(None)


def examples_in(traces: Iterable[Trace], files: Steering) -> Iterator[Example]:
    """Of those traces that tell what an ending would do."""
    estimator = _Quick(files.pool)
    for trace in traces:
        if (grades := grades_of(trace)) and (example := _example(trace, grades, files.detector, estimator)):
            yield example


def _example(trace: Trace, grades: Grades, detector: Detector, estimator: Estimator) -> Example | None:
    """None if it has no thinking."""
    scene, recorder = scene_of(trace), _Recorder()
    simulate(scene.output, scene.opened, Parts(detector, estimator, recorder, scene.request), None)
    if not recorder.watch:
        return None
    ends, steps = np.array(list(recorder.steps)), list(recorder.steps.values())
    return Example(
        id=str(trace.id),
        problem=str(trace.fields.get("problem_id") or scene.request.turns or trace.id),
        model=str(trace.fields.get("model") or ""),
        kind=recorder.watch.need.kind,
        caution=recorder.watch.need.caution,
        length=int(ends[-1]) - scene.start,
        probes=scene.probes,
        offset=scene.start,
        ends=ends - scene.start,
        positions=ends - [step.start for step in steps],
        wording=[step.seen.wording for step in steps],
        signs=np.array([step.seen.signs for step in steps], np.float32),
        facts=np.array([step.seen.facts for step in steps], np.float32),
        free=np.array([not step.held for step in steps]),
        answerable=np.array([step.answerable for step in steps]),
        reflection=np.array([step.reflection for step in steps]),
        looping=np.array([step.looping for step in steps]),
        right=grades.right,
        right_if_ended=np.array([grades.right_if_ended(end - scene.start) for end in ends.tolist()]),
        lenient=grades.either_side,
        labels={name: trace.fields[name] for name in ("first", "settled", "loop", "finished") if name in trace.fields},
    )
