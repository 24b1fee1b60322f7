"""Whether replies are lost, or memory grows, while replicas are killed and added under 2,000 streams.

python benchmarks/serving/fleet.py [--seconds 240] > benchmarks/results/fleet.json

Sixteen scripted replicas stand behind two workers. Every 10 seconds one is killed, and is listed for 10 more, when a
new one takes its line in the file of upstreams. A reply is lost if it fails, or if any of its text is missing or twice.
"""

import argparse
import asyncio
import json
import random
import resource
import tempfile
from contextlib import suppress
from os.path import commonprefix
from pathlib import Path

from load import proxy
from traffic import Traffic

from surefoot.control.policy import CLOSING
from surefoot.records import atomic
from surefoot.settle.ending import CLOSINGS, NO_PROGRESS

REPLICAS, STREAMS, WORKERS, ROOM, PAUSE = 16, 2000, 2, 128, 10


def squeezed(text):
    return "".join(text.replace("<think>", "").split())


def is_whole(trace, text):
    """The start of the recorded thought, perhaps a closing, and all of the answer."""
    thought, _, answer = squeezed(trace.text).partition("</think>")
    if not (text := squeezed(text)).endswith(answer):
        return False
    said = text.removesuffix(answer)
    closings = [squeezed(each) for each in (CLOSING, NO_PROGRESS, *CLOSINGS.values())]
    kept = next((said.removesuffix(each).removesuffix("```") for each in closings if said.endswith(each)), None)
    return said == thought if kept is None else commonprefix([kept, thought]) == kept


def megabytes(process):
    return round(sum(each.memory_info().rss for each in [process, *process.children(recursive=True)]) / 1e6)


async def measure(seconds, file):
    async with Traffic(2, 8) as traffic:
        traffic.check, going, chance = is_whole, True, random.Random(0)
        ports = [await traffic.add_replica() for _ in range(REPLICAS - 1)]  # the first is given by a flag

        def write():
            atomic.write(file, "".join(f"http://127.0.0.1:{port}\n" for port in ports).encode())

        async def keep_asking(number):
            await asyncio.sleep(2 * PAUSE * number / STREAMS)
            while going:
                await traffic.ask(port)

        write()
        flags = (f"--upstream-file={file}", f"--workers={WORKERS}", f"--room={ROOM}")
        async with proxy("surefoot", traffic, *flags) as (port, process):
            await asyncio.sleep(PAUSE)
            clients = [asyncio.create_task(keep_asking(number)) for number in range(STREAMS)]
            await asyncio.sleep(3 * PAUSE)
            sizes, streams, broken = [], [], 0
            for _ in range(kills := int(seconds // PAUSE)):
                sizes.append(megabytes(process))
                streams.append(sum(map(len, traffic.phases)))
                broken += traffic.kill(ports[at := chance.randrange(len(ports))])
                await asyncio.sleep(PAUSE)
                ports[at] = await traffic.add_replica()
                write()
                traffic.delays.clear()
            going, traffic.rate = False, 8  # so that the last replies are soon over
            with suppress(TimeoutError):
                await asyncio.wait_for(asyncio.wait(clients), 600)
            unfinished = sum(not each.done() for each in clients)
    third = len(sizes) // 3
    return {
        "replicas": REPLICAS,
        "clients": STREAMS,
        "kills": kills,
        "streams_broken": broken,
        "replies": traffic.finished,
        "lost": traffic.failed + unfinished,
        "causes": traffic.causes,
        "streams_at_the_engines": streams,
        "mb": sizes,
        "mb_last_third_against_middle": round(sum(sizes[-third:]) / sum(sizes[-2 * third : -third]), 3),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=240)
    resource.setrlimit(resource.RLIMIT_NOFILE, (16384, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(asyncio.run(measure(parser.parse_args().seconds, Path(folder, "upstreams")))))
