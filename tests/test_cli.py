"""The commands, as separate processes."""

import json
import re
import signal
import sys

import pytest
from parts import OUTPUT, QUESTION, RECHECK, RESTATED, THOUGHT, units
from processes import start, surefoot
from scripted import Scripted

from surefoot import Pool


async def test_help_starts_with_the_commands_that_most_people_need():
    _, out, _ = await surefoot("--help")
    sections = [(part.split(":")[0], re.findall(r"^  (\w+)  +\w", part, re.M)) for part in out.split("\n\n")[-3:]]
    assert sections == [
        ("Start here", ["serve", "solve", "audit", "replay", "doctor", "controls"]),
        ("Measure and learn", ["bench", "eval", "report", "grade", "learn"]),
        ("The paper's pipeline", ["collect", "annotate", "pool", "detector", "analyze", "agree", "reproduce"]),
    ]


async def test_a_command_starts_without_the_others(tmp_path):
    _, _, err = await surefoot("replay", cwd=tmp_path, PYTHONVERBOSE="1")
    loaded = set(re.findall(r"^import '([\w.]+)'", err, re.M))
    assert "surefoot.cli.replay" in loaded and not loaded & {"surefoot.cli.serve", "aiohttp", "msgspec", "matplotlib"}


async def test_replay_shows_the_bundled_traces():
    code, out, err = await surefoot("replay")
    assert (code, err) == (0, "") and "[end]" in out and "[candidate answer]" in out and "estimate" in out


async def test_replay_json_lists_every_onset_and_reads_past_a_broken_line(tmp_path):
    rows = [
        json.dumps({"id": "a", "thinking": THOUGHT * 2, "problem": QUESTION}),
        "{oops",
        json.dumps({"text": OUTPUT, "problem": QUESTION, "tools": [{}]}),
    ]
    (tmp_path / "t.jsonl").write_text("\n".join(rows))
    code, out, err = await surefoot("replay", tmp_path / "t.jsonl", "--json")
    first, second = map(json.loads, out.splitlines())
    assert code == 1 and err.count("\n") == 1 and "t.jsonl, line 2" in err
    assert (first["id"], [row["action"] for row in first["rechecks"]]) == ("a", ["end", "after_end"])
    assert all(0 < row["p_unnecessary"] < 1 for row in first["rechecks"])
    (row,) = second["rechecks"]
    assert (second["id"], OUTPUT[row["start"] : row["end"]], row["action"]) == (3, RECHECK, "end")


async def test_explain_shows_the_text_of_a_users_own_neighbours(tmp_path):
    Pool.build(units(70, 30), keep_text=True).save(tmp_path / "own.pool")
    code, out, _ = await surefoot("replay", "-", "--pool", tmp_path / "own.pool", "--explain", stdin=THOUGHT)
    assert code == 0 and out.count("It gives") == 5


async def test_flags_beat_variables_which_beat_the_file(tmp_path):
    async def action(*flags, **variables):
        _, out, _ = await surefoot(
            "replay", "-", "--json", "--question", QUESTION, *flags, stdin=THOUGHT, cwd=tmp_path, **variables
        )
        return json.loads(out)["rechecks"][0]["action"]

    (tmp_path / "surefoot.toml").write_bytes(b"\xef\xbb\xbfTau = 1\r\nmax-tokens = 9\r\n")
    assert await action() == "keep"
    assert await action(SUREFOOT_TAU="0.5") == "end"
    assert await action("--tau", "1", SUREFOOT_TAU="0.5") == "keep"


@pytest.mark.parametrize(
    ("arguments", "content", "cause"),
    [
        (["replay", "missing.jsonl"], "", "Can't read missing.jsonl"),
        (["replay", "--pool", "f"], "", "pool f is an empty file"),
        (["replay", "--pool", "f"], "junk", "pool f is damaged"),
        (["replay", "--detector", "f"], "junk", "detector f is damaged"),
        (["replay", "--tau", "high"], "", "not a valid float"),
        (["replay", "--preset", "best"], "", "no preset 'best'"),
        (["replay", "--config", "f"], "tau = ", "f is not valid TOML"),
        (["replay", "--config", "f"], "tao = 1", "no setting 'tao'"),
        (["replay", "--config", "f"], "tau = true", "tau must be a number"),
        (["solve", " "], "", "question is empty"),
        (["solve", "?", "--model", "f"], "junk", "f is not a GGUF file"),
        (["solve", "?", "--model", "a/b.gguf"], "", "neither a GGUF file nor"),
        (["solve"], "", "Missing argument"),
    ],
)
async def test_a_mistake_gets_one_sentence(tmp_path, arguments, content, cause):
    (tmp_path / "f").write_text(content)
    code, out, err = await surefoot(*arguments, cwd=tmp_path)
    assert code and not out and cause in err and err.count("\n") == 1


async def test_solve_marks_its_decisions_and_compares():
    async with Scripted("llama.cpp", [OUTPUT, "19}", "Nineteen.", " times six" * 30 + "</think>Also 19."]) as server:
        code, out, err = await surefoot("solve", "How many?", "--engine", server.url, "--compare")
    assert (code, err) == (0, "")
    order = [
        RECHECK,
        "[end] the model is sure",
        "-- Answer --\nNineteen.",
        "Unsteered",
        "Four times",
        "Also 19.",
        "Saved: ",
    ]
    assert [out.index(text) for text in order] == sorted(out.index(text) for text in order)
    assert out.count(RECHECK) == 1 and "think>" not in out


async def test_solve_marks_an_ending_away_from_a_recheck():
    async with Scripted("vllm", [f"<think>{RESTATED}", "19}", "Nineteen."]) as server:
        code, out, _ = await surefoot("solve", QUESTION, "--engine", server.url, "--explain")
    assert code == 0 and "vote" not in out
    assert re.search(r"19\.\n  \[end\] the model is sure.*\n    trial answer: 19\n That is already settled", out)


async def test_solve_json():
    async with Scripted("vllm", [OUTPUT, "19}", "19", " more" * 50 + "</think>19"], key="k") as server:
        settings = {"SUREFOOT_ENGINE": server.url, "SUREFOOT_API_KEY": "k"}
        code, out, _ = await surefoot("solve", "-", "--json", "--compare", stdin="How many?", **settings)
    reply = json.loads(out)
    assert (code, reply["answer"], reply["preset"], reply["finish"]) == (0, "19", "default", "stop")
    assert [(row["action"], row["outcome"]) for row in reply["rechecks"]] == [("end", "applied")]
    assert reply["saved"] == reply["base"]["tokens"]["total"] - reply["tokens"]["total"] > 0


async def test_model_text_cannot_drive_the_terminal():
    async with Scripted("vllm", ["<think>a\x1b]0;title\x07\rb</think>\x9b2J"]) as server:
        _, out, _ = await surefoot("solve", "?", "--engine", server.url)
    assert "a\\x1b]0;title\\x07\\rb" in out and not {"\x1b", "\x9b", "\r"} & set(out)


@pytest.mark.parametrize("output", ["It is 4.", "<think>\n\n</think>It is 4."])
async def test_a_model_that_does_not_think_is_named_and_its_answer_kept(output):
    async with Scripted("ollama", [output]) as server:
        code, out, err = await surefoot("solve", "?", "--engine", server.url)
        assert code == 1 and "It is 4." in out and "toy answered without thinking" in err and err.count("\n") == 1
        code, out, err = await surefoot("doctor", "--engine", server.url, "--json")
        assert code == 1 and json.loads(out)["steerable"] is False and "without thinking" in err


async def test_doctor_passes_a_good_engine_and_names_one_that_is_gone():
    async with Scripted("llama.cpp", [OUTPUT]) as server:
        code, out, _ = await surefoot("doctor", "--engine", server.url)
        assert code == 0 and "can be steered" in out and "Resuming hits it" in out
    for command in (["doctor"], ["solve", "?"]):
        code, out, err = await surefoot(*command, "--engine", server.url)
        assert (code, out) == (1, "") and f"Can't reach an engine at {server.url}" in err and err.count("\n") == 1


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
async def test_ctrl_c_closes_the_request_and_reports_what_there_is():
    async with Scripted("llama.cpp", [OUTPUT]) as server:
        server.fault = (0, 12, "stalls")
        process = await start("solve", "?", "--engine", server.url, "--compare")
        await process.stdout.readuntil(b"Nora buys 4")
        process.send_signal(signal.SIGINT)
        out, err = await process.communicate()
        await server.idle()
    assert (process.returncode, err) == (130, b"") and b"did not finish" in out and b"Saved" not in out
