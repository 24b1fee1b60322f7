"""Conversations with tools, and long ones."""

import time

import pytest
from harness import serving
from parts import QUESTION, RECHECK, SOLUTION
from upstream import CALL, CHECK, KINDS, TURN, Upstream, script

from surefoot.control.request import LONGEST, Request
from surefoot.control.scope import need_of
from surefoot.settle.ending import CLOSINGS
from surefoot.text.formats import COMMAND, HARMONY

TOOLS = [{"type": "function", "function": {"name": "record"}}]
DECIDED = f"{SOLUTION}{RECHECK} {CLOSINGS['call']}"
LINE = "The shelf holds 6 boxes, and the ledger lists them all. "


def conversation(calls, size):
    messages = [{"role": "system", "content": "<tools>record</tools>"}, {"role": "user", "content": QUESTION}]
    result = {"role": "tool", "content": LINE * (size // len(LINE))}
    return messages + [{"role": "assistant", "content": "I will look."}, result] * calls


def rendered(messages):
    return "".join(f"<|im_start|>{each['role']}\n{each['content']}<|im_end|>\n" for each in messages) + TURN


@pytest.mark.parametrize("kind", ["vllm", "llama.cpp"])
async def test_a_long_chat_that_ends_on_a_tools_result_is_ended_for_a_call(kind):
    async with serving(Upstream(kind, script(CALL))) as proxy:
        got = await proxy.ask(messages=conversation(10, 4500), tools=TOOLS)
    assert (got.thought.strip(), got.finishes) == (DECIDED, ["tool_calls"])


@pytest.mark.parametrize("kind", KINDS[:3])
async def test_so_is_a_long_prompt(kind):
    async with serving(Upstream(kind, script(CALL))) as proxy:
        got = await proxy.ask(path="/v1/completions", prompt=rendered(conversation(10, 4500)), max_tokens=500)
    assert got.content == f"<think>\n{DECIDED}\n</think>\n\n{CALL}"


@pytest.mark.parametrize(("calls", "size"), [(300, 100_000), (1, 30_000_000)])
def test_30_megabytes_are_read_in_milliseconds(calls, size):
    prompt = rendered(messages := conversation(calls, size))
    for given in ({"prompt": prompt}, {"messages": messages, "prompt": prompt, "tools": TOOLS}):
        started = time.thread_time()
        assert need_of(Request.of(**given)).kind == "call"
        assert time.thread_time() - started < 0.1


def test_the_end_of_a_question_is_read_though_its_start_is_not():
    filler = LINE * (LONGEST // len(LINE))
    turns = (("user", "Hello."), ("assistant", filler), ("user", f"{filler}Think hard: how many boxes are there?"))
    request = Request.of(prompt=rendered([{"role": role, "content": text} for role, text in turns]))
    assert "effort" in need_of(request).barred


@pytest.mark.parametrize(
    ("format", "leaving", "call"),
    [
        (HARMONY, "<|end|><|start|>assistant", "<|channel|>commentary to=functions.record<|message|>{}"),
        (COMMAND, "<|END_THINKING|>", "<|START_ACTION|>[]<|END_ACTION|>"),
    ],
    ids=["harmony", "command"],
)
async def test_an_ending_does_not_commit_the_model_to_a_message(format, leaving, call):
    upstream = Upstream("llama.cpp", script(call, format.opener, leaving))
    async with serving(upstream) as proxy:
        fields = {"prompt": rendered(conversation(1, 100)), "skip_special_tokens": False}
        got = await proxy.ask(path="/v1/completions", **fields)
    assert got.content == format.opener + DECIDED + leaving + call


async def test_a_chat_route_that_might_is_given_no_ending():
    upstream = Upstream("vllm", script("27", HARMONY.opener, HARMONY.ending))
    upstream.pause = 0.3
    async with serving(upstream) as proxy:
        got = await proxy.ask(tools=TOOLS)
    assert (got.said, got.thought) == (("watched", "tools"), SOLUTION + RECHECK + CHECK)
