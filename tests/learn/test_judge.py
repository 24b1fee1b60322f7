"""Judges that refuse, fail, cost money or take other parameters."""

import itertools
import json

import pytest
from aiohttp import web
from bench import RIGHT, ScriptedJudge, adder, arun, corpus, judged, outcomes, rows_of, sensible, sums, thought_for
from scripted import Scripted
from servers import free_port

from surefoot.jobs import judge
from surefoot.learn.labels import prompts
from surefoot.learn.labels.llm_labeller import check_judge


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(judge, "PAUSES", (0.01, 0.01))


def completion(content, finish="stop", usage=None, **more):
    choice = {"message": {"content": content, **more}, "finish_reason": finish}
    return lambda *_: web.json_response({"choices": [choice], "usage": usage})


def error(status, message, headers=None, **more):
    return web.json_response({"error": {"message": message, **more}}, status=status, headers=headers)


def many(tmp_path, count):
    return corpus(tmp_path, *(thought_for(a, 7) for a in range(count)))


USELESS = {
    "refusal": (completion(None, refusal="No."), "refused"),
    "filter": (completion("no", "content_filter"), "refused"),
    "in words": (completion("I’m sorry, but I can’t help with that."), "refused"),
    "empty": (completion(" \n"), "empty"),
    "only thinking": (completion("<think>Hm.</think>"), "empty"),
    "cut": (completion("no", "length"), "raise --reply-tokens"),
    "off the point": (completion("The total is 9."), "could be parsed"),
}


@pytest.mark.parametrize("kind", USELESS)
async def test_useless_replies_are_a_failure_and_are_asked_again(kind, tmp_path):
    folder, (screen, cause) = corpus(tmp_path), USELESS[kind]
    async with ScriptedJudge() as server:
        server.screen = screen
        ran = await judged(folder, server)
        assert ran.code == 1 and cause in ran.err and not (folder / "labels.jsonl").exists()
        server.screen = lambda *_: None
        assert (await judged(folder, server)).json["faults"] == {}
    assert outcomes(folder) == RIGHT


async def test_one_refusal_costs_only_its_trace_and_only_it_is_asked_again(tmp_path):
    def reply(task, texts):
        return "I cannot assist." if task is prompts.OUTCOME and "from 3 " in texts["after"] else sensible(task, texts)

    folder = corpus(tmp_path)
    async with ScriptedJudge(reply) as server:
        assert (await judged(folder, server)).code == 1 and len(outcomes(folder)) == 2
        server.reply, server.asked = sensible, []
        assert (await judged(folder, server)).code == 0 and len(server.asked) == 1
    assert outcomes(folder) == RIGHT


async def test_a_judge_that_answers_nothing_is_not_paid_for_every_step(tmp_path):
    folder = corpus(tmp_path, "\n\n".join(f"Step {n}." for n in range(300)))
    async with ScriptedJudge(lambda *_: "") as server:
        ran = await judged(folder, server)
    assert ran.code == 1 and "in a row" in ran.err and len(server.asked) < 40


async def test_the_empty_labels_of_an_earlier_release_are_made_again(tmp_path):
    folder = corpus(tmp_path)
    async with ScriptedJudge() as server:
        await judged(folder, server)
        first, *others = rows_of(folder / "labels.jsonl")
        void = first | {"rechecks": [], "steps": [[0, 5, "unparsed"]], "faults": {"extract": 1, "reflective": 1}}
        replies = [each | {"text": ""} for each in rows_of(folder / "replies.jsonl")]
        for name, rows in (("labels", [others[0], void, others[1]]), ("replies", replies)):
            (folder / f"{name}.jsonl").write_text("".join(f" {json.dumps(row)}\n" for row in rows))
        assert (await judged(folder, server)).json["faults"] == {}
    assert outcomes(folder) == RIGHT


@pytest.mark.parametrize(
    ("refuses", "why"),
    [
        (lambda body: "temperature" in body, "`temperature` is deprecated for this model."),
        (lambda body: "temperature" in body, "Invalid request."),
        (lambda body: {"max_tokens", "max_completion_tokens"} <= body.keys(), "Set only one limit."),
        (lambda body: "max_tokens" in body, "max_tokens is deprecated: use max_completion_tokens."),
        (lambda body: "max_completion_tokens" in body, "Extra inputs."),
        (lambda body: {"max_tokens", "temperature"} & body.keys(), "Bad request."),
    ],
)
async def test_a_form_of_request_is_found_whatever_the_refusal_says(refuses, why, tmp_path):
    folder, refused = corpus(tmp_path), []

    def screen(_, body):
        assert body.get("max_tokens", body.get("max_completion_tokens")) == 4096
        return refused.append(body) or error(400, why) if refuses(body) else None

    async with ScriptedJudge() as server:
        server.screen = screen
        assert (await judged(folder, server, "--concurrency", 1)).code == 0
    assert outcomes(folder) == RIGHT and len(refused) <= 3


async def test_a_limit_that_is_too_high_is_not_lifted_by_a_name_that_the_server_ignores(tmp_path):
    async with ScriptedJudge() as server:
        server.screen = lambda _, body: error(400, "max_tokens is too large") if "max_tokens" in body else None
        ran = await judged(corpus(tmp_path), server)
    assert ran.code == 1 and "too large" in ran.err and not server.asked


@pytest.mark.parametrize(
    ("refusal", "cause"),
    [
        (lambda: error(429, "You exceeded your quota.", code="insufficient_quota"), "no credit: You exceeded"),
        (lambda: error(400, "Your credit balance is too low."), "no credit"),
        (lambda: error(402, "Pay up."), "no credit: Pay up"),
        (lambda: error(429, "Never again.", {"x-should-retry": "false"}), "Never again"),
        (lambda: error(503, "Retired.", {"x-should-retry": "false"}), "Retired"),
    ],
)
async def test_what_will_not_pass_stops_the_run_at_once(refusal, cause, tmp_path):
    async with ScriptedJudge() as server:
        server.screen = lambda *_: refusal()
        ran = await judged(many(tmp_path, 30), server, "--concurrency", 4)
    assert ran.code == 1 and cause in ran.err and "again in" not in ran.err and len(server.times) <= 4


async def test_a_judge_that_was_never_reached_is_not_waited_for(tmp_path):
    ran = await arun("annotate", corpus(tmp_path), "--judge", f"127.0.0.1:{free_port()}", "--judge-model", "m")
    assert ran.code == 1 and "Can't reach a judge" in ran.err and "again in" not in ran.err


@pytest.mark.parametrize(
    ("key", "more", "requests"),
    [("", ("--price", "0,250"), 10), ("k", (), 10), ("", (), None), ("k", ("--price", "0,0"), None)],
    ids=["priced", "keyed", "local", "said to be free"],
)
async def test_a_judge_that_may_be_paid_for_stops_at_a_default(key, more, requests, tmp_path, monkeypatch):
    monkeypatch.setenv("SUREFOOT_JUDGE_KEY", key)
    tokens = 4000 if more else 40_000  # which cost 1, at the given price or the assumed one
    folder, limit = many(tmp_path, 30), ("--skip-steps", "--reply-tokens", tokens)
    async with ScriptedJudge() as server:
        server.screen = completion("NONE", usage={"prompt_tokens": 1, "completion_tokens": tokens})
        ran = await judged(folder, server, *limit, *more)
        if requests:
            assert ran.code == 1 and "cap of 10." in ran.err and requests - 1 <= len(server.times) <= requests
            assert ("assumed price" in ran.err) == (not more)
            ran = await judged(folder, server, *limit, "--price", "0,25", "--max-cost", "inf")
    assert ran.json["traces"] == len(server.times) == 30


def test_a_judge_on_another_machine_may_be_paid_for():
    assert judge.JudgeSettings(url="https://judge.invalid/v1").cost(1e6, 0) > 0


async def test_a_reply_that_is_lost_on_its_way_counts_towards_the_cap(tmp_path):
    folder, paying = corpus(tmp_path), ("--price", "0,1000", "--reply-tokens", 1000, "--max-cost", 2)
    async with ScriptedJudge() as server:
        server.screen = lambda request, _: request.transport.close() or web.Response()
        for _ in range(2):
            ran = await judged(folder, server, *paying, "--concurrency", 1)
            assert "has cost 2.0000" in ran.err and len(server.times) == 2


@pytest.mark.parametrize("command", ["learn", "reproduce"])
@pytest.mark.parametrize(
    ("screen", "cause"),
    [
        (lambda *_: error(404, "The model `wize` does not exist."), "does not exist"),
        (lambda *_: error(400, "wize is not a valid model ID."), "not a valid model"),
        (completion(""), "empty"),
        (completion("Once upon a time"), "asked for yes or no"),
    ],
)
async def test_a_judge_that_cannot_judge_shows_before_any_rollout(command, screen, cause, tmp_path):
    problems = sums(tmp_path, 1)
    async with Scripted("vllm", adder) as engine, ScriptedJudge() as server:
        server.screen = screen
        (tmp_path / "c.toml").write_text(
            f"[collect]\nproblems = '{problems}'\n[annotate]\njudge = '{server.url}'\njudge_model = 'wize'\n"
            f"[[models]]\nname = 'toy'\nengine = '{engine.url}'"
        )
        words = ("--engine", engine.url, "--problems", problems, "--judge", server.url, "--judge-model", "wize")
        ran = await arun(command, *(words if command == "learn" else [tmp_path / "c.toml"]), "--out", tmp_path / "o")
    assert ran.code == 1 and cause in ran.err and not engine.prompts


async def test_the_check_of_a_judge_is_one_request_and_outlasts_a_busy_moment():
    count = itertools.count()
    async with ScriptedJudge() as server:
        server.screen = lambda *_: None if next(count) else web.Response(status=503)
        await check_judge(judge.JudgeSettings(url=server.url))
    assert len(server.asked) == 1
