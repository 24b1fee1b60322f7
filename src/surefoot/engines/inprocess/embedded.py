"""The embedded engine: a llama.cpp server that surefoot starts on loopback, behind the ordinary adapter."""

import asyncio
import json
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from pathlib import Path

from surefoot.engines.http import Http
from surefoot.engines.inprocess.threads import run_abandonable
from surefoot.engines.inprocess.weights import find_gguf
from surefoot.engines.llamacpp import LlamaCpp, cards_of
from surefoot.errors import EngineError

LOAD_SECONDS = 900


class Embedded(LlamaCpp):
    kind = "embedded llama.cpp"
    window_advice = "Ask for a larger window, which on the command line follows --max-tokens."
    _cleanup: AsyncExitStack

    @classmethod
    async def start(cls, model: str, notify: Callable[[str], None], window: int, slots: int = 1) -> "Embedded":
        path = await run_abandonable(lambda: find_gguf(model, notify))
        notify(f"Loading {path.name}.")
        async with AsyncExitStack() as cleanup:
            key = secrets.token_urlsafe()  # loopback is open to other users, and to web pages
            address = await _spawn(cleanup, {"path": str(path), "key": key, "window": window, "slots": slots})
            http = Http(address, key)
            cleanup.push_async_callback(http.close)
            engine = cls(http, next(iter(cards_of(await http.ask("/props"), {}).values())))
            engine._cleanup = cleanup.pop_all()
        return engine

    async def close(self) -> None:
        await self._cleanup.aclose()


async def _spawn(cleanup: AsyncExitStack, settings: dict[str, object]) -> str:
    log = cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    child = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", str(Path(__file__).with_name("child.py"))),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=log,
        start_new_session=True,  # Ctrl-C is for the parent, which still has a summary to print
    )

    async def stop() -> None:
        with suppress(ProcessLookupError):
            child.kill()
        await child.communicate()

    cleanup.push_async_callback(stop)
    assert child.stdin and child.stdout
    child.stdin.write(json.dumps(settings).encode() + b"\n")
    try:
        address = await asyncio.wait_for(child.stdout.readline(), LOAD_SECONDS)
    except TimeoutError as error:
        raise EngineError(f"llama.cpp did not load {settings['path']} within {LOAD_SECONDS} seconds.") from error
    if not address:
        code = await child.wait()
        log.seek(0)
        lines = log.read().decode(errors="replace").splitlines()
        reason = next((line for line in lines if "error" in line.lower()), f"it exited with status {code}")
        raise EngineError(f"llama.cpp could not load {settings['path']}: {reason.strip().rstrip('.')}.")
    return address.decode().strip()
