"""What a client gets from a steered request."""

import asyncio
import json

import pytest
from harness import serving
from hypothesis import given
from hypothesis import strategies as st
from parts import RECHECK, SOLUTION, tokens
from upstream import AFTER_SIGNAL, ANSWER, CALL, CHECK, CLOSING, KINDS, TURN, Upstream, script

from surefoot.engines.stream import DeltaReader
from surefoot.presets import SIGNAL
from surefoot.serve.driver import MOST_CUTS
from surefoot.settle.ending import CLOSINGS
from surefoot.text.formats import HARMONY
from surefoot.text.stops import Stops

ENDED = f"{SOLUTION}{RECHECK} {CLOSING}"
SIGNALLED = f"{SOLUTION}{RECHECK} {SIGNAL}{AFTER_SIGNAL}"
UNCUT = f"{SOLUTION}{RECHECK}{CHECK}"
TOOLS = [
    {"type": "function", "function": {"name": "record", "parameters": {"properties": {"count": {"type": "integer"}}}}}
]
SCHEMA = {
    "type": "json_schema",
    "json_schema": {"name": "count", "schema": {"properties": {"count": {"type": "integer"}}}},
}

every_engine = pytest.mark.parametrize("kind", KINDS)
both_ways = pytest.mark.parametrize("stream", [True, False])


def unhurried(*args, **options):
    """For a request that is not expected to be cut."""
    upstream = Upstream(*args, **options)
    upstream.pause = 0.15
    return upstream


@every_engine
@both_ways
@pytest.mark.parametrize(("preset", "thought"), [("default", ENDED), ("paper", SIGNALLED)])
async def test_one_continuous_reply_with_one_usage_record(kind, stream, preset, thought):
    async with serving(upstream := Upstream(kind), steering={"preset": preset}) as proxy:
        got = await proxy.ask(stream=stream)
    first, second = upstream.legs
    assert (got.thought.strip(), got.content.strip(), got.finishes) == (thought, ANSWER, ["stop"])
    assert len(got.texts[0]) == 2 and b"think>" not in got.data.split(b'"surefoot"')[0]
    assert len({chunk["id"] for chunk in got.chunks}) == 1 and got.done == stream
    assert second.written.startswith("<think>\nOkay")  # with the newline that some parsers trim
    (usage,) = got.usages
    prompt, output = len(tokens(upstream.render(first.body))), len(tokens(f"<think>\n{thought}\n</think>\n\n{ANSWER}"))
    slack = 4 if kind == "ollama" else 0
    assert usage["prompt_tokens"] == pytest.approx(prompt, abs=slack) and usage["total_tokens"] == prompt + output
    ledger = got.report["tokens"]
    assert ledger["kept"] + ledger["injected"] == usage["completion_tokens"]
    assert (ledger["discarded"], ledger["probe"] > 0, ledger["estimated"]) == (1, True, kind == "ollama")
    assert got.report["steered"] and got.said == ("watched" if stream else "steered", None)


@both_ways
async def test_ollamas_own_route(stream):
    async with serving(upstream := Upstream("ollama")) as proxy:
        got = await proxy.ask(path="/api/chat", stream=stream, options={"seed": 3, "num_ctx": 900}, keep_alive="1h")
    assert (got.texts[0]["thinking"].strip(), got.content, got.finishes) == (ENDED, ANSWER, ["stop"])
    assert [chunk["done"] for chunk in got.chunks] == [False] * (len(got.chunks) - 1) + [True]
    assert (
        upstream.legs[1].body["options"] == {"seed": 3, "num_ctx": 900} and upstream.legs[1].body["keep_alive"] == "1h"
    )


@both_ways
@pytest.mark.parametrize("kind", KINDS[:3])
async def test_a_completion_keeps_its_markers(kind, stream):
    async with serving(Upstream(kind)) as proxy:
        got = await proxy.ask(
            path="/v1/completions", prompt=f"<|im_start|>user\nHow many?{TURN}", max_tokens=500, stream=stream
        )
    assert got.content == f"<think>\n{ENDED}\n</think>\n\n{ANSWER}"
    assert got.usages[0]["completion_tokens"] == len(tokens(got.content))
    assert {chunk["object"] for chunk in got.chunks} == {"text_completion"}


@every_engine
async def test_a_reply_with_nothing_to_skip_is_the_upstreams_own(kind):
    async with serving(upstream := Upstream(kind, script(thought=SOLUTION))) as proxy:
        got = await proxy.ask(stream=True)
        whole = await proxy.ask()
    assert got.data.startswith(b"".join(upstream.legs[0].sent[:8])) and len(upstream.legs) == 2
    assert got.report["reason"] == "nothing_to_skip" and whole.said == ("watched", "nothing_to_skip")
    assert (whole.thought, whole.content, whole.usages) == (got.thought, got.content, got.usages)
    assert whole.chunks[0]["object"] == "chat.completion" and got.headers["X-Own"] == whole.headers["X-Own"]


async def test_usage_is_sent_only_if_it_was_asked_for():
    async with serving(Upstream()) as proxy:
        got = await proxy.ask(stream=True, stream_options=None)
    assert got.usages == [] and all(chunk["choices"] for chunk in got.chunks) and got.report["steered"]


@pytest.mark.parametrize("fields", [("reasoning",), ("reasoning_content",), ("reasoning", "reasoning_content")])
async def test_field_names_are_kept_and_a_thought_is_counted_once(fields):
    async with serving(Upstream(fields=fields)) as proxy:
        got = await proxy.ask(stream=True, surefoot="paper")
    assert {name: text.strip() for name, text in got.texts[0].items()} == dict.fromkeys(fields, SIGNALLED) | {
        "content": ANSWER
    }
    assert got.usages[0]["completion_tokens"] == len(tokens(f"<think>\n{SIGNALLED}\n</think>\n\n{ANSWER}"))


@every_engine
@pytest.mark.parametrize("opens", ["", "<think>\n"])
@pytest.mark.parametrize("fields", [None, ()])
async def test_thoughts_inline_and_thoughts_that_the_template_opens(kind, opens, fields):
    opener = "" if opens else "<think>\n"
    async with serving(Upstream(kind, script(opener=opener), opens=opens, fields=fields)) as proxy:
        got = await proxy.ask(stream=True)
    if fields is None:
        assert (got.thought.strip(), got.content.strip()) == (ENDED, ANSWER)
    else:
        assert dict(got.texts[0]) == {"content": f"{opener}{ENDED}\n</think>\n\n{ANSWER}"}


@pytest.mark.parametrize(
    ("rest", "thought", "answer"), [(" so 7<9.</think>Nine.", " so 7<9.", "Nine."), (" so x <", " so x <", "")]
)
async def test_a_closing_tag_in_pieces_and_a_stream_that_ends_like_one(rest, thought, answer):
    async with serving(upstream := Upstream(texts=script() | {SIGNAL: rest})) as proxy:
        for size in range(1, 12):
            pieces = [rest[at : at + size] for at in range(0, len(rest), size)]
            upstream.split = lambda text, pieces=pieces: pieces if text == rest else tokens(text)
            got = await proxy.ask(stream=True, surefoot="paper")
            assert (got.thought.partition(SIGNAL)[2], got.content) == (thought, answer)


@every_engine
async def test_an_answer_after_an_empty_thought_is_never_taken_for_the_thought(kind):
    """Where the template opens the thought, only a probe can tell what the first reply's content is."""
    upstream = unhurried(kind, script(opener=""), opens="<think>\n")
    answer, generate = f"{SOLUTION}{RECHECK} Yes.", upstream._continue
    upstream._continue = lambda written: generate(written) if not upstream.legs else f"</think>{answer}"
    async with serving(upstream) as proxy:
        got = await proxy.ask(stream=True)
    assert (got.content, got.thought, got.report["reason"]) == (answer, "", "no_thinking")


async def test_a_recheck_that_comes_with_the_answer_is_late():
    async with serving(upstream := Upstream(fields=())) as proxy:
        await proxy.ask(max_tokens=20)
        upstream.split = lambda text: [text[: text.index(RECHECK)], text[text.index(RECHECK) :]]
        got = await proxy.ask(stream=True)
    assert got.content == script()[""] and got.report["reason"] == "late"


async def test_no_cut_is_made_once_the_engine_has_finished_the_thought():
    upstream = Upstream()
    async with serving(upstream) as proxy:
        upstream.pause, upstream.texts = 0, {"": f"<think>\n{SOLUTION}{RECHECK} Yes.</think>19"}
        got = await proxy.ask(stream=True)
    assert (got.content, got.report["reason"], len(upstream.legs)) == ("19", "late", 1)


@every_engine
async def test_bytes_one_at_a_time_and_text_without_spaces(kind):
    thought = "得到56。等等，我再验算一遍。没错。∛"
    upstream = Upstream(kind, {"": f"<think>\n{thought}\n</think>\n\n∛ 56"})
    upstream.bytewise = True
    async with serving(upstream) as proxy:
        got = await proxy.ask(stream=True)
    assert (got.thought.strip(), got.content.strip(), got.report["steered"]) == (thought, "∛ 56", False)
    assert len(got.chunks) > len(thought)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("preset", ["default", "paper"])
async def test_gpt_oss_channels(kind, preset):
    async with serving(Upstream(kind, script("27", HARMONY.opener, HARMONY.ending))) as proxy:
        got = await proxy.ask(stream=True, surefoot=preset)
    assert (got.thought, got.content) == (ENDED if preset == "default" else SIGNALLED, "27")


@every_engine
async def test_the_chat_and_its_sampling_hold_on_every_leg(kind):
    turns = (("system", "You are SYSTEM."), ("user", "How few?"), ("assistant", "None."), ("user", "How many?"))
    messages = [{"role": role, "content": text} for role, text in turns]
    sampling = {"temperature": 0.3, "top_p": 0.5, "seed": 7, "presence_penalty": 1.0}
    async with serving(upstream := Upstream(kind)) as proxy:
        await proxy.ask(messages=messages, chat_template_kwargs={"mood": "calm"}, **sampling)
    first, second = upstream.legs
    assert (
        sampling.items() <= first.body.items() and sampling.items() <= second.body.get("options", second.body).items()
    )
    resumed = upstream.text(second.body.get("input_ids") or second.body["prompt"])
    assert resumed == upstream.render(first.body) + second.written and "calm" in resumed and "SYSTEM" in resumed
    assert second.body.get("id_slot") == (2 if kind == "llama.cpp" else None)


@both_ways
async def test_each_of_n_choices_is_steered(stream):
    async with serving(upstream := Upstream()) as proxy:
        got = await proxy.ask(n=3, seed=10, stream=stream)
    assert [got.texts[index]["reasoning"].strip() for index in range(3)] == [ENDED] * 3
    assert got.finishes == ["stop"] * 3 and len({chunk["id"] for chunk in got.chunks}) == 1
    assert sorted(leg.body["seed"] for leg in upstream.legs) == [10, 10, 11, 11, 12, 12]
    assert got.usages[0]["completion_tokens"] == 3 * len(tokens(f"<think>\n{ENDED}\n</think>\n\n{ANSWER}"))
    assert got.usages[0]["prompt_tokens"] == len(
        tokens(upstream.render(upstream.legs[0].body | {"messages": proxy.body()["messages"]}))
    )


async def test_the_official_client_takes_choices_that_begin_out_of_order():
    upstream = Upstream()
    generate = upstream._generate

    async def last_first(request, body):
        await asyncio.sleep(0.1 * (3 - body["seed"]))
        return await generate(request, body)

    upstream._generate = last_first
    async with (
        serving(upstream) as proxy,
        proxy.openai() as client,
        client.chat.completions.stream(**proxy.body(), n=3, seed=1) as events,
    ):
        reply = await events.get_final_completion()
    assert [choice.message.content.strip() for choice in reply.choices] == [ANSWER] * 3


@every_engine
@both_ways
@pytest.mark.parametrize("preset", ["default", "paper"])
async def test_a_stop_string_ends_the_answer_only(kind, stream, preset):
    texts = script(thought=f"Step 3 is last. {SOLUTION}{RECHECK}")
    async with serving(Upstream(kind, texts)) as proxy:
        got = await proxy.ask(stop=["Step 3", "next step"], stream=stream, surefoot=preset)
    assert got.thought.count("Step 3") == 1 and got.report["steered"]
    assert (got.content.lstrip(), got.finishes, len(got.usages)) == (ANSWER.split("Step 3")[0], ["stop"], 1)


@every_engine
@both_ways
async def test_all_legs_share_the_limit(kind, stream):
    limit = len(tokens(f"<think>\n{SOLUTION}{RECHECK} {SIGNAL}")) + 10
    async with serving(Upstream(kind, script() | {SIGNAL: " And on" * 50})) as proxy:
        got = await proxy.ask(max_tokens=limit, stream=stream, surefoot="paper")
    assert (got.finishes, got.content, got.usages[0]["completion_tokens"]) == (["length"], "", limit)
    assert got.thought.count("And on") == pytest.approx(5, abs=kind == "ollama")


async def test_no_cut_without_room_for_the_injected_text():
    limit = len(tokens(f"<think>\n{SOLUTION}{RECHECK}")) + 10
    async with serving(upstream := unhurried()) as proxy:
        got = await proxy.ask(max_completion_tokens=limit)
    assert (got.finishes, got.said, len(upstream.legs)) == (["length"], ("watched", "limit"), 1)


@every_engine
async def test_no_cut_that_would_not_fit_the_window_in_effect(kind):
    async with serving(upstream := unhurried(kind, window=130)) as proxy:
        got = await proxy.ask(num_ctx=100_000)
    assert (got.thought.strip(), got.said, len(upstream.legs)) == (UNCUT, ("watched", "window"), 1)


async def test_a_warning_if_ollama_drops_the_start_of_a_prompt(monkeypatch):
    async with serving(Upstream("ollama")) as proxy:
        monkeypatch.setattr("upstream.tokens", lambda text: tokens(text)[:40])
        await proxy.ask("It is so. " * 300 + "How many?")
        assert "dropped the start" in (await proxy.logged())[0]["warning"]


async def test_tokens_are_counted_where_the_upstream_tells_none():
    upstream = Upstream()
    upstream.hides_usage = True
    async with serving(upstream) as proxy:
        usage = (await proxy.ask()).usages[0]
    assert usage["completion_tokens"] == len(tokens(f"<think>\n{ENDED}\n</think>\n\n{ANSWER}"))
    assert usage["completion_tokens_details"]["reasoning_tokens"] > 80


async def test_a_loop_gets_a_bounded_number_of_injections():
    """It rewords itself, takes no notice of the signal, and has no answer at which it could be ended."""
    start = SOLUTION.replace("So the answer is 19.", "").replace(", so 24 - 5 = 19", "")
    loop = "".join(f"\n\nWe have 4 * 6 = 24 pencils in round {n}.\n\n{RECHECK}" for n in range(300))
    upstream = Upstream(texts={"": f"<think>\n{start}{loop}", SIGNAL: loop})
    upstream.pause = 0.002
    async with serving(upstream, steering={"preset": "paper", "tau": 0.3}) as proxy:
        got = await proxy.ask(max_tokens=6000, tools=TOOLS)
    assert got.thought.count(SIGNAL) == len(upstream.legs) - 1 == MOST_CUTS
    assert (got.finishes, got.usages[0]["completion_tokens"]) == (["length"], 6000)
    assert all(cut["after"] == RECHECK for cut in got.report["cuts"])


@pytest.mark.parametrize("kind", KINDS[:3])
@both_ways
@pytest.mark.parametrize("preset", ["default", "paper"])
async def test_one_intact_tool_call_follows_an_injection(kind, stream, preset):
    declined, quoted = (kind, preset) == ("sglang", "default"), f"I could write {CALL} later.\n\n" * (preset == "paper")
    upstream = (unhurried if declined else Upstream)(kind, script(CALL, thought=quoted + SOLUTION + RECHECK))
    async with (
        serving(upstream, steering={"preset": preset, "tau": 0.5 if preset == "paper" else None}) as proxy,
        proxy.openai() as client,
    ):
        if stream:
            async with client.chat.completions.stream(**proxy.body(), tools=TOOLS) as events:
                reply = await events.get_final_completion()
        else:
            reply = await client.chat.completions.create(**proxy.body(), tools=TOOLS)
        (line,) = await proxy.logged()
    (choice,) = reply.choices
    (call,) = choice.message.tool_calls
    assert (call.id, call.function.name, json.loads(call.function.arguments)) == ("call-1", "record", {"count": 19})
    assert choice.finish_reason == "tool_calls" and not (choice.message.content or "").strip()
    thought = "".join(choice.message.model_extra.get(name) or "" for name in ("reasoning", "reasoning_content"))
    rest = CHECK if declined else f" {CLOSINGS['call']}" if preset == "default" else f" {SIGNAL}{AFTER_SIGNAL}"
    assert thought.strip().endswith(RECHECK + rest) and not upstream.trials
    assert line.get("reason") == ("tools" if declined else None)


@every_engine
@pytest.mark.parametrize("preset", ["default", "paper"])
@both_ways
async def test_a_schema_holds_the_answer_only(kind, preset, stream):
    upstream, steered = (
        Upstream(kind, script('{"count":19}')),
        (kind, preset) not in [("sglang", "default"), ("ollama", "paper")],
    )
    upstream.pause = 3 if steered else 0.15
    async with serving(upstream) as proxy:
        got = await proxy.ask(response_format=SCHEMA, surefoot=preset, stream=stream)
    assert json.loads(got.content) == {"count": 19} and "count" not in got.thought
    assert got.thought.strip() == (UNCUT if not steered else ENDED if preset == "default" else SIGNALLED)
    assert got.report["reason"] == (None if steered else "schema") and not upstream.trials
    assert all(leg.body.get("response_format") == SCHEMA or leg.body["format"] for leg in upstream.legs)


@pytest.mark.parametrize("kind", KINDS[:3])
async def test_an_engine_that_starts_the_thought_again_is_found_out_before_any_cut(kind):
    upstream = unhurried(kind, script(CALL))
    upstream.restarts = True
    async with serving(upstream) as proxy:
        got = await proxy.ask(tools=TOOLS, stream=True)
    assert got.said[0] == "forwarded" and got.data == b"".join(upstream.legs[0].sent) and len(upstream.legs) == 1


@pytest.mark.parametrize("kind", KINDS[:3])
@pytest.mark.parametrize("status", [400, 429, 500])
async def test_a_refused_resume_leaves_the_first_leg_running(kind, status, monkeypatch):
    for name in ("llamacpp._OVERLAP", "sglang.SGLang.overlap"):
        monkeypatch.setattr(f"surefoot.engines.{name}", 2)
    upstream = unhurried(kind)
    upstream.faults["How many?"] = 1, 0, status
    async with serving(upstream) as proxy:
        got = await proxy.ask(stream=True, surefoot="paper")  # with no probe, for which the leg might make way
    assert (got.thought.strip(), got.content.strip(), got.report["reason"]) == (UNCUT, ANSWER, "cannot_resume")


@given(
    st.text("ab", max_size=30),
    st.lists(st.text("ab", min_size=1, max_size=4), min_size=1, max_size=3),
    st.integers(1, 7),
)
def test_stop_strings_do_not_depend_on_chunking(text, strings, size):
    stops = Stops(tuple(strings))
    got = "".join(stops.feed(text[at : at + size]) for at in range(0, len(text), size)) + stops.flush()
    ends = ((end, stop) for end in range(len(text) + 1) for stop in sorted(strings, key=len, reverse=True))
    assert got == next((text[: end - len(stop)] for end, stop in ends if text[:end].endswith(stop)), text)


@given(st.lists(st.integers(1, 40), min_size=1), st.sampled_from([b"\n", b"\r\n"]))
def test_events_do_not_depend_on_where_the_network_splits_them(sizes, newline):
    data = 'data: {"a": "∛"}\n\n: ping\n\nevent: x\ndata:{"b": 1}\n\ndata: {"c": 2}\n\ndata: [DONE]\n\n'.encode()
    data, lines, got = data.replace(b"\n", newline), DeltaReader(), []
    while not lines.done:
        sizes.append(size := sizes.pop(0))
        got += lines.chunks(data[:size])
        data = data[size:]
    assert got == ['{"a": "∛"}'.encode(), b": ping", b'{"b": 1}', b'{"c": 2}']


_WORDS = st.sampled_from([None, "", "so"])
_SAID = st.fixed_dictionaries(
    {},
    optional=dict.fromkeys(("content", "reasoning", "reasoning_content", "thinking"), _WORDS)
    | {"tool_calls": st.sampled_from([None, [], [{"index": 0}]])},
)
_CHOICE = st.fixed_dictionaries({"delta": _SAID}) | st.fixed_dictionaries({"text": _WORDS})
_MORE = [{}, {}, {"finish_reason": "stop"}, {"logprobs": {"token_logprobs": [-1.0]}}]


@given(_CHOICE, st.sampled_from(_MORE), st.sampled_from([{}, {"usage": None}, {"usage": {"completion_tokens": 5}}]))
def test_the_shortcut_reads_a_chunk_as_the_reader_does(choice, more, figures):
    chunk = json.dumps({"choices": [choice | more], **figures}).encode()
    quick, read = DeltaReader().usual(b"data: %b\n\n" % chunk), DeltaReader().read(chunk)
    assert quick == read or (quick is None and (more or figures or choice != {"delta": {"reasoning": "so"}}))
