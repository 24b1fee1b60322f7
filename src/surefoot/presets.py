"""Named settings, and the Controller that is wired from them."""

import os
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from surefoot.control.controller import BaseController
from surefoot.control.policies import EndWhenAnswered, Suppress
from surefoot.control.protocols import Detector, Estimator, Policy
from surefoot.detect.stacked import StackedDetector
from surefoot.errors import SurefootError
from surefoot.experience.estimators import Regression, Vote
from surefoot.experience.pool import Pool, experience_of
from surefoot.text.thinking import left_open

DATA = Path(__file__).parent / "data"

SIGNAL = "This result does not require further checking, let me proceed to the next step."
"""From Long et al., "Self-Verification Dilemma" (arXiv 2602.03485), section 4.2."""

FilePath = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class Preset:
    """A released preset never changes, nor do its files. To improve the default, add one and point DEFAULT at it."""

    name: str
    estimator: type[Vote]
    pool: str = "maths-1.pool"
    detector: str = "maths-1.detector"
    tau: float = 0.8
    signal: str = SIGNAL
    cooldown: int = 3
    most_signals: int | None = None
    end_tau: float | None = None
    closing: str = ""

    def policy(self, tau: float, may_end: bool) -> Policy:
        suppress = Suppress(tau, self.signal, self.cooldown, self.most_signals)
        if self.end_tau is None or not may_end:
            return suppress
        # Ending drops later rethinks as well, so it is never easier to reach than the signal.
        return EndWhenAnswered(max(self.end_tau, tau), self.closing, suppress)


PRESETS = {
    preset.name: preset
    for preset in (
        Preset(name="paper", estimator=Vote),
        Preset(
            name="default-1",
            estimator=Regression,
            most_signals=1,
            end_tau=0.85,
            closing="That is already settled, so I will give the final answer now.",
        ),
    )
}
DEFAULT = "default-1"
OFF = "off"
"""What a server or a request names in place of a preset, to go unsteered."""


@dataclass(frozen=True)
class Steering:
    """Settings that have been checked, with their files loaded."""

    preset: Preset
    tau: float
    pool: Pool
    detector: StackedDetector

    @classmethod
    def of(
        cls,
        preset: str = "default",
        tau: float | None = None,
        pool: Pool | FilePath | None = None,
        detector: FilePath | None = None,
    ) -> "Steering":
        chosen = PRESETS.get(DEFAULT if preset == "default" else preset)
        if chosen is None:
            raise SurefootError(f"There is no preset {preset!r}: choose from default, {', '.join(PRESETS)}.")
        if tau is not None and not 0 <= tau <= 1:
            raise SurefootError(f"tau must be from 0 to 1, not {tau}.")
        if not isinstance(pool, Pool):
            pool = _load_pool(*stamped(DATA / chosen.pool if pool is None else pool))
        loaded = _load_detector(*stamped(DATA / chosen.detector if detector is None else detector))
        return cls(chosen, chosen.tau if tau is None else tau, pool, loaded)

    def parts(self, tools: bool = False) -> tuple[Detector, Estimator, Policy]:
        """What a Controller for one request is made of."""
        return self.detector, self.preset.estimator(self.pool), self.preset.policy(self.tau, may_end=not tools)


def check_choice(name: str) -> str:
    if name not in (OFF, "default", *PRESETS):
        raise SurefootError(f"There is no preset {name[:40]!r}: choose from {OFF}, default, {', '.join(PRESETS)}.")
    return name


def every_preset(
    tau: float | None = None, pool: FilePath | None = None, detector: FilePath | None = None
) -> dict[str, Steering]:
    """For a server, whose requests may each name one. All are ready, so no first recheck holds up the others."""
    steerings = {name: Steering.of(name, tau, pool, detector) for name in ("default", *PRESETS)}
    for steering in steerings.values():
        _ = experience_of(steering.pool).index
    return steerings


class Controller(BaseController):
    """Watches one reply, and proposes where to steer it. See docs/python.md.

    prompt: the rendered prompt, which tells whether the template has already opened the thinking.
    tools: whether the request has tools. If so its thinking is never ended.
    shadow: decide, but propose nothing and hold nothing back.
    strict: raise if detection or retrieval fails, where otherwise the reply goes on unsteered.
    can_cut: False for a driver that can't take back text, such as a logits processor.
    defer: hand slow work to the driver as a Question.
    """

    def __init__(
        self,
        preset: str = "default",
        *,
        tau: float | None = None,
        pool: Pool | FilePath | None = None,
        detector: FilePath | None = None,
        prompt: str = "",
        tools: bool = False,
        shadow: bool = False,
        strict: bool = False,
        can_cut: bool = True,
        defer: bool = False,
    ) -> None:
        steering = Steering.of(preset, tau, pool, detector)
        self.preset = steering.preset.name
        super().__init__(
            *steering.parts(tools),
            opened=left_open(prompt),
            shadow=shadow,
            strict=strict,
            can_cut=can_cut,
            defer=defer,
        )


def stamped(file: FilePath) -> tuple[Path, object]:
    """A path, with something that changes when its file does."""
    path = Path(file).expanduser()
    try:
        status = path.stat()
    except OSError:
        return path, None  # loading it will say what is wrong
    return path, (status.st_ino, status.st_mtime_ns, status.st_size)


@lru_cache(maxsize=4)
def _load_pool(path: Path, stamp: object) -> Pool:
    return Pool.load(path)


@lru_cache(maxsize=4)
def _load_detector(path: Path, stamp: object) -> StackedDetector:
    return StackedDetector.load(path)
