"""How the embedded engine shares a machine. benchmarks/embedded.py measures what comes of it."""

import ctypes.util
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from surefoot.engines.inprocess import child
from surefoot.engines.inprocess.cores import thread_count

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
V1 = {"cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("allowed", "group", "files", "threads"),
    [
        (16, "0::/", {}, None),
        (16, "0::/", {"cpu.max": "max 100000\n"}, None),
        (16, "0::/", {"cpu.max": "150000 100000\n"}, 2),
        (16, "0::/", {"cpu.max": "1000 100000\n"}, 1),
        (16, "0::/", {"cpu.max": "1200000 100000\n"}, None),  # more than its 8 real cores
        (16, "0::/a/b", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "500000 100000"}, 3),
        (16, "0::/a", {"other/cpu.max": "300000 100000"}, None),
        (16, "4:cpu,cpuacct:/docker/unseen", V1 | {"cpu/cpu.cfs_quota_us": "200000\n"}, 2),
        (16, "4:cpu:/", V1 | {"cpu/cpu.cfs_quota_us": "-1\n"}, None),
        (4, "0::/", {}, 4),
        (4, "0::/", {"cpu.max": "200000 100000"}, 2),
        (4, "0::/", {"cpu.max": "600000 100000"}, 4),
        (4, "junk", {}, 4),
    ],
)
def test_threads_follow_the_cpu_set_and_the_quota(allowed, group, files, threads, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(allowed)), raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {"proc/self/cgroup": group}
    files |= {f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings": str(n // 2) for n in range(16)}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert thread_count(tmp_path) == threads


def test_it_spins_only_while_the_machine_is_free():
    holds, spinning = [], []

    def stop_spinning():
        holds.append(threading.Event())
        return holds[-1]

    def waits():
        for share in [0] * 5 + [0.1, 0.5, 0.5] + [0] * 4 + [0.1] + [0] * 5:
            yield share
            spinning.append(holds[-1].is_set())

    child.give_way(waits(), stop_spinning)
    assert spinning == [False] * 4 + [True] * 2 + [False] * 11 + [True] and len(holds) == 2


@linux
@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="the kernel does not tell of waiting")
def test_waiting_for_a_core_is_seen():
    """Three threads that need no interpreter lock share one core, so each waits two thirds of the time or more."""
    code = """if True:
        import hashlib, os, runpy, sys, threading
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        waits = runpy.run_path(sys.argv[1])["waits"]()
        for _ in range(3):
            threading.Thread(target=hashlib.pbkdf2_hmac, args=("sha256", b"", b"", 10**9)).start()
        print(next(waits), flush=True)
        os._exit(0)
    """
    assert float(subprocess.check_output((sys.executable, "-c", code, child.__file__), timeout=60)) > 0.15


@linux
@pytest.mark.skipif(not ctypes.util.find_library("gomp"), reason="needs GNU OpenMP")
def test_the_sleeping_team_outnumbers_the_cores_and_then_goes():
    code = """if True:
        import ctypes, os, runpy, sys, time
        library = ctypes.CDLL("libgomp.so.1")
        def until(threads):
            while len(os.listdir("/proc/self/task")) != threads:
                time.sleep(0.005)
        spin = runpy.run_path(sys.argv[1])["stop_spinning"](library)
        until(2 + len(os.sched_getaffinity(0)))
        spin.set()
        until(1)
    """
    assert subprocess.run((sys.executable, "-c", code, child.__file__), timeout=60).returncode == 0
