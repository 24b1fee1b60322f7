"""How often the rules can compare two real replies, and how often they are wrong. No judge is asked.

    python benchmarks/comparing.py THOUGHTS_FOLDER [--tune] > benchmarks/results/comparing.json

A pair is two graded replies to one problem. If one is right and one wrong, "same" is false. If both are right,
"changed" is taken to be false. A third of the recorded problems are for tuning, and the rest are reported.
"""

import json
import sys
from collections import Counter, defaultdict
from itertools import combinations
from pathlib import Path
from zlib import crc32

from quality import print_rounded

from surefoot.audit.compare import Answer, by_rule
from surefoot.control.request import Request
from surefoot.records.rows import read_rows
from surefoot.text.splitter import answer_of

HERE = Path(__file__).parent
MOST_REPLIES = 6  # to a problem


def is_for_tuning(problem):
    return crc32(f"audit {problem}".encode()) % 3 == 0


def recorded(folder, tuning):
    for file in ("probed", "labelled", "unlabelled"):
        for row in (each.fields for each in read_rows(folder / f"{file}.jsonl.gz")):
            if is_for_tuning(row["problem_id"]) == tuning and row["correct"] is not None and row["finished"]:
                request = Request.of(row["problem"], tools=row.get("tools"))
                yield row["domain"], row["problem_id"], request, Answer(row["response"] or ""), row["correct"]


def live():
    """The problems that were written for surefoot. The text of the others is not in the repository."""
    problems = {row["id"]: row for row in map(json.loads, (HERE / "data/mixed.jsonl").read_text().splitlines())}
    for row in map(json.loads, (HERE / "results/mixed/rollouts.jsonl").read_text().splitlines()):
        if "from" not in (problem := problems[row["id"]]) and row.get("text") and row["finish"] == "stop":
            asked = problem.get("messages") or problem["problem"]
            request = Request.of(asked, tools=problem.get("tools"), schema=problem.get("schema"))
            yield "SmolLM3", row["id"], request, Answer(answer_of(row["text"])), row["verdict"] == "correct"


def pairs(replies):
    problems = defaultdict(list)
    for group, problem, request, answer, right in replies:
        problems[group, problem].append((request, answer, bool(right)))
    for (group, problem), each in problems.items():
        for (request, a, first), (_, b, second) in combinations(each[:MOST_REPLIES], 2):
            yield group, problem, request, a, b, first + second


def measure(replies):
    counts, problems = defaultdict(Counter), defaultdict(set)
    for group, problem, request, a, b, right in pairs(replies):
        found = by_rule(request, a, b)
        outcome = found.outcome if found else "not comparable"
        problems[group].add(problem)
        counts[group].update(pairs=1, identical=a.text.strip() == b.text.strip())
        if outcome != "not comparable":
            counts[group].update(compared=1, one_right=right == 1, false_same=right == 1 and outcome == "same")
            counts[group].update(both_right=right == 2, false_changed=right == 2 and outcome == "changed")
    return {
        group: {"problems": len(problems[group])} | {k: int(v) for k, v in c.items()} for group, c in counts.items()
    }


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    tuning = "--tune" in sys.argv
    print_rounded(measure([*recorded(Path(sys.argv[1]), tuning), *(() if tuning else live())]))
