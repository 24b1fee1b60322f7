"""Record a model's trial answers along a thought, from which `replay` answers a policy's probes."""

import asyncio
import re
from dataclasses import dataclass
from itertools import islice

from surefoot.control.probes import ANSWER_PROBE, Probe
from surefoot.control.rivals import DEER_TRIGGER
from surefoot.detect.detector import StackedDetector
from surefoot.engines.base import Engine
from surefoot.grading.grader import Grader
from surefoot.jobs.progress import Progress
from surefoot.learn.labels.probes import ask, opening
from surefoot.learn.sources.corpus import RawTrace
from surefoot.records.traces import DEER
from surefoot.text.sentences import split

GAP = 256
"""Characters after which the next end of a sentence is probed, whatever it is."""
_MOST_TRIGGERS = 30


@dataclass(frozen=True)
class TrialRecorder:
    detector: StackedDetector
    grader: Grader
    progress: Progress

    def places(self, thinking: str) -> list[int]:
        """Where the presets ask, where DEER does, and often enough between them to score any ending."""
        sentences, last = split(thinking), 0
        places = {each.start() for each in islice(re.finditer(DEER_TRIGGER, thinking), _MOST_TRIGGERS)}
        for sentence, reading in zip(sentences, self.detector.read_all(sentences), strict=True):
            if sentence.whole and (reading.onset or sentence.end - last >= GAP or sentence is sentences[-1]):
                places.add(last := sentence.end)
        return sorted(places)

    async def __call__(self, rollout: RawTrace, engine: Engine, slot: int | None) -> None:
        prompt, probes = await opening(rollout, engine), []
        # From the last place back, so that each prompt is a prefix of what the engine has just read or written.
        for at in reversed(await asyncio.to_thread(self.places, rollout.thinking)):
            if asked := await ask(Probe(), prompt + rollout.thinking[:at] + ANSWER_PROBE, engine, slot):
                self.progress.count(asked[0].tokens)
                probes.append({"at": at, "kind": DEER, **asked[0].trial().as_fields()})
        rollout.probes = probes[::-1]
        if reference := rollout.answer:
            rollout.correct = await self._right(rollout.response or "", reference, rollout.finish == "stop")
            answers = {probe["answer"] for probe in probes}
            right = {each: await self._right(f"\\boxed{{{each}}}", reference, False) for each in answers}
            for probe in probes:
                probe["correct"] = right[probe["answer"]]

    async def _right(self, answer: str, reference: str, complete: bool) -> bool | None:
        verdict = (await asyncio.wrap_future(self.grader.grade(answer, reference, complete))).verdict
        return None if verdict == "grader_error" else verdict == "correct"
