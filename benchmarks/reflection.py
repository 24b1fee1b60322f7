"""`surefoot analyze` on thoughts of the paper's four models, model-labelled in data/reflection-labels.jsonl.

    python benchmarks/reflection.py THOUGHTS_FOLDER > benchmarks/results/reflection.json

The 50 thoughts are drawn at random (seed 0) from those of at most 30,000 characters, one a problem: 8 on MATH-500,
6 on AMC23 and 6 on AIME24 for each of Qwen3-8B and R1-Distill-Qwen-7B, 4 riddles for QwQ-32B, and 6 medical questions
for gpt-oss-20b. Steps are labelled by the rules of the paper's Appendix E.
"""

import json
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import asdict
from pathlib import Path

import numpy as np
from quality import print_rounded

from surefoot.learn.sources.corpus import LABELS, TRACES
from surefoot.records.rows import read_rows
from surefoot.report.statistics import shares

GIVEN = Path(__file__).parent / "data" / "reflection-labels.jsonl"
FIELDS = ("id", "problem_id", "model", "dataset", "problem", "thinking")
PAPERS_SETS = ("math500", "amc23", "aime24")


def analyzed(labels, thoughts):
    with tempfile.TemporaryDirectory() as scratch:
        for name, rows in ((LABELS, labels), (TRACES, thoughts.values())):
            Path(scratch, name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return json.loads(subprocess.check_output([sys.executable, "-m", "surefoot", "analyze", scratch, "--json"]))


def by_step(labels):
    """The paper's two ratios of steps, which `analyze` doesn't give: its `only_confirm` counts whole rechecks."""
    counts = [Counter(kind for _, _, kind in row["steps"]) for row in labels]
    confirming, correcting, reflecting = np.array([(n["confirmatory"], n["corrective"], n.total()) for n in counts]).T
    rechecks, only_confirm = shares([(confirming + correcting, reflecting), (confirming, confirming + correcting)])
    return {"rechecks": asdict(rechecks), "only_confirm": asdict(only_confirm)}


def main(folder):
    labels = {row["id"]: row for row in map(json.loads, GIVEN.read_text().splitlines())}
    thoughts = {
        row.fields["id"]: {name: row.fields[name] for name in FIELDS}
        for file in ("probed.jsonl.gz", "unlabelled.jsonl.gz")
        for row in read_rows(folder / file, sys.exit)
        if row.fields["id"] in labels
    }
    maths, models = [], {}
    for key, row in labels.items():
        models.setdefault(thoughts[key]["model"], []).append(row)
        if thoughts[key]["dataset"] in PAPERS_SETS:
            maths.append(row)
    return {
        "characters": sum(len(thought["thinking"]) for thought in thoughts.values()),
        "analysis": analyzed(labels.values(), thoughts),
        "by_step": {name: by_step(rows) for name, rows in (models | {"mathematics": maths}).items()},
        "mathematics": analyzed(maths, thoughts)["overall"],
        "mathematics_without_step_labels": analyzed([row | {"steps": None} for row in maths], thoughts)["overall"],
    }


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    print_rounded(main(Path(sys.argv[1])))
