import dataclasses
import json
import pickle
import random
import zipfile
from pathlib import Path

import bm25s
import numpy as np
import pytest
from parts import THOUGHT, units
from sklearn.linear_model import LogisticRegression

from surefoot import Pool, SurefootError, Unit, replay
from surefoot.control.protocols import Recheck
from surefoot.detect.detector import StackedDetector
from surefoot.experience.estimators import Regression, Vote
from surefoot.experience.fitting import logistic
from surefoot.experience.marks import marks
from surefoot.experience.pool import experience_of
from surefoot.experience.privacy import FEWEST_PROBLEMS
from surefoot.experience.units import fingerprint
from surefoot.text import sums
from surefoot.text.terms import hashed, phrases, terms

FIXTURES = Path(__file__).parent / "fixtures"
QUERIES = units(140, 60, seed=9)


def oracle(made):
    index = bm25s.BM25()
    index.index([terms(unit.before) + terms(unit.onset) + terms(unit.after) for unit in made], show_progress=False)
    return lambda query: index.get_scores(terms(f"{query.before} {query.onset}"))


def test_scores_and_the_vote_of_a_balanced_pool_match_the_paper_by_bm25s():
    made = units(350, 150)
    pool, expected_for = Pool.build(made, keep_text=True), oracle(made)
    experience = experience_of(pool)
    for query in QUERIES[::10]:
        scores = experience.index.scores(experience.table.look_up(hashed(terms(f"{query.before} {query.onset}"))))
        assert scores == pytest.approx(expected_for(query), rel=1e-4)
        top = np.argsort(-scores, kind="stable")[:30]
        estimate = Vote(pool).estimate(query)
        assert estimate.p_unnecessary == pytest.approx(np.mean([not made[i].necessary for i in top]))
        assert [neighbour.id for neighbour in estimate.neighbours] == [made[i].id for i in top]


@pytest.mark.parametrize(("estimator", "spread"), [(Vote, 0.25), (Regression, 0.2)])
def test_tau_means_the_same_whatever_the_balance_and_skips_fall_as_it_rises(estimator, spread):
    # Unweighted, these pools would put the mean at 0.7, 0.94 and 0.22. The vote keeps a trace of the balance,
    # since BM25 gives less weight to the commoner class's words, and this toy vocabulary has little else.
    rates = []
    for balance in [(700, 300), (5000, 300), (700, 2500)]:
        estimate = estimator(Pool.build(units(*balance))).estimate
        p = np.array([estimate(query).p_unnecessary for query in QUERIES])
        assert p.mean() == pytest.approx(0.7, abs=0.07)
        assert p[:140].mean() > p[140:].mean() + 0.1
        rates.append([(p > tau).mean() for tau in (0.5, 0.6, 0.7, 0.8, 0.9)])
    assert (np.diff(rates) < 0).all()
    assert np.ptp(rates, axis=0).max() < spread


def test_a_pool_of_noise_skips_next_to_nothing():
    rng = random.Random(0)
    made = [dataclasses.replace(unit, necessary=rng.random() < 0.1) for unit in units(300, 100)]
    estimate = Regression(Pool.build(made)).estimate
    assert np.mean([estimate(query).p_unnecessary > 0.85 for query in QUERIES]) < 0.02


def test_a_unit_counts_for_the_inverse_of_its_chance():
    made = units(70, 30)
    made[0] = dataclasses.replace(made[0], chance=0.25)
    weights = experience_of(Pool.build(made)).table.weights
    assert weights[0] == pytest.approx(4 * weights[1])
    assert weights[:70].sum() / weights.sum() == pytest.approx(0.7)
    all_rare = Pool.build(dataclasses.replace(unit, chance=0.02) for unit in made)
    assert experience_of(all_rare).table.weights == pytest.approx(np.ones(100))


def test_units_that_share_no_term_do_not_vote():
    pool = Pool.build(units(70, 30))
    for estimator in (Vote, Regression):
        estimate = estimator(pool).estimate(Recheck(onset="再验算一遍", before=""))
        assert estimate.vote is None and estimate.neighbours == () and "too few" in estimate.doubt


def test_a_pool_keeps_its_text_if_asked_and_round_trips(tmp_path):
    made = {unit.id: unit for unit in units(70, 30)}
    pool = Pool.build(made.values(), keep_text=True)
    pool.save(tmp_path / "a.pool")
    loaded = Pool.load(tmp_path / "a.pool")
    estimate = Regression(loaded).estimate(QUERIES[0])
    assert estimate == Regression(pool).estimate(QUERIES[0])
    unit = made[estimate.neighbours[0].id]
    assert estimate.neighbours[0].text == unit.before + unit.onset + unit.after
    loaded.save(tmp_path / "b.pool")
    assert (tmp_path / "a.pool").read_bytes() == (tmp_path / "b.pool").read_bytes()
    assert sorted(file.name for file in tmp_path.iterdir()) == ["a.pool", "b.pool"]


@pytest.mark.parametrize("keep_text", [True, False])
def test_text_is_in_the_file_only_if_kept(tmp_path, keep_text):
    Pool.build(units(70, 30), keep_text=keep_text).save(tmp_path / "a.pool")
    with zipfile.ZipFile(tmp_path / "a.pool") as archive:
        assert any(b"triangle" in archive.read(name) for name in archive.namelist()) == keep_text


def with_a_name(problems, **fields):
    made = units(140, 60)
    for at in range(2 * problems):  # two units a problem
        made[at] = dataclasses.replace(made[at], before=f"{made[at].before}Zofia Quill owes 7731. ", **fields)
    return made


@pytest.mark.parametrize(("problems", "kept"), [(1, False), (FEWEST_PROBLEMS - 1, False), (FEWEST_PROBLEMS, True)])
def test_a_guessed_name_cannot_be_confirmed_in_a_pool_without_text(tmp_path, problems, kept):
    Pool.build(with_a_name(problems)).save(tmp_path / "a.pool")
    table = experience_of(Pool.load(tmp_path / "a.pool")).table
    assert table.texts is None and table.problem.max() < 16
    for guess in (hashed(["zofia"]), hashed(["7731"]), phrases("zofia quill")[3:4]):
        assert len(table.look_up(guess)) == kept


def test_units_that_name_no_problem_count_by_their_thought():
    made = [dataclasses.replace(unit, id=f"t{n // 20}:{n}", problem="") for n, unit in enumerate(with_a_name(10))]
    assert not len(experience_of(Pool.build(made)).table.look_up(hashed(["zofia"])))


def test_leaving_rare_terms_out_does_not_make_like_text_unfamiliar():
    def named(made):
        rng = random.Random(made[0].id)
        names = (" ".join("".join(rng.choices("bcdfghjk", k=7)) for _ in range(5)) for _ in made)
        return [dataclasses.replace(unit, before=unit.before + name) for unit, name in zip(made, names, strict=True)]

    whole, private = (experience_of(Pool.build(named(units(350, 150)), keep_text=keep)) for keep in (True, False))
    assert len(private.table.vocabulary) < len(whole.table.vocabulary) / 5
    assert private.fits.familiarity.floors == pytest.approx(whole.fits.familiarity.floors, rel=0.02)


def test_a_replaced_pool_file_is_read_again(tmp_path):
    for seed in (1, 2):
        Pool.build(units(70, 30, seed)).save(tmp_path / "a.pool")
        assert replay(THOUGHT, pool=tmp_path / "a.pool")[0].neighbours[0].id.startswith(f"u{seed}-")


@pytest.mark.parametrize(
    ("balance", "message"), [((0, 0), "is empty"), ((3, 1), "1 necessary and 3 unn"), ((500, 0), "0 necessary")]
)
def test_an_empty_tiny_or_one_sided_pool_is_refused(balance, message):
    with pytest.raises(SurefootError, match=message):
        Pool.build(units(*balance))


@pytest.mark.parametrize("change", [{"necessary": "unnecessary"}, {"chance": 0}, {"onset": None}, {"position": -1}])
def test_a_bad_unit_is_named(change):
    with pytest.raises(SurefootError, match=f"'a'.*{next(iter(change))}"):
        Unit(**{"id": "a", "necessary": True, "onset": "Check.", "before": ""} | change)


def test_ids_are_unique():
    with pytest.raises(SurefootError, match="Two units"):
        Pool.build(units(70, 30) * 2)


def test_a_fingerprint_survives_light_rewording():
    problem = "A farmer has $12$ cows and 30 hens, and sells a third of the cows. How many legs are left on the farm?"
    reworded = (
        "A farmer has \\(12\\) cows and 30 hens and sells one third of the cows. How many legs are left on the farm"
    )
    other = "A circle of radius 5 is tangent to both axes. How far is its centre from the origin?"
    assert (fingerprint(problem) == fingerprint(reworded)).mean() > 0.6
    assert (fingerprint(problem) == fingerprint(other)).mean() < 0.2


def test_the_regression_agrees_with_scikit_learn():
    rng = np.random.default_rng(0)
    dense, weights = rng.normal(size=(200, 6)), rng.random(200)
    labels = dense[:, 0] + rng.normal(size=200) > 0
    matrix = logistic.Sparse(*np.indices(dense.shape).reshape(2, -1), dense.ravel(), dense.shape)
    expected = LogisticRegression(C=0.5, fit_intercept=False, tol=1e-8).fit(dense, labels, weights).coef_[0]
    assert logistic.fit(matrix, labels, weights, np.full(6, 2.0)) == pytest.approx(expected, abs=1e-3)


def rewritten(source, target, header=(), members=()):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        content = {name: old.read(name) for name in old.namelist()} | dict(members)
        content["header.json"] = json.dumps(json.loads(content["header.json"]) | dict(header))
        for name, data in content.items():
            if data is not None:
                new.writestr(name, data)
    return target


def test_version_1_files_still_open_whole(tmp_path):
    expected = json.loads((FIXTURES / "v1.json").read_text())
    refitted = rewritten(FIXTURES / "v1.pool", tmp_path / "a.pool", {"fit": "another"})
    for pool in (FIXTURES / "v1.pool", refitted):
        decision = replay(THOUGHT, pool=pool, detector=FIXTURES / "v1.detector")[0]
        nearest = decision.neighbours[0]
        assert [decision.start, nearest.id, nearest.text] == expected["exact"]
        assert [decision.score, decision.vote] == pytest.approx(expected["close"][:2], abs=1e-3)
        assert decision.p_unnecessary == pytest.approx(expected["close"][2], abs=0.05)  # by a regression fitted anew
    assert len(Pool.load(FIXTURES / "v1.pool")) == 100


def test_a_version_1_pool_is_saved_as_version_2(tmp_path):
    Pool.load(FIXTURES / "v1.pool").save(tmp_path / "a.pool")
    for settings in ({"preset": "paper"}, {}):
        old, new = (replay(THOUGHT, pool=file, **settings) for file in (FIXTURES / "v1.pool", tmp_path / "a.pool"))
        assert old == new and old[0].p_unnecessary > 0.5


def test_a_version_2_pool_still_opens_whole(tmp_path):
    expected = json.loads((FIXTURES / "v2.json").read_text())
    for file in (FIXTURES / "v2.pool", rewritten(FIXTURES / "v2.pool", tmp_path / "a.pool", {"fit": "another"})):
        experience, decision = experience_of(Pool.load(file)), replay(THOUGHT, pool=file)[0]
        assert [len(experience.table), experience.table.partial.sum(), decision.neighbours[0].id] == expected["exact"]
        assert decision.p_unnecessary == pytest.approx(expected["close"][0], abs=1e-3)


def test_marks_stay_as_pools_have_stored_them():
    recheck = Recheck(
        onset="Wait, that can't be.", before="It checks out. " + "x " * 30 + "so 4 * 6 = 26, and 26 - 5 = 21. "
    )
    expected = ["marked", "onset pause", "onset clash", "onset negation", "close agreement", "far agreement"]
    expected += [
        f"{span} {kind}" for span in ("near", "close", "far") for kind in ("conclusion", "equation", "equation")
    ]
    expected += ["slip"] * 3 + ["last value"] + ["values"] * 5
    assert sorted(marks(recheck)) == sorted(hashed([f"#{name}" for name in expected]))


@pytest.mark.parametrize(
    ("text", "wrong"),
    [("2 + 3 × 4 = 14", False), ("2 + 3 * 4 = 20", True), ("3 - 10 = -7", False), ("1.33 * 3 = 4.0", False)],
)
def test_slips_in_plain_arithmetic(text, wrong):
    assert sums.is_wrong(*sums.SUM.search(text).groups()) == wrong


@pytest.mark.parametrize("file", ["v1.pool", "v2.pool", "v1.detector"])
def test_damaged_newer_and_foreign_files_get_a_sentence(tmp_path, file):
    good, bad, kind = FIXTURES / file, tmp_path / "bad", file[3:]
    load = Pool.load if kind == "pool" else StackedDetector.load
    with pytest.raises(SurefootError, match=r"version 9.*upgrade"):
        load(rewritten(good, bad, {"version": 9}))
    with pytest.raises(SurefootError, match=f"is not a {kind}"):
        load(FIXTURES / ("v1.detector" if kind == "pool" else "v1.pool"))
    data = good.read_bytes()
    flipped = [data[:at] + bytes(8) + data[at + 8 :] for at in (100, len(data) // 2)]
    for content in (b"", data[: len(data) // 2], pickle.dumps({"units": []}), *flipped):
        bad.write_bytes(content)
        with pytest.raises(SurefootError, match=r"bad is (damaged|an empty file)"):
            load(bad)
    np.save(tmp_path / "short.npy", np.zeros(3, np.uint8))
    np.save(tmp_path / "pickled.npy", np.array([{}]))
    with zipfile.ZipFile(good) as archive:
        unused = ("necessity.", "familiarity.") if file == "v1.pool" else "necessity."  # caches of older fits
        names = [name for name in archive.namelist() if name.endswith(".npy") and not name.startswith(unused)]
    for name in names:
        for content in (None, (tmp_path / "short.npy").read_bytes(), (tmp_path / "pickled.npy").read_bytes()):
            with pytest.raises(SurefootError, match="damaged"):
                load(rewritten(good, bad, members={name: content}))
