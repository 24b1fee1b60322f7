"""How busy `surefoot eval` keeps a scripted engine, and whether its memory grows with the run.

python benchmarks/serving/evaluating.py [--problems 1200] > benchmarks/results/evaluating.json
"""

import argparse
import asyncio
import json
import resource
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from time import perf_counter

import numpy as np
import psutil
import traffic

from surefoot.presets import SIGNAL

STREAMS, RATE, CAP = 256, 30, 1024
METHODS = "base,paper,full-suppress,default"


class Engine(traffic._Engine):
    def _begin(self, prompt, chat, limit):
        *earlier, last = prompt.split(f" {SIGNAL}")
        self.traffic.begun += prompt.endswith(traffic.TURN)
        super()._begin("".join(earlier) + f" {SIGNAL}" * bool(earlier) + last, chat, limit)


async def main(problems):
    traffic._Engine = Engine
    with tempfile.TemporaryDirectory() as name:
        file = Path(name) / "scripted.jsonl"
        file.write_text("".join(json.dumps({"problem": f"What is #{n}?", "answer": 7}) + "\n" for n in range(problems)))
        async with traffic.Traffic(RATE) as engine:
            engine.begun = 0
            child = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "surefoot", "eval", "--benchmark", file, "--out", Path(name) / "out", "--json"),
                *("--engine", f"http://127.0.0.1:{engine.port}", "--method", METHODS),
                *("--concurrency", str(STREAMS), "--max-tokens", str(CAP)),
                stdout=asyncio.subprocess.PIPE,
            )
            process, rows = psutil.Process(child.pid), []
            finished = asyncio.create_task(child.communicate())
            while not finished.done():
                with suppress(psutil.Error):
                    streams, cpu = sum(map(len, engine.phases)), sum(process.cpu_times()[:2])
                    rows.append((perf_counter(), streams, engine.begun, process.memory_info().rss / 2**20, cpu))
                await asyncio.sleep(0.05)
    summary = json.loads(finished.result()[0])
    assert child.returncode == 0 and not summary["missing"]
    rows = np.array(rows)
    active = np.flatnonzero(rows[:, 1])
    time, streams, begun, memory, cpu = rows[active[0] : active[-1] + 1].T
    busy, waiting = np.minimum(streams, STREAMS) / STREAMS, begun < problems
    report = {
        "rollouts": sum(each["n"] for each in summary["methods"].values()),
        "resumes": engine.resumes,
        "seconds": time[-1] - time[0],
        "busy_while_problems_wait": np.average(busy[waiting], weights=np.gradient(time)[waiting]),
        "busy_from_first_token_to_last": np.average(busy, weights=np.gradient(time)),
        "cores_while_problems_wait": np.ptp(cpu[waiting]) / np.ptp(time[waiting]),
        "peak_mb_by_fifth": [round(part.max()) for part in np.array_split(memory[waiting], 5)],
    }
    print(json.dumps({key: round(value, 3) if isinstance(value, float) else value for key, value in report.items()}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", type=int, default=1200)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], 65536),) * 2)
    asyncio.run(main(parser.parse_args().problems))
