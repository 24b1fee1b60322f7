"""Reading tool calls takes time in proportion to the text, whatever a model writes."""

import pytest

from surefoot.text.calls import calls_in

MANY = 100_000
HOSTILE = {
    "parameters": ("<tool_call><function=f><parameter=a>\n1\n</parameter>", "<parameter=b>", "</function>"),
    "unnamed parameters": ("<tool_call><function=f><parameter=a>1</parameter>", "<parameter=", "</function>"),
    "keys": ("<tool_call>f<arg_key>a</arg_key> <arg_value>1</arg_value>", "<arg_key>", "</tool_call>"),
    "values": ("<tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value>", "<arg_key>b</arg_key><arg_value>", ""),
    "blanks": ("<tool_call>f", "   ", "<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>"),
}


@pytest.mark.timeout(20)  # against some milliseconds, and many minutes if the text is searched again from each mark
@pytest.mark.parametrize("name", HOSTILE)
def test_a_long_run_of_openers_or_blanks_is_read_once(name):
    before, run, after = HOSTILE[name]
    assert calls_in(before + run * MANY + after) == [{"name": "f", "arguments": {"a": "1"}}]


@pytest.mark.timeout(20)
def test_a_long_word_is_read_once():
    with pytest.raises(ValueError, match="Expecting"):
        calls_in("<|tool_call>call:f{" + "abc" * MANY + "}<tool_call|>")
