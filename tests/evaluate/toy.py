"""A scripted model that reacts to what was injected, and never writes the same thought twice unless it is forked."""

import itertools
import json
import re

from parts import RECHECK, SOLUTION

from surefoot.control.probes import DEER_PROBE
from surefoot.control.rivals import DIFFICULTY_PROBE, DYNASOR_PROBE
from surefoot.engines.base import Sampling
from surefoot.evaluate import benchmarks, methods
from surefoot.evaluate.evaluation import EvalSettings, evaluate
from surefoot.jobs.progress import Progress
from surefoot.records.runs import Folder
from surefoot.text.formats import TAGS

CHECKING = f"{RECHECK} Four times 6 is 24, and 24 minus 5 is 19.\n\nWait, 24 - 5 is 19. So the answer is 19. " + (
    "Counting by sixes gives 6, 12, 18 and 24, and taking 5 away leaves 19. " * 3
)
ANSWER = "She has $\\boxed{19}$ left."
MOVED_ON = " Nineteen it is."


class Toy:
    """Told to hurry, it gets a problem wrong that has the word "tricky" in it."""

    def __init__(self, checking=CHECKING):
        self._takes = itertools.count(100)
        self._thought = f"{SOLUTION}{checking}"

    def __call__(self, prompt):
        question, _, written = prompt.rpartition("<|im_start|>assistant\n")
        if DEER_PROBE in written:
            return "{19}\n</think>\n\nShe has".removeprefix(written.partition(DEER_PROBE)[2])
        if written.endswith(DYNASOR_PROBE):
            return ("19" if "= 19" in written else "hmm") + "} \\]"
        if written.endswith(DIFFICULTY_PROBE):
            return " Yes" if "tricky" in question else " No"
        take = re.match(r"<think>\nTake (\d\d\d)", written)
        whole = f"<think>\nTake {take[1] if take else next(self._takes)} begins. {self._thought}{TAGS.ending}{ANSWER}"
        if whole.startswith(written):
            return whole[len(written) :]
        if TAGS.ending in written:
            answer = ANSWER.replace("19", "20") if "tricky" in question else ANSWER
            return answer.removeprefix(written.partition(TAGS.ending)[2])
        rest = f"{MOVED_ON}{TAGS.ending}{ANSWER}"
        return rest[next(n for n in range(len(rest), -1, -1) if written.endswith(rest[:n])) :]


def problems(folder, *texts, count=0, name="toy"):
    texts = texts or [f"How many pencils are left, number {n}?" for n in range(count or 1)]
    path = folder / f"{name}.jsonl"
    path.write_text(
        "".join(json.dumps({"id": f"p{n}", "problem": t, "answer": 19}) + "\n" for n, t in enumerate(texts))
    )
    return path


async def run(servers, file, named, *, out=None, limit=None, samples=None, seed=0, failing=0, **options):
    """Evaluate in this process. Returns the rollouts by problem, sample and method."""
    out = out or file.with_name("out")
    plan = EvalSettings(
        out=out,
        benchmarks=benchmarks.load([str(file)], None, limit, samples, print),
        methods=methods.choose(filter(None, named.split(",")), [], None),
        engines=[server.url for server in (servers if isinstance(servers, list) else [servers])],
        sampling=Sampling(seed=seed),
        **{"max_tokens": 2000} | options,
    )
    assert await evaluate(plan, Progress()) == failing
    return stored(out)


def stored(out):
    rollouts = [each for _, each in Folder(out).rollouts()]
    found = {(each.id, each.sample, each.method): each for each in rollouts}
    assert len(found) == len(rollouts), "something was done twice"
    return found


async def first(server, folder, named, question="How many pencils are left?", **options):
    """The rollouts of one problem, by method."""
    found = await run(server, problems(folder, question), named, **options)
    return {key[2]: rollout for key, rollout in found.items()}
