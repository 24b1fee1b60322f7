"""Progress in `solve`, on a clock that the test moves."""

import sys
import threading
from types import SimpleNamespace

import pytest
from parts import OUTPUT, QUESTION
from scripted import Scripted

from surefoot import Sampling, connect
from surefoot.cli.shared import terminal
from surefoot.cli.shared.screen import Screen
from surefoot.cli.shared.waiting import Waiting
from surefoot.control.events import Text
from surefoot.engines.inprocess.embedded import _patiently
from surefoot.presets import Steering
from surefoot.run.solve import Task


@pytest.fixture
def desk(monkeypatch):
    """Both streams, apart and as they reach one screen."""
    desk = SimpleNamespace(now=0.0, out="", both="")

    def echo(text="", nl=True, err=False):
        desk.both += text + "\n" * nl
        desk.out += "" if err else text + "\n" * nl

    monkeypatch.setenv("NO_COLOR", "1")
    monkeypatch.setattr(terminal.click, "echo", echo)
    monkeypatch.setattr(terminal.cursor, "line_open", False)
    return desk


def start(desk, monkeypatch, on_terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: on_terminal)
    return Waiting(lambda: desk.now)


def seen(text):
    def overwritten(line):
        shown = ""
        for part in line.split("\r"):
            shown = part + shown[len(part) :]
        return shown.rstrip()

    return [line for line in map(overwritten, text.split("\n")) if line]


def a_run(preset="default"):
    generation = SimpleNamespace(tokens=0, ledger=SimpleNamespace(injected=0))
    request = SimpleNamespace(prompt=SimpleNamespace(ids=[0] * 1200))
    return SimpleNamespace(reply=SimpleNamespace(preset=preset), request=request, generation=generation)


def passes(desk, waiting, run, seconds, rate):
    for _ in range(seconds):
        desk.now += 1
        run.generation.tokens += rate
        waiting.look()


async def test_a_terminal_shows_the_wait_and_keeps_the_text_whole(desk, monkeypatch):
    waiting, run = start(desk, monkeypatch, True), a_run()
    screen = Screen(False, waiting.between_lines)
    async with waiting.on(run):
        passes(desk, waiting, run, 20, 0)
        assert seen(desk.both) == ["Steered: reading the prompt of 1,200 tokens [00:20]"]
        screen.steered(Text("One", "thinking"))
        passes(desk, waiting, run, 3, 7)
        screen.steered(Text(" two.\nThree", "thinking"))
        passes(desk, waiting, run, 30, 2)  # nothing is printed, as in a probe
        assert seen(desk.both)[-2:] == ["Three", "Steered: 81 tokens, 2.0 a second [00:53]"]
        screen.steered(Text("!", "thinking"))
    assert desk.out == "\n-- Thinking --\nOne two.\nThree!"
    assert seen(desk.both) == [
        "-- Thinking --",
        "One two.",
        "  Steered: 21 tokens, 7.0 a second [00:23]",
        "Three",
        "!",
        "  Steered: 81 tokens, 2.0 a second [00:53]",
    ]


async def test_a_log_gets_few_lines_and_none_inside_the_reply(desk, monkeypatch):
    waiting, run = start(desk, monkeypatch, False), a_run(None)
    async with waiting.on(run):
        passes(desk, waiting, run, 59, 3)
        terminal.show("An open line", end="")
        passes(desk, waiting, run, 100, 3)
    assert desk.both == "  Unsteered: 90 tokens, 3.0 a second [00:30]\nAn open line"


async def test_an_interrupted_wait_leaves_nothing_on_the_screen(desk, monkeypatch):
    waiting, run = start(desk, monkeypatch, True), a_run()
    with pytest.raises(RuntimeError):
        async with waiting.on(run):
            passes(desk, waiting, run, 2, 0)
            raise RuntimeError
    assert "reading the prompt" in desk.both and seen(desk.both) == []


async def test_a_real_run_is_followed_from_before_it_starts(desk, monkeypatch):
    waiting, task = start(desk, monkeypatch, True), Task.of(QUESTION, Steering.of(), Sampling())

    def look(_=None):
        desk.now += 1
        waiting.look()

    async with Scripted("llama.cpp", [OUTPUT, "19}", "19"]) as server, connect(server.url) as engine:
        run = task.steered(engine, look)
        async with waiting.on(run):
            look()
            assert seen(desk.both) == ["Steered: reading the prompt [00:01]"]
            await task.finish(run)
    assert seen(desk.both)[0].startswith(f"  Steered: {run.reply.tokens.kept} tokens, ") and not desk.out


async def test_slow_loading_gives_signs_of_life():
    said, heard = [], threading.Event()

    def notify(message):
        said.append(message)
        heard.set()

    assert await _patiently(lambda: heard.wait(60), "loading toy.gguf", notify, 0.001)
    assert said[0].startswith("Still loading toy.gguf, after ")
