"""The engine of `serve --model`. Anyone might take a dead one's port, so the next has another, and another key."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from surefoot.errors import require_extra
from surefoot.serve.children import kept_running
from surefoot.serve.observe.log import log
from surefoot.serve.settings import Settings

Follower = Callable[[Settings | None], object]


class OwnEngine:
    """One serves all workers. They get its key through a pipe, with the other settings."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        """With its latest address and key."""
        self._cleanup, self._lock = ExitStack(), threading.Lock()
        self._followers: list[Follower] = []
        self._alive = False

    @contextmanager
    def running(self) -> Iterator["OwnEngine"]:
        require_extra("Serving a --model", "local", "xllamacpp", "huggingface_hub", "gguf")
        with self._cleanup:
            self._start()
            with kept_running("engine", self._start, self._wait):
                yield self

    @contextmanager
    def followed(self, follower: Follower, known: Settings) -> Iterator[None]:
        """`follower` gets None when it dies, and the new settings when it is back, also if that was since `known`."""
        with self._lock:
            self._followers.append(follower)
            if not self._alive or known is not self.settings:
                follower(self.settings if self._alive else None)
        try:
            yield
        finally:
            with self._lock:
                self._followers.remove(follower)

    def _start(self) -> None:
        from surefoot.engines.inprocess.embedded import launch

        def notify(message: str) -> None:
            log("loading", message=message)

        settings = self.settings
        assert settings.model
        self._cleanup.close()
        engine = asyncio.run(launch(self._cleanup, settings.model, notify, settings.window, settings.slots))
        self._process = engine.process
        self._tell(replace(settings, upstream=(engine.address,), upstream_key=engine.key))

    def _wait(self) -> int:
        code = self._process.wait()
        self._tell(None)
        return code

    def _tell(self, settings: Settings | None) -> None:
        with self._lock:
            self.settings, self._alive = settings or self.settings, settings is not None
            for follower in self._followers:
                follower(settings)
