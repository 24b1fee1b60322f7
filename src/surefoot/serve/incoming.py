"""A streamed leg, as its payloads."""

from collections import deque

from surefoot.serve import chunks
from surefoot.serve.dialects.base import Order
from surefoot.serve.faults import Broken
from surefoot.serve.link import Leg

COMMENT = ord(":")


class Incoming:
    def __init__(self, leg: Leg, order: Order) -> None:
        self.leg, self.order = leg, order
        self.lines = chunks.Lines()
        self.backlog: deque[bytes] = deque()

    def ahead(self) -> list[chunks.Delta]:
        """The chunks that have come and have not been taken, as far as they make sense. They stay in the backlog."""
        deltas = []
        try:
            if not self.lines.done and (data := self.leg.unread()):
                self.backlog += self.lines.feed(data)
            for payload in self.backlog:
                if payload[0] != COMMENT:
                    deltas.append(chunks.read(payload))
        except Broken:  # which whoever reads on will meet again
            pass
        return deltas
