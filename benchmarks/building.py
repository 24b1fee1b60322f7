"""Time and peak memory of `pool build` as a corpus grows, as ratios in one run.

    python benchmarks/building.py CORPUS_FOLDER > benchmarks/results/building.json

The corpus is repeated with its digits permuted, so that the copies are no duplicates and bring terms of their own.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec

from surefoot import Pool
from surefoot.learn.sources.corpus import LABELS, TRACES, read_corpus, units_of

SIZES = (10_000, 100_000)


def write(corpus, folder, size):
    units, digits = 0, "0123456789"
    with (folder / TRACES).open("wb") as traces, (folder / LABELS).open("wb") as labels:
        for copy in range(size):
            swap = str.maketrans(digits, "".join(random.Random(copy).sample(digits, 10)))
            for trace in corpus:
                fields = msgspec.to_builtins(trace) | {"id": f"{trace.id}-{copy}"}
                texts = {name: fields.pop(name).translate(swap) for name in ("thinking", "problem")}
                traces.write(msgspec.json.encode({"id": fields["id"], "model": trace.model, **texts}) + b"\n")
                labels.write(msgspec.json.encode(fields) + b"\n")
                if (units := units + sum(1 for _ in units_of([trace]))) >= size:
                    return


def build(folder):
    child = subprocess.Popen(
        [sys.executable, "-m", "surefoot", "pool", "build", folder, "--out", folder / "p"], stdout=2
    )
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit("The build failed.")
    return {"cpu_seconds": round(usage.ru_utime + usage.ru_stime, 1), "peak_mb": usage.ru_maxrss >> 10}


def main(source):
    corpus = read_corpus(Path(source))
    with tempfile.TemporaryDirectory() as scratch:
        folders, built = [Path(scratch) / str(size) for size in SIZES], []
        for folder, size in zip(folders, SIZES, strict=True):
            folder.mkdir()
            write(corpus, folder, size)
            built.append(build(folder))
        for folder, figures in zip(
            folders, built, strict=True
        ):  # afterwards, since a child starts at its parent's size
            figures["units"] = len(Pool.load(folder / "p"))
    return {"builds": built, "ratios": {name: round(built[1][name] / built[0][name], 1) for name in built[0]}}


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    print(json.dumps(main(sys.argv[1]), indent=1))
