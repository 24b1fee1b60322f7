"""What each preset would save and lose on recorded thoughts with trial answers, by replaying them.

    python benchmarks/endings.py THOUGHTS.jsonl.gz > benchmarks/results/endings.json

A row is a trace with `probes`, each of which also says whether it is `correct`, and with the row's own `model`,
`problem_id`, reference `answer` and `correct`. docs/results.md has the method.
"""

import re
import sys
from collections import Counter, defaultdict
from pathlib import Path

import losses
from quality import print_rounded, with_interval

from surefoot import Decision
from surefoot.control.controller import Parts
from surefoot.control.request import Request
from surefoot.control.scope import why_open
from surefoot.presets import PRESETS, Steering
from surefoot.records.rows import read_rows
from surefoot.records.traces import read_traces
from surefoot.run.replay import recorded_answers, simulate
from surefoot.text.formats import TAGS

MODELS = ("Qwen3-8B", "DeepSeek-R1-Distill-Qwen-7B")
"""Those whose trial answers have a confidence throughout."""
PROBE_CHARACTERS = 60
ANY_VALUE = Request.of("What is the value?")


def is_right_at(row, offset) -> bool:
    """By the trial answer on either side. In a right thought, the form on which they settle is right too."""
    trials = [
        ("".join(each["answer"].split()), each) for each in row["probes"] if re.search(r"\d", each["answer"] or "")
    ]
    last = Counter(form for form, _ in trials[-max(3, len(trials) // 10) :])
    settled = {form for form, count in last.items() if row["correct"] and count >= max(2, last.total() / 2)}
    before, after = ([pair for pair in trials if (pair[1]["at"] > offset) == later] for later in (False, True))
    return any(each["correct"] or form in settled for form, each in before[-1:] + after[:1])


def outcome(row, events) -> dict:
    decisions = [event for event in events if isinstance(event, Decision)]
    end = next((each.end for each in decisions if each.action == "end"), None)
    right, length = row["correct"] if end is None else is_right_at(row, end), len(row["thinking"])
    probes = sum(each.trial is not None for each in decisions)
    saved = length - (end or length) - PROBE_CHARACTERS * probes
    return {"length": length, "saved": saved, "lost": row["correct"] and not right, "net": right - row["correct"]}


def summarise(by_problem) -> dict:
    def share(name, of=None):
        return lambda rows: sum(row[name] for row in rows) / sum(row[of] if of else 1 for row in rows)

    statistics = {"saved": share("saved", "length"), "lost": share("lost"), "net": share("net")}
    return {name: with_interval(statistic, by_problem, 1000) for name, statistic in statistics.items()}


def main(path: Path) -> dict:
    found, left_alone, default = defaultdict(lambda: defaultdict(list)), [], Steering.of()
    for trace, row in zip(read_traces(path), (row.fields for row in read_rows(path)), strict=True):
        if row["model"] not in MODELS or not re.fullmatch(r"-?\d+(\.0)?", row["answer"]):
            continue
        request, answerer = Request.of_body(trace.request), recorded_answers(trace.probes)
        parts = losses.remembering(*default.parts(request)[:2])
        arms = {name: (Steering.of(name), request, answerer) for name, each in PRESETS.items() if each.calibrated}
        arms |= {"no probes": (default, request, None), "request ignored": (default, ANY_VALUE, answerer)}
        for name, (steering, asked, answers) in arms.items():
            events = simulate(trace.text, TAGS, Parts(*parts, steering.policy(), asked), answers)
            found[name][row["problem_id"]].append(outcome(row, events))
        left_alone.append(why_open(request) is not None)
    counts = {"thoughts": len(left_alone), "problems": len(found["default"]), "left_alone": sum(left_alone)}
    return counts | {"arms": {name: summarise(by_problem) for name, by_problem in found.items()}}


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    print_rounded(main(Path(sys.argv[1])))
