"""How long the page's figures take, with ten thousand requests in the state and with a million.

python benchmarks/serving/stored.py > benchmarks/results/stored.json

The requests are made up, and spread over 30 days, two models and five kinds of task. They are stored as a worker stores
them. Two proxies then serve the two states, and are asked in turn.
"""

import asyncio
import json
import os
import random
import statistics
import sys
import tempfile
import time
from contextlib import AsyncExitStack, asynccontextmanager, closing
from pathlib import Path

import aiohttp

sys.path += [str(Path(__file__).parents[2] / name) for name in ("tests", "tests/serve")]
from upstream import Upstream

from surefoot.audit.audits import Audit
from surefoot.audit.compare import Answer
from surefoot.control.ledger import Ledger
from surefoot.presets import Steering
from surefoot.serve.app import Proxy
from surefoot.serve.auditing.audit_record import AuditRecord
from surefoot.serve.observe.request_record import ChoiceRecord, RequestRecord
from surefoot.serve.settings import Settings
from surefoot.serve.state.batch import Batch
from surefoot.serve.state.database import connect
from surefoot.serve.state.sums import DAY, PERIODS
from surefoot.serve.workers import bind

MODELS = ("toy-8B", "toy-32B")
TASKS = {"maths": (3, 0.8), "short": (3, 0.55), "call": (2, 0.45), "choice": (1, 0.7), "open": (1, 0.1)}
"""How common each is, and the share of it that is cut."""
SIZES, AUDITED, ROUNDS = (10_000, 1_000_000), 0.05, 40


def _reply(chance, models, steering):
    (kind,) = chance.choices(list(TASKS), [weight for weight, _ in TASKS.values()])
    tokens = Ledger(100, int(chance.lognormvariate(7, 0.6)))
    record = RequestRecord("POST", "/", "", result="ok", model=chance.choice(models), tokens=tokens, generated=True)
    if chance.random() < 0.08:
        record.status, record.reason = "forwarded", chance.choice(["thinking_off", "thinking_off", "logprobs"])
        return record
    record.kind, record.preset, record.operators = kind, "default", steering
    if chance.random() < TASKS[kind][1]:
        record.status, record.choices = "steered", [ChoiceRecord(injected=["."])]
    else:
        record.status, record.reason = "watched", "open_request" if kind == "open" else "nothing_to_skip"
    return record


def _audit(chance, record, steering):
    done, ours = AuditRecord(record, 0, steering, Answer()), record.tokens.total
    if chance.random() < 0.02:
        done.dropped = "busy"
        return done
    done.spent = int(ours * chance.expovariate(1.8))
    found = ("changed", "value", chance.choice([-1, -0.5, 0, 0, 0.5, 1, 1])) if chance.random() < 0.05 else None
    found = ("not comparable", "no judge", None) if record.kind == "open" else found or ("same", "value", 0)
    done.audit = Audit(*found, ours, ours + done.spent, done.spent)
    return done


def fill(file, requests, days=30, models=MODELS):
    chance, steering, now = random.Random(0), Steering.of(), time.time()
    with closing(connect(file)) as db:
        for first in range(0, requests, 5000):
            batch = Batch("control 0", 0, guarded=True)
            for _ in range(min(5000, requests - first)):
                record, at = (
                    _reply(chance, models, steering),
                    now - DAY * chance.triangular(0, 2 * days, 0) % (DAY * days),
                )
                batch.add_request(record, at)
                if record.status == "steered" and chance.random() < AUDITED:
                    batch.add_audit(_audit(chance, record, steering), at)
            batch.write(db)


@asynccontextmanager
async def served(*upstreams, **settings):
    """Gives the proxy's URL."""
    given = Settings(upstream=tuple(each.url for each in upstreams), port=0, **settings)
    with bind(given) as listener, Path(os.devnull).open("wb") as log:
        async with Proxy(given, listener, log=log.fileno()):
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"


async def _timed(session, url, period):
    started = time.perf_counter()
    async with session.get(f"{url}/surefoot/overview", params={"period": period}, raise_for_status=True) as reply:
        data = await reply.read()
    return 1000 * (time.perf_counter() - started), json.loads(data)["total"]["answers"]


async def measure(folder):
    files, found = {size: folder / f"{size}.db" for size in SIZES}, {}
    for size, file in files.items():
        fill(file, size)
    async with Upstream() as upstream, aiohttp.ClientSession() as session, AsyncExitStack() as stack:
        urls = [await stack.enter_async_context(served(upstream, state=str(file))) for file in files.values()]
        for period in PERIODS:
            rounds = [[await _timed(session, url, period) for url in urls] for _ in range(ROUNDS)]
            few, many = (statistics.median(each[side][0] for each in rounds) for side in (0, 1))
            found[period] = {
                "requests": [count for _, count in rounds[0]],
                "first_ms": [round(taken, 1) for taken, _ in rounds[0]],
                "median_ms": [round(few, 1), round(many, 1)],
                "ratio": round(many / few, 2),
            }
    return {"stored": SIZES, "bytes": [file.stat().st_size for file in files.values()], "periods": found}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(asyncio.run(measure(Path(scratch))), indent=1))
