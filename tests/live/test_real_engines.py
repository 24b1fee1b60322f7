"""Real engines on loopback, with SmolLM2-135M-Instruct (a 270 MB download).

The embedded llama.cpp always runs, and transformers if it is installed. For the others, see docs/development.md.
"""

import json
import os
import subprocess
import sys
import time
from contextlib import aclosing
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest
from parts import OUTPUT, RECHECK, SOLUTION, Keyword, parts_of

from surefoot import EngineError, Sampling, asolve, connect
from surefoot.control.policies import Suppress
from surefoot.control.protocols import Reading
from surefoot.engines.inprocess.weights import find_gguf
from surefoot.run.diagnose import diagnose
from surefoot.run.reply import Run
from surefoot.text.formats import TAGS

pytestmark = pytest.mark.live

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(params=["local", "transformers", "LLAMACPP", "OLLAMA", "VLLM"])
async def engine(request):
    name, model = request.param, MODEL
    if name == "transformers" and not find_spec("torch"):
        pytest.skip("the transformers extra is not installed")
    if name.isupper():
        name, model = os.environ.get(f"SUREFOOT_TEST_{name}"), None
        if not name:
            pytest.skip(f"set SUREFOOT_TEST_{request.param} to a server's URL")
    async with connect(name, model, window=2048) as opened:
        yield opened


STORY = [{"role": "user", "content": "Cats sleep a lot. " * 70 + "Tell a long story about a cat."}]


class EverySentence(Keyword):
    def read(self, sentence):
        return Reading(1.0, True)


async def test_a_live_stream_is_cut_and_resumed_from_the_cache(engine, monkeypatch):
    """This model doesn't think, so its whole reply is taken for a thought and its first sentence for a recheck."""
    parts = parts_of(policy=Suppress(0.8, "Next, the", 1000), detector=EverySentence())
    async with engine.slot() as slot:
        prompt = f"{await engine.render(STORY)}Once upon a time, there was a"
        monkeypatch.setattr("surefoot.control.transcript.left_open", lambda _: TAGS)
        reply = await Run(engine, Sampling(max_tokens=110, temperature=0)).finish(prompt, parts, slot)
    before, _, after = reply.text.partition(" Next, the")
    assert before and after.strip() and reply.outcomes[0].status == "applied"
    ledger = reply.tokens
    assert ledger.discarded <= 2 and ledger.kept + ledger.injected <= 110
    if engine.kind == "Ollama":  # it counts neither tokens nor cache hits
        assert ledger.estimated
    else:
        assert ledger.kept + ledger.injected == pytest.approx(len(await engine.tokenize(reply.text)), abs=3)
        assert ledger.reread <= ledger.injected + (128 if engine.kind == "vLLM" else 2) < ledger.prompt / 2


async def test_doctor_finds_the_cache_and_that_the_model_does_not_think(engine):
    checks = {check.name: check async for check in diagnose(engine)}
    assert [checks[name].status for name in ("thinking", "resume", "cache")] == ["fail", "ok", "ok"], checks


async def test_the_model_makes_sense_and_characters_that_span_tokens_arrive_whole(engine):
    async with (
        engine.slot() as slot,
        aclosing(
            engine.complete("Copy this line.\n" + "a ∛ b\n" * 8, Sampling(max_tokens=20, temperature=0), slot)
        ) as pieces,
    ):
        pieces = [piece async for piece in pieces]
    assert "a ∛ b" in "".join(piece.content for piece in pieces[:-2])
    assert sum(piece.tokens for piece in pieces) == 20 and pieces[-1].finish == "length"
    reply = await asolve(
        "What is the capital of France?", engine=engine, sampling=Sampling(max_tokens=60, temperature=0)
    )
    assert "Paris" in reply.answer and "<|im_end|>" not in reply.text and reply.finish == "stop"


async def test_the_shipped_default_ends_a_thought_on_the_embedded_engine(monkeypatch):
    """Grammars make the real engine write a known thought. The answer after the cut is the model's own."""
    async with connect(model=MODEL, window=2048) as engine:
        opening, grammars = engine.open, [{"grammar": f"root ::= {json.dumps(each)}"} for each in ("19}", OUTPUT)]

        def with_grammar(request, call):
            return opening(request, replace(call, body=call.body | (grammars or [{}]).pop()))

        monkeypatch.setattr(engine, "open", with_grammar)
        monkeypatch.setattr("surefoot.settle.features.SURE", 0.0)  # this model is sure of nothing
        reply = await asolve("How many pencils?", engine=engine, sampling=Sampling(max_tokens=500, seed=1))
    assert reply.thinking.startswith(SOLUTION + RECHECK) and "Four times" not in reply.thinking
    assert [(outcome.decision.action, outcome.status) for outcome in reply.outcomes] == [("end", "applied")]
    assert reply.answer and 0 < reply.decisions[0].trial.confidence < 1


async def test_a_damaged_gguf_gets_a_sentence(tmp_path):
    with find_gguf(MODEL, print).open("rb") as file:
        (tmp_path / "cut.gguf").write_bytes(file.read(5_000_000))
    with pytest.raises(EngineError, match=r"could not load .*cut\.gguf"):
        await asolve("?", model=str(tmp_path / "cut.gguf"))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_embedded_server_does_not_outlive_a_killed_parent():
    code = f"""
import asyncio, surefoot
async def main():
    async with surefoot.connect(model={MODEL!r}):
        print(flush=True)
        await asyncio.sleep(60)
asyncio.run(main())
"""
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        statuses = [file for file in Path("/proc").glob("[0-9]*/status") if f"PPid:\t{parent.pid}\n" in read(file)]
        parent.kill()
    assert len(statuses) == 1
    deadline = time.monotonic() + 10
    while (status := read(statuses[0])) and "zombie" not in status:
        assert time.monotonic() < deadline
        time.sleep(0.05)


def read(file):
    try:
        return file.read_text()
    except OSError:
        return ""
