"""surefoot as its users reach it. No test in this folder imports a name that is not public.

`released/` holds the examples of the docs of 0.1.0, word for word. `golden/` holds what is decided at present: after a
change that is meant, run these tests with SUREFOOT_TEST_REWRITE_GOLDEN=1, and read the difference.
"""

import asyncio
import gc
import io
import json
import os
import threading
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest

from surefoot.cli import main

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
FIXTURES, RELEASED = HERE.parent / "fixtures", HERE / "released"
PRESETS = ("default", "careful", "balanced", "eager", "paper")
METHODS = (
    *("base", "default", "paper", "always-end", "full-suppress", "ftm", "ftm-selective"),
    *("deer", "deer-qwen3", "dynasor", "budget", "random:rate=0.5"),
)
LEDGER = "prompt kept injected discarded probe reread estimated"


class Ran(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def rows(self):
        assert self.code == 0, self.err
        return [json.loads(line) for line in self.out.splitlines()]

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)


def cli(*words):
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    thresholds = gc.get_threshold()
    argv = mock.patch("sys.argv", ["surefoot", *map(str, words)])
    with argv, redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as ended:
        main()
    gc.set_threshold(*thresholds)
    return Ran(ended.value.code or 0, out.buffer.getvalue().decode(), err.buffer.getvalue().decode())


@contextmanager
def beside(server):
    """Run a scripted server in a thread of its own, and leave this one to code that starts its own event loop."""
    loop = asyncio.new_event_loop()
    loop.run_until_complete(server.__aenter__())
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield server
    finally:
        asyncio.run_coroutine_threadsafe(server.__aexit__(None, None, None), loop).result(30)
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def rows_in(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def json_in(path):
    return json.loads(path.read_text("utf-8"))


def written(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8")
    return path


def lacks(found, names):
    """Which of these keys or attributes it doesn't have. More may be added at any time."""
    return [name for name in names.split() if not (name in found if isinstance(found, dict) else hasattr(found, name))]


def golden(name, found):
    path = HERE / "golden" / f"{name}.json"
    if os.environ.get("SUREFOOT_TEST_REWRITE_GOLDEN"):
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in found.items())
        path.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")
    return json_in(path)


def has_upgrade_step(*words):
    rows = (line.strip("| ").split(" | ") for line in (ROOT / "CHANGELOG.md").read_text("utf-8").splitlines())
    return any(len(row) == 2 and all(word in " ".join(row) for word in words) for row in rows)
