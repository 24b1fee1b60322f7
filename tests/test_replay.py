"""`replay` as a simulator: what it takes from a trace, what it hides from the policy, and what it shows of a record."""

import json
import random
from pathlib import Path

import pytest
from click.testing import CliRunner
from parts import QUESTION, RECHECK, RESTATED, SOLUTION, THOUGHT, UNSTATED

from surefoot.cli.replay import command
from surefoot.control.policy import CLOSING
from surefoot.presets import DATA, PRESETS
from surefoot.settle.ending import EndWhenSettled

HERE = Path(__file__).parent
NOT_YET = [
    json.loads(line) for file in sorted(HERE.glob("cases/not-yet*.jsonl")) for line in file.open(encoding="utf-8")
]
BARE = f"{'So we go on. ' * 30}{UNSTATED}{RECHECK} So"
END = BARE.index(RECHECK) + len(RECHECK)


def run(rows, *flags):
    return CliRunner().invoke(command, ["-", *flags], input="\n".join(map(json.dumps, rows)))


def replayed(rows, *flags):
    result = run(rows, "--json", *flags)
    assert result.exit_code == 0, result.output
    return [json.loads(line) for line in result.stdout.splitlines()]


def probe(at, confidence=1.0, kind="deer", answer="19"):
    return {"at": at, "kind": kind, "answer": answer, "confidence": confidence}


def all_sure(row):
    return row | {"probes": [probe(at) for at in range(0, len(row["thinking"]), 50)]}


@pytest.mark.parametrize(
    ("probes", "ends", "answer"),
    [
        ([probe(END)], True, "19"),
        ([probe(END - 300)], True, "19"),
        ([probe(END - 301)], False, "19"),
        ([probe(END + 1)], False, ""),
        ([probe(END - 9, 0.99)], False, "19"),
        ([probe(END - 9, 0.5, answer="24"), probe(END - 90)], False, "24"),
        ([probe(END - 90), probe(END - 9, None, "dense", "24")], True, "19"),
        ([probe(0), probe(END - 9, None, "dense", "24")], False, "24"),
    ],
)
def test_a_probe_is_answered_by_the_last_scored_one_within_reach(probes, ends, answer):
    (row,) = replayed([{"problem": QUESTION, "thinking": BARE, "probes": probes}])
    assert row["ended_at"] == (END if ends else None) and row["simulated"]
    assert [(each["at"], each["answer"]) for each in row["probes"]] == [(END, answer)]


@pytest.mark.parametrize("probes", [None, [], 3, [[9, "19", "sure"]], [probe(9, None, "dense")]])
def test_a_trace_without_confidences_goes_by_the_text_alone(probes):
    rows = replayed([{"problem": QUESTION, "thinking": thought, "probes": probes} for thought in (THOUGHT, BARE)])
    assert [(row["ended_at"], row["probes"]) for row in rows] == [(len(SOLUTION + RECHECK), []), (None, [])]


@pytest.mark.parametrize(
    ("fields", "ends"),
    [
        ({"question": QUESTION}, True),
        ({"prompt": [{"role": "user", "content": QUESTION}]}, True),
        ({"messages": [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": "19"}]}, True),
        ({"problem": QUESTION, "tools": [], "format": "chatml"}, True),
        ({"problem": QUESTION, "reasoning_effort": "high"}, False),
        ({"problem": QUESTION, "messages": [{"role": "user", "content": f"{QUESTION} Why?"}]}, False),
        ({"messages": [{"from": "human", "value": QUESTION}, {"from": "gpt", "value": "19"}]}, True),
        ({"messages": json.dumps([{"role": "user", "content": QUESTION}])}, True),
        ({"messages": 2, "problem": QUESTION}, True),
        ({"instruction": "Write to her teacher about the result.", "input": QUESTION}, False),
        ({"prompt": ["You are helpful.", QUESTION]}, False),
        ({"prompt": [1, 2, 3], "messages": ["a"]}, False),
        ({}, False),
    ],
)
def test_the_request_is_taken_from_the_trace(fields, ends):
    (row,) = replayed([all_sure({"thinking": BARE} | fields)])
    assert (row["ended_at"], len(row["probes"])) == ((END, 1) if ends else (None, 0))


@pytest.mark.parametrize("flags", [(), ("--method", "default")])
@pytest.mark.parametrize("field", ["thinking", "text"])
def test_probes_and_an_ending_away_from_rechecks_are_listed(field, flags):
    thought = RESTATED * 2
    probes = [probe(at, 0.5 if at < 700 else 1.0) for at in range(0, len(thought), 20)]
    text = thought if field == "thinking" else f"<think>{thought}</think>19"
    (row,) = replayed([{"problem": QUESTION, field: text, "probes": probes}], *flags)
    *kept, ended = row["rechecks"]
    assert kept and [each["confidence"] for each in row["probes"]] == [0.5] * len(kept) + [1]
    assert [each["at"] + text.index(thought) for each in row["probes"]] == [each["end"] for each in row["rechecks"]]
    assert (ended["recheck"], ended["action"], row["ended_at"]) == (-1, "end", row["probes"][-1]["at"])
    assert thought[: row["ended_at"]].endswith(ended["sentence"])


def test_such_a_decision_is_shown_with_its_sentence_and_without_a_vote():
    rows = [all_sure({"problem": QUESTION, "thinking": RESTATED})]
    (row,), shown = replayed(rows), run(rows, "--explain").output
    assert f"{row['rechecks'][0]['sentence']}\n         [end] the model is sure" in shown
    assert f"end after {row['ended_at']} of" in shown and "trial answer: 19" in shown and "vote" not in shown


@pytest.mark.parametrize("preset", [name for name, preset in PRESETS.items() if preset.calibrated])
def test_nothing_is_cut_while_part_of_the_request_is_open(preset):
    for case, row in zip(NOT_YET, replayed(list(map(all_sure, NOT_YET)), "--preset", preset), strict=True):
        earliest = case["thinking"].index(case["not_before"]) + len(case["not_before"])
        acts = [each["end"] for each in row["rechecks"] if each["action"] in ("end", "suppress")]
        assert min(acts, default=earliest) >= earliest, case["id"]


@pytest.mark.parametrize("template", ["<think>{}</think>19", f"User: {'So. ' * 99}{QUESTION}\nAssistant: <think>{{}}"])
def test_offsets_count_from_the_start_of_the_thought(template):
    probes = [probe(END - 9, 0.2), probe(END + 1)], [probe(END), probe(END + 1, 0.2)]
    rows = replayed([{"problem": QUESTION, "text": template.format(BARE), "probes": each} for each in probes])
    assert [(row["ended_at"], row["probes"][0]["at"]) for row in rows] == [(None, END), (END, END)]


def test_what_the_thought_said_long_ago_still_counts():
    rest = "".join(f"Take row {number} next. " for number in range(200)) + BARE
    rows = [all_sure({"problem": QUESTION, "thinking": lead + rest}) for lead in ("The user also wants a note. ", "")]
    assert [bool(row["probes"]) for row in replayed(rows)] == [False, True]


def test_it_is_the_request_that_protects_those_thoughts():
    rows = replayed([all_sure({"problem": QUESTION, "thinking": case["thinking"]}) for case in NOT_YET])
    assert sum(row["ended_at"] is not None for row in rows) > len(rows) / 3


def test_a_policy_never_sees_a_reference_a_grade_a_label_or_later_text(monkeypatch):
    seen, decide = [], EndWhenSettled._by_probe

    def watched(policy, *given):
        seen.append(repr((policy, given[0])))
        deciding, reply = decide(policy, *given), None
        try:
            while True:
                reply = yield deciding.send(reply)
                seen.append(repr(reply))
        except StopIteration as done:
            return done.value

    monkeypatch.setattr(EndWhenSettled, "_by_probe", watched)
    hidden = dict.fromkeys(("answer", "correct", "response", "settled", "label", "final_answer"), "SECRET")
    messages = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": "SECRET"}]
    probes = [probe(END) | {"correct": "SECRET"}, probe(END + 1, answer="SECRET")]
    (row,) = replayed([hidden | {"messages": messages, "thinking": f"{BARE} SECRET.", "probes": probes}])
    assert row["ended_at"] == END and RECHECK in seen[0] and "19" in seen[1] and "SECRET" not in "".join(seen)


def test_what_follows_a_recheck_cannot_change_its_decision():
    rng = random.Random(0)
    for example in map(json.loads, (DATA / "examples.jsonl").read_text("utf-8").splitlines()):
        row = all_sure({"problem": example["question"], "thinking": example["text"]})
        for each in row["probes"]:
            each["confidence"] = rng.choice([0.5, 0.5, 1.0])
        (whole,) = replayed([row])
        for count, recheck in enumerate(whole["rechecks"][:6], 1):
            probes = [each if each["at"] <= recheck["end"] else probe(each["at"], 1.0) for each in row["probes"]]
            other = row | {"thinking": row["thinking"][: recheck["end"]] + "\n\nNo, it is all wrong.", "probes": probes}
            assert replayed([other])[0]["rechecks"][:count] == whole["rechecks"][:count]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"probes": [{"at": "9"}]}, "probe 1 must be"),
        ({"probes": [probe(1), probe(9, 97)]}, "'confidence' of probe 2"),
        ({"format": "surefoot.record", "version": 2}, "upgrade surefoot"),
        ({"format": "surefoot.record", "version": 1, "decisions": [{"sentence": "Z.", "action": "end"}]}, "not in"),
    ],
)
def test_a_bad_field_is_named_and_costs_only_its_row(fields, cause):
    result = run([{"thinking": BARE} | fields, {"thinking": BARE}], "--json")
    assert result.exit_code == 1 and "line 1" in result.stderr and cause in result.stderr
    assert [json.loads(line)["id"] for line in result.stdout.splitlines()] == [2]


def record(thinking, outcome):
    decisions = [{"sentence": RECHECK, "p_unnecessary": 0.9, "action": "end", "outcome": outcome}]
    injected = [f" {CLOSING}\n</think>\n\n"] * (outcome == "applied")
    fields = {"format": "surefoot.record", "version": 1, "preset": "eager", "prompt": QUESTION}
    return fields | {"thinking": thinking, "decisions": decisions, "injected": injected}


def test_of_a_record_it_shows_what_happened_and_says_when_it_simulates():
    records = [record(f"{BARE[:END]} {CLOSING}\n", "applied"), record(THOUGHT, "busy")]
    shown = [(row["preset"], row["simulated"], row["ended_at"]) for row in replayed(records)]
    assert shown == [("eager", False, END), ("eager", False, None)]
    text = run(records).output
    assert "ended 1 of these 2" in text and "not applied (busy)" in text and "estimate" not in text
    for flags in (["--simulate"], ["--preset", "default"]):
        shown = [(row["preset"], row["simulated"], row["ended_at"]) for row in replayed(records, *flags)]
        assert shown == [("default", True, None), ("default", True, len(SOLUTION + RECHECK))]
        assert "simulated" in run(records, *flags).output


def test_a_simulation_of_a_record_has_its_trial_answers():
    served = record(f"{BARE[:END]} {CLOSING}\n", "applied")
    served["decisions"][0]["trial"] = {"answer": "19", "confidence": 0.999}
    assert [replayed([served], "--tau", tau)[0]["ended_at"] for tau in ("0.5", "1")] == [END, None]


def test_a_version_1_record_still_opens():
    (row,) = replayed([json.loads((HERE / "fixtures" / "v1.record.jsonl").read_text("utf-8"))])
    assert row["ended_at"] == len(f"\n{SOLUTION}{RECHECK}") and row["rechecks"][0]["outcome"] == "applied"
