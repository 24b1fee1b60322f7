"""Detector, answer tracker and estimators, by five-fold cross-validation grouped by problem.

    python benchmarks/quality.py CORPUS_FOLDER > benchmarks/results/quality.json

Everything, the detector's thresholds included, is fitted on four folds and scored on the fifth.
"""

import json
import random
import sys
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.stats import rankdata

from surefoot import Decision, Pool, replay
from surefoot.control.decider import NO_RECHECK
from surefoot.control.request import Request
from surefoot.experience.estimators import Regression, Vote
from surefoot.learn.sources.corpus import read_corpus, units_of
from surefoot.learn.train.detector import train_detector
from surefoot.learn.train.scoring import count_onsets
from surefoot.presets import Steering
from surefoot.run.replay import shadow_events

FOLDS = 5
TAUS = (0.6, 0.7, 0.8, 0.85, 0.9, 0.95)
ESTIMATES = ("default", "vote", "vote_1200", "default_without_text", "default_7_to_3", "vote_7_to_3")
HARDER = Path(__file__).parent / "data" / "harder-labels.jsonl"
"""Model-made labels of the corpus's longer traces, for which it has none. The pool learns from them too."""
FEWEST = 20
"""Necessary rechecks of a model, for it to be left out and scored."""


class Noting:
    """Passes a detector through, noting the candidate answer and where it came to be known."""

    slow = False

    def __init__(self, detector):
        self._reader, self.candidate, self.known_at = detector.reader(), None, float("inf")

    def reader(self):
        return self

    def read(self, sentence):
        reading = self._reader.read(sentence)
        if reading.candidate:
            self.candidate, self.known_at = reading.candidate, sentence.start
        return reading


def score_tracker(trace, noted) -> Counter:
    counts = Counter(traces=1, found=noted.candidate is not None)
    if noted.candidate and trace.first_answer:
        counts["same_sentence"] = (
            noted.candidate.start < trace.first_answer[1] and trace.first_answer[0] < noted.candidate.end
        )
    for check in trace.rechecks:
        start = check.onsets[0][0]
        said, truly = noted.known_at <= start, trace.answered_by(start)
        counts.update(said=said, truly=truly, both=said and truly)
    return counts


def at_onsets(events) -> list[Decision]:
    return [each for each in events if isinstance(each, Decision) and each.recheck != NO_RECHECK]


def auc(necessary, p) -> float:
    return float((rankdata(-p)[necessary > 0].mean() - (necessary.sum() + 1) / 2) / (len(p) - necessary.sum()))


def within(rows, column) -> float:
    """AUC within each model and data set, averaged with each group weighted by its necessary rechecks."""
    groups = defaultdict(list)
    for row in rows:
        groups[row["group"]].append((row["necessary"], row[column]))
    areas, weights = [], []
    for necessary, p in (np.array(group).T for group in groups.values()):
        if 0 < necessary.mean() < 1:
            areas.append(auc(necessary, p))
            weights.append(necessary.sum())
    return float(np.average(areas, weights=weights))


def with_interval(statistic, by_problem: dict, rounds: int = 200) -> dict:
    """A statistic of all the problems' items, with its 95% bootstrap interval over problems."""
    problems, rng = list(by_problem.values()), np.random.default_rng(0)
    samples = (
        [item for i in rng.integers(len(problems), size=len(problems)) for item in problems[i]] for _ in range(rounds)
    )
    interval = np.quantile([statistic(sample) for sample in samples], [0.025, 0.975])
    return {"value": statistic([item for items in problems for item in items]), "interval": interval.tolist()}


def f1(counts) -> float:
    return 2 * sum(c["hit"] for c in counts) / sum(c["fired"] + c["onsets"] for c in counts)


def describe_estimator(by_problem, column) -> dict:
    rows = [row for items in by_problem.values() for row in items]
    necessary, p = np.array([row["necessary"] for row in rows]), np.array([row[column] for row in rows])
    return {
        "auc_within": with_interval(lambda sample: within(sample, column), by_problem),
        "auc_pooled": auc(necessary, p),
        "skips_unnecessary_and_necessary": {
            tau: [(p[~necessary] > tau).mean(), (p[necessary] > tau).mean()] for tau in TAUS
        },
    }


def thinned(units: list) -> list:
    """A random 7:3 subset, as the paper's pool is."""
    necessary = [unit for unit in units if unit.necessary]
    return necessary + random.Random(0).sample([unit for unit in units if not unit.necessary], len(necessary) * 7 // 3)


def unfamiliar() -> dict:
    """The shipped pool on model-written traces. The test was designed with the odd-numbered ones in view."""
    counts = defaultdict(Counter)
    for line in (Path(__file__).parent / "data" / "unfamiliar.jsonl").read_text("utf-8").splitlines()[1::2]:
        row = json.loads(line)
        found = at_onsets(replay(row["thinking"]))
        counts[row["kind"]].update("familiar" if each.familiar else "unfamiliar" for each in found)
    return counts


def each_model_left_out(traces) -> dict:
    """With all traces of its problems. A model's quantised form counts as the same one."""
    by_model, results, every = defaultdict(list), {}, defaultdict(list)
    for trace in traces:
        by_model[trace.model.partition(" (")[0]].append(trace)
    for model, own in sorted(by_model.items()):
        if (necessary := sum(unit.necessary for unit in units_of(own))) < FEWEST:
            continue
        print(f"Without {model}", file=sys.stderr)
        problems, rows = {trace.problem_id for trace in own}, defaultdict(list)
        pool = Pool.build(units_of(trace for trace in traces if trace.problem_id not in problems), keep_text=True)
        for trace in own:
            for unit in units_of([trace]):
                p = Regression(pool).estimate(unit).p_unnecessary
                row = {"group": (trace.model, trace.dataset), "necessary": unit.necessary, "p": p}
                rows[trace.problem_id].append(row)
                every[trace.problem_id].append(row)
        area = within([row for each in rows.values() for row in each], "p")
        results[model] = {"problems": len(rows), "necessary": necessary, "auc_within": area}
    return results | {"all": with_interval(lambda sample: within(sample, "p"), every)}


def main(folder: Path) -> dict:
    corpus, harder = read_corpus(folder), read_corpus(folder, HARDER)
    onsets, tracker = defaultdict(list), Counter()
    rechecks, harder_rechecks = defaultdict(list), defaultdict(list)
    for fold in range(FOLDS):
        print(f"Fold {fold + 1} of {FOLDS}", file=sys.stderr)
        seen, more = ([trace for trace in traces if trace.fold(FOLDS) != fold] for traces in (corpus, harder))
        detector, units = train_detector(seen), list(units_of(seen + more))
        pool, thin_pool = Pool.build(units, keep_text=True), Pool.build(thinned(units), keep_text=True)
        wide, private = Vote(Pool.build(units, keep_text=True, window=1200)), Regression(Pool.build(units))
        for trace in (trace for trace in corpus + harder if trace.fold(FOLDS) == fold):
            noted, is_harder = Noting(detector), trace.selection == "hard"
            events = shadow_events(trace.thinking, replace(Steering.of(), pool=thin_pool, detector=noted), Request())
            if not is_harder:
                found = [(each.start, each.end) for each in at_onsets(events)]
                onsets[trace.problem_id].append(count_onsets(trace, found))
                tracker.update(score_tracker(trace, noted))
            for unit in units_of([trace]):
                # As in use, whether there is an answer comes from the tracker and not from the labels.
                since = sum(noted.known_at <= check.onsets[0][0] for check in trace.rechecks[: unit.earlier])
                recheck = replace(unit, answered=noted.known_at <= unit.position, since_answer=since)
                estimate, thin = (Regression(each).estimate(recheck) for each in (pool, thin_pool))
                far = wide.estimate(recheck).vote
                (harder_rechecks if is_harder else rechecks)[trace.problem_id].append(
                    {
                        "group": (trace.model, trace.dataset),
                        "necessary": unit.necessary,
                        "default": estimate.p_unnecessary,
                        "default_without_text": private.estimate(recheck).p_unnecessary,
                        "vote": 0.7 if estimate.vote is None else estimate.vote,
                        "vote_1200": 0.7 if far is None else far,
                        "default_7_to_3": thin.p_unnecessary,
                        "vote_7_to_3": 0.7 if thin.vote is None else thin.vote,
                        "abstains": estimate.doubt is not None,
                    }
                )
    total = Counter()
    for counts in (counts for items in onsets.values() for counts in items):
        total.update(counts)
    rows = [row for items in rechecks.values() for row in items]
    return {
        "traces": len(corpus),
        "problems": len(onsets),
        "detector": {
            "onsets": total["onsets"],
            "f1": with_interval(f1, onsets),
            "precision": total["hit"] / total["fired"],
            "recall": total["hit"] / total["onsets"],
            "fires_on_rethinks": total["on_rethinks"] / total["rethinks"],
        },
        "tracker": {
            "precision_at_rechecks": tracker["both"] / tracker["said"],
            "recall_at_rechecks": tracker["both"] / tracker["truly"],
            "names_the_first_answer": tracker["same_sentence"] / tracker["found"],
        },
        "necessity": {
            "rechecks": len(rows),
            "necessary": sum(row["necessary"] for row in rows),
            **{name: describe_estimator(rechecks, name) for name in ESTIMATES},
            "gain_at_1200": with_interval(
                lambda sample: within(sample, "vote_1200") - within(sample, "vote"), rechecks
            ),
            "harder": {name: describe_estimator(harder_rechecks, name)["auc_within"] for name in ESTIMATES[:4]},
            "model_left_out": each_model_left_out(corpus + harder),
            "abstains": np.mean([row["abstains"] for row in rows]),
        },
        "unfamiliar": unfamiliar(),
    }


def print_rounded(results: dict) -> None:
    print(json.dumps(json.loads(json.dumps(results), parse_float=lambda number: round(float(number), 4)), indent=1))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    print_rounded(main(Path(sys.argv[1])))
