"""Faults of steering itself, each at the place where a user would meet it."""

import asyncio

import pytest
from harness import serving
from parts import QUESTION, RECHECK, SOLUTION, actions, controller, feed_all, only, tokens
from scripted import Scripted
from upstream import ANSWER, CHECK, CLOSING, KINDS, TURN, Upstream, script

from surefoot import End, Outcome, Policy, Steer, asolve

every_kind = pytest.mark.parametrize("kind", KINDS)
ENDED = f"{SOLUTION}{RECHECK} {CLOSING}"


@pytest.mark.parametrize("fields", [None, ()])
@pytest.mark.parametrize("lead", ["I will send it.\n", "I will send it as "])
async def test_no_signal_is_written_into_a_tool_call(fields, lead):
    text = (
        f'<think>\n{lead}<tool_call>{{"name": "note", "arguments": {{"text": "{SOLUTION}{RECHECK} Yes."}}}}</tool_call>'
    )
    upstream = Upstream(texts={"": text}, fields=fields)
    upstream.pause = 0.2
    async with serving(upstream, steering={"preset": "paper", "tau": 0.0}) as proxy:
        got = await proxy.ask(stream=True)
    assert text.endswith(got.thought + got.content) and RECHECK in got.thought + got.content and len(upstream.legs) == 1


@every_kind
@pytest.mark.parametrize("answer", ["The tag </think> ends a thought, and <think> opens it.", "</think> is a tag."])
async def test_an_answer_keeps_the_tags_that_it_quotes_after_a_cut(kind, answer):
    async with serving(Upstream(kind, script(answer))) as proxy:
        got = await proxy.ask(stream=True)
    assert got.report["steered"] and got.content.strip() == answer


@every_kind
@pytest.mark.parametrize("fields", [None, ()])
@pytest.mark.parametrize(("opens", "added"), [("<think>\n", "<think>"), ("<think>\n", "<think>\n"), ("", "<think>\n")])
async def test_an_opener_that_the_parser_adds_is_not_resumed_from(kind, fields, opens, added, monkeypatch):
    from upstream import _Reply

    def with_opener(reply, deltas=_Reply.deltas):
        adding = reply.chat and not reply.body.get("input_ids") and (opens or reply.fields)
        for token, delta in deltas(reply):
            if adding and token.strip():
                adding, delta = False, {name: added + text for name, text in delta.items()}
            if not adding or token.strip():
                yield token, delta

    monkeypatch.setattr(_Reply, "deltas", with_opener)
    upstream = Upstream(kind, script(opener="" if opens else "<think>\n"), opens=opens, fields=fields)
    async with serving(upstream) as proxy:
        got = await proxy.ask(stream=True)
    resumed = upstream.text(upstream.legs[1].body.get("input_ids") or upstream.legs[1].body["prompt"])
    assert resumed.partition(TURN)[2] == f"<think>\n{ENDED}\n</think>\n\n"
    assert ENDED in got.thought + got.content and got.content.endswith(ANSWER)


async def test_a_later_recheck_is_ended_after_one_that_was_declined_as_busy(monkeypatch):
    worth = iter([True, False, True, True])  # a probe and an ending, twice
    monkeypatch.setattr("surefoot.serve.replicas.cut_cost.CutCost.is_worth_it", lambda *_: next(worth))
    thought = f"{SOLUTION}{RECHECK}{CHECK}\n\n{SOLUTION}{RECHECK}"
    upstream = Upstream(texts=script(thought=thought))
    upstream.pause = 0.3
    async with serving(upstream) as proxy:
        got = await proxy.ask(stream=True)
        assert (await proxy.logged())[0]["decisions"] == ["end:busy", "end:applied"]
    assert got.thought.strip() == f"{thought} {CLOSING}"


def test_a_later_recheck_is_ended_after_one_that_came_late():
    class Ends(Policy):
        def on_recheck(self, thought, estimate):
            return End()

    steered = controller(policy=Ends(), can_cut=False)
    events = [
        each for piece in tokens("<think>The answer is 4. Check 2 + 2. So 4. Check it.") for each in steered.feed(piece)
    ]
    assert actions(events) == ["end", "end"] and [each.status for each in only(Outcome, events)] == ["late"]
    assert isinstance(events[-1], Steer)


@pytest.mark.parametrize("text", ["Check 3.", "Check e.", "Check np.", "Check f().", "Check 5!", "Check Dr."])
def test_a_driver_that_cannot_cut_waits_where_a_stop_may_be_no_end(text):
    assert actions(controller(can_cut=False).feed(f"<think>{text}")) == []
    assert actions(feed_all(controller(can_cut=False), [f"<think>{text}\n"])) == ["suppress"]


@every_kind
async def test_a_probe_has_none_of_the_clients_penalties(kind):
    repeat = "repetition_penalty" if kind in ("vllm", "sglang") else "repeat_penalty"
    penalties = {"presence_penalty": 1.5, "frequency_penalty": 0.5, repeat: 1.3}
    fields = {"path": "/api/chat", "options": penalties} if kind == "ollama" else penalties | {"logit_bias": {"1": 9}}
    async with serving(upstream := Upstream(kind)) as proxy:
        await proxy.ask(**fields)
    probe, resumed = (leg.body.get("options", leg.body) for leg in (*upstream.trials, upstream.legs[1]))
    assert [probe[name] for name in penalties] == [0, 0, 1] and "logit_bias" not in probe
    assert penalties.items() <= resumed.items()


@pytest.mark.parametrize("thought", [SOLUTION, SOLUTION + RECHECK], ids=["whole", "cut"])
@pytest.mark.parametrize("path", ["/api/chat", "/v1/chat/completions"])
async def test_the_proxy_flags_a_prompt_that_ollama_cut_short(path, thought, monkeypatch):
    upstream = Upstream("ollama", script(thought=thought))
    upstream.pause = 0.3
    monkeypatch.setattr("upstream.tokens", lambda text: tokens(text)[:128])
    async with serving(upstream, steering={"preset": "paper"}) as proxy:
        got = await proxy.ask("word " * 375 + QUESTION, path)
        assert "read 128 tokens" in got.report["warning"] == (await proxy.logged())[0]["warning"]
        assert "warning" not in (await proxy.ask(QUESTION, path)).report


@pytest.mark.parametrize(("read", "flagged"), [(128, True), (256, True), (380, False)])
async def test_so_does_solve(read, flagged):
    async with Scripted("ollama", ["<think>So 4.</think>4"]) as server:
        server.reads_only = read
        assert bool((await asolve("word " * 375, engine=server.url)).warnings) == flagged


async def test_a_long_prompt_in_another_alphabet_is_neither_refused_nor_flagged():
    async with Scripted("ollama", ["<think>So 4.</think>4"], window=4096) as server:
        server.reads_only = 1700
        reply = await asolve("Сколько будет? " * 340, engine=server.url)
    assert (reply.answer, reply.warnings) == ("4", [])


async def test_a_slow_tokenizer_does_not_end_a_reply_that_made_way_for_a_probe(monkeypatch):
    monkeypatch.setattr("surefoot.run.driver.PLAN_SECONDS", 0.3)
    upstream = Upstream("llama.cpp")
    upstream.logprob, handle = -0.5, upstream._handle

    async def slow_after_a_probe(request):
        await asyncio.sleep(0.5 * (request.path == "/tokenize" and bool(upstream.trials)))
        return await handle(request)

    upstream._handle, upstream.pause = slow_after_a_probe, 0.2
    async with serving(upstream) as proxy:
        assert (await proxy.ask(stream=True)).content.strip() == ANSWER and upstream.trials


@every_kind
async def test_a_fork_after_an_unsure_probe_has_the_same_prompt(kind):
    twice = f"{CHECK}\n\n{SOLUTION}{RECHECK} Four"
    async with Scripted(kind, [f"<think>{SOLUTION}{RECHECK} So", "1}", twice, "19}", "19", ".</think>19"]) as server:
        server.logprob = lambda prompt, token: -1.0 if token == "1" and CHECK not in prompt else -0.001
        reply = await asolve(QUESTION, engine=server.url, compare=True)
    assert [each.action for each in reply.decisions] == [
        "keep",
        "end",
    ] and reply.base.tokens.prompt == pytest.approx(reply.tokens.prompt, abs=kind == "ollama")
