"""The ways to the engine that are compared, and the proxies that some of them need."""

import asyncio
import json
import os
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

from surefoot.engines.base import Body
from surefoot.engines.http import Http
from surefoot.engines.server import ServerEngine
from surefoot.errors import SurefootError
from surefoot.presets import Steering
from surefoot.serve.bench import uncut

DIRECT, STEERED, BUDGET, WATCHED, PROBED = "direct", "steered", "budget", "watched", "probed"
UNCUT = (WATCHED, PROBED)
_KEY = "SUREFOOT_API_KEY"


@dataclass(frozen=True)
class Arm:
    name: str
    http: Http
    fields: Body
    """What it sets in every request."""


def proxy_flags(settings: dict[str, Any], more: Sequence[str], overhead: bool) -> dict[str, list[str]]:
    """By arm. `settings` are arguments of `Steering.of`."""

    def flags(given: Mapping[str, Any]) -> list[str]:
        return [f"--{name.replace('_', '-')}={value}" for name, value in given.items() if value is not None]

    probes, steered = Steering.of(**settings).preset.calibrated, [*flags(settings), *more]
    arms = {STEERED: steered}
    if overhead:
        arms[WATCHED] = [*steered, "--control=1"]
    if overhead and probes:
        files = {name: settings[name] for name in ("pool", "detector")}
        arms[PROBED] = [*flags(files), *more, f"--policy={uncut.spelled(settings)}"]
    return arms


@asynccontextmanager
async def opened(
    engine: ServerEngine, url: str, proxies: Mapping[str, Sequence[str]], budget: int | None
) -> AsyncIterator[list[Arm]]:
    usual = {"model": engine.card.name, "stream": True, "stream_options": {"include_usage": True}}
    arms = [Arm(DIRECT, engine.http, usual)]
    if budget is not None:
        if not engine.budget_field:
            raise SurefootError(f"{engine.kind} has no thinking budget that a request can set: leave out --budget.")
        arms.append(Arm(BUDGET, engine.http, usual | {engine.budget_field: budget}))
    async with AsyncExitStack() as stack:
        for name, flags in proxies.items():
            address = await stack.enter_async_context(_proxy(url, flags))
            http = Http(address, os.environ.get(_KEY), "proxy", direct=True)
            stack.push_async_callback(http.close)
            arms.append(Arm(name, http, usual))
        yield arms


@asynccontextmanager
async def _proxy(upstream: str, flags: Sequence[str]) -> AsyncIterator[str]:
    """It takes no setting from variables or files, which may be those of a proxy in service, with its records."""
    env = {name: value for name, value in os.environ.items() if name == _KEY or not name.startswith("SUREFOOT_")}
    command = (sys.executable, "-P", "-m", "surefoot", "serve", f"--config={os.devnull}", f"--upstream={upstream}")
    quiet, piped = asyncio.subprocess.DEVNULL, asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        *command, "--port=0", "--drain=0", *flags, stdin=quiet, stdout=quiet, stderr=piped, env=env
    )
    assert process.stderr
    draining = None
    try:
        address = await _address(process.stderr)
        draining = asyncio.create_task(_drain(process.stderr))
        yield address
    finally:
        with suppress(ProcessLookupError):
            process.terminate()
        await (draining or _drain(process.stderr))
        await process.wait()


async def _address(log: asyncio.StreamReader) -> str:
    last = "it gave no reason."
    async for line in log:
        last = line.decode(errors="replace").strip().removeprefix("surefoot: ") or last
        with suppress(ValueError, LookupError, TypeError):
            if (entry := json.loads(line))["event"] == "listening":
                return str(entry["url"])
    raise SurefootError(f"The proxy did not start: {last}")


async def _drain(log: asyncio.StreamReader) -> None:
    while await log.read(1 << 16):
        pass
