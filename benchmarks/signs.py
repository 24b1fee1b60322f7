"""The labels that text signs alone give, against a corpus's own, and what a pool made of them is worth.

    python benchmarks/signs.py CORPUS_FOLDER > benchmarks/results/signs.json

The signs were written with three fifths of the problems in view. Everything here is scored on the other two.
"""

import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

from quality import print_rounded, with_interval, within

from surefoot import Pool
from surefoot.experience.estimators import Regression
from surefoot.learn.analysis.analysis import analyse
from surefoot.learn.labels.agreement import Agreement, labels_in
from surefoot.learn.sources.corpus import read_corpus, stream_corpus, units_of


def is_unseen(trace):
    return trace.fold(5) > 2


def worth(learned, tested):
    """A pool's AUC against the corpus's labels, within each model and data set."""
    pool, by_problem = Pool.build(units_of(learned)), {}
    for trace in tested:
        for unit in units_of([trace]):
            row = {"group": (trace.model, trace.dataset), "necessary": unit.necessary}
            by_problem.setdefault(trace.problem_id, []).append(
                row | {"p": Regression(pool).estimate(unit).p_unnecessary}
            )
    return {"units": len(pool), "auc_within": with_interval(lambda rows: within(rows, "p"), by_problem)}


def main(folder):
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run([sys.executable, "-m", "surefoot", "annotate", folder, "--out", scratch], stdout=2, check=True)
        ours = list(stream_corpus(Path(scratch)))
    theirs = read_corpus(Path(folder))
    tested = [trace for trace in theirs if is_unseen(trace)]
    same = {trace.id for trace in tested if trace.selection == "random"}
    labelled = {trace.id for trace in theirs}
    return {
        "outcomes": asdict(Agreement.of(*(labels_in(filter(is_unseen, each), "outcome") for each in (theirs, ours)))),
        "confirmatory_tokens": {
            name: asdict(analyse(t for t in traces if t.id in same).overall.shares["confirmatory_tokens"])
            for name, traces in (("corpus", theirs), ("signs", ours))
        },
        "pools": {
            "corpus": worth([trace for trace in theirs if not is_unseen(trace)], tested),
            "signs": worth([trace for trace in ours if not is_unseen(trace) and trace.id in labelled], tested),
            "signs_on_every_trace": worth([trace for trace in ours if not is_unseen(trace)], tested),
        },
    }


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    print_rounded(main(sys.argv[1]))
