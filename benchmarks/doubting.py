"""What learning from audits does on recorded mathematics, on problems that it has not seen.

    python benchmarks/doubting.py THOUGHTS_FOLDER > benchmarks/results/doubting.json

Half of the problems are audited in three rounds, each under the doubts of the last. An audit has no noise here, and
finds a change where the trial answer at the cut is not the final one. The rest of the problems are then played with
and without what was learned. In the made traffic, every ending of one model's thoughts changes the answer, and the
learner is not told which model wrote a thought.
"""

import sys
from dataclasses import asdict, replace
from pathlib import Path
from zlib import crc32

import numpy as np
from guarding import HEADLINE, OUT, read
from quality import print_rounded

from surefoot.control.events import Decision
from surefoot.learn.policy.doubting import taught
from surefoot.presets import Steering
from surefoot.report.statistics import shares
from surefoot.run.replay import recorded_answers, scene_of, simulate
from surefoot.settle.doubts import Doubts

ROUNDS = 3
TRAFFIC = {"default": (0.02, None), "max_loss 0.1": (0.1, None), "made harm": (0.02, HEADLINE[1])}


def problem_of(thought):
    return crc32(thought.trace.fields["problem_id"].encode())


def play(thought, steering, harmed):
    """Its length, the characters saved, whether the answer changed, and the policy."""
    scene = scene_of(thought.trace)
    parts = steering.parts(scene.request)
    events = simulate(scene.output, scene.opened, parts, recorded_answers(scene.probes))
    end = next((each.end for each in events if isinstance(each, Decision) and each.action == "end"), None)
    length = len(thought.trace.text)
    if end is None:
        return length, 0, False, None
    changed = thought.final != OUT and (thought.trace.fields["model"] == harmed or thought.at(end) != thought.final)
    return length, max(0, length - end), changed, parts.policy


def figures(thoughts, steering, harmed):
    problems = np.unique([*map(problem_of, thoughts)], return_inverse=True)[1]
    played = np.array([play(each, steering, harmed)[:3] for each in thoughts], float)
    length, saved, changed = (np.bincount(problems, column) for column in played.T)
    found = shares([(saved, length), (changed, np.bincount(problems))])
    return {name: asdict(each) for name, each in zip(("saved", "changed"), found, strict=True)}


def learned(audited, tested, max_loss, harmed):
    steering, doubts = Steering.of(max_loss=max_loss), Doubts()
    for turn in range(ROUNDS):
        endings = []
        for number, thought in list(enumerate(audited))[turn::ROUNDS]:
            *_, changed, policy = play(thought, replace(steering, doubts=doubts.held), harmed)
            if policy and policy.grounds is not None:
                kind = policy.need(None).kind
                marks = {"kind": kind, "problems": problem_of(thought), "ids": number}
                endings.append(marks | {"grounds": policy.grounds.tolist(), "excess": float(changed)})
        doubts = taught(doubts, endings)
    before = figures(tested, steering, harmed)
    after = figures(tested, replace(steering, doubts=doubts.held), harmed) if doubts.held else before
    audits = sum(len(each.ids) for each in doubts.audited.values())
    return {"audits": audits, "doubted": sorted(doubts.held), "before": before, "after": after}


def main(folder):
    thoughts = [each for each in read(folder, False) if each.trace.fields["model"] in HEADLINE]
    audited, tested = ([each for each in thoughts if problem_of(each) >> 8 & 1 == half] for half in (0, 1))
    sizes = {"audited": len(audited), "tested": len(tested)}
    return sizes | {name: learned(audited, tested, *each) for name, each in TRAFFIC.items()}


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    print_rounded(main(Path(sys.argv[1])))
