"""What each method would save and lose, summed by problem as the traces go by."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from surefoot.records.grades import Grades
from surefoot.records.traces import Trace
from surefoot.report.statistics import Share, shares
from surefoot.run.replay import PROBE_COST, Scene, asks_for_an_answer
from surefoot.simulate.methods import SIGNALS, Simulator, why_not
from surefoot.simulate.playback import Playback, Played

_FEW_CHANGED = 10  # problems
_ONLY_PROBES = ("deer", "deer-qwen3", "deer-late", "dynasor")
Group = tuple[str, str]
"""What the thoughts are grouped by, and the name that they share."""
ALL: Group = ("all", "")


class Figures(NamedTuple):
    group: Group
    thoughts: int
    problems: int
    left_out: int
    """Thoughts that can't be scored, where others of the group can."""
    saved: Share
    lost: Share | None
    net: Share | None


class ProblemSums:
    """Holds a few sums for each problem and method, and no text."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = list(names)
        self._sums: defaultdict[tuple[Group, bool], dict[object, NDArray[Any]]] = defaultdict(dict)

    def add(
        self, trace: Trace, scene: Scene, grades: Grades | None, playback: Playback, plays: dict[str, Played]
    ) -> None:
        length, sums = playback.thinking_before(None), np.zeros((len(self._names), 5))
        for name, played in plays.items():
            end = played.end
            saved = length - playback.thinking_before(end) - PROBE_COST * len(played.probes)
            change = grades.right_if_ended(None if end is None else end - scene.start) - grades.right if grades else 0
            sums[self._names.index(name)] = 1, length, saved, change < 0, change
        given = trace.fields.get("problem_id")
        problem = hash((scene.request.turns or trace.text) if given is None else str(given))
        named = [(by, str(trace.fields[by])) for by in ("model", "domain") if trace.fields.get(by)]
        for group in (ALL, *named):
            problems = self._sums[group, grades is not None]
            problems[problem] = problems.get(problem, 0) + sums

    def figures(self, name: str) -> Iterator[Figures]:
        """Saving and loss are of the same thoughts: those that can be scored, if the group has any."""
        row = self._names.index(name)
        for group in sorted(
            {group for group, _ in self._sums}, key=lambda each: (each != ALL, each[0] != "model", each)
        ):
            scored, others = (self._sums.get((group, each), {}) for each in (True, False))
            count, length, saved, lost, net = np.array([sums[row] for sums in (scored or others).values()]).T
            saving, *harm = shares([(saved, length), *[(lost, count), (net, count)] * bool(scored)])
            left_out = int(sum(sums[row, 0] for sums in others.values())) if scored else 0
            loss, change = (_widened(harm[0], lost, 0), _widened(harm[1], net, -1)) if harm else (None, None)
            yield Figures(group, int(count.sum()), len(count), left_out, saving, loss, change)


def _widened(share: Share, by_problem: NDArray[Any], least: float) -> Share:
    """A bootstrap can't draw a loss that it has not seen. So allow for as many as could go unseen among so few."""
    if share.value is None or (share.interval and np.count_nonzero(by_problem) >= _FEW_CHANGED):
        return share
    unseen, (low, high) = 1 - 0.025 ** (1 / len(by_problem)), share.interval or (share.value, share.value)
    return Share(share.value, (max(min(low, share.value - unseen), least), min(max(high, share.value + unseen), 1.0)))


class Estimates:
    def __init__(self, simulator: Simulator) -> None:
        self._simulator, self.tally = simulator, ProblemSums([method.name for method in simulator.methods])
        self._cannot = {method.name: why for method in simulator.methods if (why := why_not(method))}
        self._answered = Counter[str]()
        self.unanswered = Counter[str]()
        """For each method, the thoughts in which it asked for trial answers and got none."""
        self.passed_over = Counter[str]()
        self.thoughts = 0

    def add(self, trace: Trace, scene: Scene, grades: Grades | None) -> None:
        if trace.record and trace.record.get("injected"):
            self.passed_over["were steered, so their full length is not known"] += 1
            return
        playback = self._simulator.read(scene)
        if not playback.sentences:
            self.passed_over["have no thinking"] += 1
            return
        methods = [method for method in self._simulator.methods if method.name not in self._cannot]
        plays = {method.name: self._simulator.play(method, scene, playback) for method in methods}
        self.tally.add(trace, scene, grades, playback, plays)
        self.thoughts += 1
        for name, played in plays.items():
            self._answered[name] += bool(played.probes)
            self.unanswered[name] += bool(played.unanswered and not played.probes)
            if any(each.action == "suppress" for each in played.decisions):
                self._cannot[name] = SIGNALS
            elif not all(map(asks_for_an_answer, played.unanswered)):
                self._cannot[name] = "its probe asks for something other than a boxed answer, which no recording has"

    def why_not(self, name: str) -> str | None:
        """Why it has no figures."""
        if name.partition(":")[0] in _ONLY_PROBES and self.unanswered[name] and not self._answered[name]:
            return "the traces have no trial answers for its probes: record them with `surefoot collect --probes`"
        return self._cannot.get(name)
