"""The embedded engine: a llama.cpp server that surefoot starts on loopback, behind the ordinary adapter."""

import asyncio
import json
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from surefoot.engines.http import Http
from surefoot.engines.inprocess.cores import thread_count
from surefoot.engines.inprocess.threads import run_abandonable
from surefoot.engines.inprocess.weights import find_gguf
from surefoot.engines.llamacpp import LlamaCpp, cards_of
from surefoot.errors import EngineError

LOAD_SECONDS = 900
FETCHING_PAUSE, LOADING_PAUSE = 30.0, 10.0
"""Seconds between signs of life."""

T = TypeVar("T")


@dataclass(frozen=True)
class Launched:
    """The server's process, which belongs to no event loop."""

    process: subprocess.Popen[bytes]
    address: str
    key: str = field(repr=False)


class Embedded(LlamaCpp):
    kind = "embedded llama.cpp"
    window_advice = "Ask for a larger window, which on the command line follows --max-tokens."
    _cleanup: AsyncExitStack

    @classmethod
    async def start(cls, model: str, notify: Callable[[str], None], window: int, slots: int = 1) -> "Embedded":
        async with AsyncExitStack() as cleanup:
            server = await launch(cleanup, model, notify, window, slots)
            http = Http(server.address, server.key)
            cleanup.push_async_callback(http.close)
            engine = cls(http, next(iter(cards_of(await http.ask("/props"), {}).values())))
            engine._cleanup = cleanup.pop_all()
        return engine

    async def close(self) -> None:
        await self._cleanup.aclose()


async def launch(
    cleanup: ExitStack | AsyncExitStack, model: str, notify: Callable[[str], None], window: int, slots: int
) -> Launched:
    """The server lives until `cleanup` is closed, or this process dies."""
    pause = None if sys.stderr.isatty() else FETCHING_PAUSE  # a terminal has bars for downloading and converting
    path = await _patiently(lambda: find_gguf(model, notify), "getting the model", notify, pause)
    notify(f"Loading {path.name}.")
    key = secrets.token_urlsafe()  # loopback is open to other users, and to web pages
    log = cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    child = subprocess.Popen(
        (sys.executable, "-P", Path(__file__).with_name("child.py")),
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=log,
        start_new_session=True,  # Ctrl-C is for the parent, which still has a summary to print
    )
    cleanup.enter_context(child)
    cleanup.callback(child.wait)
    cleanup.callback(child.kill)
    assert child.stdin and child.stdout
    settings = {"path": str(path), "key": key, "window": window, "slots": slots, "threads": thread_count()}
    with suppress(OSError):  # it has died already, and its log says why
        child.stdin.write(json.dumps(settings).encode() + b"\n")
    try:
        async with asyncio.timeout(LOAD_SECONDS):
            address = await _patiently(child.stdout.readline, f"loading {path.name}", notify, LOADING_PAUSE)
    except TimeoutError as error:
        raise EngineError(f"llama.cpp did not load {path} within {LOAD_SECONDS} seconds.") from error
    if not address:
        code = await run_abandonable(child.wait)
        log.seek(0)
        lines = log.read().decode(errors="replace").replace(key, "[key]").splitlines()
        reason = next((line for line in lines if "error" in line.lower()), f"it exited with status {code}")
        raise EngineError(f"llama.cpp could not load {path}: {reason.strip().rstrip('.')}.")
    return Launched(child, address.decode().strip(), key)


async def _patiently(work: Callable[[], T], doing: str, notify: Callable[[str], None], pause: float | None) -> T:
    task, began = asyncio.create_task(run_abandonable(work)), time.monotonic()
    try:
        while not (await asyncio.wait([task], timeout=pause))[0]:
            notify(f"Still {doing}, after {time.monotonic() - began:.0f} s.")
        return task.result()
    finally:
        task.cancel()
