"""The same thoughts through solve, eval, learn, the proxy and the plugin give the same decisions and ledger.

What differs is an argument of the driver, and docs/architecture.md gives the reason for each.
"""

import json
from dataclasses import replace

import pytest
from bench import arun
from harness import serving
from parts import QUESTION, RECHECK, RESTATED, SOLUTION, UNSTATED, tokens
from toy import first, problems
from upstream import KINDS, Upstream, script

from surefoot import Ledger, asolve
from surefoot.control.policy import CLOSING
from surefoot.control.rivals import EndBlindly
from surefoot.plugins.token_driver import TokenDriver
from surefoot.plugins.vocabulary import Vocabulary
from surefoot.presets import SIGNAL, Steering

ANSWER = "She has \\boxed{19} left, and </think> is only a tag."
CASES = {
    "sure": ("default", SOLUTION + RECHECK, -0.001, ["end"]),
    "unsure": ("default", SOLUTION + RECHECK, -0.5, ["keep"]),
    "unstated": ("default", UNSTATED + RECHECK, -0.001, ["end"]),
    "no recheck": ("default", RESTATED + RECHECK, -0.001, ["end"]),
    "signal": ("paper", SOLUTION + RECHECK, -0.001, ["suppress"]),
}


def model(kind, thought, logprob, pause=0.0):
    upstream = Upstream(kind, script(ANSWER, thought=thought))
    upstream.logprob, upstream.pause = logprob, pause
    return upstream


def counts(ledger):
    """Without what was read again, which depends on the route that tells it."""
    fields = ledger if isinstance(ledger, dict) else {name: getattr(ledger, name) for name in Ledger.__slots__}
    return {name: fields[name] for name in ("prompt", "kept", "injected", "discarded", "probe", "estimated")}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("case", CASES)
async def test_solve_eval_and_the_proxy(kind, case, tmp_path):
    preset, thought, logprob, expected = CASES[case]
    async with model(kind, thought, logprob) as upstream:
        solved = await asolve(QUESTION, engine=upstream.url, preset=preset)
        evaluated = (await first(upstream, tmp_path, preset, QUESTION, instruction=""))[preset]
    record = tmp_path / "record.jsonl"
    async with serving(model(kind, thought, logprob, 0.4), steering={"preset": preset}, record=str(record)) as proxy:
        await proxy.ask(QUESTION)  # which pays for the trials of the engine
        served = await proxy.ask(QUESTION, stream=True)
    recorded = json.loads(record.read_text("utf-8").splitlines()[1])["decisions"]

    decided = [(each.sentence, each.action, each.reason) for each in solved.decisions]
    assert [action for _, action, _ in decided] == expected
    assert [(m.end, m.action, m.reason) for m in evaluated.marks] == [
        (each.end, each.action, each.reason) for each in solved.decisions
    ]
    assert [(each["sentence"], each["action"], each["reason"]) for each in recorded] == decided
    assert (evaluated.text, evaluated.verdict) == (solved.text, "correct")
    assert (served.thought.strip(), served.content.strip()) == (
        solved.thinking,
        solved.answer,
    ) and solved.answer == ANSWER
    ran_on = {"discarded": solved.tokens.discarded} if case == "no recheck" else {}  # only a recheck makes it pause
    assert counts(evaluated.tokens) == counts(solved.tokens) == counts(served.report["tokens"]) | ran_on
    assert solved.tokens.kept + solved.tokens.injected == pytest.approx(len(tokens(solved.text)), abs=kind == "ollama")


@pytest.mark.parametrize("kind", KINDS)
async def test_learn_collects_what_eval_has_for_base(kind, tmp_path):
    async with model(kind, SOLUTION + RECHECK, -0.001) as upstream:
        base = (await first(upstream, tmp_path, "", QUESTION))["base"]
        words = [
            "collect",
            "--problems",
            problems(tmp_path, QUESTION),
            "--engine",
            upstream.url,
            "--out",
            tmp_path / "c",
        ]
        ran = await arun(*words)
    assert ran.code == 0, ran.err
    (file,) = (tmp_path / "c").glob("traces*")
    trace = json.loads(file.read_text("utf-8"))
    assert base.text == f"<think>{trace['thinking']}</think>\n\n{trace['response']}"
    assert trace["tokens"] == base.tokens.thinking


class Tokenizer:
    def __init__(self, upstream):
        self.encode = lambda text, **_: upstream.ids(text)
        self.decode = lambda ids, **_: upstream.text(ids)


def through_the_plugin(upstream, settings):
    prompt, output = upstream.ids(upstream.render({"messages": [{"role": "user", "content": QUESTION}]})), []
    driver = TokenDriver(Steering.of(**settings), Vocabulary(Tokenizer(upstream)), prompt)
    while True:
        if (forced := driver.next(output)) is None and not (rest := upstream._continue(upstream.text(output))):
            return upstream.text(output), driver.decisions, driver.ledger(output)
        output.append(upstream.ids(rest)[0] if forced is None else forced)


SHORT = [
    "Let me double-check.",
    "Let me verify it.",
    "Let me double-check the math.",
    "Let me check that (again).",
    "Let me double-check, OK?",
]


@pytest.mark.parametrize(
    ("settings", "written", "recheck"),
    [
        ({}, CLOSING, RECHECK),
        *(({"preset": "paper"}, SIGNAL, each) for each in (RECHECK, *SHORT)),
        *(({"policy": EndBlindly}, CLOSING, each) for each in SHORT),
    ],
)
async def test_the_plugin(settings, written, recheck):
    """It makes no probes, so the other side has no log-probabilities. And it generates nothing beyond a cut."""
    async with model("vllm", SOLUTION + recheck, None) as upstream:
        solved = await asolve(QUESTION, engine=upstream.url, **settings)
    text, decisions, ledger = through_the_plugin(upstream, settings)
    assert written in text and text == solved.text
    assert decisions == [replace(each, trial=None) for each in solved.decisions]
    assert counts(ledger) == counts(solved.tokens) | {"discarded": 0, "probe": 0}
