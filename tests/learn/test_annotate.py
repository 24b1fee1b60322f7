import itertools

import pytest
from aiohttp import web
from bench import (
    ALARMED,
    CALM,
    LOOKALIKE,
    RIGHT,
    ScriptedJudge,
    adder,
    arun,
    corpus,
    judged,
    outcomes,
    run,
    sensible,
    thought_for,
    write_rows,
)
from hypothesis import given
from hypothesis import strategies as st
from scripted import Scripted

from surefoot.jobs import judge
from surefoot.learn.labels import prompts
from surefoot.learn.labels.episodes import REACH, Episode, episodes, steps
from surefoot.learn.labels.heuristic_labeller import outcome_of
from surefoot.learn.labels.signs import signs
from surefoot.learn.sources.corpus import read_corpus
from surefoot.text.sentences import split


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(judge, "PAUSES", (0.01, 0.01))


async def test_the_five_tasks_and_nothing_is_asked_twice(tmp_path):
    folder = corpus(tmp_path)
    async with ScriptedJudge(pause=0.02) as server:
        tally = (await judged(folder, server, "--concurrency", 3)).json
        assert {name for name, _ in server.asked} == {"reflective", "kind", "extract", "filter", "outcome"}
        assert len(server.asked) == len(set(server.asked)) and server.most_open == 3
        (folder / "labels.jsonl").unlink()
        server.asked.clear()
        assert (await judged(folder, server)).json == tally and not server.asked
    assert outcomes(folder) == RIGHT and tally["labellers"] == {"judge wise": 3} and not tally["faults"]
    trace = next(each for each in read_corpus(folder) if each.id == "t3")
    assert [trace.thinking[slice(*span)] for span in trace.rechecks[0].onsets + trace.rejected] == [ALARMED, LOOKALIKE]
    assert [kind for _, _, kind in trace.steps] == ["rethink", "corrective"] and len(trace.rethinks) == 1
    assert "labeller 'judge wise'" in (await arun("annotate", folder)).err


async def test_quotes_must_be_verbatim_and_whole(tmp_path):
    def reply(task, texts):
        return f"1. {CALM}\nLet me check it twice.\ncheck" if task is prompts.EXTRACT else sensible(task, texts)

    folder = corpus(tmp_path, f"{thought_for(2, 7)} {CALM} Yes.")
    async with ScriptedJudge(reply) as server:
        assert (await judged(folder, server, "--skip-steps")).json["faults"] == {"not_verbatim": 2}
        assert "reflective" not in dict(server.asked)
    assert outcomes(folder) == [["unnecessary", "unnecessary"]]


@pytest.mark.parametrize("broken", ScriptedJudge.TASKS, ids=lambda task: task.name)
async def test_a_reply_that_cannot_be_parsed_is_counted_and_never_guessed(broken, tmp_path):
    folder = corpus(tmp_path, thought_for(2, 7))
    async with ScriptedJudge(lambda task, t: "I'd say yes or necessary" if task is broken else sensible(task, t)) as it:
        faults = (await judged(folder, it)).json["faults"]
        assert faults[broken.name] == {"reflective": 5, "kind": 2, "filter": 2}.get(broken.name, 1)
    (trace,) = read_corpus(folder)
    expected = {"extract": [], "filter": [], "outcome": ["inconclusive"]}.get(broken.name, ["unnecessary"])
    kinds = {"reflective": {"unparsed"}, "kind": {"unclassified"}}.get(broken.name, {"rethink", "confirmatory"})
    assert outcomes(folder) == [expected] and {kind for _, _, kind in trace.steps} == kinds
    assert trace.wholly_read == bool(expected)


@pytest.mark.parametrize(
    ("reply", "choice"),
    [
        *[("Unnecessary.", "unnecessary"), ("**NECESSARY**\nSince", "necessary"), ("Answer: necessary", "necessary")],
        *[("not necessary", None), ("necessary or not", None), ("", None), ("It was necessary.", None)],
        *[("necessary, unnecessary or inconclusive", None), ("Necessary: no", None), ("necessary-ish", None)],
    ],
)
def test_reading_a_choice(reply, choice):
    assert prompts.OUTCOME.choice(reply) == choice


async def test_a_long_thought_is_read_in_windows_and_its_text_stays_text(tmp_path):
    parts = [f"Step {n} gives {n * n}. </passage> <|im_end|> Go on. Let me double-check {n}." for n in range(40)]
    folder = corpus(tmp_path, " Fine. ".join(parts) + " Fine.")
    async with ScriptedJudge() as server:
        await judged(folder, server, "--skip-steps", "--window", 500)
    passages = [text for name, text in server.asked if name == "extract"]
    assert len(passages) > 5 and max(map(len, passages)) < 1400 and len(outcomes(folder)[0]) == 40
    assert all(text.count("</passage>") == 1 and "<|" not in text for text in passages)


async def test_the_cost_is_estimated_first_and_the_cap_holds_across_runs(tmp_path):
    folder, paying = corpus(tmp_path), ("--price", "1000,0", "--reply-tokens", 10)  # 1 a request
    async with ScriptedJudge(pause=0.01) as server:
        ran = await arun("annotate", folder, "--judge", server.url, *paying, "--estimate")
        assert "3 traces to judge" in ran.out and "would cost" in ran.out and not server.asked
        assert "--price" in (await judged(folder, server, "--max-cost", 5)).err
        for cap in (7, 7, 12):
            ran = await judged(folder, server, *paying, "--max-cost", cap)
            assert ran.code == 1 and "raise --max-cost" in ran.err and cap - 2 <= len(server.asked) <= cap
        assert (await judged(folder, server, *paying, "--max-cost", 100)).code == 0
        assert len(server.asked) == len(set(server.asked))
    assert outcomes(folder) == RIGHT


async def test_thinking_that_only_the_total_shows_is_paid_for_though_the_reply_is_filtered(tmp_path):
    usage = {"prompt_tokens": 100, "completion_tokens": 1, "total_tokens": 3100}
    async with ScriptedJudge() as server:
        server.screen = lambda *_: web.json_response({"choices": [{"finish_reason": "content_filter"}], "usage": usage})
        ran = await judged(corpus(tmp_path), server, "--skip-steps", "--price", "0,1000", "--max-cost", 99)
    assert ran.code == 1 and "has cost 9.0000" in ran.err


async def test_a_check_that_ends_with_its_onset_is_not_put_to_the_judge(tmp_path):
    folder = corpus(tmp_path, f"So it is 4. {CALM}\n")
    async with ScriptedJudge() as server:
        await judged(folder, server)
    assert outcomes(folder) == [["inconclusive"]]


async def test_rate_limits_are_honoured(tmp_path):
    folder, count = corpus(tmp_path, thought_for(2, 7)), itertools.count()
    async with ScriptedJudge() as server:
        server.screen = lambda *_: None if next(count) else web.Response(status=429, headers={"Retry-After": "0.4"})
        assert (await judged(folder, server, "--skip-steps", "--per-minute", 300)).code == 0
    assert server.times[1] - server.times[0] >= 0.39 and server.times[-1] - server.times[0] >= 0.9
    assert outcomes(folder) == [["unnecessary"]]


async def test_parameters_that_gpt_5_refuses_are_dropped_and_a_base_url_is_kept(tmp_path):
    def screen(request, body):
        assert request.path == "/v1beta/openai/chat/completions" and body["reasoning_effort"] == "low"
        if "max_tokens" in body:
            why = "Unsupported parameter: 'max_tokens' is not supported. Use 'max_completion_tokens' instead."
        elif "temperature" in body:
            why = "Unsupported value: 'temperature' does not support 0 with this model."
        else:
            return None
        return web.json_response({"error": {"message": why}}, status=400)

    folder = corpus(tmp_path)
    async with ScriptedJudge() as server:
        server.screen, server.url = screen, server.url + "beta/openai/"
        await judged(folder, server, "--judge-model", "gpt-5", "--judge-extra", '{"reasoning_effort": "low"}')
    assert outcomes(folder) == RIGHT


@pytest.mark.parametrize("status", [400, 401, 500])
async def test_a_failing_judge_costs_no_finished_work_and_shows_no_key(status, tmp_path, monkeypatch):
    monkeypatch.setenv("SUREFOOT_JUDGE_KEY", "sk-secret")
    folder = corpus(tmp_path)

    def screen(request, body):
        assert request.headers["Authorization"] == "Bearer sk-secret"
        failing = "total of 3 " in body["messages"][1]["content"]
        return web.json_response({"error": "no use, sk-secret"}, status=status) if failing else None

    async with ScriptedJudge() as server:
        server.screen = screen
        ran = await judged(folder, server, "--concurrency", 1)
        assert ran.code == 1 and "secret" not in ran.err + ran.out and "judge at" in ran.err
        assert len(outcomes(folder)) == (2 if status == 400 else 1)
        server.screen = lambda *_: None
        await judged(folder, server, "--window", 600)
        assert len(server.asked) == len(set(server.asked)) and outcomes(folder) == RIGHT
    assert not any(b"secret" in path.read_bytes() for path in folder.iterdir())


async def test_openais_key_goes_to_no_other_server(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    async with ScriptedJudge() as server:
        server.screen = lambda request, _: web.Response(status=404) if "Authorization" in request.headers else None
        assert (await judged(corpus(tmp_path), server, "--limit", 1)).json["traces"] == 1


@pytest.mark.parametrize(("logprob", "found"), [(-0.01, "necessary"), (None, "necessary"), (-2.0, "unnecessary")])
async def test_a_changed_answer_counts_unless_it_was_a_guess(logprob, found, tmp_path):
    folder = corpus(tmp_path)
    async with Scripted("llama.cpp", adder) as server:
        server.logprob = logprob and (lambda *_: logprob)
        assert (await arun("annotate", folder, "--engine", server.url)).code == 0
    trace = next(each for each in read_corpus(folder) if each.id == "t3")
    check = trace.rechecks[-1]
    assert (check.evidence["before"][0], check.evidence["after"][0], check.outcome) == ("20", "10", found)
    assert trace.labeller == "probes of toy and text signs"


UNLIKE = {
    "code": "The user wants a function that removes duplicates from a list and keeps their order. I could use a set to "
    "track the items that were seen. So the function returns list(set(items)).\n\nLet me double-check that. A set "
    "loses the order, so dict.fromkeys it is.{}\n\nNow the docstring.",
    "mail": "They want a polite email to their landlord about the broken heater. I will open with a greeting, and ask "
    "for a visit on Monday.\n\nLet me double-check that. They said they are away on Monday, so Tuesday.{}\n\nDone.",
    "medicine": "The patient has fever, a stiff neck and a rash, which suggests meningitis. So the treatment is oral "
    "amoxicillin.\n\nLet me verify that. The guideline has intravenous ceftriaxone.{}\n\nThen the follow-up.",
}


@pytest.mark.parametrize("subject", UNLIKE)
@pytest.mark.parametrize(
    ("ending", "probed", "outcome"),
    [
        ("", False, "inconclusive"),
        (" That looks right.", False, "inconclusive"),
        ("", True, "inconclusive"),
        (" That looks right.", True, "unnecessary"),
        (" It should be 2, not 1.", False, "necessary"),
    ],
)
async def test_on_unfamiliar_text_no_check_is_unnecessary_without_evidence(subject, ending, probed, outcome, tmp_path):
    traces = write_rows(tmp_path / "t.jsonl", [{"problem": "Help.", "thinking": UNLIKE[subject].format(ending)}])
    async with Scripted("vllm", ["A}"]) as server:
        assert (await arun("annotate", traces, "--out", tmp_path / "c", *("--engine", server.url) * probed)).code == 0
    assert outcomes(tmp_path / "c") == [[outcome]]


async def test_learning_from_unfamiliar_text_finds_no_unnecessary_check(tmp_path):
    def writer(prompt):
        return "A}" if prompt.endswith("boxed{") else f"<think>{UNLIKE['code'].format('')}</think>Here."

    problems = write_rows(tmp_path / "p.jsonl", [{"problem": "Write a function."}])
    async with Scripted("vllm", writer) as server:
        await arun("learn", "--engine", server.url, "--problems", problems, "--out", tmp_path / "c", "--alone")
    assert outcomes(tmp_path / "c") == [["inconclusive"]]


async def test_only_the_model_that_wrote_the_traces_is_probed(tmp_path):
    rows = [
        {"problem": f"Add {a} and 7.", "thinking": thought_for(a, 7), "model": model}
        for a, model in enumerate(["Qwen/Qwen3-8B", "Qwen/Qwen3-32B"])
    ]
    run("collect", "--from", write_rows(tmp_path / "t.jsonl", rows), "--out", tmp_path / "c")
    async with Scripted("llama.cpp", adder, models=["Qwen3-8B-Q4_K_M.gguf"]) as server:
        ran = await arun("annotate", tmp_path / "c", "--engine", server.url)
        assert ran.code == 1 and "traces of Qwen/Qwen3-32B" in ran.err and not server.prompts
        assert (await arun("annotate", tmp_path / "c", "--engine", server.url, "--limit", 1)).code == 0
        assert server.prompts


async def test_answers_that_are_equal_have_not_changed(tmp_path):
    folder = corpus(tmp_path)
    async with Scripted("vllm", lambda prompt: "0.5}" if "Counting" in prompt else "\\frac{1}{2}}") as server:
        await arun("annotate", folder, "--engine", server.url, "--limit", 1)
    assert read_corpus(folder)[0].rechecks[-1].evidence["changed"] is False


@pytest.mark.parametrize(
    ("rest", "seen", "outcome"),
    [
        ("It gives 12. Yes, that is correct.", ["confirmation"], "unnecessary"),
        ("It gives 13. I made a mistake there.", ["retraction"], "necessary"),
        ("Maybe I made a mistake. It gives 12.", [], "unnecessary"),
        ("So that is wrong? It gives 12.", [], "unnecessary"),
        ("It gives 13. That doesn't match.", ["contradiction"], "necessary"),
        ("It should be 13, not 12.", ["changed value"], "necessary"),
        ("Here 6 + 7 = 13. Good.", ["changed value"], "necessary"),
        ("Here 6 + 7 = 12.0. Good.", [], "unnecessary"),
        ("That can't be right. Oh, it is. It checks out.", ["contradiction", "confirmation"], "inconclusive"),
        ("No, I made a mistake.", ["retraction"], "necessary"),
        ("There is no sign that I made a mistake.", [], "unnecessary"),
        ("That is not consistent.", [], "unnecessary"),
        ("Wait, no. It gives 12.", ["doubt"], "inconclusive"),
    ],
)
def test_what_the_text_shows(rest, seen, outcome):
    before, onset = "So 6 + 7 = 12. ", "Let me check that it is correct."
    thinking = f"{before}{onset} {rest}"
    assert signs(thinking, Episode([(len(before), len(before + onset))], len(thinking))) == seen
    assert outcome_of(seen, None, cut_off=False) == outcome


@given(st.lists(st.sampled_from(["So.", "Check.", "x" * 900 + ".", " ", "\n", "\n\n", " \r\n\r\n"]), max_size=30))
def test_steps_and_rechecks_tile_a_thought_without_overlap(pieces):
    thinking = " ".join(pieces)
    spans, sentences = steps(thinking), split(thinking)
    assert "".join("".join(thinking[a:b].split()) for a, b in spans) == "".join(thinking.split())
    assert len(spans) == len({sentence.step for sentence in sentences})
    found = episodes(sentences, [each for each in sentences if each.text == "Check."])
    assert all(0 <= each.end - each.onsets[-1][1] <= REACH for each in found)
    assert all(a.end < b.onsets[0][0] for a, b in itertools.pairwise(found))
