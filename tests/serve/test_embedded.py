"""`surefoot serve --model`, with a scripted server in the embedded engine's process. tests/live has the real one."""

import asyncio
import json
import os
import signal
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from harness import until
from processes import surefoot
from test_command import running
from upstream import ANSWER

from surefoot.cli.serve import command
from surefoot.errors import SurefootError

HERE = Path(__file__).parent


@pytest.fixture
def model(tmp_path, monkeypatch):
    folders = (HERE / "stand_in", HERE, HERE.parent, os.environ.get("PYTHONPATH"))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, filter(None, folders))))
    (file := tmp_path / "toy.gguf").write_bytes(b"GGUF")
    return file


def engine_of(model):
    return json.loads(model.with_suffix(".json").read_text())


def gone(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.parametrize(("workers", "stop"), [(1, signal.SIGTERM), (2, signal.SIGKILL)])
async def test_one_engine_serves_all_workers_keeps_its_key_and_dies_with_the_proxy(model, tmp_path, workers, stop):
    flags = "--model", model, f"--workers={workers}", "--window=4096", "--slots=2", "--preset=paper"
    async with running(tmp_path, *flags) as proxy:
        await proxy.logged("upstream", workers)
        engine = engine_of(model)
        assert (engine["context"], engine["slots"]) == (8192, 2)
        keys = ({}, {"Authorization": "Bearer mine"}, {"X-Api-Key": "mine"})
        replies = await asyncio.gather(*(proxy.ask(headers=key, model="any") for key in keys))
        assert {(got.content, got.report["steered"]) for got in replies} == {(ANSWER, True)}
        replies += [await proxy.get(path) for path in ("/props", "/v1/models", "/metrics", "/health")]
        assert {got.status for got in replies} == {200}
        assert (await proxy.get("/props", headers={"Origin": "https://page.example"})).status == 403
        family = psutil.Process(proxy.process.pid).children()
        assert [child.pid for child in family if "child.py" in child.cmdline()[-1]] == [engine["pid"]]
        seen = [(got.data, got.headers) for got in replies] + [(each.cmdline(), each.environ()) for each in family]
        proxy.process.send_signal(stop)
        assert await proxy.process.wait() == (0 if stop == signal.SIGTERM else -stop)
        await until(lambda: all(gone(child.pid) for child in family))
        assert engine["key"] not in repr(seen) + proxy.log_file.read_text()


@pytest.mark.parametrize("workers", [1, 2])
async def test_a_dead_engine_is_started_again_and_its_port_gets_nothing(model, tmp_path, workers):
    async with running(tmp_path, "--model", model, f"--workers={workers}", "--preset=paper") as proxy:
        old, port = engine_of(model), int((await proxy.logged("upstream", workers))[0]["upstream"].rpartition(":")[2])
        os.kill(old["pid"], signal.SIGKILL)
        assert (await proxy.logged("engine_died"))[0]["code"] == -9
        heard = []
        async with await asyncio.start_server(lambda *streams: heard.append(streams), "127.0.0.1", port):
            got, health = await asyncio.gather(proxy.ask(), proxy.get("/health"))
            assert (got.status, got.errors[0]["code"], health.status) == (503, "engine_restarting", 503)
            await proxy.logged("upstream", 2 * workers)
            replies = await asyncio.gather(*(proxy.ask() for _ in range(4)))
        assert {got.content for got in replies} == {ANSWER} and not heard and engine_of(model)["key"] != old["key"]
        proxy.process.terminate()
        assert await proxy.process.wait() == 0 and gone(engine_of(model)["pid"])


async def test_a_model_that_does_not_load_gets_the_reason_without_the_key(model):
    model.write_bytes(b"GGUF damaged")
    code, _, err = await surefoot("serve", "--port=0", "--model", model)
    assert code == 1 and "no tensors" in err and "listening" not in err and engine_of(model)["key"] not in err


@pytest.mark.parametrize(
    ("flags", "variables", "toml", "expected"),
    [
        (["--model=a/b"], {"UPSTREAM": "127.0.0.1:9"}, "", ("a/b", 0)),
        (["--upstream=127.0.0.1:9"], {"MODEL": "a/b"}, "", (None, 1)),
        ([], {"UPSTREAM": "127.0.0.1:9"}, 'model = "a/b"', (None, 1)),
        (["--config=surefoot.toml"], {}, 'model = "a/b"\nupstream = "127.0.0.1:9"', (None, 1)),
        (["--config=surefoot.toml"], {}, 'model = "a/b"', ("a/b", 0)),
        ([], {}, 'model = "a/b"', "only a file that you name"),
        (["--model=a/b", "--upstream=127.0.0.1:9"], {}, "", "leave out one of the two"),
        (["--window=4096", "--upstream=127.0.0.1:9"], {}, "", "are for --model"),
        (["--model=a/b", "--slots=0"], {}, "", "slots must be from 1"),
        (["--model=a/b", "--host=0.0.0.0"], {}, "", "set SUREFOOT_SERVE_KEY"),
    ],
)
def test_a_model_or_upstreams(flags, variables, toml, expected, tmp_path, monkeypatch):
    served = []
    monkeypatch.setattr("surefoot.serve.workers.serve", served.append)
    monkeypatch.chdir(tmp_path)
    Path("surefoot.toml").write_text(toml)
    for name, value in variables.items():
        monkeypatch.setenv(f"SUREFOOT_{name}", value)
    if isinstance(expected, str):
        with pytest.raises(SurefootError, match=expected):
            command.main(flags, standalone_mode=False)
    else:
        command.main(flags, standalone_mode=False)
        assert (served[0].model, len(served[0].upstream)) == expected
