"""`serve --learn`: what is kept of a reply, how it is weighted, and the pool that comes back."""

import json
import signal
import stat
from dataclasses import replace
from pathlib import Path

import pytest
from harness import serving, until
from parts import RECHECK, SOLUTION, units
from processes import surefoot
from test_command import running
from test_comparison import worded
from upstream import Upstream, script

from surefoot import Pool
from surefoot.cli import learner
from surefoot.experience.pool import experience_of
from surefoot.experience.table import SERVED, Table
from surefoot.learn import online
from surefoot.learn.train.comparison import PoolComparison
from surefoot.presets import Steering
from surefoot.records.lessons import LearnFolder
from surefoot.records.rows import Row

EARLY = "We need x, where 3 * x + 4 = 25. Then 3 * x = 22, so x = 22 / 3.\n\nWait, that can't be right."
FIXED = " I made a mistake, since 25 - 4 = 21 and so x = 7.\n\n"
THOUGHT = f"{EARLY}{FIXED}{SOLUTION}{RECHECK}"


@pytest.fixture
def seed(tmp_path, monkeypatch):
    """A small pool that knows these words, and so is quick to fit again."""
    monkeypatch.setattr(learner, "_SETTLE_SECONDS", 0)
    made = [
        replace(unit, onset="Wait, that can't be right." if unit.necessary else RECHECK, answered=not unit.necessary)
        for unit in units(140, 60)
    ]
    made = [
        replace(unit, before=f"{THOUGHT * (n % 3 > 0)} {unit.before[: n % 70]} zz{'z' * n}")
        for n, unit in enumerate(made)
    ]
    Pool.build(made, keep_text=False, window=1200).save(tmp_path / "seed.pool")
    (tmp_path / "mine").mkdir()
    return {"steering": {"pool": str(tmp_path / "seed.pool")}, "learn": str(tmp_path / "mine")}


def upstream_of(thought=THOUGHT, **options):
    upstream = Upstream(texts=script(thought=thought), **options)
    upstream.pause = 0.3
    return upstream


@pytest.fixture
def winning(monkeypatch):
    """One reply's units can't win a comparison."""
    monkeypatch.setattr(online, "compare_pools", lambda *_: PoolComparison(True, "it is let win"))


def learned(lessons, model="toy"):
    table = experience_of(Pool.load(lessons.pool(model))).table
    own = [n for n, labeller in enumerate(table.labellers) if labeller == SERVED]
    return [(bool(table.necessary[n]), round(float(table.chance[n]), 3), bool(table.partial[n])) for n in own]


def grown(pool, more):
    return online.grown(pool, Table.of(more, 300, keep_text=False))


async def one_lesson(seed):
    async with serving(upstream_of(), control=1.0, **seed) as proxy:
        await proxy.ask()
    lessons = proxy.proxy.settings.lessons
    line = lessons.waiting.read_text()
    lessons.waiting.unlink()
    return lessons, line


def logs(capfd):
    return [json.loads(line) for line in capfd.readouterr().err.splitlines() if '"learn' in line]


@pytest.mark.parametrize(
    ("options", "draw", "question", "expected"),
    [
        ({"control": 0.25}, 0.1, "How many?", [(True, 0.25, False), (False, 0.25, False)]),
        ({"shadow": True}, 0.9, "How many?", [(True, 1, False), (False, 1, False)]),
        ({"control": 0.25}, 0.9, "Explain it.", [(True, 1, True)]),
        ({"control": 0.25}, 0.1, "Explain it.", [(True, 1, False), (False, 0.25, False)]),
    ],
    ids=["drawn", "shadow", "held and steered", "held and drawn"],
)
@pytest.mark.usefixtures("winning")
async def test_a_check_counts_for_the_inverse_of_its_chance_of_running(
    seed, monkeypatch, options, draw, question, expected
):
    """A held thought's last check might have been ended halfway."""
    monkeypatch.setattr("surefoot.serve.dispatch.random.random", lambda: draw)
    async with serving(upstream_of(), **seed, **options) as proxy:
        await proxy.ask(question)
    lessons = proxy.proxy.settings.lessons
    assert stat.S_IMODE(lessons.waiting.stat().st_mode) == 0o600
    learner.learn_round(lessons)
    assert learned(lessons) == expected
    assert list(lessons.path.iterdir()) == [lessons.pool("toy")]
    assert experience_of(Pool.load(lessons.pool("toy"))).table.texts is None


async def test_a_steered_reply_that_could_have_been_ended_anywhere_is_not_stored(seed, monkeypatch):
    monkeypatch.setattr("surefoot.serve.dispatch.random.random", lambda: 0.9)
    async with serving(upstream_of(), control=0.25, **seed) as proxy:
        await proxy.ask()
    assert list(proxy.proxy.settings.lessons.path.iterdir()) == []


@pytest.mark.parametrize(
    ("action", "reason", "sure"),
    [
        ("abstain", "the request may need more than a first answer", 1),
        ("abstain", "the thought is inside a draft, a list or a formula", 0),
        ("keep", "it is too soon to ask", 0),
    ],
)
async def test_only_a_hold_from_the_start_makes_a_check_sure_to_run(seed, action, reason, sure):
    """The lesson has a threshold and no offsets, as those of earlier releases do."""
    fields = json.loads((await one_lesson(seed))[1])
    assert "threshold" not in fields
    for each in fields["decisions"]:
        each |= {"action": action, "reason": reason, "outcome": None}
        del each["start"]
    reply = Row("", 0, fields | {"status": "watched", "threshold": 0.8})
    assert len(list(online.units_in(reply, Steering.of().detector))) == sure


@pytest.mark.usefixtures("winning")
async def test_the_learned_pool_is_used_for_its_model_and_not_by_paper(seed):
    async with serving(upstream_of(models=["a/b", "c"]), model="a/b", control=1.0, check_seconds=0.05, **seed) as proxy:
        lessons, models = proxy.proxy.settings.lessons, proxy.proxy._models
        await proxy.ask()
        await until(lambda: lessons.waiting.exists() and lessons.waiting.stat().st_size)
        learner.learn_round(lessons)
        await proxy.logged("reloaded")
        asked = (("a/b", None), ("a/b", "careful"), ("a/b", "paper"), ("c", None))
        assert [len(models.steering([name], wish).pool) for name, wish in asked] == [202, 202, 200, 200]
        lessons.pool("a/b").unlink()
        await until(lambda: len(models.steering(["a/b"], None).pool) == 200)


@pytest.mark.parametrize("preset", ["default", "paper"])
async def test_nothing_is_learned_or_stored_of_unfamiliar_text(seed, preset):
    thought = f"The poem speaks of autumn rain falling softly over forgotten gardens. {RECHECK}"
    async with serving(upstream_of(thought), learn=seed["learn"], control=1.0) as proxy:
        await proxy.ask(surefoot=preset)
    assert list(proxy.proxy.settings.lessons.path.iterdir()) == []


@pytest.mark.usefixtures("winning")
async def test_a_round_that_is_done_again_or_has_broken_lines_adds_each_unit_once(seed):
    lessons, line = await one_lesson(seed)
    lacking = json.dumps({name: value for name, value in json.loads(line).items() if name != "decisions"})
    long = json.dumps(json.loads(line) | {"answer": "x" * (17 << 20)})
    for _ in range(2):
        lessons.waiting.write_text(f'{{"model": 1}}\n{lacking}\n{long}\n{line}{line[:200]}')
        learner.learn_round(lessons)
        assert len(learned(lessons)) == 2 and not lessons.batches()


@pytest.mark.usefixtures("winning")
async def test_the_replies_of_a_failed_round_wait_and_hold_up_no_other_model(seed, capfd):
    lessons, line = await one_lesson(seed)
    lessons.pool("toy").write_text("damaged")
    for other in ("second", "third"):
        lessons.waiting.write_text(line + json.dumps(json.loads(line) | {"model": other}) + "\n")
        learner.learn_round(lessons)
        assert [(each["event"], each["model"]) for each in logs(capfd)] == [
            ("learning_failed", "toy"),
            ("learned", other),
        ]
    assert (
        lessons.pool("toy").read_text() == "damaged" and [each.read_text() for each in lessons.batches()] == [line] * 2
    )
    lessons.pool("toy").unlink()
    learner.learn_round(lessons)
    assert len(learned(lessons)) == 2 and not lessons.batches()


async def test_replies_beyond_a_round_wait_for_the_next_but_do_not_pile_up(seed, monkeypatch, capfd):
    monkeypatch.setattr(learner, "MOST_REPLIES", 1)
    monkeypatch.setattr("surefoot.records.lessons.MOST_WAITING", 10)
    lessons, line = await one_lesson(seed)
    lessons.waiting.write_text(line * 2)
    learner.learn_round(lessons)
    lessons.waiting.write_text(line)
    assert [each.read_text() for each in lessons.batches()] == [line]
    learner.learn_round(lessons)
    assert not lessons.batches() and lessons.waiting.exists() and [each["replies"] for each in logs(capfd)] == [1, 1]


@pytest.mark.parametrize("name", ["batch.jsonl", "waiting.jsonl"])
async def test_the_users_files_stay_and_the_replies_of_the_first_release_are_learned(seed, name, capfd):
    (mine := Path(seed["learn"]) / "mine.pool").write_text("not for the proxy")
    lessons, line = await one_lesson(seed)
    file, record = lessons.path / name, (Path(__file__).parents[1] / "fixtures" / "v1.record.jsonl").read_text()
    for text in ('{"custom_id": 1}\n', "", record, f"{line}A note of mine\n"):
        file.write_text(text)
        lessons.waiting.write_text(line)
        learner.learn_round(lessons)
        assert file.read_text() == text and logs(capfd)[0]["replies"] == 1
    file.write_text(f"{line[:9]}\n{line}{line[:200]}")
    learner.learn_round(lessons)
    assert not file.exists() and logs(capfd)[0]["replies"] == 1 and mine.exists()


@pytest.mark.parametrize("telling", [True, False])
def test_units_wait_until_their_pool_beats_the_present_one(telling, tmp_path, monkeypatch):
    Pool.build(worded(100, 0, telling=False), keep_text=False).save(tmp_path / "first.pool")
    lessons, files = LearnFolder(tmp_path), {"pool": str(tmp_path / "first.pool")}
    monkeypatch.setattr(online, "units_in", lambda reply, _: [replace(reply.fields["unit"], labeller=SERVED)])
    replies = [Row("", 0, {"files": files, "unit": unit}) for unit in worded(120, 1, telling)]
    few, more = (online.learn(lessons, "toy", each) for each in (replies[:20], replies[20:22]))
    assert (
        not lessons.learned(".pool") and "it takes 30" in few["why"] and (more["untried"], "why" in more) == (22, False)
    )
    assert online.learn(lessons, "toy", replies)["used"] == telling
    assert [len(Pool.load(each)) for each in lessons.learned(".pool")] == [220] * telling
    assert lessons.untried("toy").exists() != telling


def test_the_oldest_learned_units_give_way_and_the_first_pool_stays(monkeypatch):
    monkeypatch.setattr(online, "MOST_UNITS", 30)
    pool = Pool.build(units(70, 30))
    for number in (1, 2):
        pool = grown(pool, [replace(unit, labeller=SERVED) for unit in units(15, 5, number)])
    ids = experience_of(pool).table.ids
    assert [sum(name.startswith(f"u{number}-") for name in ids) for number in (0, 1, 2)] == [100, 10, 20]


def test_a_rarely_drawn_unit_outweighs_its_fellows_and_not_the_first_pool():
    rare, *common = (replace(unit, labeller=SERVED) for unit in units(0, 10, seed=1))
    weights = experience_of(grown(Pool.build(units(70, 30)), [replace(rare, chance=0.001), *common])).table.weights
    assert weights[100] == pytest.approx(1000 * weights[101], rel=1e-3) == pytest.approx(weights[99], rel=0.02)


async def test_replies_stop_piling_up_if_nothing_takes_them(seed, monkeypatch):
    monkeypatch.setattr("surefoot.serve.observe.log.MOST_WAITING", 10)
    async with serving(upstream_of(), control=1.0, **seed) as proxy:
        await proxy.ask()
        await proxy.ask()
        await proxy.logged("learning_failed")
    assert proxy.proxy.settings.lessons.waiting.read_text().count("\n") == 1


def test_a_models_name_stays_inside_the_folder(tmp_path):
    files = {LearnFolder(tmp_path).pool(name) for name in ("../../x", "/m/X.gguf", "/m/x.gguf", "", "é" * 500)}
    assert len({file.name.lower() for file in files}) == 5 and {file.parent for file in files} == {tmp_path}


async def test_the_command_learns_beside_the_proxy_and_ends_with_it(seed, tmp_path):
    async with serving(upstream_of(), control=1.0, **seed) as proxy:
        await proxy.ask()
    flags = ("--learn", seed["learn"], "--pool", seed["steering"]["pool"])
    async with upstream_of() as upstream, running(tmp_path, "--upstream", upstream.url, *flags) as proxy:
        assert (await proxy.logged("learned"))[0]["untried"] == 2
        assert "Another proxy" in (await surefoot("serve", "--upstream", upstream.url, *flags))[2]
        proxy.process.send_signal(signal.SIGTERM)
        assert await proxy.process.wait() == 0
    assert "Traceback" not in proxy.log_file.read_text()


async def test_learning_needs_some_checks_to_run(tmp_path):
    code, _, err = await surefoot("serve", "--upstream=http://127.0.0.1:1", f"--learn={tmp_path}", "--control=0")
    assert code == 1 and "--control" in err
