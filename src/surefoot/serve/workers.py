"""Run the proxy until it is told to stop, in this process or in several that share one socket."""

import asyncio
import gc
import multiprocessing
import os
import signal
import socket
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from prometheus_client.multiprocess import mark_process_dead

from surefoot.errors import SurefootError
from surefoot.serve.admission.desk import Desk
from surefoot.serve.admission.hall import open_hall
from surefoot.serve.app import Proxy
from surefoot.serve.children import Backoff
from surefoot.serve.models import Models
from surefoot.serve.observe import savings
from surefoot.serve.observe.log import check_record, log
from surefoot.serve.observe.metrics import combined, savings_in
from surefoot.serve.own_engine import OwnEngine
from surefoot.serve.settings import Settings
from surefoot.serve.state import database, rules
from surefoot.text.formats import OWN, Format, use_own

_LOOK_SECONDS = 0.1
_LONGEST_FOLDER = 80  # bytes; the desk's socket is below it, and macOS allows its path 103
_STOPS = (signal.SIGTERM, signal.SIGINT)
_RELOAD = getattr(signal, "SIGHUP", None)
_HURRY = getattr(signal, "SIGUSR1", None)  # from the supervisor, whose workers may get each stop twice


def serve(settings: Settings) -> None:
    """Logs go to standard error, one JSON object on each line."""
    Models(settings)  # so that a bad file is one sentence, and not one from each worker
    settings.template()
    settings.upstreams()
    if settings.record:
        check_record(os.path.expanduser(settings.record))  # noqa: PTH111
    _allow_many_connections()
    with bind(settings) as listener, ExitStack() as cleanup:
        settings = _with_usual_state(settings) if settings.usual_state else settings
        if settings.state:
            _check_state(settings.state)
        engine = cleanup.enter_context(OwnEngine(settings).running()) if settings.model else None
        settings = engine.settings if engine else settings
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        url = f"http://{host}:{listener.getsockname()[1]}"
        log("listening", url=url, page=f"{url}/surefoot/", state=settings.state, settings=settings.unnamed_file)
        alone = settings.workers == 1
        entries = asyncio.run(_work(settings, listener, engine)) if alone else _supervise(settings, listener, engine)
        for entry in entries:
            log("savings", summary=savings.sentence(entry), **entry)


def _with_usual_state(settings: Settings) -> Settings:
    """A user with no home to write to can still serve. A file that is there may hold a guard, so it has to be used."""
    try:
        if not os.path.lexists(file := database.default_file(settings.port)):
            database.connect(file).close()
    except (RuntimeError, SurefootError) as error:
        log("state_temporary", error=str(error), warning="Sums, guards and controls will not outlast the proxy.")
        return settings
    return replace(settings, state=str(file))


def _check_state(file: str) -> None:
    """Makes it if need be, so that workers don't race to."""
    with closing(database.connect(file)) as db, database.worded_faults(file):
        rules.read_rules(db)


def bind(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        return socket.create_server((settings.host, settings.port), family=family, backlog=2048)
    except (OSError, UnicodeError, TypeError) as error:
        why = (getattr(error, "strerror", None) or str(error)).partition(" (while")[0]
        raise SurefootError(f"Can't listen on {settings.host}, port {settings.port}: {why}.") from error


def _allow_many_connections() -> None:
    """Each stream takes two descriptors, and the usual soft limit is 1,024."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))


async def _work(
    settings: Settings, listener: socket.socket, engine: OwnEngine | Connection | None, folder: str | None = None
) -> list[dict[str, Any]]:
    """One of several workers hears of the embedded engine through a pipe."""
    loop, stop, proxy = asyncio.get_running_loop(), asyncio.Event(), Proxy(settings, listener, folder)

    def on(number: int | None, action: Callable[[], object]) -> None:
        if number is not None:
            signal.signal(number, lambda *_: loop.call_soon_threadsafe(action))

    def stop_or_hurry() -> None:
        if stop.is_set() and not folder:
            proxy.hurry()
        stop.set()

    def orphaned(sentinel: int) -> None:
        loop.remove_reader(sentinel)
        proxy.log.event("supervisor_died")
        stop.set()

    def hear(pipe: Connection) -> None:
        try:
            proxy.follow(pipe.recv())
        except (EOFError, OSError):  # the engine ends with the supervisor
            loop.remove_reader(pipe)
            proxy.follow(None)

    for number in _STOPS:
        on(number, stop_or_hurry)
    on(_RELOAD, proxy.reload)
    if folder and (parent := multiprocessing.parent_process()):
        on(_HURRY, proxy.hurry)
        loop.add_reader(parent.sentinel, orphaned, parent.sentinel)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
    following = ExitStack()
    if isinstance(engine, OwnEngine):
        following.enter_context(engine.followed(lambda news: loop.call_soon_threadsafe(proxy.follow, news), settings))
    elif engine:
        loop.add_reader(engine, hear, engine)
    try:
        with following:
            async with proxy:
                gc.freeze()  # or each full collection would walk every module, while all streams wait
                await stop.wait()
    finally:
        for handled in filter(None, (*_STOPS, _RELOAD, _HURRY)):
            signal.signal(handled, signal.SIG_IGN)
    return [] if folder else savings.summarise(savings_in(proxy.metrics.registry))


def _worker(
    settings: Settings, listener: socket.socket, pipe: Connection | None, folder: str, families: list[Format]
) -> None:
    use_own(families)
    try:
        asyncio.run(_work(settings, listener, pipe, folder))
    except SurefootError as error:
        log("worker_failed", error=str(error))


class _Post:
    """A worker's place, which is empty from its death until its pause is over."""

    def __init__(self) -> None:
        self.worker: BaseProcess | None = None
        self.due, self._backoff, self._cleanup = 0.0, Backoff(), ExitStack()

    def fill(self, settings: Settings, listener: socket.socket, engine: OwnEngine | None, folder: str) -> None:
        theirs, ours = multiprocessing.Pipe(duplex=False)

        def tell(news: Settings | None) -> None:
            with suppress(OSError):
                ours.send(news)

        self._cleanup.enter_context(ours)
        if engine:
            self._cleanup.enter_context(engine.followed(tell, settings := engine.settings))
        given = settings, listener, theirs if engine else None, folder, OWN
        worker = multiprocessing.get_context("spawn").Process(target=_worker, args=given)
        with theirs:
            worker.start()
        self.worker = worker
        self._backoff.started()

    def vacate(self) -> float:
        """Returns the pause."""
        self._cleanup.close()
        self.worker, self.due = None, time.monotonic() + (pause := self._backoff.pause())
        return pause


def _supervise(settings: Settings, listener: socket.socket, engine: OwnEngine | None) -> list[dict[str, Any]]:
    if _RELOAD is None or _HURRY is None:
        raise SurefootError("Several workers need Linux or macOS.")
    posts, signals, stops = [_Post() for _ in range(settings.workers)], list[int](), 0
    short = None if len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_FOLDER else "/tmp"
    with tempfile.TemporaryDirectory(prefix="surefoot-", dir=short) as folder:
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = folder
        _check_state(settings.state or database.shared_file(folder))
        open_hall(Desk(settings.room, settings.queue), folder)
        for each in (*_STOPS, _RELOAD):
            signal.signal(each, lambda number, _: signals.append(number))
        while not stops or any(post.worker for post in posts):
            for post in posts:
                if not (post.worker or stops) and time.monotonic() >= post.due:
                    # A worker inherits the block, so signals wait until it has its handlers.
                    signal.pthread_sigmask(signal.SIG_BLOCK, (*_STOPS, _RELOAD, _HURRY))
                    post.fill(settings, listener, engine, folder)
                    signal.pthread_sigmask(signal.SIG_SETMASK, ())
            workers = {post: post.worker for post in posts if post.worker}
            wait([worker.sentinel for worker in workers.values()], timeout=_LOOK_SECONDS)
            while signals:
                stops += (number := signals.pop(0)) in _STOPS
                for worker in workers.values():
                    with suppress(ProcessLookupError):
                        os.kill(worker.pid or 0, _HURRY if number in _STOPS and stops > 1 else number)
            if stops:
                listener.close()
            for post, worker in workers.items():
                if not worker.is_alive():
                    mark_process_dead(worker.pid, folder)  # type: ignore[no-untyped-call]
                    pause = post.vacate()
                    if not stops:
                        log("worker_died", code=worker.exitcode, restart_in=pause)
        return savings.summarise(savings_in(combined(folder)))
