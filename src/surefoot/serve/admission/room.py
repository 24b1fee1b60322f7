"""How many of the proxy's requests one engine runs at once, with none waiting in its own queue."""

import math

_FIRST_PAUSE, _LONGEST_PAUSE = 2.0, 128.0
_FIRST_ROOM = 8


class Room:
    """It is learned from the engine's gauges, since memory and other clients may leave less than any setting says.

    It starts small and doubles, or a batch that came all at once would go into the engine's queue, and never be cut.
    Too little room wastes the engine. So while requests wait, one more is tried now and then, and then twice as many.
    """

    def __init__(self) -> None:
        self.most: int | None = None
        """As the engine's settings have it."""
        self.queued = 0
        """Requests that wait in the engine, or may, since more are being tried."""
        self.running = 0
        self._learned: int | None = None
        self._waiting = self._step = 0
        self._found: int | None = None
        self._pause, self._try_at = _FIRST_PAUSE, 0.0

    @property
    def size(self) -> int | None:
        return min(filter(None, (self.most, self._learned)), default=None)

    def is_sure(self, now: float) -> bool:
        """Whether it can't soon be many times larger."""
        return self.size == self.most or (self._found is not None and now < self._try_at)

    def read(self, running: int, waiting: int, seated: int, wanted: bool, now: float) -> None:
        """`seated` of the engine's requests are the proxy's, and `wanted` is whether it holds more."""
        queued = min(waiting, self._waiting)  # one that is seen once may only be replacing its own leg
        full = queued and running <= self.running
        self.running, self._waiting = running, waiting
        if full:
            ours = min(running, seated - queued)
            # Where the queue is mostly others', holding requests back would only make them wait twice.
            self._learned = ours if ours >= max(1, running / 2) else None
            self._pause = min(_LONGEST_PAUSE, 4 * self._pause) if self._step and ours == self._found else self._pause
            self._pause = self._pause if ours == self._found else _FIRST_PAUSE
            self._found, self._step, self._try_at = ours, 0, now + self._pause
        elif self._found is None:  # it stays ahead of a load that grows, so that only a burst has to wait
            keeps_up = not queued and waiting <= seated / 8
            self._learned = max(self._learned or _FIRST_ROOM, 2 * (seated - waiting) * keeps_up)
        elif not waiting:
            grows = wanted and self._learned and now >= self._try_at and self._learned < (self.most or math.inf)
            self._step = max(1, 2 * self._step) if grows else 0
            self._learned = self._learned and self._learned + self._step
        self.queued = queued or (self._step == 1)

    def forget(self) -> None:
        """Its gauges can't be read any more."""
        self._learned, self._found, self.queued, self._waiting, self._step = None, None, 0, 0, 0
