"""The named sets of problems, and the user's own."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from hashlib import blake2b
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import msgspec

from surefoot.errors import SurefootError, masked_url
from surefoot.evaluate import packaged
from surefoot.records.problems import read_problems
from surefoot.records.runs import Problem
from surefoot.records.tables import plain_name


class HubDataset(NamedTuple):
    repository: str
    config: str
    split: str
    samples: int = 1


NAMED: dict[str, HubDataset | packaged.Wheel] = {
    "aime24": HubDataset("HuggingFaceH4/aime_2024", "default", "train", 16),
    "aime25": HubDataset("MathArena/aime_2025", "default", "train", 16),
    "amc23": HubDataset("math-ai/amc23", "default", "test", 4),
    "math500": HubDataset("HuggingFaceH4/MATH-500", "default", "test"),
    "olympiadbench": HubDataset("math-ai/olympiadbench", "default", "test"),
    "gsm8k": HubDataset("openai/gsm8k", "main", "test"),
    "gpqa": HubDataset("Idavidrein/gpqa", "gpqa_diamond", "train"),
    "mmlu-pro": HubDataset("TIGER-Lab/MMLU-Pro", "default", "test"),
    "bfcl": packaged.BFCL,
    "humaneval": packaged.HUMANEVAL,
}
TRAINING = {"deepscaler": HubDataset("agentica-org/DeepScaleR-Preview-Dataset", "default", "train")}
"""To collect experience on."""
TABLE_1 = "table1"
"""The paper's five sets."""
_SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".parquet", ".jsonl.gz")


@dataclass(frozen=True)
class BenchmarkSubset:
    """The part of a set that is to be run."""

    name: str
    digest: str
    size: int
    problems: list[Problem]
    samples: int

    def describe(self) -> str:
        tasks = Counter(each.task + " with no reference" * (not each.has_reference) for each in self.problems)
        listed = ", ".join(f"{task} ({count:,})" for task, count in tasks.items())
        return f"{self.name}: the task is {listed}."


def load(
    spelled: Iterable[str],
    folder: Path | None,
    limit: int | None,
    samples: int | None,
    notify: Callable[[str], None],
    task: str | None = None,
    own: bool = False,
) -> list[BenchmarkSubset]:
    chosen: dict[str, BenchmarkSubset] = {}
    for given in (name for each in spelled for name in _expand(each)):
        name, path = locate(given, folder, notify, NAMED)
        usual = 1 if Path(given).expanduser() == path else NAMED[name].samples
        digest, problems, size = blake2b(digest_size=8), [], 0
        for problem in read_problems(
            path, name, task=task or ("math" if _is_math(given, name, path) else None), own=own
        ):
            digest.update(msgspec.json.encode(problem))
            size += 1
            if limit is None or size <= limit:
                problems.append(problem)
        if name in chosen and chosen[name].digest != digest.hexdigest():
            raise SurefootError(f"Two different benchmarks are both called {name}: rename one of the files.")
        chosen[name] = BenchmarkSubset(name, digest.hexdigest(), size, problems, samples or usual)
    return list(chosen.values())


def _is_math(given: str, name: str, path: Path) -> bool:
    return Path(given).expanduser() != path and name in list(NAMED)[:6]


def locate(
    given: str, folder: Path | None, notify: Callable[[str], None], named: Mapping[str, HubDataset | packaged.Wheel]
) -> tuple[str, Path]:
    """A set's name and its file."""
    path, name = Path(given).expanduser(), _named(given)
    if name in named and not path.is_file():
        source = named[name]
        if isinstance(source, HubDataset):
            return name, _in_folder(folder, name, source.split) if folder else _from_hub(name, source, notify)
        if folder and not (folder / source.file).is_file():
            return name, _in_folder(folder, name, source.split)
        return name, packaged.unpack(source, folder, notify)
    if "://" in given:
        raise SurefootError(f"{masked_url(given)} is a URL: download it, and give the file.")
    if path.exists() or path.suffix:
        return Path(path.name.removesuffix(".gz")).stem, path
    raise SurefootError(f"{given} is no file, and none of {', '.join(named)}{f' or {TABLE_1}' * (named is NAMED)}.")


def _expand(spelled: str) -> list[str]:
    names = [spelled] if Path(spelled).exists() else [name.strip() for name in spelled.split(",") if name.strip()]
    return [each for name in names for each in (list(NAMED)[:5] if plain_name(name) == TABLE_1 else [name])]


def _named(spelled: str) -> str:
    return (
        plain_name(spelled)
        .replace("aime20", "aime")
        .replace("amc20", "amc")
        .replace("mmlupro", "mmlu-pro")
        .replace("gpqadiamond", "gpqa")
    )


def _in_folder(folder: Path, name: str, split: str) -> Path:
    if not folder.is_dir():
        raise SurefootError(f"{folder} is not a folder.")
    for entry in sorted(folder.iterdir()):
        if _named(entry.name.partition(".")[0]) == name:
            inside = [path for each in ("test", split) for path in sorted(entry.rglob(f"{each}*"))]
            found = [path for path in inside or [entry] if path.is_file() and path.name.lower().endswith(_SUFFIXES)]
            if found:
                return found[0]
    raise SurefootError(f"{folder} has no {name}.jsonl (or .json, .csv, .parquet), and no {name}/test.jsonl.")


def _from_hub(name: str, source: HubDataset, notify: Callable[[str], None]) -> Path:
    if not find_spec("huggingface_hub"):
        raise SurefootError(f"Downloading {name} needs the 'eval' extra. Or give --data a folder that holds it.")
    from surefoot.engines.inprocess.hub import fetch_split

    repository, config, split, _ = source
    notify(f"Reading {name} from Hugging Face: {repository}.")
    try:
        return fetch_split(repository, config, split, notify)
    except SurefootError as error:
        raise SurefootError(f"{error} Give --data a folder that holds {name}.jsonl.") from error
