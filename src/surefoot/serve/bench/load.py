"""Clients that each send a request as soon as their last has been answered, and what they see."""

import asyncio
import json
from collections.abc import Sequence
from contextlib import aclosing, closing
from dataclasses import dataclass, field
from itertools import count, groupby
from time import perf_counter
from typing import NamedTuple

from surefoot.control.legs import Delta
from surefoot.engines.base import Body
from surefoot.engines.http import SILENCE_SECONDS, Exchange
from surefoot.engines.server import GREETING
from surefoot.engines.stream import HttpStream
from surefoot.errors import EngineError, RefusedError, SurefootError
from surefoot.jobs.progress import Progress
from surefoot.run.tasks import together
from surefoot.serve.bench.arms import BUDGET, DIRECT, UNCUT, Arm
from surefoot.serve.bench.workload import fresh
from surefoot.text.splitter import opened_before, split_output

_CHAT = "/v1/chat/completions"
_OVERLOADED = (429, 503)
_RETRY_SECONDS = 1.0  # where a refusal names no time
_MOST_FAILURES = 20  # on end, beyond one for each client


@dataclass
class TimedReply:
    request: int
    """Its place in the workload."""
    seconds: float = 0.0
    wait: float = 0.0
    """For the first word of the answer, or for the end if there is none."""
    answered: bool = False
    tokens: int = 0
    """All that the engine made or was made to write, with probes."""
    shown: int = 0
    """Those that are in the reply."""
    awaited: float = 0.0
    """Those that came before the answer, which is taken to have its share of the reply's by characters."""
    reread: int | None = 0
    cuts: int = 0
    probes: int | None = 0
    probe_tokens: int = 0
    reason: str | None = None
    """Why the proxy did not steer it."""
    refusals: int = 0
    error: str | None = None


class Stint(NamedTuple):
    """One arm's part of one round."""

    clients: int
    round: int
    arm: Arm
    measured: list[int]
    """Places in the workload."""


@dataclass
class LoadPlan:
    requests: Sequence[Body]
    size: int
    """Requests to measure in a turn. Fewer are sent again."""
    loads: Sequence[int]
    rounds: int
    replies: dict[int, dict[str, list[list[TimedReply]]]] = field(default_factory=dict)
    """By load, arm and round. It has only the rounds that every arm has finished."""

    def stints(self, arms: Sequence[Arm]) -> list[Stint]:
        """Each round starts with another arm. A lone client has no ramp, so there every request is a round."""
        stints, known = list[Stint](), len(self.requests)
        for clients in self.loads:
            taking = [arm for arm in arms if arm.name not in UNCUT or clients == min(self.loads)]
            size = 1 if clients == 1 else self.size * -(-clients // (2 * self.size))
            for number in range(self.size if clients == 1 else self.rounds):
                places, first = [n % self.size % known for n in range(number, number + size)], number % len(taking)
                stints += [Stint(clients, number, arm, places) for arm in taking[first:] + taking[:first]]
        return stints

    async def run(self, arms: Sequence[Arm], progress: Progress) -> None:
        stints = self.stints(arms)
        async with progress.showing(len(arms) + sum(len(stint.measured) for stint in stints), 0):
            for arm in arms:  # a proxy's first request tries the engine out, and an engine's may compile
                if (first := await self._ask(arm, 0, progress)).error:
                    raise SurefootError(f"The first request of the arm '{arm.name}' failed. {first.error}")
                progress.done += 1
            for (clients, _), turns in groupby(stints, lambda stint: (stint.clients, stint.round)):
                taken = {}
                for stint in turns:
                    taken[stint.arm.name] = await self._take(stint, progress)
                    if clients > 1:  # it comes back once the engine is rid of the requests that were broken off
                        body = {"model": arms[0].fields["model"], "messages": GREETING, "max_tokens": 1}
                        await arms[0].http.call(_CHAT, body)
                for name, replies in taken.items():
                    self.replies.setdefault(clients, {}).setdefault(name, []).append(replies)

    async def _take(self, stint: Stint, progress: Progress) -> list[TimedReply]:
        """Each client's first request is not measured, and all keep sending until the last measured one is over."""
        lead, size = stint.clients * (stint.clients > 1), len(stint.measured)
        numbers, replies, failures, tasks = count(-lead), list[TimedReply](), 0, list[asyncio.Task[None]]()

        async def client() -> None:
            nonlocal failures
            while len(replies) < size:
                number = next(numbers)
                reply = await self._ask(stint.arm, stint.measured[number % size], progress)
                failures = failures + 1 if reply.error else 0
                if failures > stint.clients + _MOST_FAILURES:
                    raise SurefootError(
                        f"{failures} requests on end of the arm '{stint.arm.name}' failed. {reply.error}"
                    )
                if 0 <= number < size:
                    replies.append(reply)
                    progress.done += 1
            for task in tasks:
                task.cancel()

        async with together() as group:
            tasks += [group.create_task(client()) for _ in range(stint.clients)]
        return replies

    async def _ask(self, arm: Arm, place: int, progress: Progress) -> TimedReply:
        reply = await ask(arm, fresh(self.requests[place]), TimedReply(place))
        progress.count(reply.tokens)
        return reply


async def ask(arm: Arm, request: Body, reply: TimedReply) -> TimedReply:
    """Like a client library, it tries again after a refusal for overload. The clock runs on meanwhile."""
    start = perf_counter()
    while True:
        try:
            _read(arm, await _stream(arm, request, start), reply)
        except EngineError as fault:
            if isinstance(fault, RefusedError) and fault.status in _OVERLOADED and not fault.lasting:
                reply.refusals += 1
                if perf_counter() - start + (pause := fault.retry_after or _RETRY_SECONDS) < SILENCE_SECONDS:
                    await asyncio.sleep(pause)
                    continue
            reply.error = str(fault)
        reply.seconds = perf_counter() - start
        return reply


async def _stream(arm: Arm, request: Body, start: float) -> list[tuple[float, Delta]]:
    with closing(Exchange(arm.http)) as exchange:
        await exchange.send(_CHAT, request | arm.fields)
        async with aclosing(HttpStream(exchange).deltas()) as deltas:
            return [(perf_counter() - start, delta) async for delta in deltas]


def _read(arm: Arm, heard: list[tuple[float, Delta]], reply: TimedReply) -> None:
    if not any(delta.finish for _, delta in heard):
        raise arm.http.fault("broke off its reply")
    reply.tokens = reply.shown = sum(delta.tokens for _, delta in heard)
    last = next(delta.chunk for _, delta in reversed(heard) if delta.chunk and delta.chunk.startswith(b"{"))
    with arm.http.expecting("a report"):
        if report := json.loads(last).get("surefoot"):
            _read_report(report, reply)
        elif arm.name not in (DIRECT, BUDGET):
            reply.reason = "forwarded"
    text = "".join(delta.content for _, delta in heard)
    thought = sum(len(delta.thought) for _, delta in heard)
    answer = (text if thought else split_output(text, opened_before(text))[1]).strip()
    left = text.rfind(answer) if answer else len(text)
    for reply.wait, delta in heard:
        left -= len(delta.content)
        if left < 0 or delta.calls:
            reply.answered = True
            break
    reply.awaited = reply.tokens - reply.shown * len(answer) / max(thought + len(text), 1)


def _read_report(report: Body, reply: TimedReply) -> None:
    tokens = report["tokens"]
    reply.shown, reply.probe_tokens, reply.reread = (
        tokens["kept"] + tokens["injected"],
        tokens["probe"],
        tokens["reread"],
    )
    reply.tokens = reply.shown + tokens["discarded"] + tokens["probe"]
    reply.cuts, reply.probes, reply.reason = len(report["cuts"]), report.get("probes"), report["reason"]
