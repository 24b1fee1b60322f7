"""Record a model's trial answers along a thought, from which `replay` and `learn` answer a policy's probes."""

import asyncio
import math
import re
from dataclasses import dataclass
from itertools import islice
from statistics import fmean
from typing import NamedTuple

from surefoot.control.events import Decision, TrialAnswer
from surefoot.control.probes import ANSWER_PROBE, Probe, ProbeReader
from surefoot.control.request import Request
from surefoot.control.rivals import DEER_TRIGGER
from surefoot.control.scope import need_of
from surefoot.engines.base import Engine
from surefoot.grading.grader import Grade, Grader
from surefoot.grading.tasks import TASKS
from surefoot.jobs.progress import Progress
from surefoot.learn.labels.episodes import around, detect, episodes
from surefoot.learn.labels.probes import ask, cached, key_of, opening
from surefoot.learn.sources.corpus import RawTrace
from surefoot.learn.sources.store import CorpusStore
from surefoot.presets import Steering
from surefoot.records.runs import Problem
from surefoot.records.traces import DEER
from surefoot.run.replay import shadow_events
from surefoot.text.boxes import last_box
from surefoot.text.formats import Format, format_of_prompt
from surefoot.text.splitter import split_output

GAP = 256
"""Characters after which the next end of a sentence is probed, whatever it is. It is within `replay`'s reach."""
_SHARE = 0.25  # of the thought so far, if that is less
CORRECT = {"correct": True, "wrong": False, "no_answer": False}
"""Other verdicts tell neither."""
_MOST_TRIGGERS = 30


class TrialReply(NamedTuple):
    """As a grader takes it."""

    answer: str
    complete: bool
    raw: str


@dataclass(frozen=True)
class TrialRecorder:
    steering: Steering
    grader: Grader
    progress: Progress
    sparing: bool = False
    """Whether to leave out thoughts whose trial answers can't be graded."""
    labels_for: CorpusStore | None = None
    """If its rechecks are to be labelled by probes, those are asked here too, and kept for that."""

    def places(self, thinking: str, request: Request, labelled: bool) -> tuple[list[int], set[int]]:
        """Where the presets ask or end, where DEER asks, and often enough between them to score any ending.

        The second are those among them that the rechecks are to be `labelled` by.
        """
        sentences, onsets, _ = detect(thinking, self.steering.detector)
        shared = {at for each in episodes(sentences, onsets) if labelled for at in around(thinking, each)}
        decisions = (each for each in shadow_events(thinking, self.steering, request) if isinstance(each, Decision))
        places = {*shared, *(each.end for each in onsets), len(thinking.rstrip())}
        places.update(islice((each.end for each in decisions if each.action == "end"), 1))
        last = 0
        for end in (each.end for each in sentences if each.whole):
            if end in places or end - last >= min(GAP, _SHARE * end):
                places.add(last := end)
        places.update(each.start() for each in islice(re.finditer(DEER_TRIGGER, thinking), _MOST_TRIGGERS))
        return sorted(places), shared

    async def record(self, rollout: RawTrace, problem: Problem, final: str, engine: Engine, slot: int | None) -> None:
        """`final` is the answer that the whole thought led to."""
        prompt = await opening(rollout, engine)
        request = Request.of(rollout.messages, prompt=prompt, tools=problem.tools, schema=problem.schema)
        need, format = need_of(request), format_of_prompt(prompt)
        own = need.answerable and problem.task != "code"
        probe = need.probe(format) if own else TASKS[problem.task].probe(format)
        # A box can't be set against prose, JSON or an option's value. The last trial answer then stands for the reply.
        prose = not (problem.has_reference or last_box(rollout.response or ""))
        lettered = own and need.kind == "choice" and problem.task != "choice"
        unlike = probe.boxed and (prose or lettered or problem.task == "json")
        gradable = self.grader.may_grade(problem) and bool(final or problem.has_reference) and (own or not unlike)
        if self.sparing and (need.barred or not gradable):
            rollout.probes = []
            return
        tried = await self._ask(rollout, request, prompt, probe, engine, slot)
        right, probes = dict[str, bool | None](), []
        for at, reader in tried:
            trial, reply = _read(problem, probe, reader, format)
            if reply and gradable and trial.answer not in right:
                right[trial.answer] = await (
                    self._as_at_the_end(rollout, trial.answer, *tried[-1])
                    if unlike
                    else self._right(problem, reply, "" if rollout.correct is False else final)
                )
            correct = right.get(trial.answer) if reply else None
            probes.append({"at": at, "kind": DEER, **trial.as_fields(), "correct": correct})
        rollout.probes = probes

    async def _ask(
        self, rollout: RawTrace, request: Request, prompt: str, probe: Probe, engine: Engine, slot: int | None
    ) -> list[tuple[int, ProbeReader]]:
        store, tried = self.labels_for, []
        labelled = store is not None and probe.text == ANSWER_PROBE and rollout.id not in store.labelled
        places, shared = await asyncio.to_thread(self.places, rollout.thinking, request, labelled)
        # From the last place back, so that each prompt is a prefix of what the engine has just read or written.
        for at in reversed(places):
            if asked := await ask(probe, prompt + rollout.thinking[:at] + probe.text, engine, slot):
                self.progress.count(asked[0].tokens)
                tried.append((at, asked[0]))
                if store and at in shared:
                    store.add_reply(cached(key_of(rollout, at, engine), *asked))
        return tried[::-1]

    async def _right(self, problem: Problem, reply: TrialReply, final: str) -> bool | None:
        """A schema alone is no reference: any JSON that fits it would be right."""
        verdict, given = await graded(self.grader, problem, *reply)
        if problem.answer or problem.tests or not final or verdict not in ("correct", "no_reference"):
            return CORRECT.get(verdict)
        return await self._same(problem.task, given, final)

    async def _as_at_the_end(self, rollout: RawTrace, given: str, at: int, last: ProbeReader) -> bool | None:
        if rollout.correct is False:
            return False
        if at < len(rollout.thinking.rstrip()) or not (final := last.trial().answer):
            return None
        return await self._same("text", given, final)

    async def _same(self, task: str, given: str, final: str) -> bool:
        return bool(given) and (given == final or await asyncio.to_thread(TASKS[task].same, given, final, self.grader))


async def graded(grader: Grader, problem: Problem, answer: str, complete: bool, raw: str) -> Grade:
    """Code that may not be run has no reference, and gives no answer to compare others with."""
    if not grader.may_grade(problem):
        return Grade("no_reference")
    return await asyncio.wrap_future(grader.grade_problem(problem, answer, complete, raw))


def _read(problem: Problem, probe: Probe, reader: ProbeReader, format: Format) -> tuple[TrialAnswer, TrialReply | None]:
    """There is no reply to grade if it needed more tokens than a probe has."""
    trial = reader.trial()
    if probe.boxed:
        return trial, TrialReply(f"\\boxed{{{trial.answer}}}", False, "")
    raw, stopped = probe.text + trial.text, reader.last.finish == "stop"
    reply = TrialReply(split_output(raw, format)[1], stopped, raw)
    whole = stopped or bool(probe.enough and probe.enough(trial.text))
    if not probe.whole:
        given, chances = TASKS[problem.task].read(problem, *reply), [*map(math.exp, trial.logprobs)]
        trial = TrialAnswer(given, round(fmean(chances), 9) * bool(given) if chances else None)
    return trial, reply if whole else None
