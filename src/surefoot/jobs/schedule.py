"""Keep every replica busy with samples, and move a sample to another when one fails."""

import asyncio
from collections import Counter, deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from surefoot.engines.base import Engine
from surefoot.errors import EngineError, SurefootError, TooLongError, is_rejection
from surefoot.records.runs import Problem
from surefoot.run.tasks import together

ATTEMPTS = 3
PAUSES = (0.2, 1, 2, 4, 8)
"""Seconds between checks on a replica that has failed, after which it is given up."""
STRIKES = 5
"""How often a replica may pass its check and then fail again, with nothing finished, while there are others."""


@dataclass(eq=False)
class Job:
    problem: Problem
    sample: int
    methods: list[str]
    """The names of those still to do."""
    failed_on: list[Engine] = field(default_factory=list)


class Permits:
    """A job's claim on a replica's streams. It starts with one in hand, so a job is only let in when there is room."""

    def __init__(self, gate: asyncio.Semaphore, exclusive: bool) -> None:
        self._gate, self._exclusive, self._in_hand = gate, exclusive, True

    @asynccontextmanager
    async def stream(self) -> AsyncIterator[None]:
        if self._exclusive:  # the job has a slot for all of its streams, which come one at a time
            yield
            return
        if self._in_hand:
            self._in_hand = False
        else:
            await self._gate.acquire()
        try:
            yield
        finally:
            self._gate.release()

    def give_up(self) -> None:
        if self._in_hand:
            self._in_hand = False
            self._gate.release()


class Schedule:
    """Jobs are drawn only as room appears, so memory follows the concurrency and not the size of the run.

    `check` raises a SurefootError unless a replica that has failed is fit to go on.
    """

    def __init__(
        self,
        jobs: Iterator[Job],
        work: Callable[[Job, Engine, Permits], Awaitable[None]],
        check: Callable[[Engine], Awaitable[None]],
        notify: Callable[[str], None],
    ) -> None:
        self._jobs, self._work, self._check, self._notify = jobs, work, check, notify
        self._ready: deque[Job] = deque()
        self._running = 0
        self._changed = asyncio.Event()
        self._faults: dict[Engine, SurefootError] = {}  # since each was last seen to be well
        self._strikes = Counter[Engine]()
        self._alive: list[Engine] = []
        self.failed = 0
        """Rollouts that were given up."""

    async def run(self, engines: Sequence[Engine], streams: Callable[[Engine], int]) -> None:
        self._alive = list(engines)
        async with together() as group:
            for number, engine in enumerate(engines, 1):
                group.create_task(self._feed(engine, number, asyncio.Semaphore(streams(engine)), group))

    def _job_for(self, engine: Engine) -> Job | None:
        """A job that has failed goes to the replica that has failed it least."""
        for waiting in self._ready:
            if waiting.failed_on.count(engine) == min(map(waiting.failed_on.count, self._alive)):
                return waiting
        if job := next(self._jobs, None):
            self._ready.append(job)
        return job

    async def _feed(self, engine: Engine, number: int, gate: asyncio.Semaphore, group: asyncio.TaskGroup) -> None:
        while (job := self._job_for(engine)) or self._ready or self._running:
            if job is None:
                self._changed.clear()
                await self._changed.wait()
            elif engine in self._faults:
                if not await self._recovers(engine):
                    self._drop(engine, number)
                    return
            else:
                await gate.acquire()
                if engine in self._faults or not (job := self._job_for(engine)):
                    gate.release()
                    continue
                self._ready.remove(job)
                self._running += 1
                group.create_task(self._attempt(job, engine, Permits(gate, engine.slots is not None)))
                await asyncio.sleep(0)  # so that replicas take turns

    async def _attempt(self, job: Job, engine: Engine, permits: Permits) -> None:
        try:
            await self._work(job, engine, permits)
            self._strikes[engine] = 0
        except EngineError as error:
            job.failed_on.append(engine)
            hopeless = isinstance(error, TooLongError) or is_rejection(error)
            if not hopeless:  # or the fault is the request's, and not the replica's
                self._faults[engine] = error
            if not hopeless and len(job.failed_on) < ATTEMPTS:
                self._ready.append(job)
            else:
                self.failed += len(job.methods)
                self._notify(f"Gave up on {job.problem.id} ({', '.join(job.methods)}): {error}")
        finally:
            permits.give_up()
            self._running -= 1
            self._changed.set()

    async def _recovers(self, engine: Engine) -> bool:
        self._strikes[engine] += 1
        if self._strikes[engine] > STRIKES and len(self._alive) > 1:
            return False
        for pause in PAUSES:
            await asyncio.sleep(pause)
            if not (self._job_for(engine) or self._ready or self._running):
                return True  # the others have finished
            try:
                await self._check(engine)
            except SurefootError as error:
                self._faults[engine] = error
            else:
                del self._faults[engine]
                return True
        return False

    def _drop(self, engine: Engine, number: int) -> None:
        self._alive.remove(engine)
        if not self._alive:
            raise EngineError(f"{self._faults[engine]} Run the same command again to go on.")
        self._notify(f"Going on without replica {number}: {self._faults[engine]}")
        self._changed.set()
