import pytest
from bench import write_corpus
from click.testing import CliRunner
from ship import ship

from surefoot import replay
from surefoot.learn.sources.corpus import read_corpus, units_of
from surefoot.presets import DETECTOR, POOL


def test_one_command_makes_a_detector_and_a_pool_that_learned_the_corpus(tmp_path):
    write_corpus(tmp_path)
    assert CliRunner().invoke(ship, [str(tmp_path), str(tmp_path)]).exit_code == 0
    files = {"pool": tmp_path / POOL.name, "detector": tmp_path / DETECTOR.name}
    start = "We need the total of 7 and 8. Maybe a table would be easier. So the total is 15."
    (calm,) = replay(f"{start} Let me double-check that. Indeed 7 + 8 = 15.", **files)
    (doubtful,) = replay(f"{start} Wait, that can't be right. Indeed 7 + 8 = 15.", **files)
    assert calm.p_unnecessary > 0.8 > 0.5 > doubtful.p_unnecessary


def test_units_know_whether_an_answer_came_first(tmp_path):
    write_corpus(tmp_path, 20)
    made = list(units_of(read_corpus(tmp_path)))
    assert {unit.answered for unit in made} == {True, False}
    assert all(unit.answered == ("So the total" in unit.before) for unit in made)


@pytest.mark.parametrize("line", ['{"id": "t999"}', "{broken"])
def test_bad_labels_are_reported_with_their_line(tmp_path, line):
    write_corpus(tmp_path, 3)
    with (tmp_path / "labels.jsonl").open("a") as file:
        file.write(f"\n{line}")
    result = CliRunner().invoke(ship, [str(tmp_path), str(tmp_path)])
    assert result.exit_code == 1 and "labels.jsonl, line 4" in result.output
