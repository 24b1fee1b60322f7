"""Find the GGUF file for a model's name: on disk, published on the hub, or converted from the publisher's weights."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from surefoot.engines.inprocess.hub import (
    AbsentError,
    Notify,
    check_room,
    download,
    fetch_checkpoint,
    list_files,
    snapshots,
    spell_size,
)
from surefoot.errors import SurefootError, masked

PUBLISHED = {"HuggingFaceTB/SmolLM3-3B": ("ggml-org/SmolLM3-3B-GGUF", "SmolLM3-Q4_K_M.gguf")}
DEFAULT_QUANTISATION = "Q4_K_M"
_CONVERTED_SHARE = 0.31  # of the size of 16-bit weights
_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w./-]+))?")


def home() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("SUREFOOT_HOME") or cache / "surefoot").expanduser()


def find_gguf(model: str, notify: Notify) -> Path:
    """Return the weights of `model`: a path, OWNER/REPO or OWNER/REPO:QUANTISATION. Fetches them once if need be."""
    path = Path(model).expanduser()
    if path.is_file():
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise SurefootError(f"{model} is not a GGUF file.")
        return path
    name = _NAME.fullmatch(model)
    if not name or path.is_dir() or (name[2] is None and model.endswith(".gguf")):
        raise SurefootError(f"{masked(model)} is neither a GGUF file nor a Hugging Face name such as OWNER/REPO.")
    repo, wanted = name.groups()
    converted = home() / "models" / f"{repo.replace('/', '--')}-Q4_0.gguf"
    if not wanted and converted.exists():
        return converted
    # Remembering where the download went lets later runs start with no network.
    pointer = home() / "models" / (re.sub(r"[/:]", "--", model) + ".path")
    if pointer.exists() and (known := Path(pointer.read_text("utf-8"))).is_file():
        return known
    if cached := _cached(*PUBLISHED.get(model, (repo, wanted or DEFAULT_QUANTISATION))):
        return cached
    pointer.parent.mkdir(parents=True, exist_ok=True)
    found = _published(model, notify) if model in PUBLISHED else None
    if found is None:
        try:
            names = list_files(repo, notify)
        except SurefootError as error:
            if wanted or not (cached := _cached(repo, None)):
                raise
            notify(f"{error} Using {cached.name}, its only GGUF in the cache.")
            return cached
        if not wanted and not any(file.endswith(".gguf") for file in names):
            _convert(repo, names, converted, notify)
            return converted
        found = download(repo, _choose(repo, names, wanted), notify)
    pointer.write_text(str(found), "utf-8")
    return found


def _cached(repo: str, wanted: str | None) -> Path | None:
    """A file with all of its shards."""
    for folder in snapshots(repo):
        names = [path.relative_to(folder).as_posix() for path in folder.rglob("*.gguf") if path.is_file()]
        with suppress(AbsentError):
            files = sorted(_choose(repo, names, wanted))
            shards = re.search(r"-\d{5}-of-(\d{5})", files[0])
            if len(files) == (int(shards[1]) if shards else 1):
                return folder / files[0]
    return None


def _published(model: str, notify: Notify) -> Path | None:
    repo, file = PUBLISHED[model]
    try:
        files = _choose(repo, list_files(repo, notify), file)
    except AbsentError as error:  # a passing fault is better tried again than met with a larger download, for good
        notify(f"{error} The publisher's weights of the same model will be converted instead.")
        return None
    return download(repo, files, notify)


def _choose(repo: str, names: list[str], wanted: str | None) -> list[str]:
    """The file, or the shards of one file, with the wanted quantisation."""
    files = [file for file in names if file.endswith(".gguf") and "mmproj" not in file]
    wholes = {file: re.sub(r"-\d{5}-of-\d{5}", "", file) for file in files}
    if wanted or len(set(wholes.values())) > 1:
        ending = re.compile(
            rf"(^|[-._/]){re.escape((wanted or DEFAULT_QUANTISATION).removesuffix('.gguf'))}\.gguf$", re.I
        )
        files = [file for file in files if ending.search(wholes[file])]
    if len({wholes[file] for file in files}) != 1:
        there = ", ".join(sorted(set(wholes.values()))[:12]) or "none"
        raise AbsentError(
            f"{repo} has no single GGUF for {wanted or DEFAULT_QUANTISATION}: name one as {repo}:FILE (it has {there})."
        )
    return files


def _convert(repo: str, names: list[str], target: Path, notify: Notify) -> None:
    from surefoot.engines.inprocess import convert

    if "config.json" not in names:
        raise SurefootError(f"{repo} holds neither a GGUF file nor a transformers model.")
    config = download(repo, ["config.json"], lambda _: None)
    convert.check_supported(repo, json.loads(config.read_bytes()))
    folder = fetch_checkpoint(repo, notify)
    size = int(sum(file.stat().st_size for file in folder.glob("*.safetensors")) * _CONVERTED_SHARE)
    with FileLock(target.with_suffix(".lock")):
        if target.exists():  # another process made it meanwhile
            return
        check_room(target.parent, size)
        notify(f"Quantising {repo} to Q4_0, once: about {spell_size(size)}, into {target}.")
        partial = target.with_suffix(".partial")
        try:
            convert.convert(repo, folder, partial)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
