"""A learned pool is used only if it beats the present one."""

import random
from dataclasses import replace
from itertools import cycle

import numpy as np
import pytest
from bench import adder, arun, sums
from parts import units
from scripted import Scripted

from surefoot import Pool
from surefoot.experience.estimators import Regression
from surefoot.experience.pool import experience_of
from surefoot.experience.table import Table
from surefoot.learn.train.comparison import compare_pools
from surefoot.presets import Steering
from surefoot.records.outputs import WRITTEN
from surefoot.report.statistics import Share


def worded(count, seed, telling=True):
    """A problem each. If they are `telling`, the onset gives the outcome away, and otherwise nothing does."""
    rng, made = random.Random(seed), []
    for number, unit in enumerate(units(count, 0, seed)):
        necessary = rng.random() < 0.35
        onset = "Oh dear, that is off." if necessary else "All good, one more look."
        changes = {"problem": f"{rng.random()} {rng.random()}", "after": f" It gives {rng.random()} {'z' * number}."}
        made.append(replace(unit, necessary=necessary, onset=onset if telling else unit.onset, **changes))
    return made


def test_the_present_pool_is_asked_as_it_would_be_in_use():
    steering, asked = Steering.of(), [*units(10, 10), replace(units(1, 0, 1)[0], before="No, wait. Wait, wrong!")]
    expected = [Regression(steering.pool).estimate(unit).p_unnecessary for unit in asked]
    known = experience_of(steering.pool)
    assert known.fits.regression.of_units(known.table, Table.of(asked, 300, False)) == pytest.approx(expected, abs=1e-5)
    assert np.std(expected) > 0.01


def test_a_pool_wins_only_by_predicting_better():
    blind, good = Pool.build(worded(100, 0, telling=False)), Pool.build(worded(100, 1))
    assert compare_pools(good, blind).wins
    assert not compare_pools(blind, good).wins and not compare_pools(good, Pool.build(worded(300, 2))).wins


def test_noise_does_not_beat_a_pool_that_is_sure_and_wrong():
    present = Pool.build(replace(unit, necessary="Just" in unit.onset) for unit in worded(200, 0, telling=False))
    assert not any(compare_pools(Pool.build(worded(300, seed, telling=False)), present).wins for seed in range(1, 31))


def test_a_lucky_auc_is_no_win(monkeypatch):
    monkeypatch.setattr("surefoot.learn.train.comparison.auc_within_models", lambda *_: Share(0.58, (0.52, 0.64)))
    assert not compare_pools(Pool.build(worded(100, 1)), Pool.build(worded(100, 0, telling=False))).wins


def test_knowing_a_problem_by_heart_is_no_prediction():
    repeated = [replace(unit, id=f"{unit.id}-{n}") for unit in worded(60, 1, telling=False) for n in range(8)]
    verdict = compare_pools(Pool.build(repeated), Pool.build(worded(100, 0, telling=False)))
    assert not verdict.wins and "on 60 held-out problems" in verdict.why


@pytest.mark.parametrize("problems", [[f"Problem {n}" for n in range(29)], [""]])
def test_too_little_to_tell_is_no_win(problems):
    challenger = Pool.build(replace(unit, problem=each) for unit, each in zip(worded(200, 1), cycle(problems)))
    verdict = compare_pools(challenger, Pool.build(worded(100, 0, telling=False)))
    assert not verdict.wins and "to tell" in verdict.why


def test_problems_that_the_present_pool_has_are_no_test():
    taught = worded(100, 1)
    present = Pool.build(replace(unit, necessary=not unit.necessary) for unit in taught)
    assert "0 new problems" in compare_pools(Pool.build(taught), present).why


@pytest.fixture
def shipped(tmp_path, monkeypatch):
    """One that knows nothing, and is quick to fit again."""
    Pool.build(worded(60, 0, telling=False), keep_text=False).save(tmp_path / "shipped.pool")
    monkeypatch.setattr("surefoot.cli.learn.SHIPPED", tmp_path / "shipped.pool")
    return tmp_path / "shipped.pool"


async def test_learn_gives_the_shipped_pool_until_its_own_is_better(shipped, tmp_path):
    pool = tmp_path / "c" / "experience.pool"
    async with Scripted("vllm", adder) as server:
        words = ("learn", "--engine", server.url, "--problems", sums(tmp_path, 45), "--out", tmp_path / "c")
        ran = await arun(*words, "--limit", 2)
        assert ran.code == 0 and "--pool" not in ran.out and pool.read_bytes() == shipped.read_bytes()
        ran = await arun(*words)
        assert ran.code == 0 and f"serve --upstream {server.url} --pool {pool}" in ran.out
        assert len(Pool.load(pool)) > 60 and experience_of(Pool.load(pool)).table.texts is None
        (tmp_path / "c" / WRITTEN).unlink()  # as the first release left it
        (tmp_path / "c" / "surefoot.policy").unlink()
        assert (await arun(*words)).code == 0


async def test_a_pool_that_stands_alone_is_written_and_not_recommended_on_too_little(shipped, tmp_path, monkeypatch):
    monkeypatch.setattr("surefoot.learn.train.comparison.FEWEST_PROBLEMS", 37)
    async with Scripted("vllm", adder) as server:
        ran = await arun(
            "learn", "--engine", server.url, "--problems", sums(tmp_path, 36), "--out", tmp_path, "--alone"
        )
    assert ran.code == 0 and "--pool" not in ran.out and len(Pool.load(tmp_path / "experience.pool")) == 36


async def test_learn_replaces_no_pool_of_the_users(shipped, tmp_path):
    Pool.build(units(21, 9, seed=5)).save(pool := tmp_path / "experience.pool")
    mine, file = pool.read_bytes(), sums(tmp_path, 1)
    async with Scripted("vllm", adder) as server:
        words = ("--engine", server.url, "--problems", file, "--out", tmp_path)
        assert "--overwrite" in (await arun("learn", *words)).err and not server.prompts
        await arun("collect", *words)
        assert "--overwrite" in (await arun("learn", *words)).err and pool.read_bytes() == mine
        assert "an input" in (await arun("learn", *words, "--problems", tmp_path / "traces.jsonl", "--overwrite")).err
        assert (await arun("learn", *words, "--overwrite")).code == 0 and pool.read_bytes() == shipped.read_bytes()
