import asyncio
import json
import shutil
from pathlib import Path

import pytest
from bench import ALARMED, CALM, adder, arun, rows_of, run, sums, thought_for, write_corpus, write_rows
from processes import start
from scripted import CHATML, KINDS, Scripted

from surefoot import Pool, replay
from surefoot.experience.pool import experience_of
from surefoot.learn.sources.corpus import read_corpus, read_rollouts

FIXTURES = Path(__file__).parents[1] / "fixtures"


def collect(server, tmp_path, count, *more):
    return arun("collect", "--engine", server.url, "--problems", sums(tmp_path, count), "--out", tmp_path / "c", *more)


@pytest.mark.parametrize("kind", KINDS)
async def test_any_engine_gives_its_thinking_and_nothing_is_made_twice(kind, tmp_path):
    async with Scripted(kind, adder) as server:
        assert (await collect(server, tmp_path, 2)).code == 0
        assert "holds 6 traces" in (await collect(server, tmp_path, 3, "--samples", 2)).out
        assert len(server.completions) == 6
    first = next(each for each in read_rollouts(tmp_path / "c") if each.problem == "Add 10 and 21.")
    assert (first.thinking, first.response, first.answer) == (thought_for(10, 21), "$\\boxed{31}$", "31")
    assert first.finish == "stop" and first.model == "toy" and first.tokens > 30


async def test_a_template_that_opens_the_thought_and_problems_without_answers(tmp_path):
    (tmp_path / "own.csv").write_bytes(b"\xef\xbb\xbfQuestion;Note\r\nAdd 4 and 5.;x\r\n\r\n")
    async with Scripted("vllm", adder, template=CHATML + "<think>") as server:
        await arun("collect", "--engine", server.url, "--problems", tmp_path / "own.csv", "--out", tmp_path / "c")
    (only,) = read_rollouts(tmp_path / "c")
    assert (only.thinking, only.answer) == (thought_for(4, 5), None)


async def test_deepscaler_is_sampled_and_not_read_from_its_start(tmp_path):
    sums(tmp_path, 50).rename(tmp_path / "deepscaler.jsonl")
    async with Scripted("vllm", adder) as server:
        for limit in (3, 5):
            await arun("collect", "--engine", server.url, "--data", tmp_path, "--limit", limit, "--out", tmp_path / "c")
    firsts = sorted(int(each.problem.split()[1]) for each in read_rollouts(tmp_path / "c"))
    assert len(firsts) == 5 and firsts != [10, 11, 12, 13, 14]


async def test_a_repeated_problem_is_rolled_out_once(tmp_path):
    twice = ("--problems", write_rows(tmp_path / "p.jsonl", [{"problem": "Add 4 and 5."}] * 3)) * 2
    async with Scripted("vllm", adder) as server:
        await arun("collect", "--engine", server.url, *twice, "--out", tmp_path / "c")
    assert len(list(read_rollouts(tmp_path / "c"))) == 1


async def test_a_judge_that_is_not_there_shows_before_anything_is_collected(tmp_path):
    async with Scripted("vllm", adder) as server, Scripted("vllm", [], key="other") as judge:
        words = ("--judge", judge.url, "--judge-model", "m", "--problems", sums(tmp_path, 1), "--out", tmp_path / "c")
        assert "SUREFOOT_JUDGE_KEY" in (await arun("learn", "--engine", server.url, *words)).err and not server.prompts


async def test_other_settings_and_a_model_that_does_not_think_are_refused(tmp_path):
    async with Scripted("vllm", adder) as server:
        await collect(server, tmp_path, 1)
        assert "temperature 0.6, not 1.0" in (await collect(server, tmp_path, 2, "--temperature", 1)).err
    async with Scripted("vllm", ["It is 4."]) as server:
        ran = await collect(server, tmp_path, 40, "--concurrency", 1)
        assert ran.code == 1 and "think" in ran.err and len(server.completions) < 12


@pytest.mark.parametrize("count", [3, 10])
async def test_rollouts_without_thinking_fail_and_are_collected_again(count, tmp_path):
    async with Scripted("vllm", ["<think>\n\n</think>It is 4."], models=["plain"]) as server:
        ran = await collect(server, tmp_path, count)
        assert ran.code == 1 and "without thinking, so there is nothing" in ran.err
    async with Scripted("vllm", adder) as server:
        assert (await collect(server, tmp_path, count, "--system", "/think")).code == 0
    assert [bool(each.thinking) for each in read_rollouts(tmp_path / "c")] == [True] * count


async def test_problems_on_which_a_model_never_thinks_hold_up_no_others(tmp_path):
    async with Scripted("vllm", lambda prompt: adder(prompt) if "5 and" in prompt else "It is 4.") as server:
        for count, kept in ((6, 1), (12, 1), (12, 1)):
            ran = await collect(server, tmp_path, count, "--concurrency", 1)
            assert ran.code == 1 and f"{count - kept} rollouts failed" in ran.err


async def test_the_empty_traces_of_an_earlier_release_are_collected_again(tmp_path):
    async with Scripted("vllm", adder) as server:
        await collect(server, tmp_path, 4)
        await arun("annotate", tmp_path / "c")
        traces, labels = (rows_of(tmp_path / "c" / f"{name}.jsonl") for name in ("traces", "labels"))
        write_rows(
            tmp_path / "c" / "traces.jsonl", [t | {"thinking": ""} if n % 2 else t for n, t in enumerate(traces)]
        )
        assert (await collect(server, tmp_path, 4)).code == 0 and len(server.completions) == 6
    assert sorted(each.thinking for each in read_rollouts(tmp_path / "c")) == sorted(t["thinking"] for t in traces)
    assert rows_of(tmp_path / "c" / "labels.jsonl") == labels[::2]


async def test_a_killed_run_keeps_what_was_finished_and_ends_with_a_pool_that_knows_the_model(tmp_path):
    words = ("learn", "--problems", sums(tmp_path, 36), "--out", tmp_path / "c", "--alone", "--concurrency", 2)
    labels = tmp_path / "c" / "labels.jsonl"
    async with Scripted("llama.cpp", adder) as server:
        server.pause = 0.002
        process = await start(*words, "--engine", server.url)
        async with asyncio.timeout(120):
            while not (labels.exists() and labels.read_bytes().count(b"\n") >= 3):
                await asyncio.sleep(0.01)
        process.kill()
        await process.communicate()
        finished = labels.read_bytes()
        for name in ("traces", "labels", "replies"):
            with (tmp_path / "c" / f"{name}.jsonl").open("a") as file:
                file.write('{"id": "half a li')
        assert 3 <= len(read_corpus(tmp_path / "c")) < 36
        server.pause = 0
        ran = await arun(*words, "--engine", server.url)
        assert sum(not prompt.endswith("boxed{") for prompt in server.prompts) <= 36 + 2
    assert ran.code == 0 and labels.read_bytes().startswith(finished)
    assert f"surefoot serve --upstream {server.url} --pool" in ran.out and "too small" in ran.out
    pool = Pool.load(tmp_path / "c" / "experience.pool")
    assert set(experience_of(pool).table.labellers) == {"probes of toy and text signs"}
    calm, alarmed = (replay(thought_for(a, 7), pool=pool)[-1] for a in (100, 99))
    assert (calm.sentence, alarmed.sentence) == (CALM, ALARMED)
    assert calm.p_unnecessary > 0.8 > 0.5 > alarmed.p_unnecessary


def test_a_full_disk_loses_nothing_that_was_stored(tmp_path):
    resource = pytest.importorskip("resource")
    source = write_rows(tmp_path / "t.jsonl", [{"thinking": thought_for(n, 1) * 20} for n in range(5)])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (source.stat().st_size // 2, limits[1]))
    try:
        ran = run("collect", "--from", source, "--out", tmp_path / "c")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert ran.code == 1 and "too large" in ran.err and len(rows_of(tmp_path / "c" / "traces.jsonl")) == 2
    assert "3 traces added, 2 there already" in run("collect", "--from", source, "--out", tmp_path / "c").err


def test_traces_are_imported_in_their_many_shapes_and_bad_lines_are_named(tmp_path):
    asked = [{"role": "user", "content": [{"type": "text", "text": "Why?"}]}]
    rows = [
        {"ID": 1, "Reasoning": "One.", "Question": "What?", "model": "m"},
        {"id": 1, "text": "<think>Two.</think>So."},
        {"messages": [*asked, {"role": "assistant", "content": "<think>Three.</think>Because."}]},
        {"id": "again", "reasoning": "One.", "question": "What?"},
        {"thinking": "", "text": "No thought."},
        {"thinking": 5},
        {"thinking": "Half \ud83d."},
    ]
    ran = run("collect", "--from", write_rows(tmp_path / "t.jsonl", rows), "--out", tmp_path / "c")
    assert ran.code == 1 and "t.jsonl, line 6" in ran.err and "t.jsonl, line 7" in ran.err
    assert "3 traces added, 1 there already, 1 without thinking" in ran.err
    one, two, three = read_rollouts(tmp_path / "c")
    assert (one.id, one.problem, one.model, two.thinking, two.response) == ("1", "What?", "m", "Two.", "So.")
    assert (three.thinking, three.problem, three.messages) == ("Three.", "Why?", asked)


def test_a_conversation_is_imported_in_the_forms_that_replay_reads(tmp_path):
    asked, turns = [{"role": "user", "content": "Why?"}], [{"from": "human", "value": "Why?"}, {"from": "gpt"}]
    rows = [{"thinking": f"Thought {n}.", "messages": each} for n, each in enumerate((asked, json.dumps(asked), turns))]
    run("collect", "--from", write_rows(tmp_path / "t.jsonl", rows), "--out", tmp_path / "c")
    assert [(each.problem, each.messages) for each in read_rollouts(tmp_path / "c")] == [("Why?", asked)] * 3


def test_a_check_that_the_proxy_cut_short_is_never_taken_for_one_that_confirmed(tmp_path):
    assert run("annotate", FIXTURES / "v1.record.jsonl", "--out", tmp_path).code == 0
    (trace,) = read_corpus(tmp_path)
    assert trace.thinking.rstrip().endswith("I didn't miss anything.") and trace.problem.startswith("How many")
    assert [check.outcome for check in trace.rechecks] == ["inconclusive"]


def test_of_an_evaluation_only_the_unsteered_rollouts_are_taken(tmp_path):
    run("collect", "--from", FIXTURES / "v1.run", "--out", tmp_path)
    base = [each for each in rows_of(FIXTURES / "v1.run" / "rollouts.jsonl") if each["method"] == "base"]
    taken = list(read_rollouts(tmp_path))
    assert len(taken) == len(base) == 2 and all(a.thinking in b["text"] for a, b in zip(taken, base, strict=True))


def test_a_corpus_from_elsewhere_is_never_written_to(tmp_path):
    write_corpus(tmp_path, 3)
    before = (tmp_path / "labels.jsonl").read_bytes()
    assert "--out" in run("annotate", tmp_path).err
    assert "did not write" in run("annotate", tmp_path, "--out", tmp_path).err
    assert (tmp_path / "labels.jsonl").read_bytes() == before


@pytest.mark.parametrize("command", [("collect", "--from"), ("annotate",)])
@pytest.mark.parametrize("name", ["corpus.json", "traces.jsonl", "traces.jsonl.gz", "labels.jsonl", "replies.jsonl"])
def test_a_users_file_of_the_same_name_is_left_alone(command, name, tmp_path):
    (tmp_path / name).write_text('{"mine": 1}')
    ran = run(*command, FIXTURES / "v1.record.jsonl", "--out", tmp_path)
    assert ran.code == 1 and name in ran.err
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: '{"mine": 1}'}


async def test_a_corpus_is_its_owners_alone_and_keeps_the_modes_that_it_is_given(tmp_path):
    def modes():
        return {path.name: path.stat().st_mode & 0o777 for path in (tmp_path / "c").glob("*.json*")}

    async with Scripted("vllm", adder) as server:
        await collect(server, tmp_path, 1)
        await arun("annotate", tmp_path / "c", "--engine", server.url)
        assert list(modes().values()) == [0o600] * 4 and (tmp_path / "c").stat().st_mode & 0o777 == 0o700
        for name in modes():
            (tmp_path / "c" / name).chmod(0o640)
        await collect(server, tmp_path, 2)
    assert list(modes().values()) == [0o640] * 4


def test_a_corpus_of_version_1_opens_and_a_newer_one_is_refused(tmp_path):
    folder = shutil.copytree(FIXTURES / "v1.corpus", tmp_path / "c")
    traces = read_corpus(folder)
    assert [[check.outcome for check in each.rechecks] for each in traces] == [["unnecessary"], ["necessary"]]
    assert traces[0].labeller == "judge wise" and traces[0].rejected and len(traces[0].steps) == 2
    assert run("collect", "--from", FIXTURES / "v1.record.jsonl", "--out", folder).out.endswith("3 traces.\n")
    (folder / "corpus.json").write_text(json.dumps({"format": "surefoot.corpus", "version": 2}))
    assert "upgrade surefoot" in run("analyze", folder).err
