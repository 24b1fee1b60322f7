import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st
from parts import OUTPUT, Keyword, Sure, actions, controller, feed_all, only, text_of, tokens, until_steer

from surefoot import (
    Candidate,
    Controller,
    Decision,
    Failure,
    Outcome,
    Policy,
    Question,
    Signal,
    Steer,
    SurefootError,
    Text,
)
from surefoot.control.policy import CLOSING
from surefoot.control.rivals import EndBlindly
from surefoot.presets import PRESETS, SIGNAL
from surefoot.text.formats import HARMONY, TAGS


def decide(thought, preset="paper", **options):
    return actions(feed_all(controller(preset, shadow=True, **options), [f"<think>{thought}"]))


def test_the_signal_follows_the_onset_and_what_came_after_it_is_dropped():
    steered = controller()
    events = until_steer(steered, tokens("<think>So 13. Let me check. Five plus"))
    assert text_of(events) == "<think>So 13. Let me check."
    assert (events[-1].keep, events[-1].text) == (len(text_of(events)), f" {SIGNAL}")
    events += steered.accept() + feed_all(steered, [" On.\n\nA.\n\nB.\n\nCheck it. C</think>13"])
    text = text_of(events)
    assert text == f"<think>So 13. Let me check. {SIGNAL} On.\n\nA.\n\nB.\n\nCheck it. C</think>13"
    # The signal has the word "checking" in it, and is not among these.
    assert [text[d.start : d.end] for d in only(Decision, events)] == ["Let me check.", "Check it."]
    assert [event.text for event in only(Text, events) if event.injected] == [f" {SIGNAL}"]


def test_a_declined_proposal_loses_nothing():
    steered = controller()
    events = until_steer(steered, ["<think>Let me check. Five plus"]) + steered.decline() + steered.close()
    assert text_of(events) == "<think>Let me check. Five plus"
    assert [outcome.status for outcome in only(Outcome, events)] == ["declined"]


@pytest.mark.parametrize(
    "output", ["<think>Let me check. Yes.</think>Check: 9.", "<think>Let me check.</think>Check: 9."]
)
def test_a_decision_in_the_chunk_that_closes_the_thought_is_late(output):
    events = feed_all(controller(), [output])
    assert actions(events) == ["suppress"]
    assert [outcome.status for outcome in only(Outcome, events)] == ["late"]
    assert not only(Steer, events) and text_of(events) == output


def test_a_half_arrived_closing_tag_is_dropped_with_the_cut():
    steered = controller()
    events = until_steer(steered, ["<think>Let me check.\n</th"]) + steered.accept() + feed_all(steered, ["ink>"])
    assert text_of(events, "thinking") == f"Let me check. {SIGNAL}ink>"


def test_a_thought_that_the_template_opened_is_steered_from_its_first_character():
    assert actions(feed_all(controller(opened=TAGS), ["Check it. So 9.</think>9"])) == ["suppress"]
    assert actions(feed_all(controller(), ["Check it. So 9."])) == []


def test_the_cooldown_lasts_three_steps_and_detection_goes_on():
    assert decide("Check it. So 1. Check it. So 1.\n\n" + "Check it. So 1.\n\n" * 4) == [
        *("suppress", "cooldown", "cooldown", "cooldown", "suppress", "cooldown")
    ]


def test_the_cooldown_runs_out_among_adjacent_onsets_too():
    assert decide("Check it.\n\n" * 5) == ["suppress", "cooldown", "cooldown", "suppress", "cooldown"]


def test_a_sentence_that_broke_off_is_not_acted_on():
    assert decide("Let me check th") == ["abstain"]


@pytest.mark.parametrize(
    ("rest", "answer"),
    [
        (["</thi", "nk>\nIt is 2 <"], "It is 2 <"),
        (["The tag </thi", "nk> ends a thought."], "The tag </think> ends a thought."),
        (["</think> ends a thought."], "</think> ends a thought."),
    ],
)
def test_after_an_ending_a_closing_tag_is_text_unless_it_only_closes_the_thought_again(rest, answer):
    steered = controller(policy=EndBlindly())
    events = until_steer(steered, "<think>The answer is 2. Check it. So") + steered.accept()
    assert text_of(events + feed_all(steered, rest), "answer").strip() == answer


def test_the_estimate_must_be_above_tau():
    assert decide("Check it.", estimator=Sure(0.8)) == ["keep"]
    assert decide("Check it.", estimator=Sure(0.81)) == ["suppress"]


def test_adjacent_onsets_are_one_recheck_unless_an_injection_lies_between():
    events = feed_all(controller(), ["<think>Check, this is wrong. Let me check. So 2. Check. Check again. "])
    found = [(d.recheck, d.action, d.p_unnecessary) for d in only(Decision, events)]
    assert found == [(0, "keep", 0.1), (0, "keep", 0.1), (1, "suppress", 0.99), (2, "cooldown", 0.99)]


def test_nothing_is_written_in_code_or_in_a_formula():
    assert decide("```\ncheck(x)\n```\nCheck $x + \nDone.") == ["abstain"]
    events = until_steer(controller(), "<think>Check: \\[\nx = 1. Y\n\\]\nSo")
    assert text_of(events).endswith("\\]")


def test_rechecks_after_an_ending_are_still_noted():
    thought = "Check it. So 1. The answer is 1. Check it. So 1. Check it."
    assert decide(thought, policy=EndBlindly()) == ["keep", "end", "after_end"]


def test_only_the_paper_writes_signals():
    loop = "".join(f"Let me check {n} anew. It is 13.\n\n" for n in range(30))
    assert {name: decide(loop, name).count("suppress") for name in PRESETS} == dict.fromkeys(PRESETS, 0) | {"paper": 10}


@pytest.mark.parametrize(
    ("opening", "ending"),
    [
        ("<think>", "\n</think>\n\n"),
        ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    ],
)
def test_an_ending_is_in_the_models_own_format(opening, ending):
    steered = controller(policy=EndBlindly())
    events = until_steer(steered, tokens(f"{opening}The answer is 27. Check again: 3^3=27. Yes"))
    events += steered.accept() + feed_all(steered, ["Check: 27. Yes."])
    assert text_of(events) == f"{opening}The answer is 27. Check again: 3^3=27. {CLOSING}{ending}Check: 27. Yes."
    assert text_of(events, "answer").strip() == "Check: 27. Yes."
    assert actions(events) == ["end"]
    assert [candidate.sentence for candidate in only(Candidate, events)] == ["The answer is 27."]


@pytest.mark.parametrize(
    ("opening", "closer", "call"),
    [
        ("<think>", "\n</think>\n\n", "<tool_call>{}</tool_call>"),
        ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>commentary to=f<|message|>{}"),
        ("<|START_THINKING|>", "<|END_THINKING|>", "<|START_ACTION|>[]"),
    ],
)
def test_with_tools_an_ending_leaves_the_model_free_to_call_one(opening, closer, call):
    steered = controller(policy=EndBlindly(), tools=True)
    events = until_steer(steered, f"{opening}The answer is 27. Check it. Yes") + steered.accept()
    events += feed_all(steered, call)
    assert text_of(events).endswith(CLOSING + closer + call)
    assert text_of(events, "thinking").strip().endswith(CLOSING)


def test_offsets_hold_if_the_model_then_thinks_again():
    steered = controller(policy=EndBlindly(), tools=True)
    events = until_steer(steered, f"{HARMONY.opener}The answer is 27. Check it. Yes") + steered.accept()
    events += feed_all(steered, f"{HARMONY.opener}So. Check once more. Yes.")
    last = only(Decision, events)[-1]
    assert (text_of(events)[last.start : last.end], last.action) == ("Check once more.", "after_end")


def test_text_without_spaces_keeps_flowing():
    steered = Controller()
    steered.feed("<think>")
    for character in "得到56。等等，我再验算一遍。没错。":
        assert steered.feed(character) == [Text(character, "thinking")]


def test_only_whitespace_is_held_back_and_nothing_in_shadow():
    steered, shadow = controller(opened=TAGS), controller(opened=TAGS, shadow=True)
    assert [text_of(steered.feed(piece)) for piece in ("So", " 3", ".", " ", "Then")] == ["So", " 3", ".", "", " Then"]
    assert [text_of(shadow.feed(piece)) for piece in ("Check", ".", " ", "Then")] == ["Check", ".", " ", "Then"]


class Replacing(Policy):
    takes_back = True

    def on_recheck(self, thought, estimate):
        return Signal("Moving on.", at=thought.sentence.start)


def test_a_policy_can_replace_the_onset_if_the_driver_can_cut():
    steered = controller(policy=Replacing())
    events = until_steer(steered, "<think>So 13. Let me check. Five") + steered.accept()
    assert text_of(events) == "<think>So 13. Moving on."
    with pytest.raises(SurefootError, match="can cut"):
        controller(policy=Replacing(), can_cut=False)


@pytest.mark.parametrize(("last", "expected"), [(".", f". {SIGNAL}"), (".\n\n", f".\n\n{SIGNAL}"), (". So", None)])
def test_a_driver_that_cannot_cut_is_never_asked_to(last, expected):
    steered = controller(can_cut=False)
    events = steered.feed("<think>Let me check") + steered.feed(last)
    if expected:
        assert text_of(events + steered.accept()) == f"<think>Let me check{expected}"
    else:
        assert [outcome.status for outcome in only(Outcome, events)] == ["late"]


def answering(steered, pieces):
    """Feed every piece before replying to any question, as a busy event loop might."""
    events = feed_all(steered, pieces)
    replied = 0
    while replied < len(questions := only(Question, events)):
        events += steered.reply(questions[replied].ask())
        replied += 1
    return events


def test_slow_work_is_a_question_only_for_drivers_that_defer():
    output = "<think>So 1. Check it. So 1.\n\nCheck it. Yes."
    slow = {"detector": Keyword(slow=True), "estimator": Sure(slow=True)}
    deferred, inline = answering(controller(defer=True, **slow), output), feed_all(controller(**slow), output)
    assert len(only(Question, deferred)) == 7 and not only(Question, inline)
    assert only(Decision, deferred) == only(Decision, inline) != []
    assert text_of(deferred) == output


class Broken(Sure):
    def estimate(self, recheck):
        raise OSError("disk gone")


@pytest.mark.parametrize("slow", [False, True])
def test_a_failure_lets_the_model_run_on_unless_strict(slow):
    output = "<think>Check it. So 1. Check it. Yes.</think>1"
    events = answering(controller(estimator=Broken(slow=slow), defer=True), output)
    assert only(Failure, events) == [Failure("OSError: disk gone")]
    assert text_of(events) == output and not actions(events)
    with pytest.raises(OSError, match="disk gone"):
        answering(controller(estimator=Broken(slow=slow), defer=True, strict=True), output)


def test_misuse_gets_a_sentence():
    steered = controller()
    for call in (steered.accept, steered.decline, lambda: steered.reply(None)):
        with pytest.raises(SurefootError, match="no open"):
            call()
    steered.close()
    with pytest.raises(SurefootError, match="closed"):
        steered.feed("more")


def test_memory_stays_flat_over_a_long_thought():
    steered = Controller(prompt="<think>")
    pieces = tokens(OUTPUT.removeprefix("<think>").partition("</think>")[0])

    def used_after(rounds):
        for piece in pieces * rounds:
            steered.feed(piece)
        return tracemalloc.get_traced_memory()[0]

    used_after(5)
    tracemalloc.start()
    try:
        early, late = used_after(20), used_after(200)
    finally:
        tracemalloc.stop()
    assert late - early < 30_000  # the text alone is 80,000 characters


BITS = [
    *(
        "Let me check.",
        "Check, wrong?",
        "The answer is 4.",
        " ",
        " ",
        "\n",
        "\n\n",
        "3.5",
        "$",
        "\\[",
        "\\]",
        "```",
        "<",
    ),
    *("</think>", "<|end|>", "<|start|>assistant<|channel|>analysis<|message|>", "So on", ".", "。", "∛"),
]
OPENINGS = st.sampled_from(["<think>", "<|channel|>analysis<|message|>"])
OUTPUTS = st.builds(
    lambda opening, bits: opening + "".join(bits), OPENINGS, st.lists(st.sampled_from(BITS), max_size=40)
)


def chunked(text, rng):
    cuts = sorted(rng.randrange(len(text) + 1) for _ in range(rng.randrange(len(text) + 1)))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]


@given(OUTPUTS, st.randoms(use_true_random=True), st.sampled_from(list(PRESETS)), st.booleans(), st.booleans())
def test_chunking_never_changes_a_decision(output, rng, preset, shadow, can_cut):
    whole = feed_all(controller(preset, shadow=shadow, can_cut=can_cut), [output])
    events = feed_all(controller(preset, shadow=shadow, can_cut=can_cut), chunked(output, rng))
    assert only(Decision | Candidate, events) == only(Decision | Candidate, whole)
    assert text_of(events) == output
    assert text_of(events, "thinking") == text_of(whole, "thinking")
    assert len(only(Outcome, events)) == sum(action in ("suppress", "end") for action in actions(events))


@given(OUTPUTS, st.randoms(use_true_random=True), st.sampled_from(list(PRESETS)), st.booleans())
def test_released_text_is_final_and_offsets_hold_after_cuts(output, rng, preset, can_cut):
    steered, events = controller(preset, can_cut=can_cut), []
    for piece in chunked(output, rng):
        events += steered.feed(piece)
        if events and isinstance(steer := events[-1], Steer):
            assert steer.keep == len(text_of(events))
            assert only(Text, events)[-1].part == "thinking"
            events += steered.accept()
    text = text_of(events + (last := steered.close()))
    assert all(text[event.start : event.end] == event.sentence for event in only(Decision | Candidate, events + last))


@pytest.mark.parametrize("options", [{"shadow": True}, {"can_cut": False}])
def test_whitespace_is_not_held_where_nothing_can_be_cut(options):
    watch = controller(**options)
    assert [text_of(watch.feed(piece)) for piece in ("<think>So", " ", "4 and ")] == ["<think>So", " ", "4 and "]
