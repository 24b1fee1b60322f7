"""Tell the desk how long each engine's own queue is, for as long as the proxy has requests there."""

import asyncio
from time import monotonic
from weakref import WeakKeyDictionary

from surefoot.engines.server import Load
from surefoot.serve.admission.messages import Gauged
from surefoot.serve.admission.seats import Admission
from surefoot.serve.replicas.fleet import Fleet
from surefoot.serve.replicas.replica import Replica

SECONDS = 1.0
TRUSTED_SECONDS = 30.0
"""For so long a room outlasts its gauges, or one failed reading would let the whole queue into the engine."""


def tell(admission: Admission, replica: Replica, loads: list[Load]) -> None:
    lanes = replica.own_lanes()
    for number, lane in enumerate(lanes):
        admission.send(Gauged(lane.name, *(loads[number][:2] if len(loads) == len(lanes) else ())))


async def read_gauges(fleet: Fleet, admission: Admission) -> None:
    reading: set[Replica] = set()
    failing = WeakKeyDictionary[Replica, float]()  # since when

    async def read(replica: Replica) -> None:
        if loads := await replica.read_loads(fleet.headers):
            failing.pop(replica, None)
        if loads or monotonic() - failing.setdefault(replica, monotonic()) >= TRUSTED_SECONDS:
            tell(admission, replica, loads)
        reading.remove(replica)

    def is_due(replica: Replica) -> bool:
        state = admission.states.get(replica.own_lanes()[0].name)
        if state and monotonic() - state.read_at < 0.8 * SECONDS:  # another worker has just looked
            return False
        if not replica.loads:
            return bool(state and state.wait is not None and state.read_at)  # so that what was learned is let go
        if not (state and state.room) or state.wait:
            return bool(replica.load or (state and state.wait))
        # A reading takes vLLM as long as a token or two. An engine that is far from full is left to the health checks.
        busiest = max(replica.load, *(load.running for load in replica.loads))
        return bool(replica.load) and (4 * busiest > state.room or state.full or any(e.waiting for e in replica.loads))

    async with asyncio.TaskGroup() as group:
        while True:
            await asyncio.sleep(SECONDS)
            for replica in fleet.replicas:
                if replica not in reading and is_due(replica):
                    reading.add(replica)
                    group.create_task(read(replica))
