"""The container for pools and detectors: a zip of one JSON header and plain numpy arrays. Never a pickle."""

import json
import math
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from surefoot.errors import SurefootError
from surefoot.records.atomic import replacing

MAX_BYTES = 4 << 30
_HEADER = "header.json"

Arrays = dict[str, NDArray[Any]]


def write(path: Path, kind: str, version: int, header: Mapping[str, Any], arrays: Arrays) -> None:
    """Replace `path` atomically. The same content gives the same bytes."""
    with replacing(path, f"the {kind} {path}") as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        with archive.open(_HEADER, "w") as entry:  # `writestr` would store the time
            entry.write(json.dumps({"format": f"surefoot-{kind}", "version": version, **header}).encode())
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, np.ascontiguousarray(array), allow_pickle=False)


@contextmanager
def read(path: Path, kind: str, newest: int) -> Iterator[tuple[dict[str, Any], Arrays]]:
    """Yield the header and arrays. A field that the caller finds missing or malformed is reported as damage."""
    try:
        if path.stat().st_size == 0:
            raise SurefootError(f"The {kind} {path} is an empty file.")
        with zipfile.ZipFile(path) as archive:
            if sum(info.file_size for info in archive.infolist()) > MAX_BYTES:
                raise SurefootError(f"The {kind} {path} unpacks to more than {MAX_BYTES >> 30} GB, which is the limit.")
            header = json.loads(archive.read(_HEADER))
            if header["format"] != f"surefoot-{kind}":
                raise SurefootError(f"{path} is not a {kind}: its format is {str(header['format'])[:40]!r}.")
            if header["version"] > newest:
                raise SurefootError(
                    f"The {kind} {path} has format version {header['version']}, and this surefoot reads up to "
                    f"{newest}: upgrade surefoot."
                )
            names = [name for name in archive.namelist() if name.endswith(".npy")]
            arrays = {name.removesuffix(".npy"): _read_array(archive, name) for name in names}
        yield header, arrays
    except (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError) as error:
        raise SurefootError(f"Can't read the {kind} {path}: {error.strerror}.") from error
    except (
        zipfile.BadZipFile,
        zlib.error,
        OSError,
        EOFError,
        ArithmeticError,
        AttributeError,
        LookupError,
        TypeError,
        ValueError,
        RuntimeError,
    ) as error:
        raise SurefootError(f"The {kind} {path} is damaged, or is not a surefoot {kind}.") from error


def _read_array(archive: zipfile.ZipFile, name: str) -> NDArray[Any]:
    # Not np.load, which allocates whatever the header claims and may stop short of the checksum.
    with archive.open(name) as entry:
        require(np.lib.format.read_magic(entry) == (1, 0))
        shape, fortran, dtype = np.lib.format.read_array_header_1_0(entry)
        require(dtype.kind in "biuf" and not fortran)
        array = np.frombuffer(entry.read(), dtype)
    require(array.size == math.prod(shape) and (dtype.kind != "f" or np.isfinite(array).all()))
    return array.reshape(shape)


def require(condition: object) -> None:
    """For checks inside `read`."""
    if not condition:
        raise ValueError("inconsistent archive")
