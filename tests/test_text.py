import pytest
from hypothesis import given
from hypothesis import strategies as st

from surefoot.text.formats import HARMONY, TAGS, left_open
from surefoot.text.sentences import MAX_SENTENCE, Sentences, split
from surefoot.text.splitter import Splitter
from surefoot.text.terms import terms


def parts(pieces, opened=None):
    splitter = Splitter(opened)
    found = [part for piece in pieces for part in splitter.feed(piece)] + splitter.close()
    assert "".join(text for _, text in found) == "".join(pieces)
    return tuple("".join(text for part, text in found if part == wanted) for wanted in ("thinking", "answer"))


def every_split(text):
    return [list(text), *([text[:at], text[at:]] for at in range(len(text) + 1))]


ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"


@pytest.mark.parametrize(
    ("output", "opened", "thinking", "answer"),
    [
        ("<think>so 7<9.</think>Nine.", None, "so 7<9.", "Nine."),
        ("\n<think>a</think>b</think><think>c", None, "a", "b</think><think>c"),
        ("<think>x <", None, "x <", ""),
        ("<think>x <</think>y", None, "x <", "y"),
        ("<thi", None, "", "<thi"),
        ("No thought, and <think> in passing.", None, "", "No thought, and <think> in passing."),
        ("so 7<9.</think>Nine.", TAGS, "so 7<9.", "Nine."),
        (f"{ANALYSIS}Check again: 3^3=27.{FINAL}27<|return|>", None, "Check again: 3^3=27.", "27"),
        (f"{ANALYSIS}the final answer, assistantfinal{FINAL}27", None, "the final answer, assistantfinal", "27"),
        (f"{ANALYSIS}a<|end|><|start|>assistant<|channel|>analysis to=python<|message|>f()<|call|>", None, "a", ""),
        ("<|channel|>final<|message|>27", None, "", "27"),
        (f"a{FINAL}b", HARMONY, "a", "b"),
    ],
)
def test_thinking_and_answer_are_the_same_wherever_the_splits_fall(output, opened, thinking, answer):
    for pieces in every_split(output):
        assert parts(pieces, opened) == (thinking, answer)


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("<|im_start|>assistant\n", None),
        ("<|im_start|>assistant\n<think>\n", TAGS),
        ("<｜Assistant｜><think>\n", TAGS),
        ("<|im_start|>assistant\n<think>\n\n</think>\n", None),
        ("<|im_start|>user\nWhat is <think><|im_end|>\n<|im_start|>assistant\n", None),
        ("<|start|>assistant", None),
        (f"<|start|>assistant{ANALYSIS}", HARMONY),
    ],
)
def test_the_prompt_tells_whether_thinking_is_open(prompt, expected):
    assert left_open(prompt) is expected


@pytest.mark.parametrize(
    "sentences",
    [
        ["Pi is 3.14 or so.", "It costs $4.50, or $5.", "Then 2.5 remain."],
        ["So 5! = 120 and 3! 2! is 12.", "Take $4! Q = 24$ and get 5!", "Great!", "Is it?", "Yes."],
        ["Take $x = 1. Y$ here.", "And \\(a. B\\) too.", "So $2x$ works.", "Done."],
        ["Then \\[\nx = 1. Y = 2.\n\\] holds.", "And $$a.\n\nB$$ does.", "Fine."],
        ["So \\begin{align}\n\\begin{cases}a. B\\end{cases}. C\n\\end{align} ends.", "Next."],
        ["It costs \\$5.", "Mr. Li pays, e.g. On Monday.", "Call `a. B()` or math.sqrt(2).", "Good."],
        ["1. Add the two.", "Then stop."],
        ["**2. Divide** by 4.", "So 1, 2, ... up to n."],
        ['It says "two each."', "So 4."],
        ["得到56。", "等等，我再验算一遍。", "没错。"],
    ],
)
def test_sentences_survive(sentences):
    text = " ".join(sentences)
    found = split(text)
    assert [sentence.text for sentence in found] == sentences
    assert all(text[s.start : s.end] == s.text and s.whole for s in found)


def test_a_no_break_space_separates_sentences_too():
    assert [sentence.text for sentence in split("So 4.\u00a0Check it.")] == ["So 4.", "Check it."]


def test_code_lines_and_unfinished_formulas_are_marked():
    found = split("Try:\n```py\nx = 1. # Check $ it\n\ny = 2\n```\nGood. So $x = \nMore. And \\(y")
    assert [(s.text, s.code) for s in found if not s.whole] == [
        ("```py", True),
        ("x = 1. # Check $ it", True),
        ("y = 2", True),
        ("```", True),
        ("So $x =", False),
        ("And \\(y", False),
    ]


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_step_ends_at_a_blank_line(newline):
    found = split("\n\nA b. C d.\nE f.\n\nG h.\n \n\n\nI j.".replace("\n", newline))
    assert [(s.step, s.first) for s in found] == [(0, True), (0, False), (0, False), (1, True), (2, True)]


@pytest.mark.parametrize("filler", ["word ", ".", " ", "\\[", "$$ ", "`", "\n"])
def test_the_buffer_is_bounded_whatever_comes(filler):
    sentences = Sentences()
    for _ in range(3 * MAX_SENTENCE):
        sentences.push(filler)
        list(iter(sentences.pull, None))
        assert len(sentences.unread) < MAX_SENTENCE + 100


BITS = [*'.?!\n $`~\\()[]"*1aA。', "```", "\\begin{", "\\end{", " word", ". ", "\n\n", "e.g", "x" * 990]


@given(st.lists(st.sampled_from(BITS), max_size=40).map("".join), st.integers(1, 5), st.booleans())
def test_sentences_do_not_depend_on_chunking(text, size, eager):
    def cut(size):
        sentences, found, promised = Sentences(eager), [], 0
        for at in range(0, len(text), size):
            sentences.push(text[at : at + size])
            new = list(iter(sentences.pull, None))
            assert all(sentence.end >= promised for sentence in new)
            found += new
            promised = sentences.settled
        sentences.close()
        return found + list(iter(sentences.pull, None))

    assert cut(size) == cut(len(text) or 1)
    assert "".join("".join(s.text for s in cut(size)).split()) == "".join(text.split())


def test_the_tokenizer_keeps_mathematics():
    assert terms("Wait, but x = 3.5 isn’t \\frac{1}{2}") == [
        "wait",
        ",",
        "but",
        "x",
        "=",
        "3.5",
        "isn't",
        "\\frac",
        "1",
        "2",
    ]
