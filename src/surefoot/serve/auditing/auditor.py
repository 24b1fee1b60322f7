"""Run audits in the background, on seats that no client wants."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from surefoot.audit.audits import run_audit
from surefoot.audit.compare import Answer
from surefoot.audit.judge import Referee
from surefoot.control.orders import Declined
from surefoot.errors import EngineError
from surefoot.run.capabilities import Capabilities, Unsteerable
from surefoot.serve.admission.messages import Precedence
from surefoot.serve.admission.seats import Seat
from surefoot.serve.auditing.audit_record import AuditRecord
from surefoot.serve.auditing.finish import Finisher, Fork

PATIENCE = 900.0
"""Seconds for which an audit may wait for a seat, until its first finish is made."""
IDLE_PATIENCE = 60.0
"""Seconds for which it waits for an idle engine, before it runs beside a few clients."""
SETTLE_SECONDS = 0.05
"""A gap that is shorter than this is only a client sending its next request."""
_SMALL_BACKLOG = 8  # past which idle moments are evidently too few
MOST_AUDITS, MOST_BYTES = 64, 128 << 20
"""That a worker holds at once, and of their requests."""


@dataclass
class AuditJob:
    done: AuditRecord
    fork: Fork
    seat: Seat
    size: int
    """Of its request, in bytes."""
    finishes: int = 0
    waits_for_idle: bool = False


class Auditor:
    def __init__(self, on_done: Callable[[AuditRecord], None], judge: Referee | None, gives_way: bool = True) -> None:
        """`on_done` is told of every audit, dropped or not. Only where there are no clients need it not give way."""
        self._on_done, self._judge, self._turn = on_done, judge, Precedence.SPARE if gives_way else Precedence.BEGUN
        self._jobs: dict[asyncio.Task[None], AuditJob] = {}

    def add(self, job: AuditJob) -> None:
        if self._turn == Precedence.SPARE and (
            len(self._jobs) >= MOST_AUDITS or sum(each.size for each in self._jobs.values()) > MOST_BYTES
        ):
            job.done.dropped = "backlog"
            self._on_done(job.done)
            return
        job.waits_for_idle = self._turn == Precedence.SPARE and len(self._jobs) < _SMALL_BACKLOG
        self._jobs[task := asyncio.create_task(self._run(job))] = job
        task.add_done_callback(self._conclude)

    async def close(self) -> None:
        for task in self._jobs:
            task.cancel()
        if self._jobs:
            await asyncio.wait(list(self._jobs))

    def _conclude(self, task: asyncio.Task[None]) -> None:
        done = self._jobs.pop(task).done
        if task.cancelled() or task.exception():
            done.dropped = "shutdown" if task.cancelled() else "error"
        elif done.audit:
            done.dropped = None
        self._on_done(done)

    async def _run(self, job: AuditJob) -> None:
        done, finish = job.done, partial(self._finish, job)
        done.audit, done.unsteered = await run_audit(
            done.record.request, done.steered, finish, job.fork.tokens, self._judge
        )
        if self._judge and done.audit and done.audit.how == "judge failed":
            done.fault = self._judge.fault

    async def _finish(self, job: AuditJob) -> Answer | None:
        """One that checks a change waits for as long as it takes, since to drop it would hide the change."""
        done, seat, fork = job.done, job.seat, job.fork
        patience = PATIENCE if self._turn == Precedence.SPARE and not job.finishes else None
        try:
            while True:
                async with asyncio.timeout(patience and patience - seat.waited):
                    await self._take_seat(job)
                known = seat.place[0].capabilities(seat.place[1])
                finisher = Finisher(known.engine, fork, seat.lane.rank)
                try:
                    if not await seat.unless_revoked(self._generate(finisher, known, fork)):
                        if finisher.reached is fork and finisher.generation.tokens > fork.tokens:
                            job.waits_for_idle = False  # or it would write and lose these in every gap
                        fork = finisher.reached
                        continue
                finally:
                    done.spent += finisher.spent
                if not job.finishes:
                    done.thought, done.skipped = finisher.thought(), finisher.thought_after(job.fork)
                job.finishes += 1
                return finisher.answer()
        except TimeoutError:
            done.dropped = "busy"
        except (Declined, Unsteerable):
            done.dropped = "cannot_resume"
        except EngineError as fault:
            done.dropped, done.fault = "error", str(fault)
        finally:
            seat.release()
        return None

    async def _take_seat(self, job: AuditJob) -> None:
        if job.waits_for_idle:
            with suppress(TimeoutError):
                async with asyncio.timeout(IDLE_PATIENCE - job.seat.waited):
                    while True:
                        await job.seat.take(Precedence.IDLE)
                        if await job.seat.unless_revoked(asyncio.sleep(SETTLE_SECONDS)):
                            return
        await job.seat.take(self._turn)

    @staticmethod
    async def _generate(finisher: Finisher, known: Capabilities, fork: Fork) -> None:
        await known.establish(finisher.request, fork.parser)  # it may be on another replica
        await finisher.run()
