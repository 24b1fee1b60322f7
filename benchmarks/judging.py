"""A judge's filter and outcome by themselves: on a corpus's own onsets, whatever the judge would have extracted.

    python benchmarks/judging.py CORPUS_FOLDER JUDGE_URL CACHE_FOLDER

It is for short traces, such as the excerpts of `samples.py`. The judge's thinking is turned off.
"""

import asyncio
import json
import random
import sys
from dataclasses import asdict
from pathlib import Path

from surefoot.errors import UnansweredError
from surefoot.jobs.judge import JudgeSettings, open_judge
from surefoot.jobs.progress import Progress
from surefoot.learn.labels.agreement import Agreement
from surefoot.learn.labels.prompts import FILTER, OUTCOME
from surefoot.learn.sources.corpus import read_corpus
from surefoot.learn.sources.store import open_store
from surefoot.learn.train.recipes import onsets_of, starts
from surefoot.text.sentences import split


def questions(trace):
    """The last recheck's outcome, its onset, and a sentence that is none."""
    text, check = trace.thinking, trace.rechecks[-1]
    start, end = check.onsets[0][0], check.onsets[-1][1]
    yield OUTCOME, {"before": text[:start], "onset": text[start:end], "after": text[end:]}, check.outcome
    yield FILTER, {"sentence": text[slice(*check.onsets[0])]}, "yes"
    if others := [each.text for each in split(text) if not starts(each, onsets_of(trace))]:
        yield FILTER, {"sentence": random.Random(0).choice(others)}, "no"


async def verdict(judge, task, texts):
    try:
        return task.choice(await judge.ask(task.messages(**texts))) or "unparsed"
    except UnansweredError:
        return "unparsed"


async def main(folder, url, cache):
    settings = JudgeSettings(url=url, extra={"chat_template_kwargs": {"enable_thinking": False}}, reply_tokens=100)
    asked, found = [each for trace in read_corpus(Path(folder)) for each in questions(trace)], {}
    with open_store(Path(cache)) as store:
        async with open_judge(settings, store, Progress()) as judge:
            for task in (OUTCOME, FILTER):
                own = [(texts, label) for each, texts, label in asked if each is task]
                said = [await verdict(judge, task, texts) for texts, _ in own]
                labels = [label for _, label in own]
                found[task.name] = asdict(Agreement.of(dict(enumerate(labels)), dict(enumerate(said))))
    return found


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    print(json.dumps(asyncio.run(main(*sys.argv[1:])), indent=1))
