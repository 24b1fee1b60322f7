"""Open the replicas of a run, and find out before it starts whether they can do what its methods need."""

import re
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, aclosing
from hashlib import blake2b

from surefoot.control.legs import Delta
from surefoot.control.request import Messages
from surefoot.engines import connect
from surefoot.engines.base import Engine, Sampling, Tools
from surefoot.engines.network import server_root
from surefoot.errors import EngineError, SurefootError
from surefoot.text.formats import left_closed

PROMPT_ROOM = 1024
"""Tokens of a window that are set aside for the prompt."""
_STREAMS = 64
_HELLO = [{"role": "user", "content": "Hello"}]
_DATE = re.compile(r"\d{1,2} [A-Z][a-z]+ \d{4}|[A-Z][a-z]+ \d{1,2}, \d{4}|\d{4}-\d\d-\d\d")


async def open_engines(
    stack: AsyncExitStack,
    urls: Sequence[str],
    model: str | None,
    window: int,
    slots: int,
    notify: Callable[[str], None],
) -> dict[Engine, str]:
    """Each with its address."""
    engines = {
        await stack.enter_async_context(connect(url, model, window=window, slots=slots, notify=notify)): url
        for url in dict.fromkeys(urls or ["local"])
    }
    if len(models := {engine.model for engine in engines}) > 1:
        raise SurefootError(f"The replicas must serve one model, and these serve {', '.join(sorted(models))}.")
    return engines


def streams_for(engine: Engine, concurrency: int | None) -> int:
    if engine.slots:
        return min(concurrency or engine.slots, engine.slots)
    # Ollama doesn't say how many requests it runs at once, and by default that is one.
    return concurrency or (1 if engine.kind == "Ollama" else _STREAMS)


async def template_digest(engines: Sequence[Engine]) -> str:
    """Of the rendered prompt without its date, so that a run can go on the next day."""
    prompts = {_DATE.sub("", await engine.render(_HELLO)) for engine in engines}
    if len(prompts) > 1:
        raise SurefootError("The replicas have different chat templates.")
    if left_closed(prompt := prompts.pop()):
        raise SurefootError(
            f"The chat template of {engines[0].model} turns thinking off, so there is nothing to compare."
        )
    return blake2b(prompt.encode(), digest_size=8).hexdigest()


async def check(engine: Engine, url: str, model: str | None, template: str) -> None:
    """That a replica which has failed generates again, and has not come back as something else."""
    if server_root(url):
        async with connect(url, model, notify=lambda _: None) as again:
            if (again.model, again.window, await template_digest([again])) != (engine.model, engine.window, template):
                raise EngineError(f"A replica has come back with another model, window or template ({again.model}).")
    if not any(delta.finish for delta in await _try_out(engine)):
        raise EngineError(f"The {engine.kind} engine breaks off its replies.")


async def require_logprobs(engine: Engine, method: str) -> None:
    if not any(delta.logprobs for delta in await _try_out(engine, logprobs=True)):
        raise SurefootError(f"{method} needs log-probabilities, and this {engine.kind} gives none.")


async def require_tools(engine: Engine, messages: Messages, tools: Tools) -> None:
    if await engine.render(messages, tools) == await engine.render(messages):
        raise SurefootError(f"The chat template of {engine.model} leaves out tools, so the model could call none.")


async def _try_out(engine: Engine, logprobs: bool = False) -> list[Delta]:
    prompt, sampling = await engine.render(_HELLO), Sampling(max_tokens=3, temperature=0, logprobs=logprobs)
    async with engine.slot() as slot, aclosing(engine.complete(prompt, sampling, slot)) as deltas:
        return [delta async for delta in deltas]
