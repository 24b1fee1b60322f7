"""How far a run has come: one line that is rewritten on a terminal, and a line now and then in a log."""

import asyncio
import sys
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager
from datetime import timedelta
from typing import TypeVar

import click

T = TypeVar("T")


class Progress:
    def __init__(self, noun: str = "rollouts") -> None:
        self.planned: int | None = None
        self.done = self.tokens = 0
        self._noun = noun
        self._started = time.monotonic()
        self._earlier = 0
        self._in_place = sys.stderr.isatty()
        self._pause = 0.5 if self._in_place else 30

    @asynccontextmanager
    async def showing(self, planned: int, done: int) -> AsyncIterator[None]:
        self.planned, self.done, self._earlier, self._started = planned, done, done, time.monotonic()
        task = asyncio.create_task(self._keep_showing())
        try:
            yield
        finally:
            task.cancel()
            await asyncio.wait([task])

    def over(self, items: Iterable[T], planned: int | None = None, done: int = 0) -> Iterator[T]:
        """For work with no event loop. It says nothing of a loop that is soon over."""
        self.planned, self.done, self._earlier, self._started = planned, done, done, time.monotonic()
        shown = self._started
        for item in items:
            yield item
            self.done += 1
            if time.monotonic() > shown + self._pause:
                self._show(last=False)
                shown = time.monotonic()
        if shown > self._started:
            self._show(last=True)

    def count(self, tokens: int) -> None:
        self.tokens += tokens

    async def _keep_showing(self) -> None:
        try:
            while True:
                self._show(last=False)
                await asyncio.sleep(self._pause)
        finally:
            self._show(last=True)

    def say(self, message: str) -> None:
        plain = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in message)
        click.echo("\r\x1b[K" * self._in_place + plain, err=True)

    def _show(self, last: bool) -> None:
        seconds, new = max(time.monotonic() - self._started, 1e-3), self.done - self._earlier
        line = f"{self.done:,}{'' if self.planned is None else f' of {self.planned:,}'} {self._noun}"
        line += f", {self.tokens:,} new tokens, {self.tokens / seconds:,.0f}/s" * bool(self.tokens)
        if new and self.planned and not last:
            line += f", about {timedelta(seconds=round(seconds / new * (self.planned - self.done)))} left"
        click.echo("\r\x1b[K" * self._in_place + line, err=True, nl=last or not self._in_place)
