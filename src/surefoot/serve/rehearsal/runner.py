"""Send requests through a proxy in this process, and gather what it made of each."""

import asyncio
import os
import secrets
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import replace

import msgspec

from surefoot.engines.http import Exchange, Http
from surefoot.errors import EngineError, is_rejection
from surefoot.run.tasks import together
from surefoot.serve.app import Proxy
from surefoot.serve.auditing.answers import clipped, shown
from surefoot.serve.auditing.audit_record import AuditRecord
from surefoot.serve.client import ID
from surefoot.serve.observe.request_record import RequestRecord
from surefoot.serve.rehearsal.journal import Audited, PairTexts
from surefoot.serve.settings import Settings
from surefoot.serve.workers import bind
from surefoot.serve.workloads.bodies import FileRequest

MOST_FAILURES = 5
"""On end, beyond those that were under way together."""
_WEEK = 7 * 86400.0  # for a whole reply: it is the proxy that gives up on a silent engine
_LONGEST_REPLY = 64 << 20


class _Watched(Proxy):
    """It tells of each request and each audit, by the request's id."""

    async def __aenter__(self) -> "_Watched":
        self.records: dict[str, asyncio.Future[RequestRecord]] = defaultdict(asyncio.Future)
        self.audits: dict[str, asyncio.Future[AuditRecord]] = defaultdict(asyncio.Future)
        await super().__aenter__()
        return self

    def _close_record(
        self, record: RequestRecord, afterwards: Callable[[asyncio.Lock], Awaitable[None]] | None
    ) -> None:
        if not (told := self.records[record.id]).done():
            told.set_result(record)

    def _note_audit(self, done: AuditRecord) -> None:
        if not (told := self.audits[done.record.id]).done():
            told.set_result(done)


class Rehearsal:
    def __init__(self, proxy: _Watched, http: Http, model: str) -> None:
        self._proxy, self._http, self._model = proxy, http, model
        self._failures = 0

    def streamed(self) -> int:
        return sum(replica.http.streamed for replica in self._proxy.fleet.replicas)

    async def run(self, requests: Mapping[str, FileRequest], at_once: int, on_done: Callable[[Audited], None]) -> None:
        """Raises EngineError once the engine or the judge does nothing but fail."""
        waiting = iter(requests.items())

        async def work() -> None:
            for key, request in waiting:
                on_done(entry := await self._audit(key, request))
                if self._failures >= at_once + MOST_FAILURES:
                    last = entry.error or entry.warning or ""
                    raise EngineError(f"{self._failures} requests on end failed. {last} The same command goes on.")

        async with together() as group:
            for _ in range(at_once):
                group.create_task(work())

    async def _audit(self, key: str, request: FileRequest) -> Audited:
        try:
            record = await self._send(request)
        except EngineError as fault:
            self._failures += not is_rejection(fault)  # which says nothing of the next request
            return Audited(key, error=str(fault))
        tokens, entry = record.tokens, Audited(key, record.kind, record.status == "steered", warning=record.warning)
        entry.tokens, entry.probe_tokens = (tokens.total, tokens.probe) if tokens else (0, 0)
        if entry.cut:
            done = await self._proxy.audits[record.id]
            del self._proxy.audits[record.id]
            entry.audit, entry.dropped, entry.warning = done.audit, done.dropped, done.fault or entry.warning
            entry.texts = _texts(done) if done.audit and done.audit.outcome != "same" else None
        else:
            entry.reason = record.reason
        self._failures = self._failures + 1 if entry.failed else 0
        return entry

    async def _send(self, request: FileRequest) -> RequestRecord:
        body = msgspec.json.encode(request.body | {"model": self._model, "stream": False})
        with closing(exchange := Exchange(self._http)):
            await exchange.open("POST", request.path, self._http.headers, body)
            data = await exchange.read_all(_LONGEST_REPLY)
        response, records = exchange.response, self._proxy.records
        record = await records[name] if (name := response.headers.get(ID)) else None
        records.pop(name or "", None)
        if response.status != 200 or not record:
            refusal = self._http.refusal(response, data, request.path)
            # The proxy words a fault for clients, who are told less than its log is. Its address is no one's concern.
            told = str(refusal).replace(f" at {self._http.name}", "", 1)
            refusal.args = (record.error if record and record.error and response.status >= 500 else told,)
            raise refusal
        return record


def _texts(done: AuditRecord) -> PairTexts:
    question = next((turn.text for turn in reversed(done.record.request.turns) if turn.role == "user"), "")
    cuts = (each.sentence for each, status in done.record.choices[done.choice].decisions if status == "applied")
    answers = [shown(each) for each in done.unsteered]
    return PairTexts(clipped(question), shown(done.steered), answers, clipped(next(cuts, "")), clipped(done.skipped))


@asynccontextmanager
async def rehearsing(settings: Settings, model: str) -> AsyncIterator[Rehearsal]:
    """The proxy has a key that no one else is told, since it can use the engine's and loopback is open to all."""
    key = secrets.token_urlsafe()
    settings = replace(settings, port=0, own_key=key, audit=1, audits_give_way=False, guard=False, drain=0)
    async with AsyncExitStack() as stack:
        listener = stack.enter_context(bind(settings))
        stack.callback(os.close, log := os.open(os.devnull, os.O_WRONLY))
        http = Http(f"http://127.0.0.1:{listener.getsockname()[1]}", key, timeout=_WEEK, direct=True)
        stack.push_async_callback(http.close)
        yield Rehearsal(await stack.enter_async_context(_Watched(settings, listener, log=log)), http, model)
