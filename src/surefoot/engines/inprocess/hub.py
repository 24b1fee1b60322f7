"""Downloads from Hugging Face, announced with their size before they start."""

import json
import shutil
import textwrap
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub as hub
from huggingface_hub import constants

from surefoot.errors import SurefootError, masked

PAUSES = (1, 2, 4, 8, 16)
"""Seconds before each new try while the hub is busy, unless it names a longer wait."""
_LONGEST_WAIT = 300
_BUSY, _ABSENT = (408, 429, 500, 502, 503, 504), (401, 403, 404, 410)

Notify = Callable[[str], None]
T = TypeVar("T")


class AbsentError(SurefootError):
    """The hub answered that it lacks this or won't give it, which is no passing fault."""


def fetch_checkpoint(repo: str, notify: Notify) -> Path:
    """The folder of a transformers checkpoint, without the pickles and other exports that lie beside it."""
    try:
        names = list_files(repo, notify)
    except SurefootError:
        if folder := next(filter(_is_whole, snapshots(repo)), None):  # offline, with a copy from before
            return folder
        raise
    files = [name for name in names if "/" not in name and name.endswith((".json", ".jinja", ".safetensors", ".model"))]
    if not any(name.endswith(".safetensors") for name in files):
        raise SurefootError(f"{repo} has no safetensors weights, and surefoot loads no pickles.")
    return download(repo, files, notify).parent


def _is_whole(folder: Path) -> bool:
    index = folder / "model.safetensors.index.json"
    weights = json.loads(index.read_bytes())["weight_map"].values() if index.is_file() else ["model.safetensors"]
    return all((folder / name).is_file() for name in {"config.json", *weights})


def fetch_split(repo: str, config: str, split: str, notify: Notify) -> Path:
    """A small data set, from the copy in Parquet that the hub keeps of each, whatever its own files are."""
    where = {"repo_type": "dataset", "revision": "refs/convert/parquet"}
    return Path(_ask(repo, notify, partial(hub.hf_hub_download, repo, f"{config}/{split}/0000.parquet", **where)))


def snapshots(repo: str) -> list[Path]:
    """The revisions of a model in the hub's cache, whichever program fetched them: `main`, then the newest."""
    cache = Path(constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"
    main = (cache / "refs" / "main").read_text("utf-8").strip() if (cache / "refs" / "main").is_file() else None
    return sorted(cache.glob("snapshots/*"), key=lambda each: (each.name != main, -each.stat().st_mtime))


def list_files(repo: str, notify: Notify) -> list[str]:
    return [file.rfilename for file in _ask(repo, notify, partial(hub.model_info, repo, timeout=30)).siblings or ()]


def download(repo: str, files: list[str], notify: Notify) -> Path:
    """Fetch `files` into the hub's cache, and return the first by name."""

    def size_of(file: str) -> int:
        return hub.get_hf_file_metadata(hub.hf_hub_url(repo, file)).size or 0

    missing = [file for file in files if not isinstance(hub.try_to_load_from_cache(repo, file), str)]
    if missing:
        size = sum(_ask(repo, notify, partial(size_of, file)) for file in missing)
        cache = Path(constants.HF_HUB_CACHE)
        check_room(cache, size)
        what = missing[0] if len(missing) == 1 else f"{len(missing)} files"
        notify(f"Downloading {what} of {repo} from Hugging Face, once: {spell_size(size)}, into {cache}.")
    # One at a time, so that each gets a progress bar in bytes.
    paths = [Path(_ask(repo, notify, partial(hub.hf_hub_download, repo, file))) for file in sorted(files)]
    return paths[0]


def check_room(folder: Path, size: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    free = shutil.disk_usage(folder).free
    if free < size:
        raise SurefootError(f"{folder} has {spell_size(free)} free, and the model needs {spell_size(size)}.")


def spell_size(size: int) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"


def _ask(repo: str, notify: Notify, request: Callable[[], T]) -> T:
    pauses = iter(PAUSES)
    while True:
        try:
            return request()
        except Exception as error:  # the hub's errors have no common base across its HTTP clients
            causes = list(_causes(error))
            responses = (getattr(cause, "response", None) for cause in causes)
            response: Any = next((each for each in responses if each is not None), None)
            status = getattr(response, "status_code", None)
            said = masked(f"Can't get {repo} from Hugging Face: {_reason(causes, status)}.")
            if status not in _BUSY or not (pause := next(pauses, 0)):
                raise (AbsentError if status in _ABSENT else SurefootError)(said) from error
            asked = getattr(response, "headers", {}).get("Retry-After", "")
            wait = min(max(pause, int(asked) if asked.isdecimal() else 0), _LONGEST_WAIT)
            notify(f"{said} Trying again in {wait:g} s.")
            time.sleep(wait)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """The hub's client wraps most faults in advice to check the connection."""
    while error:
        yield error
        error = error.__cause__


def _reason(causes: list[BaseException], status: int | None) -> str:
    if not status:
        return _short(str(causes[-1])) or type(causes[-1]).__name__
    if said := next(filter(None, (getattr(cause, "server_message", None) for cause in causes)), None):
        return f"it answered {status} ({_short(said)})" + ", so check the name and HF_TOKEN" * (status == 401)
    return f"it answered {status}" + ", so the name is wrong or access is refused" * (status in _ABSENT)


def _short(text: str) -> str:
    return textwrap.shorten(text, 160, placeholder=" …").rstrip(".")
