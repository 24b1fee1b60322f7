import asyncio
import sys
import time

import pytest

from surefoot.jobs import progress
from surefoot.jobs.progress import Progress


async def test_a_log_gets_whole_lines_and_only_the_first_and_last_of_a_short_run(capsys):
    shown = Progress()
    async with shown.showing(2000, 500):
        for _ in range(1500):
            shown.done += 1
            shown.count(2)
            await asyncio.sleep(0)
        shown.say("Gave up on \x1b[2Jp1\r")
    first, said, last, end = capsys.readouterr().err.split("\n")
    assert first.startswith("500 of 2,000 rollouts") and said == r"Gave up on \x1b[2Jp1\r" and not end
    assert last.startswith("2,000 of 2,000 rollouts, 3,000 new tokens")


async def test_a_terminal_has_one_line_that_moves_while_nothing_finishes(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(progress, "TERMINAL_PAUSE", 0.001)
    shown = Progress()
    async with shown.showing(1, 0):
        shown.count(7)
        await asyncio.sleep(0.05)
        shown.count(1)
    err = capsys.readouterr().err
    assert "\r0 of 1 rollouts, 7 new tokens" in err and err.count("\n") == 1


@pytest.mark.parametrize(("pause", "last"), [(30, []), (0.001, [r"3 units from {a}\x1b"])])
def test_only_a_slow_loop_is_shown(pause, last, capsys, monkeypatch):
    monkeypatch.setattr(progress, "LOG_PAUSE", pause)
    for _ in Progress("units from {a}\x1b").over(iter("abc")):
        time.sleep(0.005)
    assert capsys.readouterr().err.splitlines()[-1:] == last
