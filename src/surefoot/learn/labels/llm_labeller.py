"""Label a trace by the paper's five tasks."""

import asyncio
import re
from collections import Counter
from collections.abc import Awaitable, Iterable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar, cast

from surefoot.detect.detector import StackedDetector
from surefoot.errors import SurefootError, UnansweredError, is_rejection
from surefoot.jobs.judge import CHARACTERS_A_TOKEN, Judge, JudgeSettings, open_judge
from surefoot.jobs.progress import Progress
from surefoot.learn.labels import prompts
from surefoot.learn.labels.episodes import REACH, Episode, detect, episodes, steps
from surefoot.learn.labels.prompts import EXTRACT, FILTER, KIND, OUTCOME, REFLECTIVE, JudgeTask
from surefoot.learn.sources.corpus import LabelledRecheck, Labels, RawTrace, Span
from surefoot.learn.sources.store import is_void, open_store
from surefoot.text.sentences import Sentence

NOT_VERBATIM = "not_verbatim"
_BEFORE = 600  # characters
_LONGEST_STEP = 4000
# For the estimate, a little above what was seen on 15 models.
_REFLECTIVE_SHARE, _CHARACTERS_AN_ONSET, _ONSET_LENGTH = 0.3, 600, 100

T = TypeVar("T")


def labeller_for(judge: Judge) -> str:
    return f"judge {judge.model}"


async def label(judge: Judge, detector: StackedDetector, rollout: RawTrace) -> Labels:
    """The detector finds the first answer, which is none of the five tasks."""
    sentences, _, first_answer = await asyncio.to_thread(detect, rollout.thinking, detector)
    questions = _TraceQuestions(judge, rollout.thinking)
    labels = Labels(id=rollout.id, labeller=labeller_for(judge), rechecks=[], first_answer=first_answer)

    async def rechecks() -> None:
        quoted = await _all(questions.extract(each) for each in _windows(sentences, judge.settings.window))
        candidates = sorted({each for found in quoted for each in found}, key=lambda each: each.start)
        verdicts = await _all(questions.choose(FILTER, sentence=each.text) for each in candidates)
        sifted = list(zip(candidates, verdicts, strict=True))
        labels.rejected = [(each.start, each.end) for each, verdict in sifted if verdict == "no"]
        found = episodes(sentences, (each for each, verdict in sifted if verdict == "yes"))
        outcomes = await _all(questions.outcome(each) for each in found)
        labels.rechecks = [LabelledRecheck(*each, outcome) for each, outcome in zip(found, outcomes, strict=True)]

    async def reflections() -> None:
        spans = steps(rollout.thinking)
        kinds = await _all(map(questions.reflection, spans))
        labels.steps = [(*span, kind) for span, kind in zip(spans, kinds, strict=True) if kind]
        rethinking = {start for start, _, kind in labels.steps if kind == "rethink"}
        labels.rethinks = [(each.start, each.end) for each in sentences if each.start in rethinking]

    await _all([rechecks(), reflections()] if judge.settings.by_step else [rechecks()])
    labels.faults = dict(sorted(questions.faults.items()))
    if is_void(labels):
        raise UnansweredError("None of the judge's replies about its rechecks could be parsed.")
    return labels


class _TraceQuestions:
    def __init__(self, judge: Judge, thinking: str) -> None:
        self._judge, self._thinking = judge, thinking
        self.faults = Counter[str]()

    async def choose(self, task: JudgeTask, **texts: str) -> str | None:
        choice = task.choice(await self._judge.ask(task.messages(**texts), task.choice))
        if choice is None:
            self.faults[task.name] += 1
        return choice

    async def extract(self, window: list[Sentence]) -> set[Sentence]:
        start = window[0].start
        passage = self._thinking[start : window[-1].end]
        messages = EXTRACT.messages(before=self._before(start), passage=passage)
        reply = await self._judge.ask(messages, lambda text: _says_none(text) or any(_marked(text, passage, window)))
        if _says_none(reply):
            return set()
        marked = _marked(reply, passage, window)
        self.faults += Counter({NOT_VERBATIM: marked.count(set()), EXTRACT.name: int(not any(marked))})
        return set[Sentence]().union(*marked)

    async def outcome(self, episode: Episode) -> Any:
        start, end = episode.onsets[0][0], episode.onsets[-1][1]
        shown = self._thinking[end:].strip() and await self.choose(OUTCOME, **self._around("onset", (start, end)))
        return shown or "inconclusive"

    async def reflection(self, step: Span) -> Any:
        """None for a step that is not reflective."""
        step = step[0], min(step[1], step[0] + _LONGEST_STEP)
        reflective = await self.choose(REFLECTIVE, step=self._thinking[slice(*step)])
        if reflective != "yes":
            return None if reflective else "unparsed"
        kind = await self.choose(KIND, **self._around("step", step))
        return "unclassified" if kind in (None, "unclear") else kind

    def _around(self, tag: str, span: Span) -> dict[str, str]:
        start, end = span
        return {
            "before": self._before(start),
            tag: self._thinking[start:end],
            "after": self._thinking[end : end + REACH],
        }

    def _before(self, start: int) -> str:
        return self._thinking[max(start - _BEFORE, 0) : start]


def _says_none(reply: str) -> bool:
    return reply.strip(" .*`\"'").upper() == prompts.NONE


def _marked(reply: str, passage: str, window: list[Sentence]) -> list[set[Sentence]]:
    """For each line. A quote marks each sentence of which it is at least half, wherever in the window it stands."""
    start = window[0].start
    return [
        {
            sentence
            for quote in prompts.quotes(line)
            for found in re.finditer(re.escape(quote), passage)
            for sentence in window
            if 2 * (min(sentence.end - start, found.end()) - max(sentence.start - start, found.start()))
            >= len(sentence.text)
        }
        for line in dict.fromkeys(filter(None, map(str.strip, reply.splitlines())))
    ]


def _windows(sentences: list[Sentence], size: int) -> list[list[Sentence]]:
    windows: list[list[Sentence]] = []
    for sentence in sentences:
        if not windows or sentence.end - windows[-1][0].start > size:
            windows.append([])
        windows[-1].append(sentence)
    return windows


async def _all(asked: Iterable[Awaitable[T]]) -> list[T]:
    """A failure waits for the others, since their replies are paid for."""
    results = await asyncio.gather(*asked, return_exceptions=True)
    if faults := [result for result in results if isinstance(result, BaseException)]:
        raise min(faults, key=is_rejection)  # one that ends the run comes first
    return cast(list[T], results)


def estimate(rollouts: Iterable[RawTrace], settings: JudgeSettings) -> str:
    """Of the traces that have no labels yet."""
    traces, written, calls, characters = 0, 0.0, dict.fromkeys((REFLECTIVE, KIND, EXTRACT, FILTER, OUTCOME), 0.0), 0.0
    for rollout in rollouts:
        size, count = len(rollout.thinking), len(steps(rollout.thinking)) * settings.by_step
        onsets, windows = size / _CHARACTERS_AN_ONSET, -(-size // settings.window)
        around = min(size, _BEFORE + REACH)
        for task, more in zip(calls, (count, count * _REFLECTIVE_SHARE, windows, onsets, onsets), strict=True):
            calls[task] += more
        characters += settings.by_step * (1 + _REFLECTIVE_SHARE) * size + count * _REFLECTIVE_SHARE * around
        characters += size + max(windows - 1, 0) * _BEFORE + onsets * (2 * _ONSET_LENGTH + around)
        traces, written = traces + 1, written + onsets * _ONSET_LENGTH / CHARACTERS_A_TOKEN
    characters += sum(count * len(str(task.messages())) for task, count in calls.items())
    requests, read = sum(calls.values()), characters / CHARACTERS_A_TOKEN
    written += 3 * requests
    said = f"{traces:,} traces to judge: about {requests:,.0f} requests, {read:,.0f} tokens read"
    said += f" and {written:,.0f} written"
    if not any(settings.rates):
        return f"{said}, and more if the judge thinks."
    return (
        f"{said}, which would cost {settings.cost(read, written):,.2f}{settings.assumption}. A judge that thinks costs "
        f"{settings.cost(0, 100 * requests):,.2f} more for each 100 tokens a request. The cap is {settings.max_cost:g}."
    )


async def check_judge(settings: JudgeSettings) -> None:
    """That it answers one short question, before hours go into the traces that it is to judge."""
    with TemporaryDirectory() as folder, open_store(Path(folder)) as store:  # where no earlier reply can stand in
        async with open_judge(settings, store, Progress()) as judge:
            reply = await judge.ask(FILTER.messages(sentence="Let me double-check that."))
    if not FILTER.choice(reply):
        raise SurefootError(f"The judge {judge.model} was asked for yes or no, and replied {reply[:80]!r}.")
