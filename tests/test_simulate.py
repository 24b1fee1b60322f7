"""`replay --method`: what each method would save and lose, and the traces that `collect --probes` makes for it."""

import json

import pytest
from bench import adder, arun, rows_of, run, sums, write_rows
from scripted import CHATML, Scripted

from surefoot.presets import DATA, PRESETS
from surefoot.text.formats import HARMONY, TAGS

FIRST = "We take 4 * 6 = 24, and 24 - 5 = 19. So the answer is 19.\n\n"
THINKING = FIRST + "Wait, let me double-check that. " + "It is still the same number. " * 40
POLICIES = """
import surefoot

class First(surefoot.Policy):
    def on_sentence(self, thought):
        assert "GOLD" not in repr(thought) and "same number" not in thought.text
        return surefoot.End()

class Wordy(surefoot.Policy):
    def on_text(self, thought):
        return surefoot.End(at=thought.sentence.end) if thought.sentence.text.endswith("double-check") else None

class Signals(surefoot.Policy):
    def on_recheck(self, thought, estimate):
        return surefoot.Signal("Fine.")

class Quiet(surefoot.Policy):
    def on_sentence(self, thought):
        yield surefoot.Probe()

class Curious(surefoot.Policy):
    def on_recheck(self, thought, estimate):
        yield surefoot.Probe("Is it hard?")
        return surefoot.End()
"""


@pytest.fixture(autouse=True)
def own(tmp_path, monkeypatch):
    (tmp_path / "simulated.py").write_text(POLICIES)
    monkeypatch.syspath_prepend(tmp_path)


def row(number, early, right=True, confidence=0.999, **more):
    trials = [(len(FIRST), early), (200, early), (900, right), (1000, right), (1100, right)]
    probes = [{"at": at, "answer": "19" if ok else "7", "correct": ok, "confidence": confidence} for at, ok in trials]
    return {
        "problem": f"What is {number}?",
        "thinking": THINKING,
        "answer": "19",
        "correct": right,
        "probes": probes,
    } | more


def replayed(rows, *flags):
    return run("replay", "-", *flags, stdin="\n".join(map(json.dumps, rows)))


def summary(rows, method):
    return replayed(rows, "--method", method, "--summary", "--json").json["methods"][method]


@pytest.mark.parametrize("name", [*PRESETS, "simulated:Wordy", "simulated:Signals", "simulated:Quiet"])
def test_a_method_decides_as_its_preset_or_policy_does(name):
    rows = [*rows_of(DATA / "examples.jsonl"), row(1, True), row(2, True, thinking=None, text=f"<think>{THINKING}")]
    alone = replayed(rows, "--json", "--policy" if ":" in name else "--preset", name).out.splitlines()
    together = replayed(rows, "--json", "--method", f"deer,{name},ftm").out.splitlines()
    assert len(alone) == 5 and together[1::3] == alone


@pytest.mark.parametrize("method", ["deer", "deer-qwen3"])
def test_saved_lost_and_net_by_model(method):
    rows = [row(1, True, model="a"), row(2, False, model="a"), row(3, True, False, model="b")]
    rows += [row(3, False, confidence=0.9, model="b"), row(4, False, answer="1/2", model="b")]
    everything, a, b = summary(rows, method)["groups"]
    assert (everything["thoughts"], everything["problems"], everything["left_out"]) == (4, 3, 1)
    assert a["saved"]["value"] == pytest.approx(1 - (len(FIRST) + 60) / len(THINKING))
    assert [(each["name"], each["lost"]["value"], each["net"]["value"]) for each in (a, b)] == [
        ("a", 0.5, -0.5),
        ("b", 0, 0.5),
    ]
    assert b["lost"]["interval"][1] > 0.9


def test_an_ending_before_a_labelled_thought_settles_is_lost_and_no_label_is_shown():
    labels = [([0, 30], None), ([500, 600], None), (None, [5, 30]), (None, None)]
    rows = [{"thinking": THINKING, "answer": "GOLD", "settled": settled, "loop": loop} for settled, loop in labels]
    assert summary(rows, "simulated:First")["groups"][0]["lost"]["value"] == 0.5


def test_without_grades_only_the_saving_is_estimated():
    out = replayed([{"thinking": THINKING}], "--method", "budget:tokens=160").out
    assert f"{1 - 640 / len(THINKING):.1%}" in out and "unknown" in out and "estimates" in out


@pytest.mark.parametrize(
    "method",
    [
        "paper",
        "skip-sure",
        "full-suppress",
        "random",
        "nowait",
        "ftm-selective",
        "simulated:Signals",
        "simulated:Curious",
    ],
)
def test_what_a_recording_cannot_show_has_no_figures(method):
    out = replayed([row(1, True)], "--method", method).out
    assert out.startswith(f"{method} can't be simulated") and "%" not in out


def test_a_rival_needs_trial_answers_and_none_agrees_with_itself():
    for method in ("deer", "deer-late"):
        assert "collect --probes" in summary([{"thinking": THINKING}], method)["not_simulated"]
    once = row(1, True, probes=[{"at": 5, "answer": "19", "kind": "dense"}])
    assert replayed([once], "--method", "dynasor", "--json").json["ended_at"] is None
    assert replayed([row(1, True)], "--method", "dynasor", "--json").json["ended_at"] == 256


def test_a_grade_that_cannot_be_read_is_named():
    ran = replayed([row(1, True), row(2, True, correct="maybe")], "--summary")
    assert ran.code == 1 and "line 2: 'correct' must be true or false" in ran.err and "All: 1 " in ran.out


async def test_collected_trial_answers_are_graded_and_can_be_replayed(tmp_path):
    async with Scripted("vllm", adder) as server:
        server.logprob = lambda *_: -0.001
        words = ("collect", "--engine", server.url, "--problems", sums(tmp_path, 3), "--out", tmp_path / "c")
        assert (await arun(*words, "--probes")).code == 0
        asked = len(server.completions)
        assert (await arun(*words, "--probes")).code == 0 and len(server.completions) == asked
        assert (await arun(*words)).code == 0 and len(server.completions) == asked
    rows = rows_of(tmp_path / "c" / "traces.jsonl")
    mistaken = next(each for each in rows if each["problem"] == "Add 12 and 25.")
    trials = [(each["answer"], each["correct"]) for each in mistaken["probes"]]
    assert list(dict.fromkeys(trials)) == [("", False), ("47", False), ("37", True)]
    assert mistaken["correct"] and mistaken["probes"][-1]["confidence"] == pytest.approx(0.999, abs=1e-4)
    assert summary(rows, "deer")["groups"][0]["lost"]["value"] == pytest.approx(1 / 3)
    assert "--problems" in run("collect", "--from", "t.jsonl", "--probes", "--out", tmp_path / "d").err


TOOL = {"type": "function", "function": {"name": "note", "parameters": {"type": "object"}}}
TOOLS = {"tools": [TOOL], "answer": [{"name": "note", "arguments": {"n": 19}}]}
CODE = {"tests": "assert f() == 19"}
CALL = '<tool_call>{"name": "note", "arguments": {"n": N}}</tool_call>'
FUNCTION = "```python\ndef f():\n    return N\n```"


async def collected(folder, rows, reply, probe, *flags, format=TAGS):
    """The model writes `reply` with 19 for N, but with 7 if it is asked early in its thought."""

    def model(prompt):
        if "We take 4" not in prompt:
            return f"{format.opener}{THINKING}{format.closers[0]}{reply.replace('N', '19')}"
        assert prompt.endswith(probe) and ("note" in prompt) == ("tools" in rows[0])
        rest = reply.removeprefix(probe.rpartition("\n\n")[2]) if "```" in probe else reply.rpartition(probe[-7:])[2]
        return rest.replace("N", "19" if "same number" in prompt else "7")

    template = CHATML if format is TAGS else "<|start|>user<|message|>{}<|end|><|start|>assistant"
    async with Scripted("vllm", model, template=template) as server:
        render = server._render
        server._render = lambda body: json.dumps(body.get("tools", "")) + render(body)
        file = write_rows(folder / "p.jsonl", [{"question": "What is left?"} | each for each in rows])
        ran = await arun("collect", "--engine", server.url, "--problems", file, "--out", folder / "c", *flags)
    assert ran.code == 0, ran.err
    return rows_of(folder / "c" / "traces.jsonl")


@pytest.mark.parametrize(
    ("given", "reply", "probe", "correct", "flags"),
    [
        (TOOLS, CALL, TAGS.ending, True, ()),
        ({"tools": [TOOL]}, CALL, TAGS.ending, None, ()),
        (TOOLS, '<|start|>assistant<|channel|>commentary to=functions.note<|message|>{"n": N}', "assistant", True, ()),
        ({"schema": {"type": "object"}, "answer": {"n": 19}}, '```json\n{"n": N}\n```', "```json\n", True, ()),
        ({}, '```json\n{"n": N}\n```', "```json\n", None, ("--task", "json")),
        (CODE, FUNCTION, "```python\n", True, ("--run-code",)),
        ({"schema": {"type": "object"}}, '```json\n{"n": N}\n```', "```json\n", True, ()),
        ({"question": "Name it.", "answer": "Room 19"}, "\\boxed{room N}", "In a few words: \\boxed{", True, ()),
        ({}, "\\boxed{N}", "**\n\\boxed{", None, ("--task", "math")),
    ],
)
async def test_each_task_is_collected_probed_and_scored_in_its_own_way(given, reply, probe, correct, flags, tmp_path):
    format = HARMONY if "<|channel|>" in reply else TAGS
    (trace,) = await collected(tmp_path, [given], reply, probe, "--probes", *flags, format=format)
    assert (trace.get("tools"), trace.get("schema")) == (given.get("tools"), given.get("schema"))
    assert (trace["response"], trace.get("correct")) == (reply.replace("N", "19"), correct)
    late = ["same number" in THINKING[: each["at"]] for each in trace["probes"]]
    assert [each["correct"] for each in trace["probes"]] == late and set(late) == {False, True}
    assert [("19" in each["answer"], round(each["confidence"], 3)) for each in trace["probes"]] == [
        (each, 0.999) for each in late
    ]
    lost = [summary([trace], each)["groups"][0]["lost"]["value"] for each in ("deer", "budget:tokens=200")]
    assert lost == [1, 0]


async def test_a_choice_is_probed_for_its_letter(tmp_path):
    given = {"options": ["red", "blue"], "answer": "B"}
    (trace,) = await collected(tmp_path, [given], "\\boxed{B}", "option is \\boxed{", "--probes")
    assert {(each["answer"], each["correct"]) for each in trace["probes"]} == {("B", True)}


async def test_code_is_not_run_unless_that_is_asked_for(tmp_path):
    reply = f"```python\nopen({str(tmp_path / 'ran')!r}, 'w')\n```"
    (trace,) = await collected(tmp_path, [CODE], reply, "```python\n", "--probes")
    assert "correct" not in trace and {each["correct"] for each in trace["probes"]} == {None}
    assert not (tmp_path / "ran").exists() and summary([trace], "deer")["groups"][0]["lost"] is None


async def test_one_question_with_other_tools_is_another_problem_and_is_graded_without_probes(tmp_path):
    other = {"tools": [TOOL, {"name": "more"}], "answer": []}
    traces = await collected(tmp_path, [TOOLS, other, TOOLS], CALL, "")
    assert sorted((len(each["tools"]), each["correct"]) for each in traces) == [(1, True), (2, False)]
    async with Scripted("vllm", adder) as server:
        ran = await arun("collect", "--engine", server.url, "--problems", tmp_path / "p.jsonl", "--out", tmp_path / "d")
    assert "leaves out tools" in ran.err and not server.prompts
