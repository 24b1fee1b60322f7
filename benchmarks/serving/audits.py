"""What auditing 5% adds to clients' wait, on the real llama.cpp with the player.

python benchmarks/serving/audits.py [--only LOAD] > benchmarks/results/audits.json

Two clients leave half of the engine's room free. They pause between requests, or never do, and then the turns are
longer than an audit will wait for a pause. Eight keep it full. Every turn has a new proxy, so that no audit outlasts
its own arm.
"""

import argparse
import asyncio
import json
import os
import random
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import aiohttp
import numpy as np
from engines import ROOM, llamacpp, player, servers
from prometheus_client.parser import text_string_to_metric_families

from surefoot.engines import connect
from surefoot.jobs.progress import Progress
from surefoot.serve.bench import arms
from surefoot.serve.bench.load import LoadPlan
from surefoot.serve.bench.workload import read_requests

THOUGHTS = 4
SHARES = {"steered": 0, "audited": 0.05}
PAUSES = random.Random()


class Pausing(LoadPlan):
    """Before each request its client pauses, for about twice as long as a reply takes, and alike in every arm."""

    async def _ask(self, arm, place, progress):
        await asyncio.sleep(PAUSES.expovariate(1 / 2))
        return await super()._ask(arm, place, progress)


LOADS = {  # the plan, its clients, the requests of a turn, and the rounds
    "pausing": (Pausing, ROOM // 2, 64, 6),
    "steady": (LoadPlan, ROOM // 2, 192, 2),
    "full": (LoadPlan, 2 * ROOM, 64, 2),
}


async def turn(engine, url, name, schedule):
    """The waits, and how many audits were finished."""
    async with arms.opened(engine, url, {name: [f"--audit={SHARES[name]}"]}, None) as (_, arm):
        await schedule.run([arm], Progress("replies"))
        async with aiohttp.request("GET", f"{arm.http.name}/metrics") as response:
            families = text_string_to_metric_families(await response.text())
    found = sum(each.value for family in families for each in family.samples if each.name == "surefoot_audits_total")
    (replies,) = schedule.replies[schedule.loads[0]][name]
    assert not any(each.error for each in replies)
    return [each.wait for each in replies], int(found)


def compared(waits):
    def ratio(share, rounds):
        audited, steered = (np.percentile([waits[name][n] for n in rounds], share) for name in reversed(SHARES))
        return round(float(audited / steered), 3)

    def interval(share):
        return np.percentile([ratio(share, each) for each in draws], (2.5, 97.5)).round(3).tolist()

    every = range(len(waits["steered"]))
    draws = np.random.default_rng(0).choice(every, (2000, len(every)))
    return {
        f"p{share}": {
            "ratio": ratio(share, every),
            "interval": interval(share) if len(every) >= 4 else None,
            "by_round": [ratio(share, [n]) for n in every],
        }
        for share in (50, 95)
    }


async def measure(url, requests, args):
    results = {}
    async with connect(url) as engine:
        for load in args.only or LOADS:
            plan, clients, size, rounds = LOADS[load]
            waits, audits = defaultdict(list), 0
            for number in range(rounds):
                for name in list(SHARES)[:: (-1) ** number]:
                    PAUSES.seed(number)
                    own, finished = await turn(engine, url, name, plan(requests, size, [clients], 1))
                    waits[name].append(own)
                    audits += finished
            results[load] = {"clients": clients, "n": size * rounds, "audits_finished": audits} | compared(waits)
            print(results, file=sys.stderr)
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=LOADS, action="append")
    os.environ["SUREFOOT_API_KEY"] = servers.KEY
    with tempfile.TemporaryDirectory() as name:
        folder = player.build(Path(name), 0, THOUGHTS)
        with llamacpp(folder / "player.gguf") as url:
            requests = read_requests(folder / "problems.jsonl", THOUGHTS)
            print(json.dumps(asyncio.run(measure(url, requests, parser.parse_args())), indent=1))
