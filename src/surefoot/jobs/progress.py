"""How far a run has come: one line that is rewritten on a terminal, and a line now and then in a log."""

import asyncio
import sys
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from tqdm import tqdm

TERMINAL_PAUSE, LOG_PAUSE = 0.5, 30.0
"""Seconds between lines."""

T = TypeVar("T")


class Progress:
    def __init__(self, noun: str = "rollouts") -> None:
        self.done = self.tokens = 0
        self.streamed: Callable[[], int] = int
        """Tells the tokens so far, for work that can `count` them only once a reply is over."""
        self._noun = _escaped(noun)
        self._pause = TERMINAL_PAUSE if sys.stderr.isatty() else LOG_PAUSE

    @asynccontextmanager
    async def showing(self, planned: int, done: int) -> AsyncIterator[None]:
        """Meanwhile the work adds to `done`, and calls `count`."""
        self.done = done
        with self._bar(planned, initial=done) as bar:
            task = asyncio.create_task(self._keep_showing(bar))
            try:
                yield
            finally:
                task.cancel()
                self._catch_up(bar)

    def over(self, items: Iterable[T], planned: int | None = None, done: int = 0) -> Iterator[T]:
        """For work with no event loop. It says nothing of a loop that is soon over."""
        yield from self._bar(planned, iterable=items, initial=done, delay=self._pause)

    def count(self, tokens: int) -> None:
        self.tokens += tokens

    def say(self, message: str) -> None:
        tqdm.write(_escaped(message), sys.stderr)

    def _bar(self, planned: int | None, **more: Any) -> Any:
        form = f"{{n:,}} of {planned:,} {{desc}}{{postfix}} [{{elapsed}}<{{remaining}}]" if planned else "{n:,} {desc}"
        file = sys.stderr if sys.stderr.isatty() else _Log()
        # With no smoothing, the time left goes by the whole run, since a rollout may take seconds or an hour.
        pace = {"mininterval": self._pause, "miniters": 1, "smoothing": 0}
        # Left to measure the screen, tqdm shows nothing on a terminal that gives its size as zero.
        return tqdm(desc=self._noun, total=planned, bar_format=form, file=file, ncols=200, nrows=20, **pace, **more)

    async def _keep_showing(self, bar: Any) -> None:
        while True:
            await asyncio.sleep(self._pause)
            self._catch_up(bar)
            bar.refresh()

    def _catch_up(self, bar: Any) -> None:
        bar.n = self.done
        if (tokens := max(self.tokens, self.streamed())) and (seconds := bar.format_dict["elapsed"]):
            bar.set_postfix_str(f"{tokens:,} new tokens, {tokens / seconds:,.0f}/s", refresh=False)


class _Log:
    """Gives each state of a bar a line of its own, without what would move a terminal's cursor."""

    def write(self, text: str) -> None:
        if line := text.replace("\x1b[A", "").strip():
            print(line, file=sys.stderr, flush=True)


def _escaped(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
