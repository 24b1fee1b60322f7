"""Whether the model's chance of closing its thought can stand in for a probe.

    python benchmarks/closing.py [--data FOLDER] > benchmarks/results/closing.json

It scores what `closing_chances.py` has read, at each place where a probe was made. Nothing is fitted.
"""

import argparse
import math
import re
from pathlib import Path

import numpy as np
from closing_chances import CHANCES, probed_thoughts, problems_named
from quality import auc, print_rounded

from surefoot.control.policy import Observe
from surefoot.control.request import Request
from surefoot.evaluate.rollout import INSTRUCTION, chat_for
from surefoot.presets import Steering
from surefoot.records import journal
from surefoot.run.replay import simulate
from surefoot.settle import features
from surefoot.settle.watch import Watch
from surefoot.text.boxes import rest_of_box

SIGNALS = ("marker", "line", "whole")
ROUNDS = 2_000


class Noting(Observe):
    """The shipped text-only estimate after every sentence, held open or not, as a logit of keeping the answer."""

    def __init__(self, fit):
        self._fit, self._watch, self._start, self.logits = fit, None, -1, {}

    def on_recheck(self, thought, estimate):
        self._watch = self._watch or Watch(thought)
        step = self._watch.step(thought, estimate)
        if step.start != self._start:
            self._start, self._memory = step.start, features.no_memory()
        cues = self._fit.cues.score(step.seen.wording)
        self._memory = features.remember(self._memory, features.signals(cues, step.seen.signs))
        head = self._fit.rules[self._watch.need.kind].text.head
        self.logits[thought.sentence.end] = -head.logit(features.describe(cues, self._memory, step.seen.facts))

    def on_sentence(self, thought):
        if thought.sentence.end not in self.logits:
            self.on_recheck(thought, None)


def places(problem, read, text, probes, steering):
    policy = Noting(steering.fit)
    simulate(text, None, steering.parts(Request.of(chat_for(problem, INSTRUCTION, None)))._replace(policy=policy), None)
    chances = {each["at"]: each for each in read["places"]}
    for at, method, answer, note in probes:
        at, confidence = len(text[:at].rstrip()), float(note.split()[-1])
        given = answer if method == "default" else rest_of_box(answer.removeprefix("{"))
        so_far = [each for place, each in chances.items() if place <= at]
        yield {
            "sure": confidence > features.SURE,
            "right": plain(given) == plain(problem.answer),
            "probe": confidence,
            "text": policy.logits[max(end for end in policy.logits if end <= at)],
            **{name: chances[at][name] for name in SIGNALS},
            **{f"highest_{name}": max(each[name] for each in so_far) for name in SIGNALS},
        }


def plain(answer):
    return re.sub(r"\\text|[\s{}]", "", re.sub(r"\\d?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", answer))


def areas(rows, label, columns):
    truth = np.array([row[label] for row in rows])
    if not 0 < truth.mean() < 1:
        return [math.nan] * len(columns)
    return [auc(truth, -np.array([row[column] for row in rows])) for column in columns]


def scored(problems, label, columns):
    """Each AUC, and its gain on the text's, with 95% intervals by a bootstrap over problems."""
    rng, columns = np.random.default_rng(0), ("text", *columns)
    draws = rng.integers(len(problems), size=(ROUNDS, len(problems)))
    whole, *samples = (
        areas([row for i in draw for row in problems[i]], label, columns) for draw in (range(len(problems)), *draws)
    )
    whole, samples = np.array(whole), np.array(samples)
    intervals, gains = (np.nanquantile(each, [0.025, 0.975], axis=0).T for each in (samples, samples - samples[:, :1]))
    return {"true": sum(row[label] for rows in problems for row in rows)} | {
        column: {"auc": area, "interval": interval.tolist(), "gain": area - whole[0], "gain_interval": gain.tolist()}
        for column, area, interval, gain in zip(columns, whole, intervals, gains, strict=True)
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, help="a folder that holds gsm8k.jsonl, in place of the hub")
    thoughts, steering = probed_thoughts(), Steering.of()
    asked = problems_named(thoughts, parser.parse_args().data)
    problems = [
        list(places(asked[row["id"]], row, *thoughts[row["id"]], steering)) for _, row in journal.read(CHANCES, dict)
    ]
    rows, closing = [row for each in problems for row in each], (*SIGNALS, *(f"highest_{name}" for name in SIGNALS))
    return {
        "problems": len(problems),
        "of_problems": len(thoughts),
        "probes": len(rows),
        "median_log10_chance_where_sure": {
            name: float(np.median([row[name] for row in rows if row["sure"]])) / math.log(10) for name in SIGNALS
        },
        "sure": scored(problems, "sure", closing),
        "right": scored(problems, "right", ("probe", *closing)),
    }


if __name__ == "__main__":
    print_rounded(main())
