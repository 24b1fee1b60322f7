"""How many threads the embedded engine should have. llama.cpp counts the host's cores, even in a container."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def thread_count(root: Path = Path("/")) -> int | None:
    """None if this process may use the whole machine, where llama.cpp knows best which cores are worth having."""
    if not hasattr(os, "sched_getaffinity"):
        return None
    allowed, quota = len(os.sched_getaffinity(0)), min(_quotas(root), default=math.inf)
    if allowed < (os.cpu_count() or 0):
        return math.ceil(min(allowed, quota))
    siblings = root.glob("sys/devices/system/cpu/cpu[0-9]*/topology/thread_siblings")
    return math.ceil(quota) if quota < (len({file.read_text("utf-8") for file in siblings}) or allowed) else None


def _quotas(root: Path) -> Iterator[float]:
    """In cores, of this process's control group and of each above it. A container sees its own as the top one."""
    with suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text("utf-8").splitlines():
            _, controllers, name = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            group = Path(name.lstrip("/"))
            for each in (group, *group.parents):
                folder = root / "sys/fs/cgroup" / ("cpu" if controllers else "") / each
                with suppress(OSError, ValueError):  # no limit is no file, "max" or -1
                    quota, period = map(int, " ".join((folder / file).read_text("utf-8") for file in files).split())
                    if quota > 0:
                        yield quota / period
