"""The shipped detector, pool and policy, through the public API."""

import ast
import json
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from zipfile import ZipFile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from parts import OUTPUT, QUESTION, RECHECK, SOLUTION, THOUGHT, actions, feed_all, only, text_of, until_steer

import surefoot
from surefoot import Candidate, Controller, Decision, Pool, SurefootError, replay
from surefoot.detect.detector import StackedDetector
from surefoot.presets import DATA, SIGNAL
from surefoot.records.traces import read_traces
from surefoot.settle.fit import Fit

EXAMPLES = [trace.text for trace in read_traces(DATA / "examples.jsonl")]
UNFAMILIAR = Path(__file__).parents[1] / "benchmarks" / "data" / "unfamiliar.jsonl"


def test_a_safe_recheck_after_the_answer_ends_the_thought():
    steered = Controller(prompt=QUESTION)
    events = until_steer(steered, OUTPUT) + steered.accept()
    assert text_of(events).startswith(f"<think>\n{SOLUTION}{RECHECK} ") and text_of(events).endswith("</think>\n\n")
    assert [candidate.sentence for candidate in only(Candidate, events)] == ["So the answer is 19."]
    (decision,) = only(Decision, events)
    assert len(decision.neighbours) == 30 and all(neighbour.text is None for neighbour in decision.neighbours)
    assert steered.preset == "default"


def test_a_request_with_tools_is_ended_in_words_that_leave_room_for_a_call():
    assert "go ahead" in until_steer(Controller(messages=QUESTION, tools=True), OUTPUT)[-1].text


def test_one_answer_of_several_does_not_end_the_thought():
    thought = THOUGHT.replace("So the answer", "So for part (a) the answer")
    question = f"(a) {QUESTION}\n(b) What did the boxes cost?"
    assert [d.action for d in replay(thought, messages=question)] == ["abstain"]


@pytest.mark.parametrize(
    "asked",
    [
        {},
        {"prompt": f"{QUESTION} Then write to her teacher about it."},
        {"messages": [{"role": "user", "content": f"{QUESTION} How many did she give away?"}]},
        {"messages": QUESTION, "effort": "high"},
        {"messages": QUESTION, "schema": {"type": "array"}},
    ],
)
def test_a_request_that_is_open_or_unknown_is_left_alone(asked):
    assert actions(feed_all(Controller(**asked), [OUTPUT])) == ["abstain"]


def test_real_doubt_is_left_alone():
    thought = (
        "We need the radius of the circle tangent to both lines. Let r be the radius, so (r - 3)^2 + 16 = r^2 + 40. "
        "Expanding gives -6r + 25 = 40, so r = -2.5. Wait, that can't be right. A radius is positive."
    )
    assert [(d.sentence, d.action) for d in replay(thought, messages=QUESTION)] == [
        ("Wait, that can't be right.", "keep")
    ]


@pytest.mark.parametrize(
    "rethink", ["Maybe coordinates would be easier.", "This leads nowhere.", "Perhaps I should use induction instead."]
)
def test_a_rethink_is_not_an_onset(rethink):
    assert replay(f"{SOLUTION}{rethink} Let x be the number.") == []


@pytest.mark.parametrize(
    "sentence",
    [
        "Is the answer is 19 or 20?",
        "If the answer is 19, then x is odd.",
        "Put the answer in \\boxed{ }.",
        "I should give it as \\boxed{answer}.",
        "The answer will be $m + n$.",
        "So the answer should be \\(\\frac{a}{b}\\).",
        "My friend says the answer is 12.",
        "The answer is 3 digits long.",
    ],
)
def test_a_supposed_answer_is_no_candidate(sentence):
    assert not only(Candidate, feed_all(Controller(), [f"<think>We need x. {sentence} Let x be odd."]))


@pytest.mark.parametrize("kind", ["code", "chat", "language"])
def test_the_pool_does_not_claim_to_know_text_unlike_its_own(kind):
    rows = [row for row in map(json.loads, UNFAMILIAR.read_text("utf-8").splitlines()) if row["kind"] == kind]
    found = [each.familiar for row in rows for each in replay(row["thinking"]) if each.recheck >= 0]
    assert len(found) >= 5 and not any(found)


def test_the_paper_preset_is_the_vote_and_the_signal_alone():
    decisions = [decision for text in EXAMPLES for decision in replay(text, preset="paper", tau=0.6)]
    assert "suppress" in {d.action for d in decisions} <= {"keep", "suppress", "cooldown"}
    assert all(d.p_unnecessary == d.vote for d in decisions)
    assert all((d.vote > 0.6) == (d.action == "suppress") for d in decisions if d.action != "cooldown")
    assert until_steer(Controller("paper", tau=0), OUTPUT)[-1].text == f" {SIGNAL}"


@pytest.mark.parametrize("preset", ["paper", "default"])
def test_nothing_is_skipped_at_tau_one(preset):
    assert {d.action for text in EXAMPLES for d in replay(text, preset=preset, tau=1, messages=QUESTION)} - {
        "abstain"
    } == {"keep"}


@settings(max_examples=20)
@given(st.sampled_from(EXAMPLES), st.integers(1, 60), st.sampled_from(["paper", "default"]))
def test_chunking_never_changes_a_decision_on_real_traces(text, size, preset):
    events = feed_all(
        Controller(preset, messages=QUESTION, shadow=True), [text[at : at + size] for at in range(0, len(text), size)]
    )
    assert only(Decision, events) == replay(text, preset=preset, messages=QUESTION) != []
    assert text_of(events) == text


@pytest.mark.parametrize(
    "template",
    [
        "{}",
        "<think>{}</think>Let me double-check that. It is 19.",
        "{}</think>Let me double-check that. It is 19.",
        "user: Let me double-check that.\n<|im_start|>assistant\n<think>{}</think>19",
        "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>Let me double-check that.",
        "{}<|end|><|start|>assistant<|channel|>final<|message|>Let me double-check that.",
        "{} A tag is only mentioned here: <think>.",
        "system: Use this format: <think> Thought </think> Solution.\n<｜Assistant｜><think>\n{}</think>19",
    ],
)
def test_replay_finds_the_thinking_and_its_offsets_index_the_given_text(template):
    text = template.format(THOUGHT)
    assert [(text[d.start : d.end], d.action) for d in replay(text, messages=QUESTION)] == [(RECHECK, "end")]


@pytest.mark.parametrize(
    "template", ["User: {}\nAssistant: <think>", "<|im_start|>user\n{}<|im_start|>assistant\n<think>"]
)
def test_replay_reads_the_request_of_a_transcript(template):
    asked = (QUESTION, f"{QUESTION} Prove it.")
    assert [replay(template.format(question) + THOUGHT)[0].action for question in asked] == ["end", "abstain"]


@pytest.mark.parametrize(
    "settings", [{"preset": "best"}, {"tau": 1.5}, {"tau": float("nan")}, {"pool": "missing.pool"}, {"max_loss": 0.3}]
)
def test_bad_settings_are_refused_at_once(settings):
    with pytest.raises(SurefootError, match=str(*settings.values())):
        Controller(**settings)


def test_the_shipped_files_are_small():
    assert sum(file.stat().st_size for file in DATA.iterdir()) < 5_000_000


def test_the_public_names_exist_and_load_lazily():
    assert all(getattr(surefoot, name) for name in surefoot.__all__)
    code = (
        "import sys, surefoot; assert 'numpy' not in sys.modules; surefoot.Controller().feed('<think>a');"
        "assert not {'aiohttp', 'torch', 'sklearn'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_each_public_name_is_the_one_that_type_checkers_see():
    tree = ast.parse(Path(surefoot.__file__).read_text("utf-8"))
    imports = next(node for node in tree.body if isinstance(node, ast.If)).body
    seen = {each.name: getattr(import_module(line.module), each.name) for line in imports for each in line.names}
    assert seen == {name: getattr(surefoot, name) for name in surefoot.__all__}


@pytest.mark.parametrize(
    ("kind", "name"), [(Pool, "maths-2.pool"), (StackedDetector, "maths-1.detector"), (Fit, "general-1.policy")]
)
def test_a_saved_file_has_the_keys_of_the_shipped_one(kind, name, tmp_path):
    def keys(path):
        with ZipFile(path) as archive:
            return archive.namelist(), list(json.loads(archive.read("header.json")))

    kind.load(DATA / name).save(tmp_path / name)
    assert keys(tmp_path / name) == keys(DATA / name)
