"""Every row of the table of formats, wherever a reply is read."""

import ast
import json
from pathlib import Path

import pytest
from bench import run
from harness import serving
from hypothesis import given
from hypothesis import strategies as st
from parts import QUESTION, RECHECK, SOLUTION, THOUGHT, actions, controller, feed_all, text_of
from scripted import CHATML, KINDS, Scripted
from upstream import ANSWER, TURN, Upstream, script

import surefoot
from surefoot import asolve, replay
from surefoot.control.policy import CLOSING
from surefoot.text.formats import SPECIAL_TOKENS, is_marker, left_closed
from surefoot.text.splitter import Splitter, answer_of

# Written out, and not taken from the table: how a thought opens and ends, and what follows the answer.
FAMILIES = {
    "Qwen3": ("<think>\n", "\n</think>\n\n", ""),
    "gpt-oss": ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>", ""),
    "Gemma 4": ("<|channel>thought\n", "<channel|>", ""),
    "Magistral": ("[THINK]", "[/THINK]", ""),
    "Command": ("<|START_THINKING|>", "<|END_THINKING|><|START_TEXT|>", "<|END_TEXT|>"),
}
CALLS = {
    "Qwen3": '\n<tool_call>\n{"name": "note", "arguments": {"text": "TEXT"}}\n</tool_call>',
    "Gemma 4": '<|tool_call>call:note{text:<|"|>TEXT<|"|>}<tool_call|>',
    "Magistral": '[TOOL_CALLS]note[ARGS]{"text": "TEXT"}',
}
GEMMA_TURN = "<bos><|turn>user\n{}<turn|>\n<|turn>model\n"
every_family = pytest.mark.parametrize("family", FAMILIES)


def split(pieces):
    splitter = Splitter()
    found = [part for piece in pieces for part in splitter.feed(piece)] + splitter.close()
    assert "".join(text for _, text in found) == "".join(pieces)
    return tuple("".join(text for part, text in found if part == each).strip() for each in ("thinking", "answer"))


@every_family
def test_the_parts_are_the_same_wherever_the_splits_fall(family):
    opening, ending, last = FAMILIES[family]
    output = f"{opening}So a[1] < 9, [T or <c.{ending}Nine [1] <{last}"
    for pieces in (list(output), *([output[:at], output[at:]] for at in range(len(output)))):
        assert split(pieces) == ("So a[1] < 9, [T or <c.", "Nine [1] <")


@given(st.lists(st.sampled_from([*SPECIAL_TOKENS, " ", "\n", "so ", "A.", "<", "["]), max_size=12), st.integers(1, 9))
def test_any_mix_of_markers_splits_alike_in_any_chunks(bits, size):
    output = "".join(bits)
    assert split([output[at : at + size] for at in range(0, len(output), size)]) == split([output])


@every_family
@pytest.mark.parametrize("kind", KINDS)
async def test_solve(family, kind):
    opening, ending, last = FAMILIES[family]
    async with Scripted(kind, [opening + THOUGHT + ending + "no", "19}", f"19{last}"]) as server:
        reply = await asolve(QUESTION, engine=server.url)
    assert server.prompts[2] == CHATML.format(QUESTION) + f"{opening}{SOLUTION}{RECHECK} {CLOSING}{ending}"
    assert (reply.thinking, reply.answer) == (f"{SOLUTION}{RECHECK} {CLOSING}", "19")


@pytest.mark.parametrize("kind", KINDS)
async def test_solve_turns_on_the_thinking_of_a_family_that_has_it_off(kind):
    off = GEMMA_TURN + "<|channel>thought\n<channel|>"
    async with Scripted(kind, ["<|channel>thought\nSo 4.<channel|>4"], template=off) as server:
        server.thinking_template = "<|think|>" + GEMMA_TURN
        reply = await asolve("2 + 2?", engine=server.url)
    assert left_closed(off) and server.prompts == ["<|think|>" + GEMMA_TURN.format("2 + 2?")]
    assert (reply.thinking, reply.answer) == ("So 4.", "4")


@every_family
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("stream", [True, False])
async def test_the_proxy(family, kind, stream):
    opening, ending, last = FAMILIES[family]
    async with serving(upstream := Upstream(kind, script(ANSWER + last, opening, ending))) as proxy:
        got = await proxy.ask(stream=stream)
    assert (got.thought.strip(), got.content.strip()) == (f"{SOLUTION}{RECHECK} {CLOSING}", ANSWER)
    assert upstream.legs[1].written == f"{opening}{SOLUTION}{RECHECK} {CLOSING}{ending}"


async def test_the_proxy_forwards_a_request_whose_template_leaves_an_empty_thought():
    async with serving(Upstream(texts={"": "19"}, opens="<|channel>thought\n<channel|>")) as proxy:
        assert (await proxy.ask()).said == ("forwarded", "thinking_off")


@every_family
@pytest.mark.parametrize("before", ["", "opened", "<|im_start|>assistant\n", "<|turn>model\n", "[/INST]"])
def test_replay(family, before):
    opening, ending, last = FAMILIES[family]
    lead = "" if before == "opened" else before + opening
    trace = f"{lead}{THOUGHT}{ending}{SOLUTION}{RECHECK} Yes.{last}"
    (decision,) = replay(trace, messages=QUESTION)
    assert (decision.action, decision.start) == ("end", trace.index(RECHECK))


@every_family
def test_grade(family):
    opening, ending, last = FAMILIES[family]
    responses = [f"{opening}\\boxed{{{a}}}{ending}It is {b}.{last}" for a, b in ((1, 7), (7, 1))]
    rows = "".join(json.dumps({"response": each, "answer": 7}) + "\n" for each in [*responses, opening + "\\boxed{7}"])
    out = run("grade", "-", "--json", "--workers", 1, stdin=rows).out
    assert [json.loads(line)["verdict"] for line in out.splitlines()] == ["correct", "wrong", "no_answer"]


@pytest.mark.parametrize("family", CALLS)
@pytest.mark.parametrize("size", [1, 3, 1000])
def test_a_tool_call_ends_an_open_thought(family, size):
    call = CALLS[family].replace("TEXT", "Hello. Let me check the sum. It is 4.")
    output = f"{FAMILIES[family][0]}I will call 'note'{call}"
    events = feed_all(controller(tools=True), [output[at : at + size] for at in range(0, len(output), size)])
    assert actions(events) == [] and text_of(events, "answer") == call.lstrip()


@pytest.mark.parametrize("lead", ["I could write ", 'It is "'])
def test_a_call_in_passing_is_thought_and_nothing_is_written_into_it(lead):
    quoted = '<tool_call>{"text": "Hi. Let me check it. So 4."}</tool_call>'
    events = feed_all(
        controller(shadow=True, tools=True), f"<think>{lead}{quoted} later. So 1.\n\nCheck it. So</think>4"
    )
    assert actions(events) == ["abstain", "suppress"] and text_of(events, "answer") == "4"


@pytest.mark.parametrize(
    ("mention", "tools"),
    [
        ("The tag is: <tool_call>. So", True),
        ("Tools?\n<tool_call> is not offered. So", True),
        ('It looks like this:\n<tool_call>\n{"name": "f"}\n</tool_call>\nSo', False),
    ],
)
def test_a_mark_that_begins_no_call_leaves_the_thought_open(mention, tools):
    output = f"<think>{mention} \\boxed{{7}}? No.</think>It is 19."
    assert text_of(feed_all(controller(tools=tools), output), "answer") == answer_of(output) == "It is 19."


@pytest.mark.parametrize(
    ("response", "opened"),
    [
        ("So \\boxed{19}. It closes with [/THINK].", False),
        ("So \\boxed{19}. Tags:\n[THINK] opens.", None),
        ("Take 5.\n</think>\n\n\\boxed{19}. I am an assistant. <think> is my tag.", None),
    ],
)
def test_an_answer_that_speaks_of_markers_keeps_its_box(response, opened):
    assert "\\boxed{19}" in answer_of(response, opened)


@pytest.mark.parametrize(
    ("stop", "matches"), [("[/THINK]", True), ("<channel|>", True), ("]\n", False), ("\n> ", False)]
)
def test_which_stop_strings_mean_the_thought(stop, matches):
    assert is_marker(stop) == matches


@pytest.mark.parametrize(
    ("added", "said"), [("", ("steered", None)), (" Add a haiku.", ("watched", "nothing_to_skip"))]
)
async def test_mistrals_own_system_prompt_in_parts_asks_for_nothing(added, said):
    parts = [
        {"type": "text", "text": "# HOW YOU SHOULD THINK AND ANSWER\n\nFirst draft your thinking process, as below:"},
        {"type": "thinking", "thinking": [{"type": "text", "text": "Your thoughts."}], "closed": True},
        {"type": "text", "text": f"Here, provide a self-contained response.{added}"},
    ]
    upstream = Upstream(texts=script(ANSWER, *FAMILIES["Magistral"][:2]))
    upstream.pause, upstream.render = 0.3, lambda body: f"[INST]{QUESTION}[/INST]{TURN}"
    async with serving(upstream) as proxy:
        got = await proxy.ask(messages=[{"role": "system", "content": parts}, {"role": "user", "content": QUESTION}])
    assert got.said == said


def test_no_other_module_knows_a_marker():
    for path in Path(surefoot.__file__).parent.rglob("*.py"):
        nodes = ast.walk(ast.parse(path.read_text("utf-8")))
        texts = [node.value.replace("\\", "") for node in nodes if isinstance(getattr(node, "value", None), str)]
        known = [marker for marker in (*SPECIAL_TOKENS, "think>") if any(marker in text for text in texts)]
        assert bool(known) == (path.name == "formats.py"), (path, known)
