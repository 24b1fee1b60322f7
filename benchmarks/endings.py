"""What each preset would save and lose on recorded thoughts with trial answers, by replaying them.

    python benchmarks/endings.py THOUGHTS.jsonl.gz > benchmarks/results/endings.json

A row is a trace with `probes`, each of which also says whether it is `correct`, and with the row's own `model`,
`problem_id`, reference `answer` and `correct`. docs/results.md has the method.
"""

import sys
from collections import defaultdict
from pathlib import Path

from quality import print_rounded, with_interval

from surefoot.control.request import Request
from surefoot.control.scope import why_open
from surefoot.presets import PRESETS, Steering
from surefoot.records.grades import grades_of
from surefoot.records.traces import read_traces
from surefoot.run.replay import recorded_answers, scene_of
from surefoot.simulate.estimates import PROBE_COST
from surefoot.simulate.playback import Playback

MODELS = ("Qwen3-8B", "DeepSeek-R1-Distill-Qwen-7B")
"""Those whose trial answers have a confidence throughout."""
ANY_VALUE = Request.of("What is the value?")


def outcome(grades, length, played) -> dict:
    right, saved = grades.right_if_ended(played.end), length - (played.end or length) - PROBE_COST * len(played.probes)
    return {"length": length, "saved": saved, "lost": grades.right and not right, "net": right - grades.right}


def summarise(by_problem) -> dict:
    def share(name, of=None):
        return lambda rows: sum(row[name] for row in rows) / sum(row[of] if of else 1 for row in rows)

    statistics = {"saved": share("saved", "length"), "lost": share("lost"), "net": share("net")}
    return {name: with_interval(statistic, by_problem, 1000) for name, statistic in statistics.items()}


def main(path: Path) -> dict:
    found, left_alone, default = defaultdict(lambda: defaultdict(list)), [], Steering.of()
    estimator = default.preset.estimator(default.pool)
    for trace in read_traces(path):
        if trace.fields["model"] not in MODELS or not (grades := grades_of(trace)):
            continue
        scene = scene_of(trace)
        asked, ignored = (Playback(*scene[:2], request, default.detector) for request in (scene.request, ANY_VALUE))
        arms = {name: (Steering.of(name), asked, scene.probes) for name, each in PRESETS.items() if each.calibrated}
        arms |= {"no probes": (default, asked, []), "request ignored": (default, ignored, scene.probes)}
        for name, (steering, playback, probes) in arms.items():
            played = playback.play(steering.policy(), estimator, recorded_answers(probes), None)
            found[name][trace.fields["problem_id"]].append(outcome(grades, len(trace.text), played))
        left_alone.append(why_open(scene.request) is not None)
    counts = {"thoughts": len(left_alone), "problems": len(found["default"]), "left_alone": sum(left_alone)}
    return counts | {"arms": {name: summarise(by_problem) for name, by_problem in found.items()}}


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    print_rounded(main(Path(sys.argv[1])))
