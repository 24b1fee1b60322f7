"""What a run shows of each method, in plain words that claim no more than its intervals do."""

from collections.abc import Mapping

from surefoot.records.runs import BASE
from surefoot.report.statistics import MethodStats, Paired

Groups = Mapping[str, Mapping[str, MethodStats]]


def verdicts(methods: Mapping[str, MethodStats], parts: Groups, margin: float, unfinished: bool) -> dict[str, str]:
    """`parts` are the tasks and benchmarks, since a total can hide a loss on one of them."""
    said = {}
    for name, each in methods.items():
        if pair := each.against_base:
            own = {
                part: found for part, group in parts.items() if name in group and (found := group[name].against_base)
            }
            sentences = ["The run is unfinished."] * unfinished + [_tokens(pair), *_accuracy(pair, margin)]
            said[name] = " ".join([*sentences, *_parts(pair, own, margin), *_agreement(each, methods[BASE])])
        elif name != BASE:
            said[name] = "It has no rollout to compare with one of base's yet."
    return said


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _points(share: float) -> str:
    points = max(round(share * 100, 1), 0.1)
    return f"{points:g} point{'s' * (points != 1)}"


def _tokens(pair: Paired) -> str:
    change, where = pair.tokens_change, f"on {count(pair.problems, 'problem')}"
    used = f"It used {abs(change):.1%} {'fewer' if change < 0 else 'more'} tokens than base {where}"
    if not change:
        used = f"It used as many tokens as base {where}"
    if not pair.tokens_interval:
        return f"{used}, which is too few to say what it would save on others."
    low, high = pair.tokens_interval
    if high < 0:
        return f"{used}: expect a saving of {-high:.1%} to {-low:.1%} on others like them."
    if low > 0:
        return f"{used}: expect {low:.1%} to {high:.1%} more."
    return f"{used}, which shows no saving for sure: expect from {-low:.1%} fewer to {high:.1%} more."


def _accuracy(pair: Paired, margin: float) -> list[str]:
    if pair.accuracy_change is None:
        return ["No problem has a reference, so a loss of accuracy can't be ruled out."]
    lost, graded = count(pair.lost, "right answer"), count(pair.graded, "graded rollout")
    flips = f"It lost {lost} and gained {pair.gained:,}, in {graded}."
    if not pair.accuracy_interval:
        return [flips, "One problem can't rule out any loss."]
    low, high = pair.accuracy_interval
    if high < 0:
        return [flips, f"It is less accurate than base, by up to {_points(-low)}."]
    if low > 0:
        return [flips, "It is more accurate than base."]
    if not pair.more_problems:
        return [flips, f"The sample rules out a loss of more than {_points(-low)} of accuracy."]
    return [
        flips,
        f"The sample can't rule out a loss of {_points(-low)} of accuracy.",
        f"If answers go on changing at this rate, about {count(pair.more_problems, 'more problem')} would probably "
        f"show a loss or rule out one of {margin * 100:g} point{'s' * (margin != 0.01)}.",
    ]


def _parts(whole: Paired, parts: Mapping[str, Paired], margin: float) -> list[str]:
    ends = {
        name: each.accuracy_interval or (-1.0, 1.0) for name, each in parts.items() if 0 < each.graded < whole.graded
    }
    if worse := [name for name, (_, high) in ends.items() if high < 0]:
        return [f"Taken alone, it is less accurate on {' and '.join(worse)}."]
    name = min(ends, key=ends.__getitem__, default=None)
    if name and not whole.more_problems and ends[name][0] < -margin:
        return [f"On {name} alone, a loss of {_points(-ends[name][0])} can't be ruled out."]
    return []


def _agreement(each: MethodStats, base: MethodStats) -> list[str]:
    if not each.compared:
        unknown = f"{count(each.n - each.graded, 'rollout')} with no reference could not be compared with base."
        return [unknown] * (each.graded < each.n)
    same = f"With no reference, its answer was the same as base's in {each.same:,} of {count(each.compared, 'rollout')}"
    if not base.compared:
        return [f"{same}. There is no second base run to set that against."]
    return [f"{same}, and two base runs agreed in {base.same:,} of {base.compared:,}."]
