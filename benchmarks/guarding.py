"""Whether an audit's interval covers the truth, and when the guard trips, in seeded simulations on recorded thoughts.

    python benchmarks/guarding.py THOUGHTS_FOLDER [--tune] > benchmarks/results/guarding.json

A thought was recorded with one finish. Another is drawn as that same answer, or with some chance as the answer of
another sample of its problem, and that chance sets the noise. A cut gives the trial answer at its place. Harm is made
by cutting some thoughts at a place drawn at random. `--tune` uses the other third of the problems, and other seeds.
"""

import asyncio
import sys
from bisect import bisect_right
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from comparing import is_for_tuning
from quality import print_rounded

from surefoot.audit.audits import Audit, run_audit
from surefoot.audit.compare import Answer
from surefoot.audit.estimate import estimate
from surefoot.audit.guard import Guard
from surefoot.audit.tally import Tally
from surefoot.audit.values import boxes_in
from surefoot.control.request import Request
from surefoot.evaluate.methods import Method
from surefoot.presets import MAX_LOSS, Steering
from surefoot.records.traces import read_traces
from surefoot.run.replay import scene_of
from surefoot.simulate.methods import Simulator

HEADLINE = ("Qwen3-8B", "DeepSeek-R1-Distill-Qwen-7B")
METHODS = ("deer:threshold=0.9", "default")
PARTS = ("made harm", "hard mathematics")
NOISES = (0, 0.05, 0.1, 0.15)
OUT = 0  # the answer of a thought that ran out of tokens
DRAWS, RUNS, SAMPLES = 400_000, 400, 500
WITHIN, LONG = 500, 2000  # audits
QUESTION = Request.of("What is $2^x$ when $x = 3$?")


@cache
def number_of(answer, numbers={}):  # noqa: B006
    return numbers.setdefault(boxes_in(f"\\boxed{{{answer}}}"), len(numbers) + 1)


class Thought(NamedTuple):
    trace: object
    final: int
    others: list[int]
    """The answers of all samples of its problem."""
    trials: list[tuple[int, int]]

    def at(self, place):
        """As in scoring an ending, the trial answer just after the cut counts if it is the final one."""
        passed = bisect_right(self.trials, (place, np.inf))
        near = [answer for _, answer in self.trials[max(passed - 1, 0) : passed + 1]]
        return self.final if self.final in near else near[0]


def read(folder, tuning):
    """Whole-number problems alone: trial answers to the others are often in the wrong form."""
    traces, finals = [], defaultdict(list)
    for trace in read_traces(folder / "probed.jsonl.gz"):
        row = trace.fields
        if is_for_tuning(row["problem_id"]) == tuning and row["answer"].removesuffix(".0").lstrip("-").isdigit():
            final = number_of(row["final_answer"]) if row["finished"] else OUT
            traces.append((trace, final))
            finals[row["problem_id"]].append(final)
    for trace, final in traces:
        trials = sorted(
            (each.at, number_of(each.answer)) for each in trace.probes if any(map(str.isdigit, each.answer))
        )
        if trials:
            yield Thought(trace, final, finals[trace.fields["problem_id"]], trials)


class Choices:
    """For each thought, some answers that are equally likely."""

    def __init__(self, lists):
        self.lists, self.sizes = lists, np.array([*map(len, lists)])
        self.flat, self.starts = np.concatenate(lists), np.cumsum(self.sizes) - self.sizes

    def draw(self, random, rows):
        return self.flat[self.starts[rows] + random.integers(self.sizes[rows])]

    def missing(self, wanted):
        """The exact chance that one of these fails to give an answer that one of `wanted` gives."""
        both = zip(self.lists, wanted.lists, strict=True)
        return np.mean([np.mean(np.not_equal.outer(a, b) & np.not_equal(b, OUT)) for a, b in both])


missing = cache(Choices.missing)


def loss(given, wanted):
    """Each is a mixture: a list of chances, with their Choices."""
    return sum(p * q * missing(a, b) for p, a in given for q, b in wanted)


def draw(random, mixture, rows):
    part = random.choice(len(mixture), len(rows), p=[chance for chance, _ in mixture])
    return np.choose(part, [choices.draw(random, rows) for _, choices in mixture])


def finishes(thoughts, noise):
    own, others = Choices([[each.final] for each in thoughts]), Choices([each.others for each in thoughts])
    mixtures = ([(1 - chance, own), (chance, others)] for chance in np.linspace(0, 1, 2001))
    return min(mixtures, key=lambda each: abs(loss(each, each) - noise))  # the samples may not differ enough


async def audited(answers):
    steered, *rest = (Answer(finish="length") if each == OUT else Answer(f"\\boxed{{{each}}}") for each in answers)

    async def finish():
        return rest.pop(0)

    return (await run_audit(QUESTION, steered, finish, 0))[0]


class Traffic:
    """Audits, as the product makes them of drawn answers. The truth is worked out apart from them."""

    def __init__(self, random, steered, unsteered):
        self.random, self.truth = random, loss(steered, unsteered) - loss(unsteered, unsteered)
        rows = random.integers(len(steered[0][1].lists), size=DRAWS)
        self.drawn = drawn = np.array([draw(random, each, rows) for each in (steered, *[unsteered] * 4)])
        bits = [drawn[i] == (drawn[j] if j < i else OUT) for i in range(4) for j in range(i + 1)]
        patterns = sum(bit << n for n, bit in enumerate(np.array(bits, int)))
        _, first, counts = np.unique(patterns, return_index=True, return_counts=True)
        self.audits, self.chances = [asyncio.run(audited(drawn[:4, at])) for at in first], counts / DRAWS
        self.sums = np.array(
            [[getattr(Tally.of_audit(a), name) for name in Tally.__struct_fields__] for a in self.audits]
        )

    def estimates(self, n, times=SAMPLES):
        for counts in self.random.multinomial(n, self.chances, times):
            yield estimate(Tally(*map(int, counts @ self.sums)))

    def coverage(self):
        return {n: np.mean([e.beyond.low <= self.truth <= e.beyond.high for e in self.estimates(n)]) for n in (20, 500)}

    def stream(self, n):
        return [self.audits[at] for at in self.random.choice(len(self.audits), n, p=self.chances)]

    def designs(self):
        """Variance times finishes for each audit, so less is better, and the mean number of finishes."""
        steered, first, *further = self.drawn
        gaps = [((steered != each) * 1 - (first != each)) * (each != OUT) for each in further]
        differ = np.mean(steered != first)
        found = {f"{k} after a change": (np.mean(gaps[:k], axis=0).var(), 1 + k * differ) for k in (1, 2, 3)}
        lose = [(a != b) & (b != OUT) for a in (steered, first, further[0]) for b in (first, further[0])]
        found["always 2"] = (np.array([1, 1, 0, -1, -1, 0]) @ np.array(lose) / 2).var(), 2
        return {name: [variance * cost, cost] for name, (variance, cost) in found.items()}


def trip(audits, cut_share, steering, guard=Guard()):  # noqa: B008
    """After how many audits it takes a step, and its state then."""
    for n, audit in enumerate(audits, 1):
        if (guard := guard.observe(audit, 0, cut_share, steering, "maths")).epoch:
            return n, guard
    return np.inf, guard


def delays(found):
    finite = np.minimum(found, LONG + 1)
    return {
        "within 500": np.mean(finite <= WITHIN),
        "within 2000": np.mean(finite <= LONG),
        "median": np.median(finite),
    }


def synthetic(random, thoughts, noise, steering):
    unsteered = finishes(thoughts, noise)
    early = Choices([[answer for _, answer in each.trials] for each in thoughts])
    most = loss([(1, early)], unsteered) - loss(unsteered, unsteered)

    def traffic(excess):
        share = excess / most
        return Traffic(
            random, [(share, early), *((chance * (1 - share), each) for chance, each in unsteered)], unsteered
        )

    def trips(source, n, cut_share=1.0, runs=RUNS):
        return np.array([trip(source.stream(n), cut_share, steering)[0] for _ in range(runs)])

    harmless, edge, harmful, of_half = map(traffic, (0, MAX_LOSS, MAX_LOSS + 0.05, 2 * (MAX_LOSS + 0.05)))
    after = (trip(harmless.stream(LONG), 1.0, steering) for _ in range(RUNS))
    calm = [guard for _, guard in after if not guard.epoch]
    return {
        "noise": loss(unsteered, unsteered),
        "coverage": {"harmless": harmless.coverage(), "at the limit": edge.coverage(), "over": harmful.coverage()},
        "false trips": {"harmless": 1 - len(calm) / RUNS, "at the limit": np.mean(trips(edge, LONG) <= LONG)},
        "all cut": delays(trips(harmful, LONG)),
        "half cut": delays(trips(of_half, LONG, 0.5)),
        "all cut, after 2000 harmless": delays([trip(harmful.stream(LONG), 1.0, steering, each)[0] for each in calm]),
        "designs": harmful.designs(),
    }


def savings(random, saved):
    """How often the interval covers the mean saving. Characters stand for tokens."""
    tallies = [Tally.of_audit(Audit("same", "text", 0.0, 0, each)) for each in saved]
    sums = np.array([[each.saved, each.squares, each.cubes] for each in tallies])

    def covers(n):
        total, squares, cubes = sums[random.integers(len(sums), size=n)].sum(axis=0)
        found = estimate(Tally(audits=n, incomparable=n, saved=total, squares=squares, cubes=cubes)).saved_per_cut
        return found.low <= np.mean(saved) <= found.high

    return {n: np.mean([covers(n) for _ in range(2 * SAMPLES)]) for n in (10, 30, 200)}


def real(random, thoughts, steering):
    methods = [Method.parse(each) for each in METHODS]
    simulator, cuts = Simulator(methods, 32_768, None, None, None), defaultdict(list)
    for thought in thoughts:
        playback = simulator.read(scene := scene_of(thought.trace))
        for method in methods:
            if (end := simulator.play(method, scene, playback).end) is not None:
                saved = playback.thinking_before(None) - playback.thinking_before(end)
                cuts[method.name].append((thought, thought.at(end), saved))
    found = {"thoughts": len(thoughts), "problems": len({each.trace.fields["problem_id"] for each in thoughts})}
    for name, cut in cuts.items():
        ended, answers, saved = zip(*cut, strict=True)
        share = len(cut) / len(thoughts)
        found[name] = {"cut": share, "saving covered": savings(random, saved)}
        were_right = [each.trace.fields["correct"] for each, given, _ in cut if each.final not in (given, OUT)]
        found[name] |= {"changed": len(were_right), "changed, and were right": sum(were_right)}
        for noise in NOISES[:3]:
            unsteered = finishes(ended, noise)
            traffic = Traffic(random, [(1, Choices([[each] for each in answers]))], unsteered)
            ends = np.array([each.beyond for each in traffic.estimates(WITHIN)]) * share
            found[name][f"noise {noise}"] = {
                "noise": loss(unsteered, unsteered),
                "true": traffic.truth * share,
                "median interval at 500": np.median(ends, axis=0).tolist(),
                "coverage": traffic.coverage(),
                "trips": delays([trip(traffic.stream(LONG), share, steering)[0] for _ in range(RUNS // 2)]),
            }
    return found


def part(folder, tuning, name):
    random, steering = np.random.default_rng([tuning, PARTS.index(name)]), Steering.of()
    hard = [each for each in read(folder, tuning) if each.trace.fields["dataset"] != "math500"]
    if name == "hard mathematics":
        return real(random, [each for each in hard if each.trace.fields["model"] in HEADLINE], steering)
    sizes = {"thoughts": len(hard), "problems": len({each.trace.fields["problem_id"] for each in hard})}
    return sizes | {f"noise {noise}": synthetic(random, hard, noise, steering) for noise in NOISES}


def main(folder, tuning):
    with ProcessPoolExecutor(len(PARTS)) as pool:
        return dict(zip(PARTS, pool.map(partial(part, folder, tuning), PARTS), strict=True))


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    print_rounded(main(Path(sys.argv[1]), "--tune" in sys.argv))
