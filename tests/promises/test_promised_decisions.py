"""What each preset decides on recorded thoughts."""

from importlib.resources import files

import pytest
from outside import HERE, PRESETS, cli, golden, rows_in, written

import surefoot

WORK = (
    "Okay, a crate holds 12 jars, and there are 7 crates. I need the number of jars that are not broken.\n\n"
    "First, 7 * 12 = 84 jars. Then 9 are broken, so 84 - 9 = 75. "
)
SOLVED = f"{WORK}So the answer is 75.\n\n"
CALM = "Let me double-check that. Seven times 12 is 84, and 84 minus 9 is 75. Yes.\n\n"
MORE = (
    "Wait, let me verify the subtraction. 75 + 9 = 84. That matches.\n\n"
    "Alternatively, I could count the crates one at a time. That gives 12, 24, 36, 48, 60, 72 and 84.\n\n"
    "Just to be sure, let me check once more. 84 - 9 = 75. Correct. So the answer is 75.\n\n"
)
JARS = "There are 7 crates of 12 jars, and 9 jars break. How many whole jars are left?"
ASKED = [{"role": "user", "content": JARS}]
NUMBER = {"type": "object", "properties": {"jars": {"type": "integer"}}, "required": ["jars"]}
OWN = {
    "solved": {"thinking": SOLVED + CALM},
    "many-checks": {"thinking": SOLVED + (CALM + MORE) * 3},
    "unstated": {"thinking": WORK + CALM + MORE},
    "early-check": {"thinking": f"Let me check what is asked first. It wants the whole jars.\n\n{SOLVED}{CALM}"},
    "mistake": {
        "thinking": SOLVED.replace("75", "76")
        + "Wait, that can't be right. 76 + 9 = 85, not 84. I made a mistake. So the answer is 75.\n\n"
        + CALM
    },
    "boxed": {"thinking": f"{WORK}\n\n**Final Answer**\n\\boxed{{75}}\n\n{CALM}{MORE}"},
    "in-maths": {"thinking": f"{SOLVED}$$\n84 - 9 = 75. \\text{{ Let me double-check that. }}\n$$\n\n{CALM}"},
    "in-code": {"thinking": f"{SOLVED}```\n# Let me double-check that.\nprint(84 - 9)\n```\n\n{CALM}"},
    "ends-on-the-onset": {"thinking": f"{SOLVED}Let me double-check that."},
    "tags": {"text": f"<think>\n{SOLVED}{CALM}{MORE}</think>\n\nThere are 75. Let me double-check that."},
    "channels": {
        "text": f"<|channel|>analysis<|message|>{SOLVED}{CALM}<|end|><|start|>assistant<|channel|>final<|message|>75"
    },
    "no-request": {"thinking": SOLVED + CALM + MORE, "messages": None},
    "tools": {"thinking": SOLVED + CALM + MORE, "tools": [{"type": "function", "function": {"name": "count"}}]},
    "number-schema": {"thinking": SOLVED + CALM, "schema": NUMBER},
    "text-schema": {"thinking": SOLVED + CALM, "schema": {"type": "string"}},
    "high-effort": {"thinking": SOLVED + CALM, "effort": "high"},
    "system": {"thinking": SOLVED + CALM, "messages": [{"role": "system", "content": "Explain every step."}, *ASKED]},
    "unfamiliar": {
        "thinking": "The user wants a name for a grey kitten. Something soft, like fog or wool, would suit it. "
        "Pebble is short, and easy to call across a garden. So the answer is Pebble.\n\n"
        "Let me double-check that. It is friendly, and not the name of any brand that I know of.",
        "messages": [{"role": "user", "content": "What should I call my grey kitten?"}],
    },
}
# The confidence of a trial answer, by how far into the thought it is made.
PROBES = {
    "sure": lambda share: 0.999,
    "unsure": lambda share: 0.6,
    "rising": lambda share: 0.98 + 0.02 * share,
}


def traces():
    found = {f"own/{name}": {"messages": ASKED} | row for name, row in OWN.items()}
    for file in (
        files("surefoot") / "data" / "examples.jsonl",
        *sorted((HERE.parent / "cases").glob("not-yet*.jsonl")),
    ):
        found |= {f"{file.name.removesuffix('.jsonl')}/{row['id']}": row for row in rows_in(file)}
    return found


def text_of(row):
    return row.get("thinking") or row["text"]


def assert_as_before(name, found):
    """An estimate may round the other way on another machine. A case that was added since has nothing to match."""
    expected = golden(name, found)
    assert len(expected) > 100
    close = {key: [[*d[:3], pytest.approx(d[3], abs=1.5e-4), *d[4:]] for d in each] for key, each in expected.items()}
    assert {key: (each, found.get(key)) for key, each in expected.items() if found.get(key) != close[key]} == {}


def rounded(chance, digits=4):
    return chance and round(chance, digits)


@pytest.mark.parametrize("preset", PRESETS)
def test_the_decisions_of_replay(preset):
    found = {}
    for name, row in traces().items():
        request = {
            "messages": row.get("messages") or row.get("question"),
            "tools": row.get("tools", False),
            "schema": row.get("schema"),
            "effort": row.get("effort") or row.get("reasoning_effort"),
        }
        decisions = surefoot.replay(text_of(row), preset=preset, **request)
        found[name] = [[each.start, each.end, each.action, rounded(each.p_unnecessary)] for each in decisions]
    assert_as_before(f"replay-{preset}", found)


@pytest.mark.parametrize("preset", PRESETS)
def test_the_decisions_of_the_command_with_recorded_probes(preset, tmp_path):
    """A fifth value is the confidence of the probe that was made there."""
    rows = []
    for name, row in traces().items():
        size = len(text_of(row))
        for kind, confidence in PROBES.items():
            if kind == "sure" or not name.startswith("not-yet"):
                probes = [{"at": at, "answer": "75", "confidence": confidence(at / size)} for at in range(0, size, 50)]
                rows.append(row | {"id": f"{name}/{kind}", "probes": probes})
    found = {}
    for row in cli("replay", written(tmp_path / "traces.jsonl", rows), "--preset", preset, "--json").rows:
        found[row["id"]] = [
            [each["start"], each["end"], each["action"], rounded(each["p_unnecessary"])]
            + ([rounded(each["trial"]["confidence"], 3)] if each.get("trial") else [])
            for each in row["rechecks"]
        ]
    assert_as_before(f"probed-{preset}", found)
