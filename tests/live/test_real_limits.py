"""A token limit that only a real engine's own settings give, across a cut."""

import json
import urllib.request
from contextlib import contextmanager

import pytest
import servers
from harness import serving
from parroting import QUESTION

pytestmark = pytest.mark.live

LIMIT = 120  # after the signal, and before the end of the answer


@contextmanager
def ollama(folder):
    with servers.ollama(folder) as url:
        again = {"model": "parrot", "from": "parrot", "parameters": {"num_predict": LIMIT}, "stream": False}
        urllib.request.urlopen(f"{url}/api/create", json.dumps(again).encode(), timeout=60).close()
        yield url


ENGINES = {
    "llamacpp": lambda folder: servers.llamacpp(folder, "-np", 2, "--predict", LIMIT),
    "ollama": ollama,
    "vllm": lambda folder: servers.vllm(folder, "--override-generation-config", json.dumps({"max_new_tokens": LIMIT})),
}


@pytest.mark.parametrize("name", ENGINES)
async def test_a_steered_reply_is_held_to_what_an_unsteered_one_is(name, tmp_path, monkeypatch):
    monkeypatch.setattr("surefoot.serve.replicas.cut_cost.FREE_SECONDS", 30)  # a busy machine is no reason not to cut
    key = {"Authorization": f"Bearer {servers.KEY}"}
    with ENGINES[name](tmp_path) as url:
        async with serving(url, model="parrot") as proxy:
            for fields in ({}, {"max_tokens": LIMIT + 3}):
                base, got = [
                    await proxy.ask(QUESTION, headers=key, surefoot=preset, temperature=0, **fields)
                    for preset in ("off", "paper")
                ]
                assert got.report["steered"] and base.finishes == got.finishes == ["length"]
                assert got.usages[0]["completion_tokens"] == base.usages[0]["completion_tokens"]
