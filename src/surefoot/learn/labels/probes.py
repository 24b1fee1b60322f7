"""Ask a model what it would answer if its thought ended at a given place."""

import math
from contextlib import aclosing
from typing import NamedTuple

from surefoot.control.probing import ANSWER_PROBE
from surefoot.engines.base import Engine, Piece, Sampling
from surefoot.errors import EngineError
from surefoot.evaluate.rollout import INSTRUCTION, messages_for
from surefoot.jobs.progress import Progress
from surefoot.learn.sources.corpus import RawTrace
from surefoot.learn.sources.store import CachedReply, CorpusStore, digest
from surefoot.run.loop import room_to_resume
from surefoot.text.boxes import closing_brace, rest_of_box
from surefoot.text.thinking import HARMONY, TAGS, left_open

_SAMPLING = Sampling(max_tokens=24, temperature=0, logprobs=True)


class ProbedAnswer(NamedTuple):
    answer: str
    confidence: float | None
    """The chance of its least likely token, where the engine tells."""


async def trials(
    rollout: RawTrace, places: set[int], engine: Engine, slot: int | None, store: CorpusStore, progress: Progress
) -> dict[int, ProbedAnswer]:
    """A place has no trial if the thought up to it overflows the window, or the model closes no box there."""
    prompt = await engine.render(rollout.messages or messages_for(rollout.problem, INSTRUCTION, None))
    if not left_open(prompt):
        prompt += (HARMONY if "<|start|>" in prompt else TAGS).opener
    if prompt.endswith(TAGS.opener) and not rollout.thinking[:1].isspace():
        prompt += "\n"
    found = {}
    # From the last place back, so that each prompt is a prefix of what the engine has just read or written.
    for place in sorted(places, reverse=True):
        thought = rollout.thinking[:place]
        key = digest("probe", engine.model, rollout.messages or rollout.problem, thought, ANSWER_PROBE)
        reply = store.replies.get(key)
        if reply is None and (reply := await _ask(key, prompt + thought + ANSWER_PROBE, engine, slot)):
            progress.count(store.add_reply(reply).written)
        if reply and (answer := rest_of_box(reply.text)):
            found[place] = ProbedAnswer(answer, reply.confidence)
    return found


async def _ask(key: str, prompt: str, engine: Engine, slot: int | None) -> CachedReply | None:
    counted = await engine.count(prompt)
    size = counted or len(prompt) // 3
    if not room_to_resume(size + _SAMPLING.max_tokens, engine.window, counted is None):
        return None
    text, logprobs, written, last = "", list[float](), 0, Piece("", 0)
    async with aclosing(engine.complete(prompt, _SAMPLING, slot)) as pieces:
        async for last in pieces:
            text, written = text + last.text, written + last.tokens
            # A token that opens with the closing brace tells of the spacing after the box, and not of the answer.
            closed = closing_brace(text, depth=1)
            if closed is None or closed > len(text) - len(last.text):
                logprobs += last.logprobs
            if closed is not None:
                break
        else:
            if last.finish is None:
                raise EngineError(f"The {engine.kind} engine broke off a probe before its end.")
    confidence = round(math.exp(min(logprobs)), 3) if logprobs else None
    return CachedReply(key, text, size - (last.cached_tokens or 0), written, confidence=confidence)
