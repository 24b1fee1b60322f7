"""The sets that their makers publish inside a package. Its wheel is only read: nothing of it is installed or run."""

import gzip
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from hashlib import sha256
from itertools import zip_longest
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from zipfile import ZipFile

from surefoot.errors import SurefootError, masked
from surefoot.records import atomic, journal

_BFCL = ("simple_python", "multiple", "parallel", "parallel_multiple")
_TYPES = {"dict": "object", "float": "number", "tuple": "array", "any": "string"}


class Wheel(NamedTuple):
    project: str
    version: str
    sha256: str
    rows: Callable[[ZipFile], Iterator[Any]]
    samples: int = 1
    split: str = "test"

    @property
    def file(self) -> str:
        return f"{self.project.replace('-', '_')}-{self.version}-py3-none-any.whl"


def bfcl_rows(wheel: ZipFile) -> Iterator[Any]:
    """The categories take turns, so that the first problems are a sample of them all."""

    def read(folder: str, category: str) -> list[Any]:
        return list(map(json.loads, wheel.read(f"bfcl_eval/data/{folder}BFCL_v4_{category}.json").splitlines()))

    answers = {row["id"]: row["ground_truth"] for each in _BFCL for row in read("possible_answer/", each)}
    for rows in zip_longest(*(read("", each) for each in _BFCL)):
        for row in filter(None, rows):
            calls = [{"name": name, "accepts": given} for call in answers[row["id"]] for name, given in call.items()]
            yield {
                "id": row["id"],
                "messages": row["question"][0],
                "tools": _standard(row["function"]),
                "answer": calls,
            }


def _standard(value: Any) -> Any:
    """With JSON Schema's names for types, which an engine may insist on."""
    if isinstance(value, dict):
        return {k: _TYPES.get(v, v) if k == "type" and isinstance(v, str) else _standard(v) for k, v in value.items()}
    return list(map(_standard, value)) if isinstance(value, list) else value


def humaneval_rows(wheel: ZipFile) -> Iterator[Any]:
    return map(json.loads, gzip.decompress(wheel.read("human_eval/data/HumanEval.jsonl.gz")).splitlines())


BFCL = Wheel("bfcl-eval", "2026.3.23", "3bb6dfa5f0c68ad403c9ec50b00db2bb3b4cc9b38ab1ff33f48fe30d853d3a0a", bfcl_rows)
HUMANEVAL = Wheel(
    "human-eval", "1.0.3", "b4e2844c8655a2db4780f6092834cb6ab15c130c56ba0516b15028ccc413dbce", humaneval_rows
)


def unpack(source: Wheel, folder: Path | None, notify: Callable[[str], None]) -> Path:
    """The set as JSON Lines in the cache, from the wheel in `folder` or else from the index that pip uses."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "surefoot"
    path = cache / f"{source.project}-{source.version}.jsonl"
    if not path.is_file():
        with TemporaryDirectory() as temporary:
            wheel = folder / source.file if folder else _download(source, Path(temporary), notify)
            if not wheel.is_file() or sha256(wheel.read_bytes()).hexdigest() != source.sha256:
                raise SurefootError(f"{source.file} is not the published file: its SHA-256 differs.")
            cache.mkdir(parents=True, exist_ok=True)
            with ZipFile(wheel) as opened:
                atomic.write(path, journal.lines(source.rows(opened)))
    return path


def _download(source: Wheel, folder: Path, notify: Callable[[str], None]) -> Path:
    notify(f"Downloading {source.project} {source.version} with pip, to read its problems.")
    command = ["-P", "-m", "pip", "download", "--no-deps", "--only-binary=:all:", "--dest", str(folder)]
    done = subprocess.run(
        [sys.executable, *command, f"{source.project}=={source.version}"],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode:
        cause = masked(done.stderr.strip().rpartition("\n")[2])
        raise SurefootError(f"pip could not download it ({cause}). Give --data a folder that holds {source.file}.")
    return folder / source.file
