"""`surefoot serve` as a process: its settings, its workers and its signals."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import pytest
from harness import Caller, session, until
from processes import surefoot
from upstream import ANSWER, Upstream, script

from surefoot.cli.serve import command

COMMAND = (sys.executable, "-m", "surefoot", "serve")
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@asynccontextmanager
async def running(tmp_path, *flags, **variables):
    log = tmp_path / "log"
    with log.open("wb") as file:
        process = await asyncio.create_subprocess_exec(
            *COMMAND, "--port=0", *flags, stderr=file, start_new_session=True, cwd=tmp_path, env=os.environ | variables
        )
    try:
        async with session() as http:
            caller = Caller("", http)
            caller.log_file, caller.process = log, process
            caller.url = (await caller.logged("listening"))[0]["url"]
            yield caller
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        await process.wait()


def workers_of(pid):
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return [int(child) for child in children if "spawn_main" in Path(f"/proc/{child}/cmdline").read_text()]


@pytest.mark.parametrize("workers", [1, 2])
async def test_it_listens_on_loopback_reloads_drains_and_sums_up(tmp_path, workers):
    async with Upstream() as upstream, running(tmp_path, "--upstream", upstream.url, f"--workers={workers}") as proxy:
        assert proxy.url.startswith("http://127.0.0.1:")
        await proxy.logged("upstream", workers)
        await asyncio.gather(*(proxy.ask() for _ in range(8)))
        await proxy.logged(count=8)
        await proxy.shown("savings", lambda told: [each["steered"]["requests"] for each in told["models"]] == [8])
        proxy.process.send_signal(signal.SIGHUP)
        await proxy.logged("reloaded", workers)
        upstream.delay = 0.01
        last = asyncio.create_task(proxy.ask("last", stream=True))
        await until(lambda: upstream.legs[-1].question == "last")
        os.killpg(proxy.process.pid, signal.SIGTERM)  # as systemd does, so that workers get it twice
        await proxy.logged("draining", workers)
        await asyncio.sleep(0.3)
        with pytest.raises(OSError):
            await proxy.get("/health")
        assert (await last).finishes == ["stop"] and await proxy.process.wait() == 0
        assert "of 9 requests" in (await proxy.logged("savings"))[0]["summary"]


async def test_each_worker_knows_the_families_in_the_file(tmp_path):
    (tmp_path / "own.toml").write_text('[families.acme]\nopener = "<|muse|>"\ncloser = "<|done|>"')
    upstream = Upstream(texts=script(ANSWER, "<|muse|>", "<|done|>"), fields=())
    (deep := tmp_path / ("x" * 110)).mkdir()  # too long for a socket's path
    flags = "--workers=2", "--config=own.toml"
    async with upstream, running(tmp_path, "--upstream", upstream.url, *flags, TMPDIR=str(deep)) as proxy:
        await proxy.logged("upstream", 2)
        got = await proxy.ask(skip_special_tokens=False)
        proxy.process.terminate()
        await proxy.process.wait()
    assert got.report["steered"] and got.content.endswith(f"<|done|>{ANSWER}")


@linux
async def test_a_worker_is_replaced_and_none_outlives_its_supervisor(tmp_path):
    async with Upstream() as upstream, running(tmp_path, "--upstream", upstream.url, "--workers=2") as proxy:
        await proxy.logged("upstream", 2)
        os.kill(workers_of(proxy.process.pid)[0], signal.SIGKILL)
        assert (await proxy.ask()).status == 200
        await proxy.logged("upstream", 3)
        assert (await proxy.logged("worker_died"))[0]["code"] == -9
        proxy.process.kill()
        await proxy.logged("supervisor_died", 2)
        await proxy.logged("draining", 2)


@linux
async def test_workers_share_one_room_and_a_killed_ones_seat_comes_back(tmp_path):
    upstream, off = Upstream(), {"X-Surefoot": "off"}
    upstream.faults["stuck"], upstream.pause = (None, 1, "stalls"), 0.01

    async def send_to(worker, question, count):
        """The other is stopped meanwhile, so that it accepts none of them."""
        (other,) = set(workers) - {worker}
        os.kill(other, signal.SIGSTOP)
        asks = [asyncio.create_task(proxy.ask(question, headers=off, stream=True)) for _ in range(count)]
        sent.extend(asks)
        async with asyncio.timeout(10):
            while f"surefoot_queued_requests {len(sent) - 1}.0" not in (await proxy.get("/metrics")).data.decode():
                await asyncio.sleep(0.02)
        await until(lambda: upstream.fired)
        os.kill(other, signal.SIGCONT)

    async with upstream, running(tmp_path, "--upstream", upstream.url, "--workers=2", "--room=1") as proxy:
        await proxy.logged("upstream", 2)
        workers, sent = workers_of(proxy.process.pid), []
        await send_to(workers[0], "stuck", 1)
        await send_to(workers[1], "How many?", 3)
        assert len(upstream.legs) == 1
        os.kill(workers[0], signal.SIGKILL)
        lost, *replies = await asyncio.wait_for(asyncio.gather(*sent, return_exceptions=True), 10)
    assert isinstance(lost, Exception) or lost.cut_off
    assert [got.content.strip() for got in replies] == [ANSWER] * 3
    assert [leg.beside for leg in upstream.legs[2:]] == [0, 0]  # the first may come before the engine sees the death


async def test_a_file_of_settings(tmp_path):
    async with Upstream(models=["a"]) as one, Upstream(models=["b/c"]) as two:
        text = f'Upstream = {json.dumps([one.url, two.url])}\nshadow = false\nrecord = "seen.jsonl"\n'
        text += '\n[models."b/c"]\npreset = "paper"\n\n[models.typo]\ntau = 0.9\n'
        (tmp_path / "own.toml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
        async with running(tmp_path, "--config", tmp_path / "own.toml") as proxy:
            assert [(await proxy.ask(model=name)).report["preset"] == "paper" for name in ("a", "b/c")] == [False, True]
            assert (await proxy.logged("unknown_models"))[0]["models"] == ["typo"]
            await until(lambda: len((tmp_path / "seen.jsonl").read_text().splitlines()) == 2)


@pytest.mark.parametrize(
    ("flags", "toml", "words"),
    [
        ([], "", "Give --upstream"),
        (["--upstream=vllm"], "", "must be a URL"),
        (["--upstream=http://127.0.0.1:9/v1,http://127.0.0.1:7"], "", "must be one URL"),
        (["--config=surefoot.toml"], 'upstream = "127.0.0.1:9/v1 127.0.0.1:7"', "must be one URL"),
        (["--upstream=127.0.0.1:9", "--host=0.0.0.0"], "", "set SUREFOOT_SERVE_KEY, or give --open"),
        (["--upstream=127.0.0.1:9", "--allow-host=https://a.example"], "", "--allow-host takes a name"),
        (["--upstream=127.0.0.1:9", "--allow-origin=a.example"], "", "--allow-origin takes an origin"),
        (["--upstream=http://me:sk-secret@127.0.0.1:9"], "", "can't hold a user name"),
        (["--upstream=127.0.0.1:9", "--control=2"], "", "control must be from 0 to 1"),
        (["--upstream=127.0.0.1:9", "--control=0.1", "--shadow"], "", "no control group"),
        (["--upstream=127.0.0.1:9", "--record=no/such/folder"], "", "Can't record"),
        (["--upstream=127.0.0.1:9", "--port=TAKEN"], "", "Can't listen"),
        (["--upstream=127.0.0.1:9", "--workers=2"], '[models.a]\npool = "missing.pool"', "missing.pool"),
        (["--upstream=127.0.0.1:9"], '[models.a]\npreset = "fast"', "no preset 'fast'"),
        (["--upstream=127.0.0.1:9"], "[models.a]\nport = 1", "model a: there is no setting 'port'"),
        (["--upstream=127.0.0.1:9"], '[models.Qwen2.5]\npreset = "paper"', "in quotes"),
        (["--upstream=127.0.0.1:9"], 'shadow = "yes"', "true or false"),
    ],
)
def test_a_mistake_gets_one_sentence(tmp_path, flags, toml, words):
    (tmp_path / "surefoot.toml").write_text(toml)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = [flag.replace("TAKEN", str(taken.getsockname()[1])) for flag in flags]
        done = subprocess.run([*COMMAND, *flags], cwd=tmp_path, capture_output=True, text=True, timeout=30)
    assert done.returncode == 1 and words in done.stderr and done.stderr.count("\n") == 1 and "sk-" not in done.stderr


async def test_an_upstream_needs_its_flag():
    code, _, err = await surefoot("serve", "--upstream", "127.0.0.1:9", "127.0.0.1:7")
    assert code == 2 and "unexpected extra argument" in err and err.count("\n") == 1


def test_variables_hold_lists_and_a_kubernetes_service_does_not_set_the_port(monkeypatch):
    monkeypatch.setenv("SUREFOOT_UPSTREAM", "http://a:1, http://b:2")
    monkeypatch.setenv("SUREFOOT_ALLOW_HOST", "a.example,b.example")
    monkeypatch.setenv("SUREFOOT_PORT", "tcp://10.0.0.7:80")
    given = command.make_context("serve", []).params
    assert (given["upstream"], given["allow_host"]) == (("http://a:1", "http://b:2"), ("a.example", "b.example"))
    assert (given["port"], given["open"], given["shadow"]) == (8400, False, False)


async def test_the_dockerfiles_settings_start_only_with_a_key():
    lines = (Path(__file__).parents[2] / "Dockerfile").read_text().splitlines()
    variables = dict(
        word.split("=")
        for line in lines
        for word in line.split()
        if word.startswith("SUREFOOT_") and line.startswith("ENV")
    )
    (entry,) = (json.loads(line.removeprefix("ENTRYPOINT")) for line in lines if line.startswith("ENTRYPOINT"))
    code, _, err = await surefoot(*entry[1:], "--upstream=127.0.0.1:9", **variables)
    assert code == 1 and "SUREFOOT_SERVE_KEY" in err


async def test_flags_name_hosts_and_pages(tmp_path):
    flags = "--allow-host=llm.example", "--allow-origin=https://chat.example"
    async with Upstream() as upstream, running(tmp_path, "--upstream", upstream.url, *flags) as proxy:
        named = await proxy.get("/v1/models", headers={"Host": "llm.example", "Origin": "https://chat.example"})
        assert (named.status, (await proxy.get("/v1/models", headers={"Host": "page.example"})).status) == (200, 403)


async def test_the_log_names_a_file_that_was_found_in_the_folder(tmp_path):
    (tmp_path / "surefoot.toml").write_text('preset = "paper"')
    async with Upstream() as upstream, running(tmp_path, "--upstream", upstream.url) as proxy:
        assert (await proxy.logged("listening"))[0]["settings"] == str(tmp_path / "surefoot.toml")
        assert (await proxy.ask()).report["preset"] == "paper"
