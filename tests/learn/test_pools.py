import json
import random
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from bench import rows_of, run, write_corpus, write_rows
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from surefoot import Pool, replay
from surefoot.experience import combine
from surefoot.experience.pool import experience_of
from surefoot.experience.table import Table
from surefoot.learn.sources.corpus import read_corpus, units_of
from surefoot.learn.train.health import auc_within_models, shortcomings
from surefoot.learn.train.pools import merge_units


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("corpus"), 330)


@pytest.fixture(scope="module")
def units(folder):
    return list(units_of(read_corpus(folder)))


def table_of(path):
    return experience_of(Pool.load(path)).table


def part(folder, into, rows):
    into.mkdir()
    (into / "traces.jsonl.gz").write_bytes((folder / "traces.jsonl.gz").read_bytes())
    write_rows(into / "labels.jsonl", rows)
    return into


def test_adding_and_merging_give_the_pool_that_one_build_does(folder, tmp_path):
    labels = rows_of(folder / "labels.jsonl")
    first, second = part(folder, tmp_path / "a", labels[:200]), part(folder, tmp_path / "b", labels[150:])
    whole, grown, other, merged = (tmp_path / f"{name}.pool" for name in "wgom")
    for source, out, *more in ((folder, whole), (first, grown), (second, other)):
        assert run("pool", "build", source, "--out", out, "--text", *more).code == 0
    run("pool", "merge", grown, other, "--out", merged, "--text")
    run("pool", "build", second, "--out", grown, "--add", "--text")
    assert grown.read_bytes() == whole.read_bytes()
    assert table_of(merged).ids == table_of(whole).ids
    text = "So the total is 15. Let me double-check that. Fine."
    assert replay(text, pool=merged)[0].p_unnecessary == replay(text, pool=whole)[0].p_unnecessary


def test_without_text_a_recheck_that_is_added_again_still_counts_once(folder, tmp_path):
    labels = rows_of(folder / "labels.jsonl")
    first, second = part(folder, tmp_path / "a", labels[:200]), part(folder, tmp_path / "b", labels[150:])
    run("pool", "build", first, "--out", tmp_path / "grown")
    run("pool", "build", second, "--out", tmp_path / "grown", "--add")
    before = table_of(tmp_path / "grown").ids
    run("pool", "build", second, "--out", tmp_path / "grown", "--add")
    assert sorted(table_of(tmp_path / "grown").ids) == sorted(set(before))


def test_text_is_kept_only_when_asked_and_adding_removes_none(folder, tmp_path):
    labels, out = rows_of(folder / "labels.jsonl"), tmp_path / "p"
    first, second = part(folder, tmp_path / "a", labels[:100]), part(folder, tmp_path / "b", labels[100:120])
    run("pool", "build", first, "--out", out)
    assert table_of(out).texts is None
    run("pool", "build", first, "--out", out, "--text", "--overwrite")
    texts = table_of(out).texts
    run("pool", "build", second, "--out", out, "--add")
    assert all(map(any, texts)) and len(table_of(out)) > len(texts)
    kept = list(filter(any, table_of(out).texts))
    assert all(each in texts for each in kept) and len(kept) > len(texts) / 2
    for name, *flags in (("plain",), ("worded", "--text")):
        run("pool", "merge", out, "--out", tmp_path / name, *flags)
        assert bool(table_of(tmp_path / name).texts) == bool(flags)
    run("pool", "build", second, "--out", out, "--add", "--no-text")
    assert table_of(out).texts is None


def test_of_two_additions_at_once_one_is_refused(folder, tmp_path, monkeypatch):
    labels, out, link = rows_of(folder / "labels.jsonl"), tmp_path / "p", tmp_path / "link"
    first, second = part(folder, tmp_path / "a", labels[:100]), part(folder, tmp_path / "b", labels[100:200])
    link.symlink_to(out)
    rivals = []

    def merge_beside_a_rival(*given, **shaping):
        words = [sys.executable, "-m", "surefoot", "pool", "build", second, "--out", link, "--add"]
        rivals.append(subprocess.run(words, capture_output=True, text=True, check=False))
        return merge_units(*given, **shaping)

    with monkeypatch.context() as patch:
        patch.setattr("surefoot.cli.pool.merge_units", merge_beside_a_rival)
        assert run("pool", "build", first, "--out", out, "--add").code == 0
    assert rivals[0].returncode == 1 and "Another command is writing" in rivals[0].stderr
    run("pool", "build", second, "--out", tmp_path / "other")
    assert run("pool", "merge", tmp_path / "other", "--out", link, "--add").code == 0
    assert {"t0", "t199"} <= {name.partition(":")[0] for name in table_of(out).ids} and link.is_symlink()


def test_units_are_grouped_by_problem_even_without_its_text(folder):
    traces = read_corpus(folder)[:20]
    for trace in traces:
        trace.problem = ""
    assert len(set(Table.of(units_of(traces), 300, False).groups)) == 20


def test_the_papers_size_and_balance(folder, tmp_path):
    assert (
        "Warning: there"
        not in run("pool", "build", folder, "--out", tmp_path / "p", "--balance", "7:3", "--size", 200).err
    )
    table = table_of(tmp_path / "p")
    assert (len(table), table.necessary.sum()) == (200, 60) and np.allclose(table.weights, 1)
    assert "too few" in run("pool", "build", folder, "--out", tmp_path / "q", "--balance", "7:3", "--size", 9000).err
    assert run("pool", "build", folder, "--out", tmp_path / "p", "--balance", "7").code == 2


def test_the_later_label_counts_and_a_shared_id_is_no_duplicate(units):
    a, b = units[0], replace(units[5], id=units[0].id)
    tables = [Table.of([each], 300, True) for each in (a, b, replace(a, id="again", necessary=not a.necessary))]
    table, relabelled = combine.distinct(combine.joined(tables))
    assert (table.ids, table.necessary.tolist(), relabelled) == ([a.id, "again"], [b.necessary, not a.necessary], 1)
    assert len(set(combine.distinct(combine.joined(tables[:2]))[0].ids)) == 2


@settings(max_examples=25)
@given(st.integers(1, 9), st.integers(30, 200), st.randoms(use_true_random=True))
def test_thinning_meets_its_balance_whatever_the_order(units, tenths, size, shuffler):
    some = list({(unit.before, unit.onset, unit.after): unit for unit in units[:90]}.values())
    first, second = (
        combine.thinned(Table.of(u, 300, False), tenths / 10, size) for u in (some, shuffler.sample(some, len(some)))
    )
    assert set(first.ids) == set(second.ids) and len(first) <= size
    assert abs((~first.necessary).sum() - tenths / 10 * len(first)) <= 1


def test_info_tells_a_pool_that_predicts_from_one_that_does_not(folder, units, tmp_path):
    run("pool", "build", folder, "--out", tmp_path / "p")
    good = run("pool", "info", tmp_path / "p", "--json").json
    assert good["auc"]["regression"]["value"] > 0.95 and good["auc"]["vote"]["value"] > 0.8 and not good["warnings"]
    shuffler = random.Random(0)
    noise = {unit.problem: shuffler.random() < 0.3 for unit in units}  # which a split by unit would learn
    Pool.build(replace(unit, necessary=noise[unit.problem]) for unit in units).save(tmp_path / "p")
    assert "as if by chance" in run("pool", "info", tmp_path / "p").out


def test_small_and_one_sided_pools_are_warned_of(units):
    calm, alarmed = ([unit for unit in units if unit.necessary == label] for label in (False, True))
    (small,) = shortcomings(Table.of(calm[:21] + alarmed[:9], 300, False))
    assert "too small" in small and "one-sided" in shortcomings(Table.of(calm + alarmed[:3], 300, False))[1]


def test_the_auc_is_scikit_learns_and_a_models_name_earns_nothing(units):
    table, everything = Table.of(units, 300, False), np.arange(len(units))
    scores = np.random.default_rng(0).integers(5, size=len(units)) - 1.0 * table.necessary
    assert auc_within_models(table, everything, scores).value == pytest.approx(roc_auc_score(~table.necessary, scores))
    weak = table.necessary | (everything % 5 == 0)
    assert auc_within_models(replace(table, models=[str(each) for each in weak]), everything, -1.0 * weak).value == 0.5


def test_search(folder, tmp_path):
    run("pool", "build", folder, "--out", tmp_path / "p")
    found = run("pool", "search", tmp_path / "p", "-", "--top", 2, "--json", stdin="Wait, that can't be right.").json
    assert found["vote"] == 0 and [each["label"] for each in found["neighbours"]] == ["necessary"] * 2
    assert "Too few" in run("pool", "search", tmp_path / "p", "zebra").out
    assert "Vote: " in run("pool", "search", "So x = 3. Let me verify that.").out


def test_a_failed_build_replaces_nothing(folder, tmp_path):
    out, few = tmp_path / "p", part(folder, tmp_path / "few", rows_of(folder / "labels.jsonl")[:3])
    run("pool", "build", folder, "--out", out)
    before = out.read_bytes()
    assert "needs at least" in run("pool", "build", few, "--out", out, "--overwrite").err
    assert "can't be merged" in run("pool", "build", few, "--out", out, "--add", "--window", 100).err
    assert "not a surefoot pool" in run("pool", "build", folder, "--out", few / "labels.jsonl", "--add").err
    assert run("pool", "build", folder, "--out", out, "--add", "--overwrite").code == 2
    assert out.read_bytes() == before and sorted(path.name for path in tmp_path.iterdir()) == ["few", "p"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"id": "nobody"}, "no trace with the id"),
        ({"rethinks": [[5, 9999]]}, "no span"),
        ({"rechecks": [{"onsets": [], "end": 1, "outcome": "necessary"}]}, "no onset"),
        ({"rechecks": [{"onsets": [[0, 1]], "end": 1, "outcome": "maybe"}]}, "outcome"),
        ({"id": "t0"}, "other labels"),
    ],
)
def test_bad_labels_name_their_line(change, cause, folder, tmp_path):
    first, second = rows_of(folder / "labels.jsonl")[:2]
    bad = part(folder, tmp_path / "bad", [])
    (bad / "labels.jsonl").write_text(f"\ufeff{json.dumps(first)}\r\n\r\n{json.dumps(second | change)}", newline="")
    ran = run("pool", "build", bad, "--out", tmp_path / "p")
    assert ran.code == 1 and "labels.jsonl, line 3" in ran.err and cause in ran.err
