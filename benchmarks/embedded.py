"""One-stream speed of the embedded engine against a native llama.cpp build, and the memory that converting takes.

    python benchmarks/embedded.py PATH_TO_LLAMA_SERVER > benchmarks/results/embedded.json
    python benchmarks/embedded.py busy [MODEL] > benchmarks/results/embedded-busy.json

Both engines run the default model from the same file, and take turns. Linux only.

`busy` needs an otherwise idle machine, and starts 1, 2 and 4 busy processes in the middle of a reply. It compares the
engine as shipped with one that always spins, as llama.cpp does. `to_fair_share` is the speed over what it would be if
each process had an equal part of the machine, and `to_cores_left` over what the busy ones in fact left unused.
"""

import asyncio
import json
import os
import resource
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import AsyncExitStack, ExitStack, aclosing
from functools import partial
from pathlib import Path
from unittest.mock import patch

import psutil

from surefoot import EngineError, Sampling, connect
from surefoot.engines import DEFAULT_MODEL
from surefoot.engines.inprocess.convert import convert
from surefoot.engines.inprocess.hub import fetch_checkpoint
from surefoot.engines.inprocess.weights import find_gguf

ROUNDS, TOKENS = 3, 128
LEAD_SECONDS, IDLE_SECONDS, BUSY_SECONDS = 2, 4, 8
BUSY = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: sum(range(100_000))"
say = partial(print, file=sys.stderr)


async def tokens_a_second(engine) -> float:
    prompt = await engine.render([{"role": "user", "content": "How many positive divisors does 7560 have?"}])
    async with aclosing(engine.complete(prompt, Sampling(max_tokens=TOKENS, seed=0), 0)) as pieces:
        arrivals = [(time.perf_counter(), piece.tokens) async for piece in pieces if piece.tokens]
    return sum(tokens for _, tokens in arrivals[1:]) / (arrivals[-1][0] - arrivals[0][0])


async def compare(url: str) -> dict:
    async with asyncio.timeout(120):
        while True:
            try:
                async with connect(url):
                    break
            except EngineError:
                await asyncio.sleep(1)
    async with connect(url) as native, connect(window=4096) as embedded:
        rounds = [(await tokens_a_second(native), await tokens_a_second(embedded)) for _ in range(ROUNDS)]
    native, embedded = map(statistics.median, zip(*rounds, strict=True))
    return {"native": native, "embedded": embedded, "embedded_to_native": embedded / native}


async def speed_beside(engine, others: int, seconds: float) -> tuple[float, float]:
    """Tokens a second, and the cores that the others used. They start once the engine has had the machine a while."""
    prompt, sampling = ", ".join(map(str, range(1, 6))), Sampling(max_tokens=3500, temperature=0)  # it never ends
    async with aclosing(engine.complete(prompt, sampling, 0)) as pieces:

        async def count(seconds: float) -> tuple[int, float]:
            tokens, start = 0, time.perf_counter()
            async for piece in pieces:
                tokens += piece.tokens or 0
                if (took := time.perf_counter() - start) > seconds:
                    return tokens, took
            sys.exit("The model stopped counting before the time was up.")

        await count(0)
        await count(LEAD_SECONDS)
        with ExitStack() as stack:
            busy = []
            for _ in range(others):  # each in a session of its own, like the engine, since Linux may share by session
                busy.append(stack.enter_context(psutil.Popen((sys.executable, "-c", BUSY), start_new_session=True)))
                stack.callback(busy[-1].kill)
            tokens, took = await count(seconds)
            return tokens / took, sum(sum(each.cpu_times()[:2]) for each in busy) / took


async def beside_busy_processes(model: str = DEFAULT_MODEL) -> dict:
    cores = len(os.sched_getaffinity(0))
    async with AsyncExitStack() as stack:
        engines = {}
        for name, variables in (("spinning", {"GOMP_SPINCOUNT": "300000"}), ("shipped", {})):
            with patch.dict(os.environ, variables):
                engines[name] = await stack.enter_async_context(connect(model=model, window=4096))
        rounds = [[(await speed_beside(each, 0, IDLE_SECONDS))[0] for each in engines.values()] for _ in range(ROUNDS)]
        results = {"model": model, "cores": cores, "idle": {}}
        for name, speeds in zip(engines, zip(*rounds, strict=True), strict=True):
            results["idle"][name] = {"tokens_a_second": statistics.median(speeds), "rounds": speeds}
        idle = results["idle"]["spinning"]["tokens_a_second"]
        for each in results["idle"].values():
            each["to_fair_share"] = each["tokens_a_second"] / idle
        for others in (1, 2, 4):
            fair = max(1 / (others + 1), 1 - others / cores)  # a busy process can use only one core
            results[f"beside_{others}"] = row = {}
            for name, engine in engines.items():
                speed, used = await speed_beside(engine, others, BUSY_SECONDS)
                ratios = {"to_fair_share": speed / idle / fair, "to_cores_left": speed / idle / (1 - used / cores)}
                row[name] = {"tokens_a_second": speed, **ratios}
    return results


def main(binary: str) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        checkpoint, start = fetch_checkpoint(DEFAULT_MODEL, say), time.perf_counter()
        convert(DEFAULT_MODEL, checkpoint, Path(folder) / "model.gguf")
    results = {
        "conversion_seconds": time.perf_counter() - start,
        "conversion_peak_gigabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,
    }
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    threads = len(os.sched_getaffinity(0))
    command = [binary, "-m", find_gguf(DEFAULT_MODEL, say), "-t", threads, "-c", 4096, "-np", 1, "--port", port]
    with subprocess.Popen(map(str, command), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            return results | asyncio.run(compare(f"http://127.0.0.1:{port}"))
        finally:
            server.kill()


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["busy", *model] if len(model) < 2:
            results = asyncio.run(beside_busy_processes(*model))
        case [binary]:
            results = main(binary)
        case _:
            sys.exit(__doc__)
    print(json.dumps(json.loads(json.dumps(results), parse_float=lambda text: round(float(text), 2)), indent=1))
