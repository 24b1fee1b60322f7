"""Learning while serving, on a replayed stream from a model that the pool has never seen.

    python benchmarks/online.py CORPUS_FOLDER > benchmarks/results/online.json

The stream is the model's traces of half of its problems. Each is recorded as the proxy would, and labelled by text
signs. The pool is scored on the other half, against the corpus's labels. Then the halves change places.
"""

import random
import sys
from collections import defaultdict
from dataclasses import asdict, replace
from pathlib import Path

from quality import HARDER, print_rounded, with_interval, within

from surefoot import Decision, Pool
from surefoot.control.request import Request
from surefoot.experience.estimators import Regression
from surefoot.experience.pool import WINDOW
from surefoot.experience.table import Table
from surefoot.learn.online import grown, units_in
from surefoot.learn.sources.corpus import read_corpus, units_of
from surefoot.learn.train.detector import train_detector
from surefoot.presets import Steering
from surefoot.records.rows import Row
from surefoot.run.replay import shadow_events

UNSEEN = "DeepSeek-R1-Distill-Qwen-1.5B"
"""With its 8-bit form, it has half of the corpus's necessary checks, so that a gain can be measured."""
SHARE = 0.2
"""Of the replies, left unsteered. The stream is too short for the proxy's 0.05."""


def served(trace, steering, drawn: bool):
    """The units that the learner takes from a reply. It reads none beyond the first cut of one that was not drawn."""
    decisions = [
        asdict(replace(each, neighbours=()))
        for each in shadow_events(trace.thinking, steering, Request.of(prompt=trace.problem))
        if isinstance(each, Decision)
    ]
    fields = {name: getattr(trace, name) for name in ("id", "model", "problem", "thinking")}
    fields |= {"status": "control" if drawn else "steered", "unsteered_share": SHARE, "decisions": decisions}
    fields |= {"version": 1}
    return units_in(Row(trace.id, 0, fields), steering.detector)


def main(folder: Path) -> dict:
    corpus = read_corpus(folder)
    traces = corpus + read_corpus(folder, HARDER)
    own = [trace for trace in traces if trace.model.startswith(UNSEEN)]
    problems = {trace.problem_id for trace in own}
    others = [trace for trace in traces if trace.problem_id not in problems]
    detector = train_detector([trace for trace in corpus if trace.problem_id not in problems])
    seeds = {
        "other models": Pool.build(units_of(others)),
        "a tenth of them": Pool.build(units_of(trace for trace in others if trace.fold(10) == 0)),
    }
    rng, results = random.Random(0), {"traces": len(own), "problems": len(problems)}
    drawn = {trace.id: rng.random() < SHARE for trace in own}
    for name, seed in seeds.items():
        before = replace(Steering.of(), pool=seed, detector=detector)
        rows, added = defaultdict(list), []
        for half in (0, 1):
            stream = [trace for trace in own if trace.fold(2, salt=1) == half]
            units = [u for t in stream for u in served(t, before, drawn[t.id])]
            after = replace(before, pool=grown(seed, Table.of(units, WINDOW, keep_text=False)))
            added.append(len(after.pool) - len(seed))
            estimators = {"before": Regression(before.pool), "after": Regression(after.pool)}
            for trace in (trace for trace in own if trace.fold(2, salt=1) != half):
                for unit in units_of([trace]):
                    row = {when: estimator.estimate(unit).p_unnecessary for when, estimator in estimators.items()}
                    rows[trace.problem_id].append(
                        row | {"group": (trace.model, trace.dataset), "necessary": unit.necessary}
                    )
        results[name] = {
            "units": len(seed),
            "added": added,
            "auc_gain": with_interval(lambda sample: within(sample, "after") - within(sample, "before"), rows),
            **{
                when: {"auc_within": within([row for each in rows.values() for row in each], when)}
                for when in ("before", "after")
            },
        }
    return results


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    print_rounded(main(Path(sys.argv[1])))
