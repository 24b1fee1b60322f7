"""What audits have taught of one model's endings, and its file. A doubt only ever holds an ending back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from surefoot.control.scope import KINDS, Kind
from surefoot.errors import SurefootError
from surefoot.records import archive
from surefoot.settle import features

VERSION = 1
SIZE = features.SIZE + 2


def grounds(described: NDArray[Any], logit: float, probed: bool) -> NDArray[Any]:
    """What an ending goes by: the text's inputs, the risk that its rule saw, and whether that had a probe."""
    return np.append(described, (logit, probed))


class Doubt(NamedTuple):
    weights: NDArray[Any]
    bias: float

    def holds(self, grounds: NDArray[Any]) -> Any:
        return grounds @ self.weights + self.bias > 0


class Endings(NamedTuple):
    """The audited ones of one kind of request, oldest first. Each array has a row for each."""

    grounds: NDArray[Any]
    excess: NDArray[Any]
    """The change beyond noise, from -1 to 1."""
    problems: NDArray[Any]
    """A hash of the request."""
    ids: NDArray[Any]


@dataclass
class Doubts:
    audited: dict[Kind, Endings] = field(default_factory=dict)
    held: Mapping[Kind, Doubt] = field(default_factory=dict)

    def save(self, path: Path) -> None:
        arrays = {f"{kind}.{name}": each for kind, own in self.audited.items() for name, each in own._asdict().items()}
        arrays |= {f"{kind}.doubt": np.append(*doubt) for kind, doubt in self.held.items()}
        archive.write(path, "doubts", VERSION, {"features": features.NAME, "kinds": list(self.audited)}, arrays)

    @classmethod
    def load(cls, path: Path) -> "Doubts":
        with archive.read(path, "doubts", VERSION) as (header, arrays):
            if header["features"] != features.NAME or not set(header["kinds"]) <= set(KINDS):
                raise SurefootError(f"The doubts {path} use features that this release lacks: upgrade surefoot.")
            audited, held = {}, {}
            for kind in header["kinds"]:
                audited[kind] = own = Endings(*(arrays[f"{kind}.{name}"] for name in Endings._fields))
                archive.require(own.grounds.shape[1:] == (SIZE,))
                archive.require(all(each.shape == own.grounds.shape[:1] for each in own[1:]))
                if (doubt := arrays.get(f"{kind}.doubt")) is not None:
                    archive.require(doubt.shape == (SIZE + 1,))
                    held[kind] = Doubt(doubt[:-1], float(doubt[-1]))
            return cls(audited, held)
