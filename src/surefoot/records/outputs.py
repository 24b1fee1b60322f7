"""Whether a command may write a file. It asks before its work, and again before it writes."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from hashlib import file_digest, sha256
from pathlib import Path

from surefoot.errors import SurefootError
from surefoot.records import atomic, journal
from surefoot.records.locks import locked_file

WRITTEN = ".surefoot-written.jsonl"
_HEAD = 64 << 10


def require_apart(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    read = list(inputs)
    for path in outputs:
        for other in read:
            linked = path.exists() and other.exists() and path.samefile(other)
            if linked or atomic.target_of(path) == atomic.target_of(other):
                raise SurefootError(f"{path} is an input of this command, so it can't be written as well.")


def require_free(path: Path, overwrite: bool) -> None:
    if path.is_dir():
        raise SurefootError(f"Can't write {path}: it is a folder.")
    if path.is_file() and path.stat().st_size and not overwrite:
        raise SurefootError(f"{path} is there already: give another name, or --overwrite to replace it.")


@contextmanager
def claimed(path: Path, inputs: Iterable[Path], overwrite: bool) -> Iterator[None]:
    """For a file that the user names: refuse what would be lost, and keep other commands from it meanwhile."""
    require_apart([path], inputs)
    if not path.parent.is_dir():
        raise SurefootError(f"Can't write {path}: there is no folder {path.parent}.")
    with locked_file(path):
        require_free(path, overwrite)
        yield


@dataclass(frozen=True)
class GeneratedFiles:
    """Files that surefoot makes from what a folder holds. It makes them again, unless someone has changed them."""

    folder: Path
    files: Mapping[str, Callable[[Path], bool]]
    """By name, each with a test for one that an earlier release wrote, when no digests were kept."""
    overwrite: bool = False

    def check(self) -> None:
        written = self._written()
        for name, is_earlier in self.files.items():
            path, digests = self.folder / name, {digest for each, digest in written if each == name}
            require_free(path, overwrite=True)
            if path.is_file() and path.stat().st_size and not self.overwrite:
                with path.open("rb") as file:
                    ours = file_digest(file, "sha256").hexdigest() in digests if digests else is_earlier(path)
                if not ours:
                    raise SurefootError(
                        f"{path} is there already, and is not as surefoot wrote it: move it, or give --overwrite."
                    )

    def write(self, contents: Mapping[str, bytes]) -> None:
        """The digests go first, so that a kill leaves no file that would pass for someone else's."""
        self.check()
        digests = {(name, sha256(data).hexdigest()) for name, data in contents.items()}
        journal.append(self.folder / WRITTEN, *sorted(digests - self._written(repair=True)))
        for name, data in contents.items():
            atomic.write(self.folder / name, data)

    def _written(self, repair: bool = False) -> set[tuple[str, str]]:
        return {entry for _, entry in journal.read(self.folder / WRITTEN, tuple[str, str], repair)}


def marked(mark: str, manifest: Path) -> Callable[[Path], bool]:
    """A test for a file that has `mark` near its start, in a folder that has its `manifest`."""

    def test(path: Path) -> bool:
        with path.open("rb") as file:
            return manifest.exists() and mark.encode() in file.read(_HEAD)

    return test
