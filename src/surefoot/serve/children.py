"""Notice that a child process has died, and start it again."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

from surefoot.errors import SurefootError
from surefoot.serve.observe.log import log

FIRST_PAUSE, LONGEST_PAUSE = 0.25, 60.0


class Backoff:
    """The pause doubles with each death, until a child has lived for as long as the longest."""

    def __init__(self) -> None:
        self._pause, self._started = 0.0, monotonic()

    def started(self) -> None:
        self._started = monotonic()

    def pause(self) -> float:
        steady = monotonic() - self._started >= LONGEST_PAUSE
        self._pause = FIRST_PAUSE if steady else min(max(FIRST_PAUSE, 2 * self._pause), LONGEST_PAUSE)
        return self._pause


@contextmanager
def kept_running(name: str, start: Callable[[], object], wait: Callable[[], int | None]) -> Iterator[None]:
    """For a child that `start` has started once. `wait` blocks until it ends, and gives its exit status.

    The caller stops it, after leaving this.
    """
    leaving, backoff = threading.Event(), Backoff()

    def start_again(pause: float) -> None:
        while not leaving.wait(pause):
            try:
                start()
            except Exception as error:
                backoff.started()
                why = str(error) if isinstance(error, SurefootError | OSError) else type(error).__name__
                if not leaving.is_set():
                    log(f"{name}_failed", error=why, restart_in=(pause := backoff.pause()))
            else:
                backoff.started()
                log(f"{name}_restarted")
                return

    def keep() -> None:
        while not leaving.is_set():
            code = wait()
            if not leaving.is_set():
                log(f"{name}_died", code=code, restart_in=(pause := backoff.pause()))
                start_again(pause)

    threading.Thread(target=keep, name=f"surefoot-{name}", daemon=True).start()
    try:
        yield
    finally:
        leaving.set()
