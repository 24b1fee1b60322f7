"""Write the mixed live set: 24 problems to tune on, and 48 to test.

    python benchmarks/mixed.py OUT [--data FOLDER] [--apart-from THOUGHTS ...]

`data/mixed.jsonl` holds the problems that were written for surefoot, and names the others by their row in a published
set. It fails if a test problem is like one in the shipped pool, or in a file given to `--apart-from`.
"""

import argparse
import json
from functools import cache
from pathlib import Path

import numpy as np

from surefoot.evaluate.benchmarks import NAMED, locate
from surefoot.experience.holdout import ALIKE, Holdout
from surefoot.experience.pool import Pool
from surefoot.experience.units import fingerprint
from surefoot.presets import POOL
from surefoot.records import atomic, journal
from surefoot.records.problems import read_problems
from surefoot.records.rows import read_rows

LIST = Path(__file__).parent / "data" / "mixed.jsonl"


def rows(data):
    @cache
    def published(name):
        return list(read_problems(locate(name, data if name == "gsm8k" else None, print, NAMED)[1], name))

    for row in map(json.loads, LIST.read_text(encoding="utf-8").splitlines()):
        if "from" in row:
            found = published(row.pop("from"))[row.pop("row")]
            asked = {"messages": found.messages} if found.messages else {"problem": found.problem}
            graded = {"tests": found.tests, "entry_point": found.entry_point} if found.tests else {}
            row |= {"task": found.task, **asked, **graded, "tools": found.tools or None, "answer": found.answer or None}
        yield row


def seen(path, files):
    """The ids of the problems in `path` that are in the shipped pool or in `files`."""
    pool = Holdout(Pool.load(POOL))
    asked = {row.fields["problem"] for file in files for row in read_rows(file)}
    prints = np.array([fingerprint(each) for each in asked])
    for problem in read_problems(path, path.stem):
        likeness = (prints == fingerprint(problem.problem)).mean(axis=1).max() if len(prints) else 0
        if likeness >= ALIKE or pool.without(problem.problem, refit=False)[1]:
            yield problem.id


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("--data", type=Path, help="a folder that holds gsm8k.jsonl, in place of the hub")
    parser.add_argument("--apart-from", type=Path, nargs="*", default=[])
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    everything = list(rows(args.data))
    for split in ("tune", "test"):
        chosen = [row for row in everything if row["split"] == split]
        atomic.write(args.out / f"mixed-{split}.jsonl", journal.lines(chosen))
    if found := list(seen(args.out / "mixed-test.jsonl", args.apart_from)):
        raise SystemExit(f"These test problems were seen in training: {', '.join(found)}.")


if __name__ == "__main__":
    main()
