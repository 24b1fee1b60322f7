"""The loop: its ledger, its limits, its forks, and faults at every position."""

import asyncio
from contextlib import nullcontext

import pytest
from parts import OUTPUT, QUESTION, RECHECK, SOLUTION, Keyword, parts_of, text_of, tokens
from scripted import CHATML, KINDS, Scripted

from surefoot import EngineError, Sampling, SurefootError, asolve, connect, solve
from surefoot.engines import http
from surefoot.presets import SIGNAL
from surefoot.run.reply import Run

FIRST, SECOND = "<think>So 13. Check it. Five", " On.</think>13"
WHOLE = f"<think>So 13. Check it. {SIGNAL} On.</think>13"


class Asked(Run):
    def __init__(self, engine, preset="paper", max_tokens=1000, listener=None, **parts):
        super().__init__(engine, Sampling(max_tokens=max_tokens), on_event=listener)
        self._parts = parts_of(preset, **parts)

    async def finish(self):
        return await super().finish(CHATML.format("?"), self._parts)


@pytest.mark.parametrize("kind", ["llama.cpp", "vllm", "sglang"])
async def test_the_ledger_counts_every_token_once(kind):
    async with Scripted(kind, [FIRST + " plus eight", SECOND]) as server, connect(server.url) as engine:
        ledger = (await Asked(engine).finish()).tokens
    assert ledger.prompt == len(tokens(CHATML.format("?")))
    assert (ledger.kept, ledger.discarded) == (len(tokens(FIRST + SECOND)) - 1, 1)
    assert ledger.injected == ledger.reread == len(tokens(SIGNAL))
    assert ledger.total == len(tokens(WHOLE)) + 1 and not ledger.estimated


async def test_slow_parts_are_answered_by_the_loop():
    async with Scripted("vllm", [FIRST, SECOND]) as server, connect(server.url) as engine:
        assert (await Asked(engine, detector=Keyword(slow=True)).finish()).text == WHOLE


@pytest.mark.parametrize("fault", [None, (0, 7, "stops")])
async def test_a_question_at_the_very_end_loses_no_text(fault):
    async with Scripted("vllm", ["<think>One. Two and x <"]) as server, connect(server.url) as engine:
        server.fault = fault
        run = Asked(engine, detector=Keyword(slow=True))
        with pytest.raises(EngineError) if fault else nullcontext():
            await run.finish()
    assert run.reply.text == "<think>One. Two and x <"


@pytest.mark.parametrize(
    ("legs", "warning"), [([OUTPUT, "19}", ""], "without giving an answer"), (["4"], "without thinking")]
)
async def test_a_reply_that_lacks_a_part_says_so(legs, warning):
    async with Scripted("vllm", legs) as server:
        assert warning in (await asolve(QUESTION, engine=server.url)).warnings[0]


async def test_a_failed_comparison_does_not_lose_the_steered_answer():
    async with Scripted("vllm", [OUTPUT, "19}", "19"]) as server:
        server.fault = (3, 0, 503)
        with pytest.raises(EngineError) as caught:
            await asolve(QUESTION, engine=server.url, compare=True)
    assert (caught.value.reply.answer, caught.value.reply.saved) == ("19", None)


@pytest.mark.parametrize("bad", [{"question": ["a"]}, {"question": {"role": "user"}}, {"on_event": asyncio.sleep}])
async def test_arguments_of_the_wrong_shape_are_refused(bad):
    with pytest.raises(SurefootError, match="must be"):
        await asolve(**{"question": "?"} | bad)


@pytest.mark.parametrize("kind", KINDS)
async def test_all_legs_share_the_token_limit(kind):
    async with Scripted(kind, [FIRST, " on" * 100]) as server, connect(server.url) as engine:
        reply = await Asked(engine, max_tokens=40).finish()
    written = reply.tokens.kept + reply.tokens.injected
    assert (written, reply.finish, reply.answer, len(server.prompts)) == (40, "length", "", 2)
    assert reply.thinking.endswith(" on") and not reply.warnings


async def test_a_signal_that_would_use_up_the_limit_is_declined():
    async with Scripted("vllm", [FIRST + SECOND]) as server, connect(server.url) as engine:
        reply = await Asked(engine, max_tokens=20).finish()
    assert reply.text == FIRST + SECOND and reply.outcomes[0].status == "declined"


@pytest.mark.parametrize(("preset", "signals"), [("default", 0), ("paper", 7)])
async def test_a_model_that_loops_whatever_is_injected_ends_at_its_limit(preset, signals):
    loop = " Wait, let me check 5+8 again. 13.\n\n" * 100
    async with Scripted("llama.cpp", ["<think>" + loop, loop]) as server, connect(server.url) as engine:
        reply = await Asked(engine, preset, max_tokens=500).finish()
    assert (reply.finish, reply.tokens.kept + reply.tokens.injected, reply.text.count(SIGNAL)) == (
        "length",
        500,
        signals,
    )


@pytest.mark.parametrize("kind", KINDS)
async def test_a_comparison_forks_at_the_first_cut(kind):
    async with Scripted(kind, [OUTPUT, "19}", "19", " times six" * 30 + "</think>19"]) as server:
        reply = await asolve(QUESTION, engine=server.url, compare=True)
    shared = f"<think>\n{SOLUTION}{RECHECK} Four"
    assert server.prompts[3] == CHATML.format(QUESTION) + shared
    assert reply.base.text == shared + " times six" * 30 + "</think>19" and reply.base.preset is None
    assert reply.base.tokens.total == len(tokens(reply.base.text))
    assert reply.saved == reply.base.tokens.total - reply.tokens.total > 0


async def test_a_comparison_with_no_cut_generates_nothing_twice():
    async with Scripted("vllm", ["<think>So 4.</think>4"]) as server:
        reply = await asolve([{"role": "user", "content": "?"}], engine=server.url, compare=True)
    assert (reply.saved, reply.base.text, len(server.prompts)) == (0, reply.text, 1)


POSITIONS = [(0, at) for at in range(len(tokens(FIRST)))] + [(1, at) for at in range(len(tokens(SECOND)) + 1)]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("fault", ["dies", "stops", "stalls", "rubbish", "misshapen", "error", 429, 500])
async def test_a_fault_at_any_position_loses_no_text_and_never_looks_complete(kind, fault, monkeypatch):
    if fault == "stalls":
        monkeypatch.setattr(http, "SILENCE_SECONDS", 0.1)
    for leg, at in POSITIONS[:: 5 if fault == "stalls" else 1]:
        heard = []
        async with Scripted(kind, [FIRST, SECOND]) as server, connect(server.url) as engine:
            server.fault = (leg, at, fault)
            run = Asked(engine, listener=heard.append)
            with pytest.raises(EngineError):
                await run.finish()
            await server.idle()
        sent = "".join(tokens((FIRST, SECOND)[leg])[: 0 if isinstance(fault, int) else at])
        assert run.reply.text == text_of(heard) == WHOLE.removesuffix(SECOND) * leg + sent
        assert run.reply.finish == "interrupted"
    assert asyncio.all_tasks() == {asyncio.current_task()}


@pytest.mark.parametrize("kind", KINDS)
async def test_a_caller_that_leaves_closes_the_leg_and_starts_no_other(kind):
    for legs, last_heard in ((1, " it"), (1, f" {SIGNAL}"), (2, " On")):
        async with Scripted(kind, [FIRST + " on" * 900, " On" * 900]) as server, connect(server.url) as engine:
            server.fault = (legs - 1, 800, "stalls")

            def leave(event, last_heard=last_heard):
                if text_of([event]) == last_heard:
                    asyncio.current_task().cancel()

            with pytest.raises(asyncio.CancelledError):
                await asyncio.create_task(Asked(engine, listener=leave).finish())
            await server.idle()
            assert len(server.prompts) == legs


async def test_solve_inside_an_event_loop_points_to_asolve():
    with pytest.raises(SurefootError, match="asolve"):
        solve("?")


@pytest.mark.parametrize("bad", [{"max_tokens": 0}, {"temperature": -1}, {"top_p": 0}, {"top_k": -2}, {"seed": -1}])
def test_bad_sampling_settings_are_named(bad):
    with pytest.raises(SurefootError, match=next(iter(bad))):
        Sampling(**bad)
