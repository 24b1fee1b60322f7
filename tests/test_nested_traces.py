"""Traces as logs, harnesses, data sets and spreadsheets keep them, read alike by `replay` and `collect --from`."""

import csv
import json
from pathlib import Path

import pytest
from bench import run, write_rows

from surefoot.control.request import Request
from surefoot.learn.sources.imports import recorded
from surefoot.records.rows import fail
from surefoot.records.traces import read_traces

CASES = Path(__file__).parent / "logs"
THOUGHT, ASKED = "So it is 19.\n\nLet me double-check that. Yes.", "What is 4 * 6 - 5?"
RAW, USER = f"<think>{THOUGHT}</think>19", {"role": "user", "content": ASKED}
REPLY = {"role": "assistant", "reasoning_content": THOUGHT, "content": "19"}
COMPLETION = {"choices": [{"index": 0, "message": REPLY}]}
DETAILS = [{"type": "reasoning.text", "text": text} for text in (THOUGHT[:9], THOUGHT[9:])]
PARTS = [{"type": "thinking", "thinking": THOUGHT}, {"type": "text", "text": "19"}]
SHAPES = {
    "log": {"request": {"messages": [USER], "reasoning": {"effort": "low"}}, "response": COMPLETION},
    "log as text": {"request": json.dumps({"messages": [USER]}), "response": json.dumps(COMPLETION)},
    "batch": {"custom_id": "a", "body": {"messages": [USER]}, "response": {"status_code": 200, "body": COMPLETION}},
    "completions": {"prompt": ASKED, "choices": [{"index": 0, "text": RAW}]},
    "ollama": {"messages": [USER], "message": {"role": "assistant", "thinking": THOUGHT, "content": "19"}},
    "details": {"problem": ASKED, "content": "19", "reasoning_details": DETAILS},
    "parts": {"messages": [USER], "role": "assistant", "content": PARTS},
    "responses": {
        "input": [USER],
        "output": [
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": THOUGHT}]},
            {"type": "message", "content": [{"type": "output_text", "text": "19"}]},
        ],
    },
    "gemini": {
        "question": ASKED,
        "candidates": [{"index": 0, "content": {"parts": [{"text": THOUGHT, "thought": True}, {"text": "19"}]}}],
    },
    "lm-eval": {"doc": {"question": ASKED, "reasoning": "Gold.", "choices": ["1"]}, "resps": [[RAW]]},
    "lm-eval's prompt": {"arguments": {"gen_args_0": {"arg_0": ASKED}}, "resps": [[RAW]]},
    "lighteval": {"doc": {"query": ASKED}, "model_response": {"text": [RAW]}},
    "inspect": {"samples": [{"input": ASKED, "output": COMPLETION}]},
    "generations": {"problem": ASKED, "generations": [RAW]},
    "sharegpt": {"conversations": [{"from": "human", "value": ASKED}, {"from": "gpt", "value": RAW}]},
    "chat": {"messages": [USER, REPLY]},
    "chat in parts": {"messages": [USER, {"role": "assistant", "content": PARTS}]},
    "chat beside its answer": {"messages": [USER, REPLY], "response": "19"},
    "options": {"question": ASKED, "choices": [{"text": "19", "label": "A"}], "output": RAW},
}


def assert_read(path):
    (trace,), (rollout,) = read_traces(path), recorded(path, fail)
    assert trace.text in (THOUGHT, RAW) and [turn.text for turn in Request.of_body(trace.request).turns] == [ASKED]
    assert (rollout.problem, rollout.thinking, rollout.response) == (ASKED, THOUGHT, "19")


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_gives_the_thought_the_request_and_the_answer(shape, tmp_path):
    assert_read(write_rows(tmp_path / "t.jsonl", [SHAPES[shape]]))


@pytest.mark.parametrize("spell", [json.dumps, repr])
@pytest.mark.parametrize("shape", sorted(SHAPES.keys() - {"inspect"}))
def test_so_does_a_table_of_it(shape, spell, tmp_path):
    row = {"n": "1"} | {name: each if isinstance(each, str) else spell(each) for name, each in SHAPES[shape].items()}
    with (tmp_path / "t.csv").open("w", newline="") as file:
        csv.writer(file).writerows([row, row.values()])
    assert_read(tmp_path / "t.csv")


@pytest.mark.parametrize("shape", ["log", "chat", "sharegpt", "lm-eval", "details", "generations"])
def test_so_does_parquet(shape, tmp_path):
    parquet = pytest.importorskip("pyarrow.parquet")
    parquet.write_table(pytest.importorskip("pyarrow").Table.from_pylist([SHAPES[shape]]), tmp_path / "t.parquet")
    assert_read(tmp_path / "t.parquet")


@pytest.mark.parametrize(("name", "count"), [("traces.csv", 3), ("nested-traces.jsonl", 4)])
def test_each_row_has_the_same_recheck(name, count):
    rows = [json.loads(line) for line in run("replay", CASES / name, "--json").out.splitlines()]
    assert len(rows) == count and len({row["rechecks"][0]["sentence"] for row in rows}) == 1
    assert len({each.thinking for each in recorded(CASES / name, fail)}) == 1


def test_several_replies_are_several_traces_each_with_the_turns_before_it(tmp_path):
    rows = [{"id": "a", "messages": [USER, REPLY, USER, REPLY]}, {"doc_id": 0, "resps": [[RAW, RAW]], "correct": True}]
    traces = list(read_traces(write_rows(tmp_path / "t.jsonl", rows)))
    assert [(each.id, len(each.request["messages"])) for each in traces] == [
        ("a/1", 1),
        ("a/2", 3),
        ("0/1", 0),
        ("0/2", 0),
    ]
    assert "correct" not in traces[-1].fields


def test_an_answer_is_never_taken_for_a_thought(tmp_path):
    plain = {"role": "assistant", "content": "Let me check."}
    rows = [plain, {"messages": [USER, plain]}, {"choices": [{"message": plain}]}]
    assert [each.text for each in read_traces(write_rows(tmp_path / "t.jsonl", rows))] == [""] * 3


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"choices": [{"delta": REPLY}]}, "chunk of a stream"),
        ({"content": "19", "reasoning_details": [{"type": "reasoning.encrypted", "data": "x"}]}, "encrypted"),
        ({"content": "19", "reasoning_details": [{"type": "reasoning.summary", "summary": "x"}]}, "summarised"),
        ({"content": "19", "reasoning_details": "x"}, "must be a list"),
        ({"response": COMPLETION, "output": {"message": {"thinking": "Other."}}}, "different replies"),
    ],
)
def test_what_is_ambiguous_is_named(row, cause, tmp_path):
    ran = run("replay", write_rows(tmp_path / "t.jsonl", [{"thinking": THOUGHT}, row]), "--json")
    assert ran.code == 1 and len(ran.out.splitlines()) == 1 and "t.jsonl, line 2: " in ran.err and cause in ran.err


def test_a_table_without_its_suffix_is_not_one_thought():
    ran = run("replay", "-", stdin=(CASES / "traces.csv").read_text())
    assert ran.code == 1 and "line 1: this is a table's header" in ran.err
