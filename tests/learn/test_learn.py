"""`learn` against a live model: its trial answers, folders that lack them, and logged requests as problems."""

import json
import re
import shutil
from collections import Counter
from pathlib import Path

from bench import adder, arun, rows_of, sums, write_rows
from scripted import Scripted

from surefoot import replay
from surefoot.control.probes import ANSWER_PROBE, LETTER_PROBE
from surefoot.run.replay import REACH
from surefoot.text.formats import TAGS
from surefoot.text.sentences import split

FIXTURES = Path(__file__).parents[1] / "fixtures"
TOOL = {"type": "function", "function": {"name": "note", "parameters": {"type": "object"}}}
CALL = '<tool_call>{"name": "note", "arguments": {"n": 19}}</tool_call>'


def question(n):
    return f"How many pencils are in {n} boxes of 6?"


def thought(n):
    """The first answer is wrong, and the model is sure of it."""
    return (
        f"\nOkay, let's see. There are {n} boxes with 6 pencils in each box, and I need to find how many pencils that "
        f"is.\n\nFirst, {n} boxes times 6 pencils is {n} * 6 = {6 * n + 1} pencils. So the answer is {6 * n + 1}.\n\n"
        f"Let me just double-check that to make sure I didn't miss anything. Counting up in sixes, box by box and with "
        f"none left out, comes to one fewer than that. So the answer is {6 * n}.\n"
    )


def counter(prompt, after=TAGS.ending, reply="There are {} pencils, in all."):
    n = int(re.search(r"in (\d+) boxes", prompt)[1])
    if prompt.endswith("boxed{"):
        return re.findall(r"answer is (\d+)|$", prompt)[-2:][0] + "}" + after
    return f"<think>{thought(n)}</think>\n\n{reply.format(6 * n)}"


def learn(server, problems, folder, *more):
    return arun("learn", "--engine", server.url, "--problems", problems, "--out", folder / "c", *more)


def record(messages, **more):
    asked = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    logged = {"format": "surefoot.record", "version": 1, "messages": asked, "tools": False, "schema": None}
    return logged | {"effort": None, "thinking": "Old.", "answer": "A logged reply"} | more


async def test_from_logged_requests_to_a_policy_that_waits_for_this_models_second_answer(tmp_path):
    log = write_rows(tmp_path / "log.jsonl", [record(question(n)) for n in range(2, 32)])
    async with Scripted("vllm", counter) as server:
        ran = await learn(server, log, tmp_path, "--max-loss", 0.1)
        assert max(Counter(server.prompts).values()) == 1, "the pool's labels go by the same trial answers"
        asked = len(server.prompts)
        assert (await learn(server, log, tmp_path, "--max-loss", 0.1)).out == ran.out and len(server.prompts) == asked
    policy = tmp_path / "c" / "surefoot.policy"
    assert ran.code == 0 and ran.out.endswith(f"--upstream {server.url} --policy {policy} --max-loss 0.1\n")
    assert "short: 30 thoughts on 30 problems" in ran.out and (tmp_path / "c" / "experience.pool").exists()
    assert all("before" in each["rechecks"][0]["evidence"] for each in rows_of(tmp_path / "c" / "labels.jsonl"))
    for trace in rows_of(tmp_path / "c" / "traces.jsonl"):
        assert trace["messages"] == [{"role": "user", "content": trace["problem"]}] and "answer" not in trace
        assert [each["correct"] for each in trace["probes"]] == [False] * (len(trace["probes"]) - 1) + [True]
    early = [
        any(each.action == "end" and each.end < len(thought(50)) - 1 for each in decisions)
        for decisions in (replay(thought(50), messages=question(50), policy=p, max_loss=0.1) for p in (None, policy))
    ]
    assert early == [True, False]
    again = await arun("learn", "--from", tmp_path / "c", "--out", tmp_path / "d", "--max-loss", 0.1)
    assert again.code == 0 and (tmp_path / "d" / "surefoot.policy").read_bytes() == policy.read_bytes()


async def test_the_probe_is_the_policys_own_and_is_recorded_wherever_that_may_ask(tmp_path):
    def model(prompt):
        long = "".join(f"Then I count box {n}, wait, with care. " for n in range(40))
        return "B} and so on" if prompt.endswith("boxed{") else f"<think>{long}</think>\\boxed{{B}}"

    rows = [{"problem": question(4)}, {"problem": "Which is even?\n\nA. 3\nB. 4\nC. 5\nD. 7"}]
    async with Scripted("vllm", model) as server:
        assert (await learn(server, write_rows(tmp_path / "p.jsonl", rows), tmp_path)).code == 0
    for asked, probe in (("pencils", ANSWER_PROBE), ("even", LETTER_PROBE)):
        assert sum(asked in each and each.endswith(probe) for each in server.prompts) > 10
    for trace in rows_of(tmp_path / "c" / "traces.jsonl"):
        assert {each["confidence"] for each in trace["probes"]} == {0}, "the model did not close its thought"
        for sentence in split(trace["thinking"]):
            assert any(0 <= sentence.end - each["at"] <= REACH for each in trace["probes"])


async def test_a_released_folder_is_given_the_trial_answers_that_it_lacks(tmp_path):
    folder = shutil.copytree(FIXTURES / "0.1.0" / "probed.corpus", tmp_path / "c")
    before = rows_of(folder / "traces.jsonl")
    late = {"id": before[0]["id"], "task": "math", "probes": []}
    (folder / ".surefoot-trials.jsonl").write_text(json.dumps(late) + '\n{"id": "half a li')  # as a kill leaves it
    async with Scripted("vllm", adder) as server:
        ran = await learn(server, sums(tmp_path, 4), tmp_path)
    assert ran.code == 0 and "3 thoughts on 3 problems" in ran.out and "4 traces are labelled" in ran.out
    assert sum(not each.endswith("boxed{") for each in server.prompts) == 1
    after = rows_of(folder / "traces.jsonl")
    assert all(old.items() <= new.items() for old, new in zip(before, after, strict=False))
    assert [bool(each["probes"]) for each in after] == [False, True, True, True]
    assert not (folder / ".surefoot-trials.jsonl").exists()


async def test_requests_that_cannot_be_asked_again_or_scored_are_counted(tmp_path):
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    turns = [{"role": "user", "content": [{"type": "text", "text": "Write a poem about rain."}]}]
    rows = [record("Note it.", tools=True), record("Think.", effort="high"), record(image), record([], prompt="Raw")]
    log = write_rows(tmp_path / "log.jsonl", rows)
    async with Scripted("vllm", ["<think>It needs some rhymes. That will do.</think>Rain, again."]) as server:
        assert "no request that can be asked again" in (await learn(server, log, tmp_path)).err
        ran = await learn(server, write_rows(log, [*rows, record(turns, system="Be brief.")]), tmp_path)
    assert ran.code == 0 and ran.err.count("1 of the requests") == 4 and "doesn't keep its tools" in ran.err
    (trace,) = rows_of(tmp_path / "c" / "traces.jsonl")
    assert [each["content"] for each in trace["messages"]] == ["Be brief.", "Write a poem about rain."]
    assert len(server.prompts) == 1 and "1 traces are left out" in ran.out and "--policy" not in ran.out


async def test_an_apis_log_keeps_its_tools_and_a_trial_call_that_is_cut_short_is_not_graded(tmp_path):
    def model(prompt):
        if not prompt.endswith(TAGS.ending):
            return f"<think>They want a note. The number to write in it is 19.</think>{CALL}"
        return CALL if "is 19" in prompt else "Well, " * 200

    body = {"messages": [{"role": "user", "content": "Take a note."}], "tools": [TOOL]}
    async with Scripted("vllm", model) as server:
        render = server._render
        server._render = lambda body: json.dumps(body.get("tools", "")) + render(body)
        ran = await learn(server, write_rows(tmp_path / "log.jsonl", [{"request": body, "response": {}}]), tmp_path)
    (trace,) = rows_of(tmp_path / "c" / "traces.jsonl")
    assert ran.code == 0 and "call: 1 thoughts" in ran.out and trace["tools"] == [TOOL]
    assert [(each["answer"] == CALL, each["correct"]) for each in trace["probes"]] == [(False, None), (True, True)]
