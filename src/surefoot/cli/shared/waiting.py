"""What `solve` is waiting for, and how fast the model writes. All of it goes to standard error, between lines."""

import asyncio
import sys
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from tqdm import tqdm

from surefoot.cli.shared.terminal import cursor, show
from surefoot.jobs.progress import LOG_PAUSE, TERMINAL_PAUSE
from surefoot.run.reply import Run

_BETWEEN_LINES = 15.0  # seconds between the notes in a terminal's stream
_QUIET, _STALLED = 1.0, 5.0  # seconds with nothing printed, at the start of a line and in the middle of one
_SAMPLES = 20


class Waiting:
    """On a terminal, a line that is rewritten while nothing else is printed. Otherwise a line now and then."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._terminal = clock, sys.stderr.isatty()
        self._run: Run | None = None
        self._samples: deque[tuple[float, int]] = deque(maxlen=_SAMPLES)
        self._began = self._noted = self._printed = clock()
        self._writes = cursor.writes

    @asynccontextmanager
    async def on(self, run: Run) -> AsyncIterator[None]:
        self._run = run
        self._samples.clear()
        self._began = self._noted = self._printed = self._clock()
        task = asyncio.create_task(self._keep_looking())
        try:
            yield
            if self._terminal and self._speed():
                cursor.break_line()
                self._note()
        finally:
            task.cancel()
            cursor.hold("")
            self._run = None

    def between_lines(self) -> None:
        if self._run and self._clock() - self._noted >= (_BETWEEN_LINES if self._terminal else LOG_PAUSE):
            self._note()

    def look(self) -> None:
        now = self._clock()
        if tokens := self._tokens():
            self._samples.append((now, tokens))
        if self._writes != cursor.writes:
            self._writes, self._printed = cursor.writes, now
        if not self._terminal:
            if not cursor.line_open:
                self.between_lines()
        elif now - self._printed >= (_STALLED if cursor.line_open else _QUIET):
            cursor.break_line()
            cursor.hold(self._state())

    async def _keep_looking(self) -> None:
        while True:
            await asyncio.sleep(TERMINAL_PAUSE)
            self.look()

    def _note(self) -> None:
        self._noted = self._clock()
        show(f"  {self._state()}", err=True, dim=True)

    def _tokens(self) -> int:
        """That the model wrote. A run has no generation until its prompt is tokenized."""
        generation = getattr(self._run, "generation", None)
        return max(0, generation.tokens - generation.ledger.injected) if generation else 0

    def _speed(self) -> str:
        """Of late, so that it follows the load on the machine. Reading the prompt is left out."""
        if len(self._samples) < 2:
            return ""
        (then, before), (now, after) = self._samples[0], self._samples[-1]
        rate = max(0, after - before) / (now - then)
        return f", {rate:,.{2 if rate < 1 else 1}f} a second"

    def _state(self) -> str:
        assert self._run
        if tokens := self._tokens():
            doing = f"{tokens:,} tokens{self._speed()}"
        else:
            size = len(self._run.request.prompt.ids or ()) if hasattr(self._run, "request") else 0
            doing = f"reading the prompt of {size:,} tokens" if size else "reading the prompt"
        arm = "Steered" if self._run.reply.preset else "Unsteered"
        return f"{arm}: {doing} [{tqdm.format_interval(self._clock() - self._began)}]"
