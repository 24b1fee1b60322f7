"""Each detector recipe, trained five times and each time tested on another tenth of the problems.

    python benchmarks/detectors.py CORPUS_FOLDER [ENCODER] > benchmarks/results/detectors.json

It wants a GPU.
"""

import json
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, replace
from multiprocessing import get_context
from pathlib import Path

import numpy as np

from surefoot.learn.sources.corpus import read_corpus
from surefoot.learn.train.recipes import LINEAR, PARTS, RECIPES
from surefoot.learn.train.scoring import count_all, scored
from surefoot.learn.train.training import train

TESTED = range(0, PARTS, 2)
TRIED = {LINEAR: None, "roberta --bare": replace(RECIPES["roberta"], bare=True), **RECIPES}


def run(folder, encoder, name, part):
    recipe = TRIED[name]
    if recipe and encoder:
        recipe = replace(recipe, encoder=encoder)
    with tempfile.TemporaryDirectory() as scratch:
        trained = train(read_corpus(folder), recipe, Path(scratch) / "checkpoint", part)
    return dict(count_all(trained.detector, trained.test)), trained.paper_like.get("test"), trained.instances


def describe(results):
    described = asdict(scored({problem: counts for natural, _, _ in results for problem, counts in natural.items()}))
    described["f1_each"] = [scored(natural).f1.value for natural, _, _ in results]
    described["instances"] = [instances for _, _, instances in results]
    if tests := [test for _, test, _ in results if test]:
        right, size = np.sum(tests, axis=0).tolist()
        described["paper_like"] = {"accuracy": right / size, "n": size, "each": [a / b for a, b in tests]}
    return described


def main(folder, encoder=None):
    with ProcessPoolExecutor(len(TESTED), get_context("spawn")) as pool:
        jobs = {name: [pool.submit(run, Path(folder), encoder, name, n) for n in TESTED] for name in TRIED}
        return {name: describe([job.result() for job in each]) for name, each in jobs.items()}


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    exact = json.dumps(main(*sys.argv[1:]))
    print(json.dumps(json.loads(exact, parse_float=lambda number: round(float(number), 4)), indent=1))
