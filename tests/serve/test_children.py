"""Child processes that die."""

import json
import multiprocessing
import threading

from harness import until

from surefoot.cli.learner import learning
from surefoot.errors import SurefootError
from surefoot.records.lessons import LearnFolder
from surefoot.serve import children


def test_the_pause_doubles_until_a_child_lasts(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(children, "monotonic", lambda: now[0])
    backoff = children.Backoff()
    assert [backoff.pause() for _ in range(10)] == [0.25, 0.5, 1, 2, 4, 8, 16, 32, 60, 60]
    now[0] += 60
    assert backoff.pause() == 0.25


async def test_a_start_that_fails_is_tried_again(monkeypatch):
    monkeypatch.setattr(children, "FIRST_PAUSE", 0.001)
    told, codes, faults, over = [], [-9], [SurefootError("No room.")], threading.Event()
    monkeypatch.setattr(children, "log", lambda event, **fields: told.append((event, fields.get("restart_in"))))

    def start():
        if faults:
            raise faults.pop()

    with children.kept_running("it", start, lambda: codes.pop() if codes else over.wait()):
        await until(lambda: len(told) == 3)
    over.set()
    assert told == [("it_died", 0.001), ("it_failed", 0.002), ("it_restarted", None)]


async def test_a_killed_learner_is_logged_and_started_again(tmp_path, capfd, monkeypatch):
    monkeypatch.setattr(children, "FIRST_PAUSE", 0.001)
    others, events = set(multiprocessing.active_children()), []

    def logged():
        events.extend(map(json.loads, capfd.readouterr().err.splitlines()))
        return [(each["event"], each.get("code")) for each in events]

    with learning(LearnFolder(tmp_path)):
        (first,) = set(multiprocessing.active_children()) - others
        first.kill()
        await until(lambda: len(logged()) == 2)
        (second,) = set(multiprocessing.active_children()) - others
    assert logged() == [("learner_died", -9), ("learner_restarted", None)] and not second.is_alive()
