"""No command replaces what it did not write, and what it writes is its owner's alone."""

import os
import shutil
import stat
import threading
from pathlib import Path

import pytest
from bench import arun, run, write_corpus
from scripted import Scripted
from toy import Toy, problems

from surefoot.cli.report import REPORTS
from surefoot.errors import SurefootError
from surefoot.records import atomic
from surefoot.records.outputs import WRITTEN
from surefoot.serve.observe.log import check_record

FIXTURES = Path(__file__).parent / "fixtures"
WRITERS = {
    "pool build": "--out",
    "pool merge": "--out",
    "detector train": "--out",
    "analyze": "--html",
    "agree": "--export",
}


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.fixture
def corpus(tmp_path):
    (tmp_path / "corpus").mkdir()
    return write_corpus(tmp_path / "corpus", 40)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("command", WRITERS)
def test_a_named_file_is_private_and_is_replaced_only_when_told(command, corpus, tmp_path):
    source, out, link = FIXTURES / "v2.pool" if "merge" in command else corpus, tmp_path / "out", tmp_path / "link"
    words = (*command.split(), source, WRITERS[command])
    assert run(*words, out).code == 0 and mode(out) == 0o600
    written, before = out.read_bytes(), contents(tmp_path)
    assert "--overwrite" in run(*words, out).err and contents(tmp_path) == before
    out.write_text("mine")
    out.chmod(0o640)
    link.symlink_to(out)
    assert run(*words, link).code == 1 and out.read_text() == "mine"
    assert run(*words, link, "--overwrite").code == 0
    assert link.is_symlink() and mode(out) == 0o640 and out.read_bytes() == written
    assert sorted(path.name for path in tmp_path.iterdir()) == ["corpus", "link", "out"]


@pytest.mark.parametrize("command", WRITERS)
def test_an_input_is_never_an_output_and_a_refusal_comes_before_any_is_read(command, corpus, tmp_path):
    (file := corpus / "labels.jsonl").write_text("broken")
    words = (*command.split(), file if "merge" in command else corpus, WRITERS[command])
    (tmp_path / "soft").symlink_to(file)
    (tmp_path / "hard").hardlink_to(file)
    (tmp_path / "mine").write_text("mine")
    before = contents(tmp_path)
    for out in (file, tmp_path / "soft", tmp_path / "hard"):
        assert "is an input" in run(*words, out, "--overwrite").err
    assert "is there already" in run(*words, tmp_path / "mine").err
    assert "no folder" in run(*words, tmp_path / "gone" / "out").err and contents(tmp_path) == before


def test_a_file_that_appears_during_the_work_stays(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr("surefoot.cli.pool.notify", lambda _: (tmp_path / "out").write_text("mine"))
    assert run("pool", "build", corpus, "--out", tmp_path / "out").code == 1
    assert (tmp_path / "out").read_text() == "mine"


async def test_an_evaluation_is_private_and_leaves_the_users_files(tmp_path):
    out, file = tmp_path / "out", problems(tmp_path)
    async with Scripted("vllm", Toy()) as server:
        words = ("eval", "--engine", server.url, "--benchmark", file, "--out")
        for name in REPORTS:
            (tmp_path / name).write_text("mine")
            before = contents(tmp_path)
            assert f"{name} is there already" in (await arun(*words, tmp_path)).err and contents(tmp_path) == before
            (tmp_path / name).unlink()
        for name in ("report.csv", "problems.jsonl"):
            assert "is an input" in (await arun(*words, out, "--benchmark", out / name, "--overwrite")).err
        assert not server.prompts and (await arun(*words, out)).code == 0
        assert {mode(path) - 0o100 * path.is_dir() for path in (out, *out.rglob("*"))} == {0o600}
        first = (out / "report.md").read_text("utf-8")
        (out / "report.md").chmod(0o644)
        assert (await arun(*words, out, "--samples", 2)).code == 0
        assert (out / "report.md").read_text("utf-8") != first and mode(out / "report.md") == 0o644
        (out / "report.md").write_text("mine")
        assert (await arun(*words, out)).code == 1 and (await arun(*words, out, "--overwrite")).code == 0


@pytest.mark.parametrize(
    ("command", "fixture", "name"),
    [*(("report", "v1.run", name) for name in REPORTS), ("analyze", "v1.corpus", "analysis.html")],
)
def test_a_folders_own_pages_are_made_again_unless_someone_changed_them(command, fixture, name, tmp_path):
    folder = shutil.copytree(FIXTURES / fixture, tmp_path / "folder")
    (file := folder / name).write_text("mine")
    assert run(command, folder).code == 1 and run(command, folder, "--json").code == 0 and file.read_text() == "mine"
    assert run(command, folder, "--overwrite").code == 0 and run(command, folder).code == 0
    (folder / WRITTEN).unlink()  # as the first release left it
    assert run(command, folder).code == 0
    file.write_bytes(annotated := file.read_bytes() + b"A note of mine")
    assert "--overwrite" in run(command, folder).err and file.read_bytes() == annotated


def test_a_record_is_added_only_to_a_record(tmp_path):
    file, record = tmp_path / "file", (FIXTURES / "v1.record.jsonl").read_bytes()
    for start in (b"", record, record[:9], record[:50] + b"\n" + record):
        file.write_bytes(start)
        check_record(str(file))
    for mine in (b'{"problem": "1 + 1"}', b"\n\nnotes", b'{\n "a": 1\n}', (FIXTURES / "v2.pool").read_bytes()):
        file.write_bytes(mine)
        with pytest.raises(SurefootError, match="is no record"):
            check_record(str(file))
        assert file.read_bytes() == mine


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    writer = threading.Thread(target=atomic.write, args=(pipe, b"page"))
    writer.start()
    assert pipe.read_bytes() == b"page" and pipe.is_fifo()
    writer.join()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_a_rewrite_by_root_leaves_a_file_its_owners(tmp_path):
    (file := tmp_path / "file").touch()
    os.chown(file, 1234, 5678)
    atomic.write(file, b"new")
    assert (file.stat().st_uid, file.stat().st_gid) == (1234, 5678)
