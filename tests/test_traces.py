import gzip
import io
import json

import pytest

from surefoot import SurefootError
from surefoot.records import rows
from surefoot.records.rows import read_stdin
from surefoot.records.traces import read_traces

ROWS = [{"id": 0, "thinking": "√2\u2028is odd."}, {"id": "b", "text": "<think>b</think>"}]
LINES = "\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS)
EXPECTED = [(0, "√2\u2028is odd."), ("b", "<think>b</think>")]


def read(tmp_path, content, name="traces.jsonl", **options):
    path = tmp_path / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return [(trace.id, trace.text) for trace in read_traces(path, **options)]


@pytest.mark.parametrize("name", ["traces.jsonl", "traces"])
@pytest.mark.parametrize(
    "content",
    [
        LINES,
        "\ufeff" + LINES.replace("\n", "\r\n") + "\r\n",
        LINES.replace("\n", "\r"),
        "\n \n" + LINES.replace("\n", "\n\n\ufeff") + "\n\n",
        LINES.encode("utf-16"),
        LINES.encode("utf-16-le"),
        LINES.encode("utf-32"),
        gzip.compress(LINES.encode("utf-8-sig"), mtime=0),
        json.dumps(ROWS),
        json.dumps(ROWS, indent=2),
        "\n".join(json.dumps(row, indent=2) for row in ROWS),
        LINES.replace('"thinking"', '" Thinking"').replace('"id"', '"ID"'),
        LINES.replace('"thinking"', '"reasoning"'),
        LINES.replace('"thinking"', '"reasoning": "√2\u2028is odd.", "reasoning_content"'),
        LINES.replace('"text"', '"thinking": null, "output"'),
    ],
)
def test_files_as_people_save_them_read_like_clean_ones(tmp_path, content, name):
    assert read(tmp_path, content, name) == EXPECTED


@pytest.mark.parametrize(
    "text", ["So 4.\r\n\r\nCheck it.", "{x} is a set.", "[1, 2] is a range.", "[{1}, {2}] are sets."]
)
def test_plain_text_is_one_trace_with_its_line_endings_intact(tmp_path, text):
    assert read(tmp_path, text, "trace.txt") == [(1, text)]


def test_an_answer_beside_an_empty_thought_is_not_taken_for_thinking(tmp_path):
    assert read(tmp_path, '{"thinking": "", "response": "Let me check."}') == [(1, "")]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"thinking": "cut', "not valid JSON"),
        (b"[" * 100_000, "nested too deeply"),
        (b"17", "expected a JSON object"),
        (b'{"id": 1}', "no 'thinking' or 'text'"),
        (b'{"thinking": ["a"]}', "'thinking' must be a string"),
        (b'{"thinking": "caf\xe9"}', "not UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_line_is_named_and_the_others_are_read(tmp_path, line, cause):
    errors = []
    assert read(tmp_path, LINES.encode().replace(b"\n", b"\n%s\n" % line), on_error=errors.append) == EXPECTED
    (error,) = errors
    assert "traces.jsonl, line 2: " in str(error) and cause in str(error)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "holds no traces"),
        ("[]", "holds no traces"),
        (gzip.compress(LINES.encode(), mtime=0)[:-12], "cut short"),
        (b"PAR1\0\0\1", "not a text file"),
        ('[\n{"text": "a"},\n{"text": }]', "line 3: not valid JSON"),
        ('[\n{"text": "a"}', "never closed"),
    ],
)
def test_an_unreadable_file_gets_a_sentence(tmp_path, content, cause):
    with pytest.raises(SurefootError, match=cause):
        read(tmp_path, content)


def test_an_overlong_line_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "MAX_LINE", 100)
    with pytest.raises(SurefootError, match=r"line 3.*limit"):
        read(tmp_path, f'{LINES}\n{{"text": "{"a" * 100}"}}')


def test_plain_standard_input_is_read_like_a_file(monkeypatch):
    def given(encoding):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("Où?".encode(encoding))))
        return read_stdin(9)

    assert given("utf-8") == given("utf-8-sig") == given("utf-16") == "Où?"
    with pytest.raises(SurefootError, match="standard input, line 1: the text is not UTF-8"):
        given("cp1252")
