"""What surefoot costs, as ratios measured in one run on an otherwise idle machine.

python benchmarks/speed.py CORPUS_FOLDER > benchmarks/results/speed.json
"""

import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import bm25s

from surefoot import Controller, Pool
from surefoot.experience.estimators import Vote
from surefoot.experience.pool import K, experience_of
from surefoot.learn.sources.corpus import read_corpus, units_of
from surefoot.text.terms import hashed, terms

CHUNK = json.dumps(
    {
        "id": "chatcmpl-9f3b1c7e2a4d4e6f8a0b1c2d3e4f5a6b",
        "object": "chat.completion.chunk",
        "created": 1767225600,
        "model": "HuggingFaceTB/SmolLM3-3B",
        "choices": [{"index": 0, "delta": {"content": " the"}, "logprobs": None, "finish_reason": None}],
    }
)


def race(rounds: int, **jobs) -> dict[str, float]:
    """Median seconds of each job. They take turns, so that a slow spell of the machine hits all alike."""
    times = {name: [] for name in jobs}
    for _ in range(rounds + 1):
        for name, job in jobs.items():
            start = time.perf_counter()
            job()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(taken[1:]) for name, taken in times.items()}


def controller_cost(corpus) -> dict:
    thoughts = [trace.thinking for trace in random.Random(0).sample(corpus, 60)]
    short, long = (
        [[text[at : at + 4] for at in range(0, len(text), 4)] for text in texts]
        for texts in (thoughts, ["\n\n".join(thoughts[at : at + 10]) for at in range(0, len(thoughts), 10)])
    )
    pieces = sum(map(len, short))

    def feed(traces, preset="default"):
        for trace in traces:
            controller = Controller(preset, prompt="What is x?<think>")
            for piece in trace:  # each proposal is declined, so the whole trace is read and every onset looked up
                controller.feed(piece)
            controller.close()

    def parse():
        for _ in range(pieces):
            json.loads(CHUNK)

    took = race(
        5, json=parse, default=partial(feed, short), long=partial(feed, long), paper=partial(feed, short, "paper")
    )
    return {
        "pieces": pieces,
        "microseconds_a_piece": {name: seconds / pieces * 1e6 for name, seconds in took.items()},
        "default_to_json": took["default"] / took["json"],
        "paper_to_json": took["paper"] / took["json"],
        "ten_times_as_long_to_default": took["long"] / took["default"],
    }


def lookup_cost(corpus, size: int) -> dict:
    """The corpus has about 7,400 units, so larger pools repeat them with their windows shifted."""
    real = list(units_of(corpus))
    units = [
        replace(unit, id=str(n), before=unit.before[: len(unit.before) - 40 * (n // len(real))])
        for n, unit in enumerate(islice(cycle(real), size))
    ]
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "a.pool"
        Pool.build(units, keep_text=False).save(path)
        built = time.perf_counter() - start
        opened = race(1, open=lambda: experience_of(Pool.load(path)).index)["open"]
        tracemalloc.start()
        pool = Pool.load(path)
        experience = experience_of(pool)
        experience.recall([0])
        held, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        file_size = path.stat().st_size
    bare = bm25s.BM25()
    bare.index([terms(f"{u.before[-300:]} {u.onset} {u.after[:300]}") for u in units], show_progress=False)
    queries = random.Random(0).sample(real, 200)
    words = [terms(f"{query.before[-300:]} {query.onset}") for query in queries]
    vote = Vote(pool)
    took = race(
        3,
        bm25s=lambda: [bare.retrieve([query], k=K, show_progress=False) for query in words],
        surefoot=lambda: [experience.recall(hashed(query)) for query in words],
        surefoot_from_text=lambda: [vote.estimate(query) for query in queries],
    )
    return {
        "milliseconds_a_lookup": {name: seconds / len(queries) * 1e3 for name, seconds in took.items()},
        "surefoot_to_bm25s": took["surefoot"] / took["bm25s"],
        "seconds_to_build": built,
        "seconds_to_open": opened,
        "megabytes": {"file": file_size / 1e6, "held": held / 1e6, "peak_while_opening": peak / 1e6},
    }


def start_cost(corpus) -> dict:
    trace = sorted(corpus, key=lambda trace: len(trace.thinking))[len(corpus) // 2]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "one.jsonl"
        path.write_text(json.dumps({"thinking": trace.thinking}))
        run = partial(subprocess.run, check=True, stdout=subprocess.DEVNULL)
        took = race(
            11,
            numpy=partial(run, [sys.executable, "-c", "import numpy"]),
            replay=partial(run, [sys.executable, "-m", "surefoot", "replay", str(path), "--json"]),
        )
    return {"seconds": took, "replay_to_numpy": took["replay"] / took["numpy"]}


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    traces = read_corpus(Path(sys.argv[1]))
    results = {
        "controller": controller_cost(traces),
        "start": start_cost(traces),
        "lookup": {size: lookup_cost(traces, size) for size in (10_000, 100_000)},
    }
    print(json.dumps(json.loads(json.dumps(results), parse_float=lambda number: round(float(number), 3)), indent=1))
