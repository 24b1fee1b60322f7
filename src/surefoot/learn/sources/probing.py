"""Record a model's trial answers along a thought, from which `replay` answers a policy's probes."""

import asyncio
import math
import re
from dataclasses import dataclass
from itertools import islice
from statistics import fmean

from surefoot.control.events import TrialAnswer
from surefoot.control.probes import Probe, ProbeReader
from surefoot.control.rivals import DEER_TRIGGER
from surefoot.detect.detector import StackedDetector
from surefoot.engines.base import Engine
from surefoot.grading.grader import Grade, Grader
from surefoot.grading.tasks import TASKS
from surefoot.jobs.progress import Progress
from surefoot.learn.labels.probes import ask, opening
from surefoot.learn.sources.corpus import RawTrace
from surefoot.records.runs import Problem
from surefoot.records.traces import DEER
from surefoot.text.formats import Format, format_of_prompt
from surefoot.text.sentences import split
from surefoot.text.splitter import split_output

GAP = 256
"""Characters after which the next end of a sentence is probed, whatever it is."""
CORRECT = {"correct": True, "wrong": False, "no_answer": False}
"""Other verdicts tell neither."""
_MOST_TRIGGERS = 30
_TrialReply = tuple[str, bool, str]
"""As a grader takes it: the answer, whether it is complete, and the raw output."""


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

    async def record(self, rollout: RawTrace, problem: Problem, final: str, engine: Engine, slot: int | None) -> None:
        """`final` is the answer that the whole thought led to."""
        prompt, task, probes = await opening(rollout, engine), TASKS[problem.task], []
        probe, right = task.probe(format := format_of_prompt(prompt)), dict[str, bool | None]()
        # From the last place back, so that each prompt is a prefix of what the engine has just read or written.
        for at in reversed(await asyncio.to_thread(self.places, rollout.thinking)):
            if asked := await ask(probe, prompt + rollout.thinking[:at] + probe.text, engine, slot):
                self.progress.count(asked[0].tokens)
                trial, reply = _read(problem, probe, asked[0], format)
                if trial.answer not in right:
                    right[trial.answer] = await self._right(problem, reply, final)
                probes.append({"at": at, "kind": DEER, **trial.as_fields(), "correct": right[trial.answer]})
        rollout.probes = probes[::-1]

    async def _right(self, problem: Problem, reply: _TrialReply, final: str) -> bool | None:
        verdict, given = await graded(self.grader, problem, *reply)
        if verdict != "no_reference" or not final:
            return CORRECT.get(verdict)
        same = TASKS[problem.task].same
        return bool(given) and (given == final or await asyncio.to_thread(same, given, final, self.grader))


async def graded(grader: Grader, problem: Problem, answer: str, complete: bool, raw: str) -> Grade:
    """Code that may not be run has no reference, and gives no answer to compare others with."""
    if not grader.may_grade(problem):
        return Grade("no_reference")
    return await asyncio.wrap_future(grader.grade_problem(problem, answer, complete, raw))


def _read(problem: Problem, probe: Probe, reader: ProbeReader, format: Format) -> tuple[TrialAnswer, _TrialReply]:
    trial = reader.trial()
    if probe.boxed:
        return trial, (f"\\boxed{{{trial.answer}}}", False, "")
    raw = probe.text + trial.text
    reply = split_output(raw, format)[1], reader.last.finish == "stop", raw
    given, chances = TASKS[problem.task].read(problem, *reply), [*map(math.exp, trial.logprobs)]
    return TrialAnswer(given, round(fmean(chances), 9) * bool(given) if chances else None), reply
