"""Two small corpora on which a slow model can be tried as a labeller. Half of each is chosen for a necessary recheck.

    python benchmarks/samples.py CORPUS_FOLDER OUTPUT_FOLDER

`excerpts` has passages around one recheck each, for a judge.
"""

import random
import sys
from itertools import chain
from pathlib import Path

import msgspec

from surefoot.learn.sources.corpus import LABELS, TRACES, LabelledRecheck, read_corpus
from surefoot.records import journal
from surefoot.text.sentences import split

EACH, BEFORE, LONGEST = 8, 250, 500


def excerpt(trace, check):
    start = next(each.start for each in split(trace.thinking) if each.start >= check.onsets[0][0] - BEFORE)

    def moved(spans):
        return [(a - start, b - start) for a, b in spans if start <= a and b <= check.end]

    checks = [LabelledRecheck(moved(c.onsets), c.end - start, c.outcome) for c in trace.rechecks if moved(c.onsets)]
    return msgspec.structs.replace(
        trace,
        id=f"{trace.id}-{start}",
        thinking=trace.thinking[start : check.end],
        rechecks=checks,
        rethinks=moved(trace.rethinks),
        corrections=moved(trace.corrections),
        first_answer=None,
    )


def write(folder, first, second):
    folder.mkdir(parents=True)
    traces = list(chain(*zip(first, second, strict=True)))  # in turns, so that any --limit takes both kinds
    for name in (TRACES, LABELS):
        journal.append(folder / name, *traces)


def main(source, out):
    corpus, drawn = read_corpus(source), []
    for outcome in ("necessary", "unnecessary"):
        short = [
            (t, c) for t in corpus for c in t.rechecks if c.outcome == outcome and c.end - c.onsets[0][0] < LONGEST
        ]
        drawn.append([excerpt(*pair) for pair in random.Random(0).sample(short, EACH)])
    write(out / "excerpts", *(kind[2:] for kind in drawn))  # the prompts were tried on the first ones


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*map(Path, sys.argv[1:]))
