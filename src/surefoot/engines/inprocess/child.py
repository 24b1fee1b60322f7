"""The process that holds the embedded llama.cpp server.

It reads one line of settings, prints its address, and lives until its standard input closes, so it can't outlive
its parent, however that dies. It is run by path and imports nothing of surefoot's.

llama.cpp's threads meet hundreds of times a token, and OpenMP has the early ones spin for milliseconds. That is
quickest on an idle machine. On a busy one they spend their whole share waiting for a thread that has no core.
"""

import ctypes
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

_LOOK_SECONDS = 0.2
_CROWDED, _CLEAR = 0.15, 0.08  # shares of the time that a thread spends waiting for a core
_CLEAR_LOOKS = 5


def times() -> dict[Path, tuple[float, float]]:
    """The seconds that each thread has run, and has waited for a core."""
    found = {}
    with suppress(OSError):
        for task in Path("/proc/self/task").iterdir():
            with suppress(OSError, ValueError):  # it has just ended, or the kernel keeps no such figures
                ran, waited, _ = (task / "schedstat").read_bytes().split()
                found[task] = int(ran) / 1e9, int(waited) / 1e9
    return found


def waits() -> Iterator[float]:
    """Every so often while there is work, the share of the time that the worst-off thread has waited for a core."""
    before, then = times(), time.monotonic()
    while True:
        used = time.process_time()
        time.sleep(_LOOK_SECONDS)
        if time.process_time() - used < _LOOK_SECONDS / 100:
            continue
        after, now = times(), time.monotonic()
        spent = [[new - old for new, old in zip(after[id], before.get(id, (0, 0)), strict=True)] for id in after]
        if any(ran + waited > (now - then) / 4 for ran, waited in spent):
            yield max(waited for _, waited in spent) / (now - then)
        before, then = after, now


def give_way(waits: Iterable[float], stop_spinning: Callable[[], threading.Event]) -> None:
    """Spin only once the machine has been seen to be free, and no longer than it stays so."""
    spin, clear = stop_spinning(), 0
    for share in waits:
        clear = clear + 1 if share < _CLEAR else 0
        if clear >= _CLEAR_LOOKS:
            spin.set()
        elif share > _CROWDED and spin.is_set():
            spin = stop_spinning()


def stop_spinning(library: ctypes.CDLL) -> threading.Event:
    """Until the event is set.

    GNU OpenMP reads its spin count only once, but as its manual says, it all but stops spinning while it has more
    threads than there are cores. So this keeps a team of sleeping ones, which ends with the thread that started it.
    The threads that do the work stay the same, and so does the text for a seed.
    """
    spin = threading.Event()

    def hold() -> None:
        library.GOMP_parallel(library.omp_get_thread_num, None, library.omp_get_num_procs() + 1, 0)
        spin.wait()

    threading.Thread(target=hold, daemon=True).start()
    return spin


def share_cores() -> None:
    try:
        library = ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD)
    except OSError:  # a build without it
        return
    # Where the kernel does not tell of waiting, the machine is never seen to be free.
    seen = waits() if any(ran for ran, _ in times().values()) else ()
    threading.Thread(target=give_way, args=(seen, lambda: stop_spinning(library)), daemon=True).start()


def main() -> None:
    import xllamacpp  # here, so that the rest can be tested without it

    # Windows' OpenMP yields its core as it waits, and the Mac builds have none.
    if sys.platform == "linux" and not os.environ.keys() & {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"}:
        share_cores()
    settings = json.loads(sys.stdin.readline())
    report = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # keep llama.cpp's own prints out of the report
    params = xllamacpp.CommonParams()
    params.model.path = settings["path"]
    params.hostnames = ["127.0.0.1"]
    params.port = 0
    params.api_keys = [settings["key"]]
    params.n_parallel = settings["slots"]
    params.n_ctx = settings["window"] * settings["slots"]
    params.cache_ram_mib = 0  # the slot's own cache serves every resume; this second one may grow to 8 GB
    if settings["threads"]:
        params.cpuparams.n_threads = params.cpuparams_batch.n_threads = settings["threads"]
    server = xllamacpp.Server(params)
    print(server.listening_address, file=report, flush=True)
    sys.stdin.read()
    os._exit(0)  # an orderly shutdown would wait for the running request


if __name__ == "__main__":
    main()
