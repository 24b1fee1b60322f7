"""What `serve --learn` makes of audits."""

from pathlib import Path

import numpy as np
import pytest
from harness import serving, until
from test_auditing import UNSTEERED, engine, steered

from surefoot.cli import learner
from surefoot.errors import SurefootError
from surefoot.learn.policy.doubting import taught
from surefoot.settle.doubts import SIZE, Doubts

FIXTURE = Path(__file__).parents[1] / "fixtures" / "v1.doubts"


def endings(seed, count, harm, noise=0.0, problems=None):
    """One in five is of a sort that shows in the first three inputs, and is harmed with that chance."""
    random = np.random.default_rng(seed)
    grounds, of_sort = random.normal(size=(count, SIZE)), random.random(count) < 0.2
    grounds[of_sort, :3] += 3
    excess = random.choice([-1.0, 0.0, 1.0], count, p=[noise, 1 - 2 * noise, noise])
    excess[of_sort & (random.random(count) < harm)] = 1
    marks = [{"kind": "maths", "problems": n % (problems or count), "ids": seed << 20 | n} for n in range(count)]
    rows = zip(marks, grounds.tolist(), excess.tolist(), strict=True)
    return [mark | {"grounds": own, "excess": change} for mark, own, change in rows], grounds, of_sort


@pytest.mark.parametrize("seed", range(3))
def test_the_endings_that_change_answers_are_held_back_and_few_others(seed):
    doubt = taught(Doubts(), endings(seed, 600, 0.7)[0]).held["maths"]
    _, unseen, of_sort = endings(9, 1000, 0)
    assert doubt.holds(unseen[of_sort]).mean() > 0.75 and doubt.holds(unseen[~of_sort]).mean() < 0.1


@pytest.mark.parametrize(("harm", "noise", "problems"), [(0, 0, None), (0, 0.15, None), (1, 0, 4)])
def test_neither_noise_nor_a_few_requests_sent_often_make_a_doubt(harm, noise, problems):
    assert not taught(Doubts(), endings(0, 600, harm, noise, problems)[0]).held


def test_an_audit_counts_once_and_a_doubt_lapses_with_its_evidence(monkeypatch):
    monkeypatch.setattr("surefoot.learn.policy.doubting.MOST_AUDITS", 400)
    harmful = endings(0, 300, 1)[0]
    twice = taught(taught(Doubts(), harmful), [*harmful, {"kind": "maths"}, harmful[0] | {"grounds": [1.0], "ids": -1}])
    assert len(twice.audited["maths"].ids) == 300 and twice.held
    assert not taught(twice, endings(1, 400, 0)[0]).held


def test_version_1_opens_whole_and_a_damaged_file_is_refused(tmp_path):
    doubts, (given, grounds, of_sort) = Doubts.load(FIXTURE), endings(0, 60, 1)
    assert doubts.audited["maths"].excess.tolist() == [each["excess"] for each in given]
    assert doubts.held["maths"].holds(grounds)[of_sort].all()
    (tmp_path / "cut.doubts").write_bytes(FIXTURE.read_bytes()[:-99])
    with pytest.raises(SurefootError, match="damaged"):
        Doubts.load(tmp_path / "cut.doubts")


async def test_a_proxy_stops_making_the_ending_that_audits_found_harmful(tmp_path, monkeypatch):
    monkeypatch.setattr(learner, "_SETTLE_SECONDS", 0)
    options = {"audit": 1, "guard": False, "learn": str(tmp_path), "control": 0.001, "check_seconds": 0.05}
    monkeypatch.setattr("surefoot.serve.dispatch.random.random", lambda: 0.5)
    async with serving(upstream := engine(unsteered=UNSTEERED), **options) as proxy:
        lessons = proxy.proxy.settings.lessons
        for number, name in enumerate("abcdefgh", 1):
            assert (await steered(proxy, upstream, question=f"How many, {name}?")).report["steered"]
            await proxy.logged("audit", number)
        await until(lambda: lessons.waiting.read_text().count("\n") == 8)
        assert "How many" not in lessons.waiting.read_text()
        learner.learn_round(lessons)
        await proxy.logged("reloaded")
        upstream.pause = 0.2
        assert (await proxy.ask("How many, z?")).said == ("watched", "nothing_to_skip")
        assert (await steered(proxy, upstream, headers={"X-Surefoot": "paper"})).report["steered"]
