"""Ask a model what it would answer if its thought ended at a given place."""

import math
from typing import NamedTuple

from surefoot.control.generation import room_to_resume
from surefoot.control.ledger import guess
from surefoot.control.probes import ANSWER_PROBE, Probe, ProbeReader, of_the_answer
from surefoot.engines.base import Engine, Sampling, Tools
from surefoot.engines.stream import GeneratorStream
from surefoot.evaluate.rollout import INSTRUCTION, messages_for
from surefoot.jobs.progress import Progress
from surefoot.learn.sources.corpus import RawTrace
from surefoot.learn.sources.store import CorpusStore
from surefoot.records.replies import CachedReply, digest
from surefoot.run.driver import run_branch
from surefoot.text.boxes import rest_of_box
from surefoot.text.formats import format_of_prompt, left_open

_PROBE = Probe(max_tokens=24)


class ProbedAnswer(NamedTuple):
    answer: str
    confidence: float | None
    """The chance of its least likely token, where the engine tells."""


async def trials(
    rollout: RawTrace, places: set[int], engine: Engine, slot: int | None, store: CorpusStore, progress: Progress
) -> dict[int, ProbedAnswer]:
    """A place has no trial if the thought up to it overflows the window, or the model closes no box there."""
    prompt = await opening(rollout, engine)
    found = {}
    # From the last place back, so that each prompt is a prefix of what the engine has just read or written.
    for place in sorted(places, reverse=True):
        reply = store.replies.get(key := key_of(rollout, place, engine))
        if not reply and (asked := await ask(_PROBE, prompt + rollout.thinking[:place] + ANSWER_PROBE, engine, slot)):
            progress.count((reply := store.add_reply(cached(key, *asked))).written)
        if reply and (answer := rest_of_box(reply.text)):
            found[place] = ProbedAnswer(answer, reply.confidence)
    return found


def key_of(rollout: RawTrace, place: int, engine: Engine) -> str:
    asked, thought = rollout.messages or rollout.problem, rollout.thinking[:place]
    return digest("probe", engine.model, asked, thought, ANSWER_PROBE, *_tools(rollout))


async def opening(rollout: RawTrace, engine: Engine) -> str:
    """All that comes before its thinking."""
    prompt = await engine.render(rollout.messages or messages_for(rollout.problem, INSTRUCTION, None), _tools(rollout))
    format = format_of_prompt(prompt)
    prompt += "" if left_open(prompt) else format.opener
    if prompt.endswith(format.opener) and not rollout.thinking[:1].isspace():
        prompt += format.gap
    return prompt


def _tools(rollout: RawTrace) -> Tools:
    """Only `collect` is known to keep them in a form that a template takes."""
    return rollout.tools if rollout.task == "tools" and isinstance(rollout.tools, list) else ()


async def ask(probe: Probe, prompt: str, engine: Engine, slot: int | None) -> tuple[ProbeReader, int] | None:
    """What came back, and the prompt's tokens. None if the window has no room."""
    ids = await engine.tokenize(prompt)
    size, reader = len(ids) if ids else guess(prompt), ProbeReader(probe)
    if not room_to_resume(size + probe.max_tokens, engine.window, not ids):
        return None
    sampling = Sampling(max_tokens=probe.max_tokens, temperature=0, logprobs=True)
    await run_branch(GeneratorStream(engine.complete(prompt, sampling, slot)), reader.take)
    return reader, size


def cached(key: str, reader: ProbeReader, size: int) -> CachedReply:
    trial = reader.trial()
    confidence = round(math.exp(min(of_the_answer(trial.logprobs))), 3) if trial.logprobs else None
    return CachedReply(key, trial.text, size - (reader.last.cached_tokens or 0), reader.tokens, confidence=confidence)
