"""Requests are read from files as people have them."""

import gzip
import json
from pathlib import Path

import pytest

from surefoot.errors import SurefootError
from surefoot.serve.rehearsal.sample import draw
from surefoot.serve.workloads.bodies import CHAT, COMPLETIONS, MESSAGES, OLLAMA_CHAT, OLLAMA_GENERATE, RESPONSES
from surefoot.serve.workloads.files import requests_in

WHY, BRIEF, OLD = (
    {"role": r, "content": c} for r, c in (("user", "Why?"), ("system", "Be brief."), ("assistant", "So."))
)
ASKED, ORDERED = {"messages": [WHY]}, {"messages": [BRIEF, WHY]}
RECORD = {"format": "surefoot.record", "version": 1, "id": "a-0", "tools": False, "thinking": "Hm.", "answer": "So."}
RAW = "<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n"
CLAUDE = ASKED | {"system": "Be brief.", "max_tokens": 9}
JSON = {"response_format": {"type": "json_object"}}


def written(tmp_path, *rows, name="requests.jsonl"):
    (file := tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


@pytest.mark.parametrize(
    ("row", "path", "chat"),
    [
        (ASKED | {"model": "gpt", "stream": True, "n": 3, "min_p": 0.1, "stop": None}, CHAT, ASKED | {"min_p": 0.1}),
        ({"custom_id": "a", "method": "POST", "url": CHAT, "body": ASKED}, CHAT, ASKED),
        ({"time": 1, "request": {"body": json.dumps(ASKED)}, "response": {"body": {"choices": []}}}, CHAT, ASKED),
        (ASKED | {"timestamp": 1, "response": "So.", "thinking": "Hm."}, CHAT, ASKED),
        (ASKED | {"model": "gpt", "answer": "So."}, CHAT, ASKED),
        ({"messages": [BRIEF, WHY, OLD]}, CHAT, ORDERED),
        ({"messages": [WHY, OLD, WHY, OLD]}, CHAT, {"messages": [WHY, OLD, WHY]}),
        ({"messages": [WHY, OLD], "continue_final_message": True}, CHAT, None),
        ({"conversations": [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "So."}]}, CHAT, ASKED),
        ({"system": "Be brief.", "messages": [WHY, OLD]}, CHAT, ORDERED),
        ({"prompt": [WHY], "completion": [OLD]}, CHAT, ASKED),
        ({"instruction": "Why?", "input": "", "output": "So."}, CHAT, ASKED),
        ({"prompt": "Why?"}, CHAT, ASKED),
        ({"input": "Why?"}, CHAT, ASKED),
        ("Why?", CHAT, ASKED),
        ({"prompt": "Why?", "temperature": 0}, CHAT, ASKED | {"temperature": 0}),
        (CLAUDE | {"stop_sequences": ["Z"]}, MESSAGES, ORDERED | {"max_tokens": 9, "stop": ["Z"]}),
        ({"custom_id": "a", "params": CLAUDE}, MESSAGES, ORDERED | {"max_tokens": 9}),
        ({"system": [{"type": "text", "text": "Be brief."}], **ASKED}, CHAT, ORDERED),
        ({"instructions": "Be brief.", "input": "Why?"}, RESPONSES, ORDERED),
        ({"input": [WHY, {"type": "reasoning"}, OLD], "max_output_tokens": 9}, RESPONSES, ASKED | {"max_tokens": 9}),
        (ASKED | {"options": {"num_predict": 9}, "format": "json"}, OLLAMA_CHAT, ASKED | {"max_tokens": 9} | JSON),
        ({"prompt": "Why?", "system": "Be brief.", "options": {"top_k": 3}}, OLLAMA_GENERATE, ORDERED | {"top_k": 3}),
        (RECORD | ASKED | {"effort": "low", "schema": {}}, CHAT, ASKED | {"reasoning_effort": "low"} | JSON),
        (RECORD | {"prompt": "Why?", "system": "Be brief."}, CHAT, ORDERED),
    ],
)
def test_each_shape_gives_its_request(tmp_path, row, path, chat):
    (request,) = requests_in(written(tmp_path, row))
    assert (request.path, request.as_chat().body) == (path, chat or row)


@pytest.mark.parametrize("options", [["Yes", "No"], {"A": "Yes", "B": "No"}])
def test_a_questions_options_are_not_taken_for_ollamas(tmp_path, options):
    row = {"question": "Why?", "options": options, "label": "A", "model": "m"}
    (request,) = requests_in(written(tmp_path, row))
    assert request.instructed and request.body["messages"][0]["content"].startswith("Why?\n\nA. Yes\nB. No")
    with pytest.raises(SurefootError, match="line 2: this is a question with options"):
        list(requests_in(written(tmp_path, ASKED, row)))


def test_a_prompt_that_is_in_a_template_is_not_put_in_another(tmp_path):
    (request,) = requests_in(written(tmp_path, {"prompt": RAW, "model": "m"}))
    assert (request.path, request.body, request.model) == (COMPLETIONS, {"prompt": RAW, "max_tokens": 4096}, "m")
    with pytest.raises(SurefootError, match=r"line 1: .* can't be made a chat"):
        request.as_chat()


def test_ollamas_calls_get_the_ids_and_the_text_that_other_engines_need(tmp_path):
    called = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {"a": 1}}}]}
    row = {"messages": [WHY, called, {"role": "tool", "content": "2"}], "think": True}
    _, asked, result = next(requests_in(written(tmp_path, row))).as_chat().body["messages"]
    (call,) = asked["tool_calls"]
    assert (call["function"]["arguments"], call["id"]) == ('{"a": 1}', result["tool_call_id"])


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.json", json.dumps([ASKED, ASKED], indent=2).encode("utf-16")),
        ("a.json", b'["Why?",\n "Why?"]'),
        ("a.jsonl.gz", gzip.compress(2 * (json.dumps(ASKED) + "\r\n").encode())),
        ("a.txt", b"\xef\xbb\xbfWhy?\r\n\r\nWhy?\r\n"),
        ("a.txt", 2 * (json.dumps(ASKED) + "\n").encode()),
        ("a.csv", b"id;Prompt\n1;Why?\n1;Why?\n"),
        ("a.csv", b"id,messages\n" + 2 * f'1,"{[WHY, OLD]}"\n'.encode()),
        ("a.json", json.dumps({"requests": [{"custom_id": "a", "params": ASKED}] * 2}, indent=1).encode()),
        ("a.jsonl", b'{"prompt": "Why?"}\n' + json.dumps(ASKED).encode()),
    ],
    ids=range(9),
)
def test_each_kind_of_file_is_read(tmp_path, name, data):
    (file := tmp_path / name).write_bytes(data)
    assert [each.body for each in requests_in(file)] == [ASKED, ASKED]


@pytest.mark.parametrize("header", ["System prompt,prompt", "system,instruction"])
def test_a_tables_system_prompt_is_sent(tmp_path, header):
    (file := tmp_path / "a.csv").write_text(f"{header}\nBe brief.,Why?\n")
    assert [each.body for each in requests_in(file)] == [ORDERED]


def test_prompts_that_may_span_lines_are_refused(tmp_path):
    (file := tmp_path / "a.txt").write_text("Pick one.\nA or B?\n\nWhy?\n")
    with pytest.raises(SurefootError, match="line 4: a prompt may span several lines"):
        list(requests_in(file))


def test_the_proxys_own_record_is_read():
    file = Path(__file__).parents[1] / "fixtures" / "v1.record.jsonl"
    stored = [json.loads(line)["messages"] for line in file.read_text().splitlines()]
    assert [each.body["messages"] for each in requests_in(file)] == stored


def test_rows_that_are_broken_or_not_to_be_sent_are_counted(tmp_path):
    unsent = [
        {"input": "Why?", "tools": [{"type": "code_interpreter"}]},
        CLAUDE | {"mcp_servers": [{"name": "own"}]},
        {"input": "Why?", "previous_response_id": "resp_1"},
        {"url": "/v1/embeddings", "body": {"model": "m", "input": "Why?"}},
        RECORD | ASKED | {"tools": True},
    ]
    bad = [{"messages": [OLD]}, {"messages": "Why?"}, {"status": 200}, {"prompt": "\ud800"}, RECORD | {"version": 2}]
    file, broken = written(tmp_path, ASKED, *unsent, *bad, RECORD | ASKED | {"id": "a-1"}), []
    drawn = draw(file, 9, broken.append)
    assert len(drawn.requests) == 1 and sorted(drawn.left_out.values()) == [1, 1, 1, 2, 5]
    assert [str(each).split(": ")[0] for each in broken] == [f"{file}, line {n}" for n in range(7, 12)]
    with pytest.raises(SurefootError, match=r"no requests to send.*engine itself might run"):
        draw(written(tmp_path, unsent[0]), 9, broken.append)


def test_a_draw_is_from_the_whole_file_and_a_larger_one_holds_it(tmp_path):
    rows = [{"prompt": f"Why {number}?"} for number in range(200)]
    few, more = (draw(written(tmp_path, *rows), most, print) for most in (20, 40))
    assert (
        list(few.requests) == list(more.requests)[:20] == list(draw(written(tmp_path, *rows[::-1]), 20, print).requests)
    )
    assert 5 <= sum(int(each.where.split()[-1]) > 100 for each in few.requests.values()) <= 15


@pytest.mark.parametrize("number", ["NaN", "-Infinity", "1e999"])
def test_a_number_that_json_cant_hold_is_named_and_not_sent_as_null(tmp_path, number):
    (file := tmp_path / "a.jsonl").write_text(f'{{"prompt": "Why?", "options": {{"top_p": {number}}}}}\n')
    with pytest.raises(SurefootError, match=r"line 1: 'options' .*not finite"):
        list(requests_in(file))
