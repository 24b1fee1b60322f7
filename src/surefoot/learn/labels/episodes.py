"""Where in a thought its rechecks start and end, and its first answer stands."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from typing import NamedTuple

from surefoot.detect.detector import StackedDetector
from surefoot.learn.sources.corpus import Span
from surefoot.text.sentences import Sentence, split

REACH = 1500
"""Characters after an onset within which its outcome is looked for."""
_STEP = re.compile(r"\S(?:.*\S)?(?:[^\S\n]*\n[^\S\n]*\S(?:.*\S)?)*")


class Episode(NamedTuple):
    onsets: list[Span]
    end: int
    """Where the next recheck starts, or the last sentence ends that is within reach."""


class Detections(NamedTuple):
    sentences: list[Sentence]
    onsets: list[Sentence]
    first_answer: Span | None


def steps(thinking: str) -> list[Span]:
    """A step ends at a blank line."""
    return [found.span() for found in _STEP.finditer(thinking)]


def detect(thinking: str, detector: StackedDetector) -> Detections:
    sentences = split(thinking)
    prose = [sentence for sentence in sentences if not sentence.code]
    readings = list(zip(prose, detector.read_all(prose), strict=True))
    answer = next((reading.candidate for _, reading in readings if reading.candidate), None)
    onsets = [sentence for sentence, reading in readings if reading.onset]
    return Detections(sentences, onsets, (answer.start, answer.end) if answer else None)


def around(thinking: str, episode: Episode) -> Span:
    """The places before and after it, at which the model is probed."""
    return len(thinking[: episode.onsets[0][0]].rstrip()), episode.end


def breaks_off(episode: Episode, sentences: list[Sentence], finish: str | None) -> bool:
    """Whether the trace ends before the recheck could."""
    return episode.end == sentences[-1].end and (
        finish in ("length", "steered") or episode.end == episode.onsets[-1][1]
    )


def episodes(sentences: list[Sentence], onsets: Iterable[Sentence]) -> list[Episode]:
    """Adjacent onset sentences are one recheck."""
    ends = [sentence.end for sentence in sentences]
    runs: list[list[int]] = []
    for index in sorted({bisect_left(ends, sentence.end) for sentence in onsets}):
        if runs and runs[-1][-1] == index - 1:
            runs[-1].append(index)
        else:
            runs.append([index])
    made = []
    for run, following in zip(runs, [*(run[0] for run in runs[1:]), len(sentences)], strict=False):
        last = min(following, bisect_right(ends, ends[run[-1]] + REACH)) - 1
        made.append(Episode([(sentences[index].start, ends[index]) for index in run], ends[last]))
    return made
