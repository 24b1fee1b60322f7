"""Every method on real engines that serve the parrot."""

import json
from importlib.util import find_spec

import parroting
import pytest
import servers
from parts import RECHECK, SOLUTION
from processes import surefoot
from toy import problems, stored

from surefoot import Sampling, connect
from surefoot.evaluate.methods import nowait_tokens
from surefoot.learn.sources.corpus import read_corpus

pytestmark = pytest.mark.live


@pytest.fixture(scope="module", params=["embedded", "llamacpp", "ollama", "vllm", "transformers"])
def engine(request, tmp_path_factory):
    if request.param != "transformers":
        with getattr(servers, request.param)(tmp_path_factory.mktemp(request.param)) as url:
            yield request.param, url, None
    elif find_spec("torch"):
        yield request.param, request.param, str(parroting.FOLDER)
    else:
        pytest.skip("the transformers extra is not installed")


async def test_all_methods_run_and_fork(engine, tmp_path):
    kind, url, model = engine
    methods = "paper,default,full-suppress,ftm,ftm-selective,deer,dynasor:every=100,budget:tokens=40,random"
    code, out, err = await surefoot(
        *("eval", "--engine", url, *(("--model", model) if model else ()), "--out", tmp_path / "out", "--json"),
        *("--benchmark", problems(tmp_path, parroting.QUESTION), "--instruction", "", "--temperature", 0),
        *("--max-tokens", 300, "--method", methods + ",nowait" * (kind != "ollama")),
        SUREFOOT_API_KEY=servers.KEY,
    )
    assert code == 0, err
    got, figures = {key[2]: each for key, each in stored(tmp_path / "out").items()}, json.loads(out)["methods"]
    assert parroting.CHECK in got["base"].text and got["base"].finish == "stop"
    assert f"{RECHECK} {parroting.CLOSING}\n</think>" in got["default"].text
    assert got["ftm"].text.startswith(f"<think>\n{SOLUTION.rstrip()}\n</think>")
    assert got["paper"].text == got["full-suppress"].text == got["random"].text != got["base"].text
    assert figures["default"]["tokens"] < 0.7 * figures["base"]["tokens"] < figures["dynasor:every=100"]["tokens"]
    assert len(got["dynasor:every=100"].probes) == 2 and servers.KEY not in (tmp_path / "out" / "run.json").read_text()


async def test_logprobs_come_for_each_token_and_banned_tokens_never_do(engine):
    kind, url, model = engine

    async with connect(url, model, api_key=servers.KEY) as opened:
        prompt = await opened.render([{"role": "user", "content": parroting.QUESTION}])

        async def complete(**settings):
            return [piece async for piece in opened.complete(prompt, Sampling(max_tokens=12, **settings))]

        pieces = await complete(temperature=0, logprobs=True)
        logprobs = [each for piece in pieces for each in piece.logprobs]
        assert len(logprobs) == 12 and all(-0.5 < each <= 0 for each in logprobs) and min(logprobs) < 0
        if kind != "ollama":
            okay, *_ = await opened.tokenize("Okay")
            banned = await complete(temperature=0, banned=(okay, *await nowait_tokens(opened)))
            assert (
                "Okay" in "".join(p.content for p in pieces) and "Okay" not in "".join(p.content for p in banned)[:14]
            )


async def test_collecting_probing_and_judging(engine, tmp_path):
    kind, url, model = engine
    where, folder = ("--engine", url, *(("--model", model) if model else ())), tmp_path / "corpus"
    asked = ("--problems", problems(tmp_path, parroting.QUESTION), "--instruction", "", "--temperature", 0)
    keys = {"SUREFOOT_API_KEY": servers.KEY, "SUREFOOT_JUDGE_KEY": servers.KEY}
    code, _, err = await surefoot("learn", *where, *asked, "--max-tokens", 300, "--out", folder, "--alone", **keys)
    (trace,) = read_corpus(folder)
    assert code == 1 and "needs at least" in err and parroting.CHECK in trace.thinking
    assert trace.rechecks and trace.labeller.startswith("probes of") and (folder / "replies.jsonl").exists()
    if kind != "transformers":  # the parrot is no judge, so its replies must label nothing
        words = ("annotate", folder, "--out", tmp_path / "judged", "--judge", url, "--reply-tokens", 20, "--skip-steps")
        code, out, err = await surefoot(*words, "--window", 500, "--json", **keys)
        assert code == 1 and "is left without labels" in err and not json.loads(out)["traces"], err
