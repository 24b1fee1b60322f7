"""What the default saves and loses on recorded thoughts, by fits that saw nothing of each thought's problem.

    python benchmarks/endings.py THOUGHTS_FOLDER > benchmarks/results/endings.json

The folder is the one that tools/ship_policy.py takes. It trains four times, for about ten minutes in all.
"""

import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
from quality import print_rounded

from surefoot.learn.policy.adapting import play
from surefoot.learn.policy.calibration import by_text
from surefoot.learn.policy.examples import FOLDS, examples_in
from surefoot.learn.policy.training import fit_cues, train, train_heads
from surefoot.presets import MAX_LOSS, PRESETS, Steering
from surefoot.report.statistics import shares
from surefoot.settle.features import EXPERIENCE

sys.path.append(str(Path(__file__).parents[1] / "tools"))
from ship_policy import FILES, traces_in

HEADLINE = ("Qwen3-8B", "DeepSeek-R1-Distill-Qwen-7B")
"""Those whose trial answers have a confidence throughout."""
LEFT_OUT = (("Qwen3-8B", "gpt-oss"), ("DeepSeek-R1", "Qwen3.5"))
"""For each training, the starts of the names of a model with trial answers, and of one with labels."""


def groups_of(example, file, fields):
    if file == "probed":
        hard = ["AMC and AIME"] * (fields["dataset"] != "math500")
        return ["mathematics", *hard] if example.model in HEADLINE else []
    return ["other domains", fields["domain"]] if file == "labelled" else ["other domains, more labels"]


def played(fit, example, max_loss=MAX_LOSS, probes=True):
    rules, cues = fit.rules[example.kind], np.array([*map(fit.cues.score, example.wording)])
    return play(by_text(example, cues), rules if probes else rules._replace(probed=None), max_loss)


def figures(trained, grouped, **settings):
    """`grouped` is of pairs: a thought, and the names of the figures that it counts in."""
    fits, sums = [trained.fit(fold) for fold in range(FOLDS)], defaultdict(lambda: defaultdict(lambda: np.zeros(5)))
    for example, groups in grouped:
        if groups:
            saved, lost, gained = played(fits[example.fold(FOLDS)], example, **settings)
            for group in groups:
                sums[group][example.problem] += 1, example.length, saved, lost, gained - lost
    found = {}
    for group, problems in sorted(sums.items()):
        count, length, saved, lost, net = np.array(list(problems.values())).T
        made = zip(("saved", "lost", "net"), shares([(saved, length), (lost, count), (net, count)]), strict=True)
        found[group] = {"n": int(count.sum())} | {name: {"value": s.value, "interval": s.interval} for name, s in made}
    return found


def without_experience(example):
    facts = example.facts.copy()
    facts[:, EXPERIENCE] = 0
    return replace(example, facts=facts)


def measure(grouped):
    examples = [example for example, _ in grouped]
    cues = fit_cues(examples)
    trained = train_heads(examples, *cues)
    maths = [(example, groups[:1]) for example, groups in grouped if "mathematics" in groups]
    main = [(example, groups[:1]) for example, groups in grouped if {"mathematics", "other domains"} & {*groups}]
    arms = {"default": figures(trained, grouped), "no probes": figures(trained, maths, probes=False)}
    for name in ("careful", "eager"):
        arms[name] = figures(trained, main, max_loss=PRESETS[name].max_loss)
    blind = train_heads([*map(without_experience, examples)], *cues)
    arms["no experience"] = figures(blind, [(without_experience(example), groups) for example, groups in main])
    arms["model left out"] = {}
    for probed, labelled in LEFT_OUT:
        rest = train([example for example in examples if not example.model.startswith((probed, labelled))])
        wanted = {"mathematics": probed, "other domains": labelled}
        unseen = [(e, [f"{group}, {wanted[group]}"]) for e, (group,) in main if e.model.startswith(wanted[group])]
        arms["model left out"] |= figures(rest, unseen)
    return arms


def read(folder):
    files = Steering.of()
    for file in FILES:
        for trace in traces_in(folder, file):
            for example in examples_in([trace], files):
                yield example, groups_of(example, file, trace.fields)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    print_rounded(measure(list(read(Path(sys.argv[1])))))
