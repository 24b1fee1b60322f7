"""A streamed leg: its chunks go through the transcript to the client, until something has to be decided."""

from collections import deque
from collections.abc import Callable

import msgspec

from surefoot.serve import chunks
from surefoot.serve.ask import Body
from surefoot.serve.chunks import COMMENT
from surefoot.serve.dialects.base import Order
from surefoot.serve.faults import Broken
from surefoot.serve.footing import Job
from surefoot.serve.link import Leg
from surefoot.serve.transcript import Transcript, Waiting

_USAGE_SECONDS = 5.0  # for the figures that follow a finish


class Incoming:
    def __init__(
        self, leg: Leg, order: Order, job: Job, transcript: Transcript, on_first_token: Callable[["Incoming"], None]
    ) -> None:
        self.leg, self.order = leg, order
        self._client, self._wire, self._transcript = job.client, job.wire, transcript
        self._on_first_token: Callable[[Incoming], None] | None = on_first_token
        # Until something has to change, the client gets the upstream's own bytes.
        self._verbatim = order.first and job.wire.streams and job.ask.n == 1 and not job.wire.greeted
        self._stops = bool(job.ask.stops)
        self._lines = chunks.Lines()
        self._backlog: deque[bytes] = deque()
        self._waiting: Waiting | None = None
        self.late = False
        """Whether the engine is known to have left the thought, so that slow work on it is of no use."""
        self.finish: str | None = None
        self.last: Body = {}
        """The chunks with the finish and the figures, merged."""

    async def follow(self) -> Waiting | None:
        """Returns what the Controller is waiting on, or None once the choice is complete."""
        try:
            self._work()
            while not self._waiting:
                if self._client.pending:
                    await self._client.flush()
                if self._lines.done or self._transcript.stop:
                    break
                await self.leg.listen(self._take)
        except Broken:
            if not self.finish:
                raise
        waiting, self._waiting = self._waiting, None
        if not (waiting or self.finish or self._transcript.stop):
            raise Broken("broke off its reply")
        return waiting

    def _take(self, data: bytes) -> bool:
        self._backlog += self._lines.feed(data)
        return self._work() and not self._lines.done

    def _work(self) -> bool:
        """Go through the backlog. Returns whether that left nothing to decide or to wait for."""
        backlog, transcript = self._backlog, self._transcript
        going = not (self._stops and transcript.stop)
        while backlog and going:
            payload = backlog.popleft()
            if payload[0] == COMMENT:
                self._wire.comment(payload)
                continue
            delta = chunks.read(payload)
            if self._on_first_token:
                self._begin(payload, delta)
            if delta.finish is None:
                self._waiting = transcript.take(delta, payload if self._verbatim else None)
            else:
                self._note_ending(payload, delta.finish)
                transcript.drain(transcript.take(delta, None))
            going = not (self._waiting or (self._stops and transcript.stop))
        return (not self._client.pending or self._client.flush_now()) and going

    def _begin(self, payload: bytes, delta: chunks.Delta) -> None:
        if self.order.first:
            self._wire.learn(payload)
        if self._on_first_token and (delta.thought or delta.content or delta.tool_calls or delta.finish):
            self._on_first_token(self)
            self._on_first_token = None

    def _note_ending(self, payload: bytes, finish: str) -> None:
        later = msgspec.json.decode(payload)
        self.last |= {name: value for name, value in later.items() if value or name not in self.last}
        self.finish = self.finish or finish
        if self.finish:
            self.leg.patience = min(self.leg.patience, _USAGE_SECONDS)

    def ahead(self) -> list[chunks.Delta]:
        """The chunks that have come and have not been taken, as far as they make sense. They stay in the backlog."""
        deltas = []
        try:
            if not self._lines.done and (data := self.leg.unread()):
                self._backlog += self._lines.feed(data)
            for payload in self._backlog:
                if payload[0] != COMMENT:
                    deltas.append(chunks.read(payload))
        except Broken:  # which whoever reads on will meet again
            pass
        return deltas
