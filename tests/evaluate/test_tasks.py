"""Tasks beyond mathematics: how their files are read, what is asked, and how answers are graded."""

import gzip
import json
import os
import re
from hashlib import sha256
from pathlib import Path
from zipfile import ZipFile

import psutil
import pytest
from processes import surefoot
from scripted import Scripted
from toy import Toy, problems, run, stored

from surefoot import SurefootError
from surefoot.evaluate import benchmarks, packaged, seen
from surefoot.grading.grader import Grader
from surefoot.grading.tasks import TASKS
from surefoot.records.problems import read_problems
from surefoot.records.runs import Folder, Problem
from surefoot.text.formats import FORMATS, TAGS
from surefoot.text.splitter import answer_of

CASES = Path(__file__).parents[1] / "cases"
COLOURS = ["red", "green", "blue"]
TYPES = {"city": {"type": "string"}, "days": {"type": "integer"}}
TOOL = {"name": "weather", "parameters": {"type": "object", "properties": TYPES}}
ARGUMENTS = '{"city": "Oslo", "days": 2}'
CALL = f'{{"name": "weather", "arguments": {ARGUMENTS}}}'
CHOICE = {"question": "Sky?", "options": COLOURS, "answer": "C"}
TEXT = {"question": "Capital?", "answer": ["Oslo", "Christiania"]}
TOOLS = {"messages": [{"role": "user", "content": "Rain?"}], "tools": [TOOL], "answer": [json.loads(CALL)]}
SCHEMA = {"question": "Where?", "schema": {"type": "object", "properties": TYPES, "required": ["city"]}}
CODE = {
    "task_id": "Own/0",
    "prompt": 'import math\n\ndef twice(x):\n    """Double it."""\n',
    "entry_point": "twice",
    "test": "def check(candidate):\n    assert candidate(2) == 4\n",
}


def write(folder, *rows, name="set.jsonl"):
    (folder / name).write_text("\n".join(row if isinstance(row, str) else json.dumps(row) for row in rows))
    return folder / name


def read(folder, *rows, **options):
    name = "set.csv" if isinstance(rows[0], str) else "set.jsonl"
    return list(read_problems(write(folder, *rows, name=name), "set", **options))


@pytest.fixture(scope="module")
def grader():
    with Grader(seconds=10, run_code=True) as opened:
        yield opened


@pytest.mark.parametrize(
    "rows",
    [
        [CHOICE],
        [CHOICE | {"answer": 2}],
        [CHOICE | {"answer": 3}],
        [CHOICE | {"answer": "Blue"}],
        [CHOICE | {"answer": "(c)"}],
        [CHOICE | {"answer": "C. blue"}],
        [CHOICE | {"options": ["A) red", "B) green", "C) blue"]}],
        [CHOICE | {"options": {"b": "green", "a": "red", "c": "blue"}}],
        [{"question": "Sky?", "choices": {"text": COLOURS, "label": ["1", "2", "3"]}, "answerKey": "3"}],
        ["question,Option A,Option B,Option C,Option D,answer", "Sky?,red,green,blue,,C"],
        ["question,choice1,choice2,choice3,answer", "Sky?,red,green,blue,3"],
        ["question,choices,answer", f'Sky?,"{COLOURS}",2'],
    ],
)
def test_options_and_answers_in_every_form(rows, tmp_path):
    (problem,) = read(tmp_path, *rows)
    assert (problem.task, problem.problem, problem.answer) == ("choice", "Sky?\n\nA. red\nB. green\nC. blue", "C")


def test_the_sample_files_of_choices():
    for name, right in {"choices.csv": "19", "choices.jsonl": "19", "choices-unshuffled.csv": "0.5 eV"}.items():
        for problem in read_problems(CASES / name, "set"):
            assert f"\n{problem.answer}. {right}" in problem.problem and len(problem.options) == 4


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([CHOICE | {"options": [1, 2, 3], "answer": 2}], "line 1: the answer 2 may be an option's text or its index"),
        ([CHOICE, CHOICE | {"answer": "D"}], "line 2: the answer D names no single option"),
        ([CHOICE | {"answer": n} for n in (0, 3)], "line 2: the answer 3 names no"),
        ([CHOICE | {"options": ["red", "", "blue"]}], "option B is blank"),
        ([CHOICE, {"question": "1 + 1?", "answer": 2}], "line 2: 'options' must be"),
        ([CHOICE, TOOLS], "give --task, or each row a 'task'"),
        (["problem,answer,reference", "?,,Smith", "?,6,Smith"], "line 2: there is no 'answer'"),
        (["problem,answer", "?,NaN"], "line 2: the answer must be given, not NaN"),
        ([{"problem": "?", "label": 1}, {"problem": "?", "answer": 2}], "line 1: there is no 'answer'"),
        ([{"problem": "", "input": "x", "answer": 2}], "line 1: there is no 'problem'"),
        ([{"problem": "?", "label": 1}] * 1000 + [{"problem": "?", "answer": 2}], "line 1001: the column 'answer'"),
        ([TOOLS | {"answer": "sunny"}], "a tool call must be an object"),
        ([SCHEMA | {"answer": {"days": 1}}], "doesn't fit the schema"),
        ([SCHEMA | {"schema": {"type": "dict"}}], "the schema is not valid"),
        ([SCHEMA | {"schema": {"$ref": "other.json"}}], "refers to other.json"),
        ([CODE | {"entry_point": None}], "an 'entry_point' must name"),
    ],
)
def test_a_doubtful_row_is_named(rows, cause, tmp_path):
    with pytest.raises(SurefootError, match=cause):
        read(tmp_path, *rows)


def test_a_task_is_inferred_or_given(tmp_path):
    rows = {
        "choice": CHOICE,
        "text": TEXT,
        "tools": TOOLS,
        "json": SCHEMA,
        "code": CODE,
        "math": {"question": "?", "answer": "xy^2"},
    }
    assert [read(tmp_path, row)[0].task for row in rows.values()] == list(rows)
    mixed = read(tmp_path, *(row | {"task": task} for task, row in rows.items()))
    assert sorted(each.task for each in mixed) == sorted(rows)
    assert read(tmp_path, CHOICE, task="text")[0].problem == "Sky?"


def fenced(code):
    return f"```python\n{code}\n```"


@pytest.mark.parametrize(
    ("row", "response", "verdict"),
    [
        (CHOICE, r"\boxed{\text{(C) blue}}", "correct"),
        (CHOICE, r"\boxed{blue}", "correct"),
        (CHOICE, "A is tempting. The answer is C because of scattering.", "correct"),
        (CHOICE, "Answer: C\nNo, the answer is **B**.", "wrong"),
        (CHOICE, "C. blue", "correct"),
        (CHOICE, "So it's option C.", "correct"),
        (CHOICE, r"\boxed{C B}", "no_answer"),
        (TEXT | {"answer": "yes"}, "Yes, it is.", "correct"),
        (CHOICE, "The answer is C or B.", "no_answer"),
        (CHOICE, "The answer is A matter of taste.", "no_answer"),
        (CHOICE, "A. is warm\nB. is cool\nC. is cold", "no_answer"),
        (CHOICE, "<thinking>The answer is C.", "no_answer"),
        (CHOICE, r"◁think▷\boxed{C}◁/think▷B", "wrong"),
        (TEXT, "It moved.\n**Answer:** christiania.", "correct"),
        (TEXT, "Answer: not Oslo", "wrong"),
        (TOOLS, f"<tool_call>\n{CALL}\n</tool_call>", "correct"),
        (TOOLS, f"<tool_call>{CALL.replace(chr(34), chr(39))}</tool_call>", "correct"),
        (TOOLS, f"<tool_call>{CALL}</tool_call>" * 2, "wrong"),
        (TOOLS, f"<tool_call>{CALL.replace('2', 'true')}</tool_call>", "wrong"),
        (TOOLS, f"<think>Perhaps <tool_call>{CALL}</tool_call></think>No.", "wrong"),
        (
            TOOLS,
            "<tool_call><function=weather><parameter=city>\nOslo\n</parameter><parameter=days>2</parameter></function>",
            "correct",
        ),
        (
            TOOLS,
            "<tool_call>weather\n<arg_key>city</arg_key><arg_value>Oslo</arg_value><arg_key>days</arg_key><arg_value>2</arg_value>",
            "correct",
        ),
        (TOOLS, '<|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:2}<tool_call|>', "correct"),
        (TOOLS, f"[THINK]So.[/THINK][TOOL_CALLS]weather[ARGS]{ARGUMENTS}", "correct"),
        (TOOLS, f"[TOOL_CALLS][{CALL}]", "correct"),
        (TOOLS, f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n```json\n{ARGUMENTS}\n```", "correct"),
        (TOOLS, f'<|START_ACTION|>[{{"tool_name": "weather", "parameters": {ARGUMENTS}}}]<|END_ACTION|>', "correct"),
        (
            TOOLS,
            "<|channel|>analysis<|message|>So.<|end|><|start|>assistant<|channel|>commentary "
            f"to=functions.weather <|constrain|>json<|message|>{ARGUMENTS}<|call|>",
            "correct",
        ),
        (TOOLS | {"answer": []}, "No tool will help.", "correct"),
        (TOOLS | {"answer": []}, '<tool_call>{"name": ', "wrong"),
        (TOOLS | {"answer": []}, "<think>Hm", "no_answer"),
        (
            TOOLS | {"answer": {"name": "weather", "accepts": {"city": ["OSLO"], "days": [1, 2], "unit": [""]}}},
            CALL,
            "correct",
        ),
        (TOOLS | {"answer": {"name": "weather", "accepts": {"city": ["Oslo"]}}}, CALL, "wrong"),
        (SCHEMA, f"Here:\n```json\n{ARGUMENTS}\n```", "correct"),
        (SCHEMA, '{"days": 2}', "wrong"),
        (SCHEMA, '{"a": {"city": "Oslo"}, ', "no_answer"),
        (SCHEMA | {"answer": {"days": 2.0, "city": "Oslo"}}, f"It is {ARGUMENTS}.", "correct"),
        (SCHEMA | {"answer": {"city": "Bergen"}}, '{"city": "Oslo"}', "wrong"),
        (CODE, fenced("def twice(x):\n    return math.floor(2 * x)") + "\n" + fenced("twice(1)"), "correct"),
        (CODE, fenced("    return 2 * x"), "correct"),
        (CODE, fenced("def twice(x):\n    return x"), "wrong"),
        (CODE, fenced("def twice(x):\n    import os; os._exit(0)"), "wrong"),
        (CODE, fenced("def twice(x):\n    bytes(3 << 30)\n    return 4"), "wrong"),
        (CODE | {"test": "def test_it():\n    assert twice(2) == 4"}, fenced("twice = abs"), "wrong"),
        (CODE, "I can't.", "no_answer"),
        ({"question": "?", "answer": "xy"}, "<answer>xy</answer>", "correct"),
    ],
)
def test_verdicts(grader, row, response, verdict, tmp_path):
    (problem,) = read(tmp_path, row)
    assert grader.grade_problem(problem, answer_of(response), raw=response).result().verdict == verdict


def test_code_that_never_ends_is_stopped(tmp_path):
    with Grader(seconds=0.5, run_code=True) as hasty:
        for code in ("while True: pass", "import time; time.sleep(60)"):
            assert hasty.grade_problem(read(tmp_path, CODE)[0], fenced(code)).result(20).verdict != "correct"


@pytest.mark.parametrize(
    ("row", "trial"),
    [
        ({"question": "?", "answer": 19}, "19}"),
        (CHOICE, "C}"),
        (TEXT, r"\text{Oslo}}"),
        (TOOLS, f"<tool_call>{CALL}</tool_call>"),
        (SCHEMA, f"{ARGUMENTS}\n```"),
        (CODE, "def twice(x):\n    return 2 * x\n```"),
    ],
)
def test_a_probe_brings_an_answer_that_its_task_can_read(grader, row, trial, tmp_path):
    (problem,) = read(tmp_path, row)
    task = TASKS[problem.task]
    assert all(task.probe(format).text for format in FORMATS)
    probe = task.probe(TAGS)
    assert probe.enough is None or (probe.enough(trial) and not probe.enough(trial[:-1]))
    assert task.judge(problem, task.read(problem, probe.text + trial), grader) == "correct"


async def test_grade_gives_each_row_what_it_wants_and_names_a_blank_answer():
    _, out, _ = await surefoot("grade", CASES / "verdicts.jsonl", "--json", "--workers", 1)
    wanted = [json.loads(line)["want"] for line in (CASES / "verdicts.jsonl").read_text().splitlines()]
    assert [json.loads(line)["verdict"] for line in out.splitlines()] == wanted
    code, out, err = await surefoot("grade", CASES / "blank-answer.jsonl", "--json")
    assert code == 1 and json.loads(out)["id"] == "c" and "line 1: there is no" in err and "line 2: there is no" in err


def test_a_worker_that_was_killed_while_idle_is_replaced():
    before = set(psutil.Process().children())
    with Grader(seconds=60) as own:
        assert own.same("7", "14/2")
        (worker,) = set(psutil.Process().children()) - before
        worker.kill()
        assert own.same("8", "16/2")


@pytest.mark.parametrize("task", ["text", "math"])
def test_a_task_that_compares_values_never_waits_for_its_own_thread(task, monkeypatch):
    monkeypatch.setitem(TASKS, "other", TASKS[task])
    problem = Problem("set", "1", "?", "0.5", task="other")
    with Grader(workers=1, seconds=60) as alone:
        grades = [alone.grade_problem(problem, f"\\boxed{{{each}}}") for each in ("1/2", "1/3")]
        assert [each.result(120).verdict for each in grades] == ["correct", "wrong"]


def answering(answer):
    return lambda prompt: f"<think>\nSo.\n</think>\n\n{answer}"


@pytest.mark.parametrize("kind", ["llama.cpp", "vllm", "ollama"])
async def test_tools_reach_the_template(kind, tmp_path):
    async with Scripted(kind, answering(f"<tool_call>{CALL}</tool_call>")) as server:
        with pytest.raises(SurefootError, match="leaves out tools"):
            await run(server, write(tmp_path, TOOLS), "default")
        render = server._render
        server._render = lambda body: json.dumps(body.get("tools", "")) + render(body)
        got = await run(server, write(tmp_path, TOOLS), "default")
    assert {(each.task, each.verdict) for each in got.values()} == {("tools", "correct")}
    assert "weather" in server.prompts[-1] and "boxed" not in server.prompts[-1]


async def test_code_runs_only_when_asked(tmp_path):
    async with Scripted("vllm", answering(fenced("def twice(x):\n    return 2 * x"))) as server:
        command = ("eval", "--benchmark", write(tmp_path, CODE), "--engine", server.url, "--out", tmp_path / "out")
        code, _, err = await surefoot(*command)
        assert code == 1 and "give --run-code" in err and not server.prompts
        code, _, err = await surefoot(*command, "--run-code")
        assert code == 0 and "set: the task is code (1)" in err
    assert stored(tmp_path / "out")["Own/0", 0, "base"].verdict == "correct"


async def test_a_grader_of_ones_own(tmp_path):
    module = write(tmp_path, "def has(answer, row):\n    return row['must_say'] in answer", name="mine.py")
    file = write(tmp_path, *({"question": "How many?", "must_say": word} for word in ("19", "20")))
    path = {"PYTHONPATH": os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))}
    async with Scripted("vllm", Toy()) as server:
        command = (
            "eval",
            "--benchmark",
            file,
            "--engine",
            server.url,
            "--out",
            tmp_path / "out",
            "--grader",
            "mine:has",
        )
        assert (await surefoot(*command, **path))[0] == 0
        assert [stored(tmp_path / "out")[name, 0, "base"].verdict for name in "12"] == ["correct", "wrong"]
        module.write_text("def has(answer, row):\n    return True")
        assert "holds a run with grader" in (await surefoot(*command, **path))[2]


@pytest.mark.parametrize("kind", ["llama.cpp", "vllm"])
async def test_with_no_reference_answers_are_compared_with_bases(kind, tmp_path):
    file = write(tmp_path, {"question": "How many pencils?"}, {"question": "How many tricky pencils?"})
    async with Scripted(kind, Toy()) as server:
        got = await run(server, file, "always-end")
    assert {each.verdict for each in got.values()} == {"no_reference"}
    assert [key for key, each in got.items() if each.same_as_base is not True] == [("2", 0, "always-end")]
    takes = iter(range(99))
    async with Scripted(kind, lambda prompt: answering(f"Answer: {next(takes)}")(prompt)) as server:
        got = await run(server, file, "default", out=tmp_path / "varied")
    assert {(key[2], each.same_as_base) for key, each in got.items()} == {("base", False), ("default", True)}


@pytest.mark.parametrize("lost", [0, 3])
async def test_a_branch_that_lacks_a_line_is_made_again(lost, tmp_path, monkeypatch):
    file, out = problems(tmp_path), tmp_path / "out"
    async with Scripted("vllm", Toy()) as server:
        with monkeypatch.context() as patch:  # as a killed run leaves it
            patch.setattr("surefoot.evaluate.leg_cache.SAVE_SECONDS", -1)
            patch.setattr("surefoot.evaluate.leg_cache.LegCache.compact", lambda self: None)
            whole = (await run(server, file, ""))["p0", 0, "base"].text
        (branch,) = (out / "branches").iterdir()
        lines = branch.read_text().splitlines(keepends=True)
        branch.write_text("".join(lines[: 5 * lost] + lines[5 * lost + 1 :]))
        for _ in range(2):
            (out / "rollouts.jsonl").unlink()
            again = (await run(server, file, ""))["p0", 0, "base"].text
            assert re.sub(r"Take \d+", "", again) == re.sub(r"Take \d+", "", whole)


async def test_the_notes_name_problems_that_the_detector_was_trained_on(tmp_path, monkeypatch):
    known = "Nora buys 4 packs of 6 pencils and gives 5 away. How many are left?"
    file = problems(tmp_path, known, "What is the tenth prime?")
    assert seen.seen_notes(benchmarks.load([str(file)], None, None, None, print)) == []
    monkeypatch.setattr(seen, "SEEN", tmp_path / "seen")
    seen.save_seen([known], seen.SEEN)
    async with Scripted("vllm", Toy()) as server:
        await run(server, file, "default")
    assert "detector was trained on 1 of the first 2 problems of toy" in Folder(tmp_path / "out").manifest().notes[0]


def test_the_named_sets_of_choices(tmp_path):
    header = "Pre-Revision Question,Question,Correct Answer,Incorrect Answer 1,Incorrect Answer 2,Incorrect Answer 3"
    write(tmp_path, header, *(f"old,Question {n}?,right ,x,y,z" for n in range(40)), name="gpqa_diamond.csv")
    row = {"question_id": 70, "question": "?", "options": list("qrstuvwxyz"), "answer": "I", "answer_index": 8}
    write(tmp_path, row, name="MMLU-Pro.jsonl")
    gpqa, mmlu = benchmarks.load(["gpqa,mmlu-pro"], tmp_path, None, None, print)
    assert {each.answer for each in gpqa.problems} == set("ABCD")
    assert all(f"{each.answer}. right" in each.problem for each in gpqa.problems)
    assert [(each.id, each.answer, len(each.options)) for each in mmlu.problems] == [("70", "I", 10)]


def test_the_sets_that_come_in_wheels(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for name, source in {"bfcl": packaged.BFCL, "humaneval": packaged.HUMANEVAL}.items():
        with ZipFile(tmp_path / source.file, "w") as wheel:
            wheel.writestr("human_eval/data/HumanEval.jsonl.gz", gzip.compress(json.dumps(CODE).encode()))
            for kind in ("simple_python", "multiple", "parallel", "parallel_multiple"):
                row = {
                    "id": kind,
                    "question": [TOOLS["messages"]],
                    "function": [TOOL | {"parameters": {"type": "dict"}}],
                }
                wheel.writestr(f"bfcl_eval/data/BFCL_v4_{kind}.json", json.dumps(row))
                row = {"id": kind, "ground_truth": [{"weather": {"city": ["Oslo"]}}]}
                wheel.writestr(f"bfcl_eval/data/possible_answer/BFCL_v4_{kind}.json", json.dumps(row))
        with pytest.raises(SurefootError, match="not the published file"):
            benchmarks.load([name], tmp_path, None, None, print)
        digest = sha256((tmp_path / source.file).read_bytes()).hexdigest()
        monkeypatch.setitem(benchmarks.NAMED, name, source._replace(sha256=digest))
    bfcl, humaneval = benchmarks.load(["bfcl,humaneval"], tmp_path, None, None, print)
    assert (bfcl.describe(), humaneval.describe()) == (
        "bfcl: the task is tools (4).",
        "humaneval: the task is code (1).",
    )
    assert bfcl.problems[0].tools[0]["function"]["parameters"] == {"type": "object"}
