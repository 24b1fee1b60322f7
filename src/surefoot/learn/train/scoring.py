"""How well a detector finds the labelled onsets, over every sentence."""

import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from surefoot.detect.detector import StackedDetector
from surefoot.errors import SurefootError
from surefoot.learn.labels.episodes import detect
from surefoot.learn.sources.corpus import LabelledTrace, Span
from surefoot.learn.train.recipes import onsets_of
from surefoot.report.statistics import Share, shares

# A plain cut, so that the natural class ratio doesn't depend on the splitter that is being measured.
_CUT = re.compile(r"\n\s*|(?<=[.?!]) +(?=[A-Z])")


@dataclass(frozen=True)
class DetectorScores:
    problems: int
    sentences: int
    onsets: int
    f1: Share
    precision: Share
    recall: Share
    accuracy: Share
    fires_on_rethinks: Share


UNSCORED = DetectorScores(0, 0, 0, *[Share(None, None)] * 5)


class PlainSentences:
    """A thought's sentences, each with the space that follows it."""

    def __init__(self, thinking: str) -> None:
        first, last = len(thinking) - len(thinking.lstrip()), len(thinking.rstrip())
        self._starts = [cut.end() for cut in _CUT.finditer(thinking, first, last)]
        self.spans = list(pairwise([first, *self._starts, last]))

    def around(self, offset: int) -> Span:
        return self.spans[bisect_right(self._starts, offset)]


def count_onsets(trace: LabelledTrace, found: Iterable[Span]) -> Counter[str]:
    cut = PlainSentences(trace.thinking)
    fired, onsets, rethinks = (
        {cut.around(start) for start, _ in spans} for spans in (found, onsets_of(trace), trace.rethinks or ())
    )
    return Counter(
        hit=len(fired & onsets),
        fired=len(fired),
        onsets=len(onsets),
        rethinks=len(rethinks),
        on_rethinks=len(fired & rethinks),
        sentences=len(cut.spans),
    )


def count_all(detector: StackedDetector, traces: Iterable[LabelledTrace]) -> dict[str, Counter[str]]:
    """By problem."""
    counts = defaultdict[str, Counter[str]](Counter)
    for trace in traces:
        found = detect(trace.thinking, detector).onsets
        counts[trace.problem_id].update(count_onsets(trace, ((each.start, each.end) for each in found)))
    return counts


def scored(counts: dict[str, Counter[str]]) -> DetectorScores:
    if not counts:
        raise SurefootError("There is no trace whose onsets have all been labelled by a judge.")
    names = ("hit", "fired", "onsets", "rethinks", "on_rethinks", "sentences")
    hit, fired, onsets, rethinks, on_rethinks, sentences = np.array([[c[n] for c in counts.values()] for n in names])
    right = sentences - fired - onsets + 2 * hit
    ratios = (2 * hit, fired + onsets), (hit, fired), (hit, onsets), (right, sentences), (on_rethinks, rethinks)
    return DetectorScores(len(counts), int(sentences.sum()), int(onsets.sum()), *shares(ratios))
