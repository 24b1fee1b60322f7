"""Start real engines on loopback with the parrot, by the recipes in docs/engines.md. Each yields its URL."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import parroting
import pytest

from surefoot.engines import inprocess

KEY = "sk-parrot"
PLUGIN = ("--logits-processors", "surefoot.plugins.vllm:Surefoot")


def _program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not on the PATH")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def _running(command, folder, port, ready, env=None):
    log, url = folder / "server.log", f"http://127.0.0.1:{port}"
    with log.open("wb") as file:
        environment = os.environ | (env or {})
        process = subprocess.Popen(
            list(map(str, command)), stdout=file, stderr=file, env=environment, start_new_session=True
        )
    try:
        while True:
            with suppress(OSError), urllib.request.urlopen(url + ready, timeout=5):
                break
            assert process.poll() is None, log.read_text()[-30000:]
            time.sleep(0.1)
        yield url
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextmanager
def embedded(folder):
    settings = {"path": str(parroting.gguf(folder / "parrot.gguf")), "key": KEY, "window": 2048, "slots": 4}
    command = [sys.executable, "-P", Path(inprocess.__file__).with_name("child.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as child:
        child.stdin.write(json.dumps(settings | {"threads": None}).encode() + b"\n")
        child.stdin.flush()
        url = child.stdout.readline().decode().strip()
        assert url, "the engine did not start"
        yield url


def llamacpp(folder, *flags, model=None):
    program, port = _program("llama-server"), free_port()
    command = [program, "-m", model or parroting.gguf(folder / "parrot.gguf"), "--jinja", "-t", 1, "--port", port]
    return _running([*command, *(flags or ("-np", 4, "-c", 8192)), "--api-key", KEY], folder, port, "/health")


@contextmanager
def ollama(folder):
    program, port = _program("ollama"), free_port()
    env = {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1", "HOME": str(folder)}
    parroting.gguf(folder / "parrot.gguf")
    shutil.copy(parroting.FOLDER / "Modelfile", folder)
    with _running([program, "serve"], folder, port, "/", env) as url:
        subprocess.run([program, "create", "parrot"], cwd=folder, env=os.environ | env, capture_output=True, check=True)
        yield url


def vllm(folder, *flags, env=None, model=parroting.FOLDER):
    port = free_port()
    command = [
        *(_program("vllm"), "serve", model, "--served-model-name", "parrot", "--api-key", KEY),
        *("--host", "127.0.0.1", "--port", port, "--max-model-len", 2048, "--enforce-eager", "--dtype", "float32"),
        *("--reasoning-parser", "qwen3", "--enable-auto-tool-choice", "--tool-call-parser", "hermes"),
        *("--enable-prompt-tokens-details", *flags),
    ]
    quiet = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "HF_HUB_OFFLINE": "1"}
    small = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}
    return _running(command, folder, port, "/health", quiet | small | (env or {}))
