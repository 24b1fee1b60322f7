"""What outlasts the proxy, and what must not."""

import asyncio
import os
import shutil
import signal
import socket
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest
from click.testing import CliRunner
from fickle import ADMIN, Fickle, audited, bearer, events, metric, order
from harness import serving
from parts import QUESTION
from test_command import running

from surefoot.cli import controls
from surefoot.cli.serve import command
from surefoot.errors import SurefootError
from surefoot.serve import workers
from surefoot.serve.settings import Settings
from surefoot.serve.state import database
from surefoot.serve.state.sums import DAY

FIXTURE = Path(__file__).parents[1] / "fixtures" / "v1.state"


def written(folder):
    return b"".join(each.read_bytes() for each in folder.iterdir())


async def test_sums_guards_and_controls_are_shared_by_workers_and_survive_kill_9(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = f"--port={free.getsockname()[1]}"
    home = {"SUREFOOT_HOME": str(tmp_path)}
    async with Fickle(models=["toy", "other"]) as upstream:
        flags = f"--upstream={upstream.url}", port, "--preset=paper"
        async with running(tmp_path, *flags, "--workers=2", "--audit=1", **home) as proxy:
            await proxy.logged("upstream", 2)
            said = []
            while len(events(proxy, "guard")) < 2:
                distinct = (proxy.ask(QUESTION + " " * (len(said) + number)) for number in range(4))
                said += [got.said[0] for got in await asyncio.gather(*distinct)]
                assert len(said) < 100
                await proxy.logged("audit", cut := said.count("steered"))
            assert CliRunner(env=home).invoke(controls.command, ["off", "--model=other", port]).exit_code == 0
            await proxy.logged("control", 2)
            replies = await asyncio.gather(*(proxy.ask(QUESTION, model=name) for name in ("toy", "other") * 4))
            assert [got.said[1] for got in replies] == ["guard", "off"] * 4
            sums = len(said) + 8, cut
            before = await proxy.shown(when=lambda told: (told["total"]["answers"], told["total"]["audits"]) == sums)
            savings = await proxy.shown("savings")
            os.killpg(proxy.process.pid, signal.SIGKILL)
        assert (before["total"]["changed"], [each["steps"] for each in before["guards"]]) == (cut, [1])

        async with running(tmp_path, *flags, **home) as proxy:
            await proxy.logged("upstream")
            after = await proxy.shown()
            assert all(after[name] == before[name] for name in ("total", "tasks", "guards", "controls", "history"))
            assert await proxy.shown("savings") == savings
            assert [(await proxy.ask(QUESTION, model=name)).said[1] for name in ("toy", "other")] == ["guard", "off"]
            file = Path((await proxy.logged("listening"))[0]["state"])
    assert file.parent == tmp_path / "state" and file.stat().st_mode & 0o077 == 0
    assert b"Nora" not in written(file.parent) and b"toy" in written(file.parent)


@pytest.mark.parametrize(
    ("flags", "state", "usual"),
    [([], None, True), (["--port=0"], None, False), (["--state=none"], None, False), (["--state=a"], "a", False)],
)
def test_the_users_own_file_is_only_for_a_proxy_on_a_known_port(flags, state, usual, monkeypatch):
    monkeypatch.setattr(workers, "serve", (served := []).append)
    command.main(["--upstream=127.0.0.1:9", *flags], standalone_mode=False)
    assert (served[0].state, served[0].usual_state) == (state, usual)


def test_a_user_with_no_home_to_write_to_can_still_serve(tmp_path, monkeypatch, capfd):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SUREFOOT_HOME", str(tmp_path / "file"))
    assert workers._with_usual_state(Settings(upstream=("127.0.0.1:9",))).state is None
    assert '"event": "state_temporary"' in capfd.readouterr().err


async def test_plain_settings_write_no_file(tmp_path, monkeypatch):
    monkeypatch.setenv("SUREFOOT_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    async with serving(Fickle()) as proxy:
        await proxy.ask()
        await proxy.logged()
        assert (await proxy.shown())["total"]["cut"] == 1
    assert list(tmp_path.iterdir()) == []


async def test_a_state_of_version_1_is_read_and_added_to(tmp_path):
    async with serving(Fickle(), state=shutil.copy(FIXTURE, str(tmp_path / "state")), admin_key=ADMIN) as proxy:
        said = [(await proxy.ask(QUESTION, headers=bearer(key))).said[1] for key in ("sk-ann", "sk-bob")]
        await proxy.logged(count=2)
        shown, (savings,) = await proxy.shown("overview?period=all"), (await proxy.shown("savings"))["models"]
        assert (await order(proxy, "undo", change=1)).chunks[0]["change"]["now"] == "as set"
    assert said == ["off", "guard"] and [each["now"] for each in shown["history"]] == ["off", "off"]
    assert [shown["total"][name] for name in ("answers", "cut", "changed")] == [11, 9, 9]
    assert (savings["steered"]["requests"], savings["forwarded"]) == (9, 2)
    assert b"Nora" in FIXTURE.read_bytes() and b"Nora" not in written(tmp_path)


@pytest.mark.parametrize(
    ("sql", "words"),
    [
        ("PRAGMA user_version = 2", "a state of version 2, and this release reads 1"),
        ("PRAGMA application_id = 7", "no state of surefoot's"),
        ("UPDATE guards SET guard = '{'", "A guard's state can't be read"),
        ("UPDATE controls SET control = '{\"preset\": 1}'", "A control in the state can't be read"),
        ("DROP TABLE controls", "no such table"),
        (b"my notes", "no state of surefoot's"),
        (b"my notes\n" * 999, "no state of surefoot's"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_file_that_cant_be_used_stops_the_start_and_is_left_alone(sql, words, tmp_path):
    (file := tmp_path / "state").write_bytes(sql if isinstance(sql, bytes) else FIXTURE.read_bytes())
    if isinstance(sql, str):
        with closing(sqlite3.connect(file, isolation_level=None)) as db:
            db.execute(sql)
    before = file.read_bytes()
    with pytest.raises(SurefootError, match=words) as raised:
        workers.serve(Settings(upstream=("127.0.0.1:9",), port=0, state=str(file)))
    assert file.read_bytes() == before and str(file) in str(raised.value)


async def test_a_locked_file_holds_up_no_request_and_loses_no_sum(tmp_path, monkeypatch):
    monkeypatch.setattr("surefoot.serve.state.store.SECONDS", 0.02)
    monkeypatch.setattr("surefoot.serve.state.store.PATIENCE", 0.5)
    async with serving(Fickle(), state=(file := str(tmp_path / "state")), admin_key=ADMIN) as proxy:
        with closing(database.connect(file)) as other, database.transaction(other):
            assert [(await proxy.ask()).said[0] for _ in range(2)] == ["steered"] * 2
            assert "locked" in (await proxy.logged("state_failed"))[0]["error"]
            assert (await proxy.shown())["state"]["fault"] and (await order(proxy, preset="off")).status == 503
            assert await metric(proxy, "dropped_total", what="state") > 0
        await proxy.logged("state_recovered")
        shown = await proxy.shown()
    assert (shown["total"]["cut"], shown["controls"], shown["state"]["fault"]) == (2, [], "")


async def test_text_is_gone_from_the_disk_after_its_time_and_the_sums_stay(tmp_path, monkeypatch):
    monkeypatch.setattr("surefoot.serve.state.store.TIDY_SECONDS", 0)
    async with serving(Fickle(), state=str(tmp_path / "state"), admin_key=ADMIN, audit=1, keep_text=2) as proxy:
        await audited(proxy, QUESTION)
        for days, kept in ((1.9, 1), (2.1, 0)):
            monkeypatch.setattr("surefoot.serve.state.texts.time", lambda days=days: time.time() + days * DAY)
            texts = await proxy.shown("texts", headers=bearer(ADMIN))
            assert (len(texts["thoughts"]), len(texts["changes"]), b"Nora" in written(tmp_path)) == (kept,) * 3
        assert (await proxy.shown())["total"]["changed"] == 1


async def test_a_period_has_only_its_own_replies_and_old_hours_are_let_go(tmp_path, monkeypatch):
    monkeypatch.setattr("surefoot.serve.state.store.TIDY_SECONDS", 0)
    async with serving(Fickle(), state=(file := str(tmp_path / "state"))) as proxy:
        for number, days in enumerate((500, 20, 3, 0), 1):
            monkeypatch.setattr("surefoot.serve.state.store.time", lambda days=days: time.time() - days * DAY)
            await proxy.ask(surefoot="off")
            await proxy.logged(count=number)
        shown = [await proxy.shown(f"overview?period={name}") for name in ("day", "week", "month", "all")]
    assert [each["total"]["answers"] for each in shown] == [1, 2, 3, 4]
    assert [(len(each["trend"]), sum(step["answers"] for step in each["trend"])) for each in shown] == [
        *((24, 1), (7, 2), (30, 3), (30, 3))
    ]
    with closing(database.connect(file)) as db:
        assert dict(db.execute("SELECT span, count(*) FROM tallies GROUP BY span")) == {0: 1, 3600: 2, DAY: 3}


async def test_replies_that_were_cut_while_nothing_was_audited_are_told_apart(tmp_path):
    for share in (1, 0):
        async with serving(Fickle(), state=str(tmp_path / "state"), audit=share) as proxy:
            await (audited(proxy, QUESTION) if share else proxy.ask(QUESTION))
            await proxy.logged()
            total = (await proxy.shown())["total"]
    assert (total["cut"], total["audits"], total["unsampled"]) == (2, 1, 1)
