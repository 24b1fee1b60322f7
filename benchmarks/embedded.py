"""One-stream speed of the embedded engine against a native llama.cpp build, and the memory that converting takes.

    python benchmarks/embedded.py PATH_TO_LLAMA_SERVER > benchmarks/results/embedded.json

Both engines run the default model from the same file, and take turns. Linux only.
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
from contextlib import aclosing
from functools import partial
from pathlib import Path

from surefoot import EngineError, Sampling, connect
from surefoot.engines import DEFAULT_MODEL
from surefoot.engines.inprocess.convert import convert
from surefoot.engines.inprocess.hub import fetch_checkpoint
from surefoot.engines.inprocess.weights import find_gguf

ROUNDS, TOKENS = 3, 128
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
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    print(json.dumps({name: round(value, 2) for name, value in main(sys.argv[1]).items()}, indent=1))
