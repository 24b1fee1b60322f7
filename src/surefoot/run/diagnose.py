"""Find out by trying whether an engine and its model can be steered."""

import secrets
import time
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Literal, NamedTuple

from surefoot.control.legs import Delta
from surefoot.engines.base import Engine, EngineRequest, Sampling
from surefoot.engines.gateways import Gateway
from surefoot.engines.server import GREETING, ServerEngine
from surefoot.errors import EngineError
from surefoot.presets import SIGNAL
from surefoot.run.capabilities import opening_of, why_no_thought
from surefoot.text.formats import left_open

_QUESTION = "A train covers 84 km in 72 minutes. How many kilometres does it cover in 2 hours?"
_SMALL_WINDOW = 8192
_CACHED_SHARE = 0.7  # caches work in blocks of up to 128 tokens, so the last part of a prompt may be read again
_REWOUND_SHARE = 0.4
_QUICK_SHARE = 0.5
_MEASURABLE_SECONDS = 0.2


class Check(NamedTuple):
    name: str
    status: Literal["ok", "warn", "fail"]
    detail: str


async def diagnose(engine: Engine) -> AsyncIterator[Check]:
    server = engine if isinstance(engine, ServerEngine) else None
    behind = f" behind {server.http.kind}" if server and isinstance(server.http, Gateway) else ""
    yield Check("engine", "ok", f"{engine.kind}{behind}, serving {engine.model}.")
    if engine.window is None:
        yield Check("window", "warn", "The engine doesn't say how many tokens fit.")
    elif engine.window < _SMALL_WINDOW:
        yield Check("window", "warn", f"{engine.window} tokens, which long thoughts outgrow. {engine.window_advice}")
    else:
        yield Check("window", "ok", f"{engine.window} tokens.")
    if server and server.caveat:
        yield (chats := await _chats(server))
        yield Check("limits", "warn", server.caveat)
        if chats.status == "fail":
            return
    async with engine.slot() as slot:
        yield await _thinking(engine, slot)
        async for check in _resuming(engine, slot):
            yield check
    if isinstance(engine, ServerEngine) and (advice := await engine.unlocks()):
        yield Check("tools", "warn", advice)


async def _chats(engine: ServerEngine) -> Check:
    """Whether the proxy can know the prompt of a first turn, and of a later one."""
    later = [*GREETING, {"role": "assistant", "content": "Hello.", "reasoning_content": "Hm."}, *GREETING]
    for messages in (GREETING, later):
        try:
            await engine.prompt_of(EngineRequest(body={"model": engine.card.name, "messages": messages}))
        except EngineError as fault:
            if messages is GREETING:
                return Check("chats", "fail", str(fault))
            return Check("chats", "warn", f"Only for a turn that is sent an earlier thought: {fault}")
    return Check("chats", "ok", "The proxy can render their prompts.")


async def _thinking(engine: Engine, slot: int | None) -> Check:
    prompt = await engine.render([{"role": "user", "content": _QUESTION}])
    deltas, _ = await _take(engine, prompt, slot, 12)
    if opening := opening_of(prompt, "".join(delta.content for delta in deltas)):
        return Check(
            "thinking", "ok", f"In {opening.format.name}, opened by the {'template' if left_open(prompt) else 'model'}."
        )
    return Check("thinking", "fail", await why_no_thought(engine, [{"role": "user", "content": _QUESTION}]))


async def _resuming(engine: Engine, slot: int | None) -> AsyncIterator[Check]:
    """Abort a leg and resume it, as a cut does. The prompt is new to the cache, and several of its blocks long."""
    numbers = ", ".join(str(n * 37 % 101) for n in range(130))
    question = f"List {secrets.token_hex(4)}: {numbers}. Add these up."
    prompt = await engine.render([{"role": "user", "content": question}])
    first, cold = await _take(engine, prompt, slot, 64, abort_after=4)
    resumed, warm = await _take(engine, f"{prompt}{''.join(delta.content for delta in first)} {SIGNAL}\n\n1.", slot, 4)
    if not resumed or resumed[-1].finish is None:
        yield Check("resume", "fail", "The engine broke off when it was asked to continue an unfinished reply.")
        return
    yield Check("resume", "ok", "An aborted reply goes on from raw text.")
    total, cached = resumed[-1].prompt_tokens, resumed[-1].cached_tokens
    timing = f"the first token took {warm:.2f} s, against {cold:.2f} s for a new prompt"
    if total and cached is not None:
        hit, evidence = cached >= _CACHED_SHARE * total, f"{cached} of {total} tokens came from the cache"
    elif cold < _MEASURABLE_SECONDS:
        yield Check("cache", "warn", f"Can't tell whether resuming hits it: {timing}. {engine.cache_advice}")
        return
    else:
        hit, evidence = warm < _QUICK_SHARE * cold, timing
    if hit:
        yield Check("cache", "ok", f"Resuming hits it: {evidence}.")
        if cached is not None:
            yield await _rewinding(engine, prompt[: prompt.rfind(numbers) + len(numbers) * 3 // 4], slot)
    else:
        yield Check("cache", "warn", f"Resuming misses it, so each cut is slow: {evidence}. {engine.cache_advice}")


async def _rewinding(engine: Engine, start: str, slot: int | None) -> Check:
    """A model that keeps only checkpoints finds a prompt's end, as above, and little before or after it."""
    figures = (await _take(engine, f"{start} {SIGNAL}", slot, 1))[0][-1:] or [Delta()]
    total, cached = figures[0].prompt_tokens or 0, figures[0].cached_tokens or 0
    evidence = f"going on from the middle of a text read {total - cached} of its {total} tokens again"
    if cached >= _REWOUND_SHARE * total > 0:
        return Check("rewind", "ok", f"The cache keeps every place: {evidence}.")
    return Check("rewind", "warn", f"Cuts and probes may be slow: {evidence}. {engine.rewind_advice}")


async def _take(
    engine: Engine, prompt: str, slot: int | None, tokens: int, abort_after: int | None = None
) -> tuple[list[Delta], float]:
    """Some deltas of a completion, and the seconds until the first."""
    taken: list[Delta] = []
    start, waited = time.perf_counter(), 0.0
    async with aclosing(engine.complete(prompt, Sampling(max_tokens=tokens, temperature=0), slot)) as deltas:
        async for delta in deltas:
            waited = waited or time.perf_counter() - start
            taken.append(delta)
            if len(taken) == abort_after:
                break
    return taken, waited
