"""Each method, through the loop and a scripted server."""

import json
import math
from functools import partial
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from parts import RECHECK, RESTATED, SOLUTION, UNSTATED, controller, text_of, tokens
from scripted import KINDS, Scripted
from toy import ANSWER, CHECKING, MOVED_ON, Toy, first, problems, run

from surefoot import Request, Steer, SurefootError, Thought, asolve
from surefoot.control import rivals
from surefoot.control.probes import Probe, trial_answer
from surefoot.control.protocols import Estimate
from surefoot.evaluate.methods import MOVE_ON, SIGNALS, Method, choose
from surefoot.records.runs import Folder
from surefoot.report import traces
from surefoot.report.summary import Summary
from surefoot.text.formats import HARMONY, TAGS

GEOMETRY = "Now the radius r of the circle meets the triangle at an angle, so sin θ = 3/2 and r² = -4 by symmetry. " * 4
END = TAGS.ending + ANSWER


@pytest.mark.parametrize("kind", KINDS)
async def test_each_method_cuts_where_it_should_and_pays_for_it(kind, tmp_path):
    async with Scripted(kind, Toy()) as server:
        got = await first(server, tmp_path, "full-suppress,default,ftm,deer,deer-qwen3,dynasor,budget:tokens=30")
    base = got["base"].text
    solved = base[: base.index(RECHECK)]
    assert base.endswith(CHECKING + END) and {each.verdict for each in got.values()} == {"correct"}
    assert got["full-suppress"].text == f"{solved}{RECHECK} {SIGNALS['strong']}{MOVED_ON}{END}"
    assert got["ftm"].text == solved.rstrip() + END
    assert got["deer"].text == got["deer-qwen3"].text == base[: base.index("Wait")] + END
    assert got["budget:tokens=30"].text == "".join(tokens(base)[:30]) + rivals.OUT_OF_TIME + END
    assert got["dynasor"].text.endswith(TAGS.ending + "The answer is $\\boxed{19}$.")
    assert not any(prompt.endswith("19}$.") for prompt in server.prompts), "Dynasor doesn't call the model again"
    assert [each.tokens.probe > 0 for each in got.values()] == [name.startswith("d") for name in got]
    for name, rollout in got.items():
        spent = rollout.tokens
        assert spent.total == spent.kept + spent.injected + spent.discarded + spent.probe
        assert spent.estimated == (kind == "ollama" and name != "base")
        if kind != "ollama":
            assert spent.kept + spent.injected == pytest.approx(len(tokens(rollout.text)), abs=1), name
            assert name == "dynasor" or spent.total - spent.thinking in range(len(tokens(ANSWER)), 15), name
    if kind != "ollama":  # the probe's own words, and its answer up to the closing brace or marker
        asked = len(tokens(rivals.DEER_PROBE))
        assert (got["deer"].tokens.probe, got["deer-qwen3"].tokens.probe) == (asked + 4, asked + 6)
        assert got["deer"].tokens.discarded == 1


async def test_default_is_what_solve_does(tmp_path):
    async with Scripted("vllm", Toy()) as server, Scripted("vllm", Toy()) as other:
        got, reply = await first(server, tmp_path, "default"), await asolve("How many?", engine=other.url)
    assert (got["default"].text, got["default"].tokens.total) == (reply.text, reply.tokens.total)
    (mark,) = got["default"].marks
    assert (mark.action, mark.outcome, len(mark.neighbours)) == ("end", "applied", 5) and 0 <= mark.vote <= 1
    assert got["default"].text[slice(*got["default"].injected[0])].endswith("final answer now." + TAGS.ending)


@pytest.mark.parametrize("fork", [True, False])
@pytest.mark.parametrize("kind", ["llama.cpp", "vllm"])
async def test_an_unsure_deer_goes_on_and_stops_asking_after_ten(kind, fork, tmp_path):
    async with Scripted(kind, Toy("Wait, is it 19? " * 12)) as server:
        server.logprob = lambda prompt, token: math.log(0.9)
        got = await first(server, tmp_path, "deer,deer:threshold=0.85", fork=fork)
    assert got["deer"].text.count("Wait") == 12 and len(got["deer"].probes) == 10
    assert (got["deer"].text == got["base"].text) == fork
    assert got["deer"].tokens.total == got["base"].tokens.total + got["deer"].tokens.probe
    assert "Wait" not in got["deer:threshold=0.85"].text


async def test_probes_cost_tokens_but_leave_the_cap_alone_and_deer_keeps_room_to_answer(tmp_path):
    async with Scripted("vllm", Toy("Wait, is it 19? " * 60)) as server:
        server.logprob = lambda prompt, token: -1.0
        got = await first(server, tmp_path, "deer", max_tokens=300)
    assert (got["base"].finish, got["base"].verdict, got["base"].tokens.thinking) == ("length", "no_answer", 300)
    assert got["deer"].tokens.total > 300 and got["deer"].verdict == "correct"
    assert len(tokens(got["deer"].text.partition(TAGS.ending)[0])) == 270


def test_deers_confidence_skips_the_brace_and_qwen3s_needs_the_closing_marker():
    chances = tuple(map(math.log, (0.01, 1.0, 0.25)))
    plain, strict = (rivals.Deer(threshold=1, limit=9, qwen3=qwen3) for qwen3 in (False, True))
    plain, strict = (partial(each.confidence, closer="</think>") for each in (plain, strict))
    assert plain(trial_answer("{7}", chances)) == pytest.approx(0.625)
    assert strict(trial_answer("{7}</think>", chances)) == pytest.approx(0.5)
    assert strict(trial_answer("{7} Wait", chances)) == plain(trial_answer("{", chances[:1])) == 0


@pytest.mark.parametrize(
    ("said", "ends_at"),
    [
        (["1}", "2}", "3}", "3}"], 4),
        (["\\frac{1}{2}}", "0.5}"], 2),
        (["3}", "3} but wait", "3}", "3}"], 4),
        (["3} now", "3} now"], None),
        (["}", "}", "3", "3"], None),
    ],
)
def test_dynasor_ends_only_when_sure_answers_agree(said, ends_at):
    length, ended = [0], None
    rule = rivals.Dynasor(window=2, every=32, same=lambda a, b: "0.5" in (a, b))
    for number, text in enumerate(said, 1):
        length[0] += 32
        looking = rule.on_text(Thought(Request(), lambda: length[0]))
        try:
            assert isinstance(next(looking), Probe)
            looking.send(looking.send(trial_answer(text, ()))())
        except StopIteration as done:
            ended = ended or (done.value and number)
    assert ended == ends_at


@pytest.mark.parametrize(("question", "candidates"), [("An easy one?", 1), ("A tricky one?", 3)])
async def test_selective_first_try_gives_a_hard_problem_three_candidates(question, candidates, tmp_path):
    async with Scripted("vllm", Toy("Once more: 24 - 5. So the answer is 19. " * 5)) as server:
        got = await first(server, tmp_path, "ftm-selective", question)
    assert got["ftm-selective"].text.count("So the answer is 19.") == candidates
    assert got["ftm-selective"].tokens.probe > len(tokens(rivals.DIFFICULTY_PROBE))


@pytest.mark.parametrize("kind", ["llama.cpp", "vllm", "sglang"])
async def test_nowait_bans_whole_keywords_only_and_does_not_fork(kind, tmp_path):
    async with Scripted(kind, Toy()) as server:
        got = await first(server, tmp_path, "nowait", "Do you know how many?")
        (bias,) = [body["logit_bias"] for body in server.completions if "logit_bias" in body]
        banned = {server._text([int(each[0] if kind == "llama.cpp" else each)]) for each in bias}
    assert {"Wait", " wait", " HMM", " now", " any"} <= banned and not {" know", " many", "."} & banned
    assert got["nowait"].text != got["base"].text


@pytest.mark.parametrize(
    ("kind", "method", "lacks"),
    [("ollama", "nowait", "ban tokens"), *(("vllm", each, "log-prob") for each in ("deer", "deer-late", "skip-sure"))],
)
async def test_a_method_that_the_engine_cannot_run_is_refused_at_the_start(kind, method, lacks, tmp_path):
    async with Scripted(kind, Toy()) as server:
        server.logprob = None
        with pytest.raises(SurefootError, match=lacks):
            await first(server, tmp_path, method)
    assert not (tmp_path / "out" / "run.json").exists()


async def test_random_suppression_takes_the_rate_that_paper_had_and_keeps_it(tmp_path):
    doubt = (
        "Wait, that can't be right, the triangle's angle x = 3 contradicts the circle. Let me check the equation again."
    )
    file = problems(tmp_path, count=6)
    async with Scripted("vllm", Toy(f"{GEOMETRY}{doubt} Fine.\n\n{SOLUTION}{CHECKING}")) as server:
        got = await run(server, file, "random", limit=4)
        marks = [(mark.recheck, mark.action) for mark in got["p0", 0, "paper"].marks]
        rate = Folder(tmp_path / "out").manifest().methods["random"]["measured_rate"]
        assert marks == [(0, "keep"), (0, "keep"), (1, "suppress")] and rate == 0.5
        got = await run(server, file, "random")
    assert all(f"{rate:.2f}" in got[f"p{n}", 0, "random"].marks[0].reason for n in range(6))
    assert "at 50%, the rate of `paper` in 4 rollouts. The run has grown" in " ".join(
        Summary.of(tmp_path / "out").notes
    )


def test_blind_suppression_holds_its_rate_and_its_cooldown():
    def actions(share, seed, steps):
        policy = rivals.SuppressBlindly(0, "On.", 3, share, seed)
        thoughts = (SimpleNamespace(rechecks=n, sentence=SimpleNamespace(step=step)) for n, step in enumerate(steps, 1))
        return [policy.on_recheck(thought, Estimate(None, doubt="?")).action for thought in thoughts]

    assert actions(1, 0, [0, 2, 3]) == ["suppress", "cooldown", "suppress"]
    spaced = range(0, 9000, 3)
    assert actions(0.3, 1, spaced).count("suppress") == pytest.approx(900, abs=90)
    assert actions(0.3, 1, spaced) == actions(0.3, 1, spaced) != actions(0.3, 2, spaced)


@given(st.lists(st.integers(1, 40), min_size=1), st.sampled_from([TAGS, HARMONY]))
def test_deer_cuts_at_the_same_place_however_the_text_is_chunked(sizes, form):
    rest = thought = f"{SOLUTION}Await it.\nHm. Wait, no. So $x$. Hm, Wait.\n\nMore of it follows."
    watch = controller(policy=rivals.Deer(threshold=0.5, limit=999), opened=form, probes=True)
    events, asked = [], []
    while rest and not (events and isinstance(events[-1], Steer)):
        size = sizes[len(rest) % len(sizes)]
        events, rest = events + watch.feed(rest[:size]), rest[size:]
        while events and isinstance(events[-1], Probe):
            asked.append(events.pop().at)
            events += watch.reply(trial_answer("{1}", (0.0, 0.0 if len(asked) == 2 else -9.0)))
    assert asked == [thought.index("Wait"), thought.rindex("Wait")]
    assert text_of(events + watch.accept()) == thought[: asked[1]] + form.ending


async def test_a_tag_that_the_answer_quotes_takes_nothing_from_it(tmp_path):
    async with Scripted("vllm", [r"<think>Easy.</think>\boxed{19}, with no <think> and no </think> in it."]) as server:
        assert (await first(server, tmp_path, ""))["base"].verdict == "correct"


async def test_what_a_probing_method_makes_the_engine_read_again_is_counted(tmp_path):
    async with Scripted("llama.cpp", Toy()) as server:
        server.caches = False
        got = await first(server, tmp_path, "dynasor", fork=False)
    assert got["dynasor"].tokens.reread == sum(len(tokens(prompt)) for prompt in server.prompts[2:]) > 0


async def test_no_rule_touches_the_answer(tmp_path):
    async with Scripted("vllm", ["<think>Easy.</think>" + "Wait, the answer is 19. " * 20]) as server:
        got = await first(server, tmp_path, "deer,dynasor,ftm,budget:tokens=20")
    assert {(each.text, each.tokens.total) for each in got.values()} == {(got["base"].text, got["base"].tokens.total)}


def test_a_method_has_one_name_however_it_is_spelled():
    assert Method.parse(" Full_Suppress : cooldown=3:SIGNAL=weak").name == "full-suppress:signal=weak"
    names = [method.name for method in choose(["paper", "paper:tau=.80"], ["tau", "signals"], None)]
    assert names[:3] == ["base", "paper", "paper:tau=0.5"] and len(names) == len(set(names)) == 11
    assert "full-suppress:signal=weak:cooldown=0" in names
    assert choose(["paper"], [], 0.9)[1].describe(100, "", "")["tau"] == 0.9


@pytest.mark.parametrize(
    "spelled", ["dear", "paper:tau=2", "paper:tau=nan", "paper:k=3", "base:x=1", "budget:tokens=0", "random:signal=x"]
)
def test_a_bad_method_is_refused(spelled):
    with pytest.raises(SurefootError, match=spelled.partition(":")[0]):
        Method.parse(spelled)


async def test_always_end_goes_where_experience_would_not(tmp_path):
    async with Scripted("vllm", Toy()) as server:
        got = await first(server, tmp_path, "always-end,default:tau=1,default:max-loss=0.05,eager")
    ended = {name for name, rollout in got.items() if rollout.injected}
    assert ended == {"always-end", "default:max_loss=0.05", "eager"} and len({got[name].text for name in ended}) == 1


def test_a_risk_is_pointed_to_max_loss():
    with pytest.raises(SurefootError, match="max_loss, and no 'risk'"):
        Method.parse("default:risk=0.1")


async def test_late_deer_asks_thirty_times_needs_more_confidence_and_keeps_to_its_budget(tmp_path):
    async with Scripted("vllm", Toy("Wait, is it 19? " * 40)) as server:
        server.logprob = lambda prompt, token: math.log(0.995 if "sure" in prompt else 0.98)
        got = await first(server, tmp_path, "deer,deer-late,deer-late:tokens=120")
        sure = await first(server, tmp_path, "deer-late", "Are you sure?", out=tmp_path / "sure")
    assert (len(got["deer-late"].probes), got["deer-late"].text) == (30, got["base"].text)
    assert "Wait" not in got["deer"].text + sure["deer-late"].text
    assert len(tokens(got["deer-late:tokens=120"].text.partition(TAGS.ending)[0])) == 120
    limits = [Method.parse("deer-late").policy(None, cap, 0, None).limit for cap in (1000, 32768)]
    assert limits == [900, 8000]


@pytest.mark.parametrize(("chance", "skips"), [(0.995, True), (0.98, False)])
async def test_skip_sure_moves_on_only_where_the_pool_and_the_model_agree(chance, skips, tmp_path):
    def model(prompt):
        return "19}" if prompt.endswith(rivals.STEP_PROBE) else toy(prompt)

    toy = Toy()
    async with Scripted("vllm", model) as server:
        server.logprob = lambda prompt, token: math.log(chance)
        got = await first(server, tmp_path, "skip-sure,skip-sure:tau=1")
    base, skipping = got["base"].text, got["skip-sure"]
    assert skipping.text == (f"{base[: base.index(RECHECK)]}{RECHECK} {MOVE_ON}{MOVED_ON}{END}" if skips else base)
    assert skipping.probes[0][:2] == (base.index(RECHECK) + len(RECHECK), "19")
    assert "cooldown" not in {mark.action for mark in skipping.marks}
    assert (got["skip-sure:tau=1.0"].text, got["skip-sure:tau=1.0"].probes) == (base, [])
    assert Folder(tmp_path / "out").manifest().methods["skip-sure"]["pool"]


async def test_a_report_takes_an_ending_elsewhere_for_no_recheck(tmp_path):
    async with Scripted("vllm", Toy(RESTATED.removeprefix(SOLUTION))) as server:
        rollout = (await first(server, tmp_path, "default"))["default"]
    summary = Summary.of(tmp_path / "out")
    assert (summary.methods["default"].rechecks, summary.methods["default"].interventions) == (0, 1)
    spans = json.loads(traces.samples(summary)[0][0])["rollouts"]["default"]["spans"]
    assert [kind for kind, _ in spans] == ["text", "probe", "mark", "injected", "text"]
    assert spans[0][1] == rollout.text[: rollout.injected[0][0]] and spans[2][1]["recheck"] is None


async def test_the_defaults_probes_are_recorded_and_can_be_turned_off(tmp_path, monkeypatch):
    monkeypatch.setattr("toy.SOLUTION", UNSTATED)
    async with Scripted("vllm", Toy()) as server:
        got = await first(server, tmp_path, "default,default:probes=0,always-end")
    assert [
        (len(got[name].probes), got[name].marks[0].action) for name in ("default", "default:probes=0", "always-end")
    ] == [(1, "end"), (0, "keep"), (0, "keep")]
    assert got["default"].tokens.probe > 0
