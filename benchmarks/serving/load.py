"""The proxy's CPU time, delay and memory under load, beside a bare proxy and LiteLLM's, all in one run.

python benchmarks/serving/load.py [--seconds 45] [--only cpu|memory|routes] > benchmarks/results/serving.json

LiteLLM is measured if `litellm` is on the PATH (pip install "litellm[proxy]", in an environment of its own).
"""

import argparse
import asyncio
import gc
import json
import os
import resource
import shutil
import socket
import subprocess
import sys
import tempfile
from collections import defaultdict
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from time import perf_counter

import numpy as np
import psutil
from traffic import KEY, ROUTES, Traffic

STREAMS, RATE, WARM_UP = 256, 30, 5
ROUNDS = 4  # of the two that are close, in turn


def command(name, upstream, port, folder, more):
    if name == "bare":
        return [sys.executable, Path(__file__).with_name("bare.py"), upstream, port]
    if name == "litellm":
        route = {"model_name": "m", "litellm_params": {"model": "hosted_vllm/m", "api_base": f"{upstream}/v1"}}
        (folder / "litellm.yaml").write_text(json.dumps({"model_list": [route]}))
        return ["litellm", "--config", folder / "litellm.yaml", "--host", "127.0.0.1", "--port", port]
    flags = ["--upstream", upstream, "--port", port, "--state=none", *["--shadow"] * (name == "shadow")]
    return [sys.executable, "-m", "surefoot", "serve", *flags, *more]


@asynccontextmanager
async def proxy(name, traffic, *flags):
    if name == "direct":
        yield traffic.port, None
        return
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    env = os.environ | {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_LOG": "ERROR", "LITELLM_MODE": "PRODUCTION"}
    env["LITELLM_MASTER_KEY"] = KEY
    with tempfile.TemporaryDirectory() as folder, (Path(folder) / "log").open("wb") as log:
        words = map(str, command(name, f"http://127.0.0.1:{traffic.port}", port, Path(folder), flags))
        process = psutil.Popen(list(words), stdout=log, stderr=subprocess.STDOUT, env=env)
        try:
            while True:
                if process.poll() is not None:
                    raise SystemExit((Path(folder) / "log").read_text()[-2000:])
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                await asyncio.sleep(0.2)
            yield port, process
        finally:
            with suppress(psutil.NoSuchProcess):
                for each in [*process.children(recursive=True), process]:
                    each.kill()
            process.wait()


def cpu(process):
    return sum(sum(each.cpu_times()[:2]) for each in [process, *process.children(recursive=True)]) if process else 0


def megabytes(process):
    return round(process.memory_info().rss / 1e6, 1)


@asynccontextmanager
async def clients(traffic, port, count, leaving=False):
    async def keep_asking(number):
        await asyncio.sleep(number / count)
        while True:
            await traffic.ask(port, 500 if leaving and number % 10 == 0 else None)

    tasks = [asyncio.create_task(keep_asking(number)) for number in range(count)]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


async def under_load(name, seconds, route="chat"):
    async with (
        Traffic(RATE, route=route) as traffic,
        proxy(name, traffic) as (port, process),
        clients(traffic, port, STREAMS),
    ):
        await asyncio.sleep(WARM_UP * (4 if name == "litellm" else 1))
        traffic.delays, traffic.resumes, spent, start = [], 0, cpu(process), perf_counter()
        await asyncio.sleep(seconds)
        spent, took, delays = cpu(process) - spent, perf_counter() - start, np.array(traffic.delays) * 1000
    # Chunks are counted at the clients, since a proxy that can't keep up has not worked on all that it was sent.
    # They can tell only those with something visible in them, which are this share of all.
    share = np.mean([bool(seen) for trace in traffic.traces for data, seen in trace.chunks[True] if data])
    chunks = len(delays) / share
    return {
        "chunks": chunks,
        "cpu": spent,
        "took": took,
        "delays": delays,
        "cuts": traffic.resumes,
        "failed": traffic.failed,
    }


def pooled(rounds):
    total = {name: sum(each[name] for each in rounds) for name in ("chunks", "cpu", "took", "cuts", "failed")}
    p50, p99 = np.percentile(np.concatenate([each["delays"] for each in rounds]), [50, 99]).round(2).tolist()
    return {
        "chunks_a_second": round(total["chunks"] / total["took"]),
        "cpu_us_a_chunk": round(float(total["cpu"] / total["chunks"] * 1e6), 1),
        "by_round": [round(float(each["cpu"] / each["chunks"] * 1e6), 1) for each in rounds],
        "p50_ms": p50,
        "p99_ms": p99,
        "cuts": total["cuts"],
        "failed": total["failed"],
    }


async def against_bare(route, seconds):
    """The bare proxy reads the engine's own events for the route, while surefoot makes them from a chat's."""
    found = {name: pooled([await under_load(name, seconds, route)]) for name in ("bare", "surefoot")}
    return found | {"cpu_against_bare": round(found["surefoot"]["cpu_us_a_chunk"] / found["bare"]["cpu_us_a_chunk"], 3)}


async def over_many_requests(total=20_000):
    """Chunks of 32 tokens, so that this takes minutes. One client in ten hangs up."""
    sizes = {}
    async with (
        Traffic(100, 32) as traffic,
        proxy("surefoot", traffic) as (port, process),
        clients(traffic, port, 48, True),
    ):
        for mark in range(total // 10, total + 1, total // 10):
            while traffic.finished < mark:
                traffic.delays.clear()
                await asyncio.sleep(0.05)
            sizes[mark] = megabytes(process)
    return {"mb_after": sizes, "cuts": traffic.resumes, "failed": traffic.failed}


async def with_open_streams(count=1000):
    async with Traffic(4, 8) as traffic, proxy("surefoot", traffic) as (port, process):
        await asyncio.sleep(1)
        idle, peak = megabytes(process), 0
        async with clients(traffic, port, count):
            for _ in range(60):
                await asyncio.sleep(1)
                traffic.delays.clear()
                peak, streams = max(peak, megabytes(process)), sum(map(len, traffic.phases))
    return {"streams": streams, "idle_mb": idle, "peak_mb": peak, "failed": traffic.failed}


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=45)
    parser.add_argument("--only", choices=("cpu", "memory", "routes"))
    args = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (8192, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    gc.disable()  # a pause here would be blamed on the proxy
    results = {"streams": STREAMS, "tokens_a_second": RATE, "seconds": args.seconds}
    if args.only in (None, "routes"):
        results["routes"] = {route: await against_bare(route, args.seconds) for route in list(ROUTES)[1:]}
    if args.only in (None, "cpu"):
        rounds = defaultdict(list)
        for name in ["direct", "shadow", *["litellm"] * bool(shutil.which("litellm")), *["bare", "surefoot"] * ROUNDS]:
            rounds[name].append(await under_load(name, args.seconds))
            print(name, pooled(rounds[name]), file=sys.stderr)
        results |= {name: pooled(each) for name, each in rounds.items()}
        for rival in [name for name in ("bare", "litellm") if name in rounds]:
            ratio = results["surefoot"]["cpu_us_a_chunk"] / results[rival]["cpu_us_a_chunk"]
            results[f"cpu_against_{rival}"] = round(ratio, 3)
    gc.enable()
    if args.only in (None, "memory"):
        results |= {"many_requests": await over_many_requests(), "open_streams": await with_open_streams()}
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    asyncio.run(main())
