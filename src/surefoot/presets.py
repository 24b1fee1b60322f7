"""Named settings, and the Controller that is wired from them."""

import os
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from surefoot.control.controller import BaseController
from surefoot.control.policies import EndWhenAnswered, Suppress
from surefoot.control.probing import Doubts, Prober
from surefoot.control.protocols import Detector, Estimator, Policy
from surefoot.detect.stacked import StackedDetector
from surefoot.errors import SurefootError
from surefoot.experience.estimators import MarkedRegression, Regression, Vote
from surefoot.experience.pool import Pool, experience_of
from surefoot.experience.risk import Risks, problems_needed
from surefoot.text.thinking import left_open

DATA = Path(__file__).parent / "data"

SIGNAL = "This result does not require further checking, let me proceed to the next step."
"""From Long et al., "Self-Verification Dilemma" (arXiv 2602.03485), section 4.2."""

ONWARD = "Yes, that holds.\n\nSo,"
"""It closes the check and starts the next step, which leaves the model less room to start the check again."""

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
    doubts: Doubts | None = None
    risk: float | None = None
    """If set, the pool's calibration gives the thresholds."""

    @property
    def calibrated(self) -> bool:
        return self.estimator is MarkedRegression

    @property
    def takes_risk(self) -> bool:
        return self.calibrated and self.risk is None

    def policy(self, tau: float, may_end: bool) -> Suppress | EndWhenAnswered:
        suppress = Suppress(tau, self.signal, self.cooldown, self.most_signals)
        if self.end_tau is None or not may_end:
            return suppress
        # Ending drops later rethinks as well, so it is never easier to reach than the signal.
        return EndWhenAnswered(max(self.end_tau, tau), self.closing, suppress)


_DEFAULT_1 = Preset(
    name="default-1",
    estimator=Regression,
    most_signals=1,
    end_tau=0.85,
    closing="That is already settled, so I will give the final answer now.",
)
_DEFAULT_2 = replace(
    _DEFAULT_1,
    name="default-2",
    estimator=MarkedRegression,
    pool="maths-2.pool",
    signal=ONWARD,
    doubts=Doubts(answered=0.2, sure=0.95, most=3),
)
PRESETS = {
    preset.name: preset
    for preset in (
        Preset(name="paper", estimator=Vote),
        _DEFAULT_1,
        _DEFAULT_2,
        replace(_DEFAULT_2, name="careful", doubts=None, tau=0.0, risk=0.05),
        replace(_DEFAULT_2, name="balanced", doubts=None, tau=0.0, risk=0.15),
        replace(_DEFAULT_2, name="eager", doubts=None, tau=0.0, risk=0.3),
    )
}
DEFAULT = "default-2"
OFF = "off"
"""What a server or a request names in place of a preset, to go unsteered."""


@dataclass(frozen=True)
class Steering:
    """Settings that have been checked, with their files loaded."""

    preset: Preset
    tau: float
    pool: Pool
    detector: StackedDetector
    risk: float | None = None
    """With one, `tau` is only a floor."""

    @classmethod
    def of(
        cls,
        preset: str = "default",
        tau: float | None = None,
        pool: Pool | FilePath | None = None,
        detector: FilePath | None = None,
        risk: float | None = None,
    ) -> "Steering":
        chosen = PRESETS.get(DEFAULT if preset == "default" else preset)
        if chosen is None:
            raise SurefootError(f"There is no preset {preset!r}: choose from default, {', '.join(PRESETS)}.")
        if risk is not None and not chosen.takes_risk:
            why = f"has a risk of {chosen.risk:g}" if chosen.risk else "takes no risk"
            raise SurefootError(f"The preset {preset} {why}: to choose your own, use default.")
        steering = cls._loaded(chosen, tau, pool, detector, risk)
        if steering.risk is not None and (risks := steering.risks).threshold(steering.risk) is None:
            raise SurefootError(
                f"A risk of {steering.risk:g} needs a pool in which {problems_needed(steering.risk):,} problems have a "
                f"necessary check, and in this one {risks.problems:,} do: allow more, or merge it with the shipped one."
            )
        return steering

    @classmethod
    def _loaded(
        cls,
        preset: Preset,
        tau: float | None,
        pool: Pool | FilePath | None,
        detector: FilePath | None,
        risk: float | None,
    ) -> "Steering":
        if tau is not None and not 0 <= tau <= 1:
            raise SurefootError(f"tau must be from 0 to 1, not {tau}.")
        check_risk(risk)
        if not isinstance(pool, Pool):
            pool = _load_pool(*stamped(DATA / preset.pool if pool is None else pool))
        loaded = _load_detector(*stamped(DATA / preset.detector if detector is None else detector))
        risk = risk if preset.takes_risk else preset.risk
        return cls(preset, tau if tau is not None else 0.0 if risk else preset.tau, pool, loaded, risk)

    @property
    def risks(self) -> Risks:
        return experience_of(self.pool).fits.risks

    def ready(self) -> "Steering":
        """Do now what the first recheck would otherwise wait for."""
        self.parts()
        _ = experience_of(self.pool).index, self.preset.calibrated and self.risks
        return self

    def policy(self, tools: bool = False) -> Suppress | EndWhenAnswered:
        if self.risk is None:
            return self.preset.policy(self.tau, may_end=not tools)
        least = self.risks.threshold(self.risk) or 1.0
        return replace(self.preset, end_tau=least).policy(max(least, self.tau), may_end=not tools)

    def parts(self, tools: bool = False) -> tuple[Detector, Estimator, Policy]:
        """What a Controller for one request is made of."""
        return self.detector, self.preset.estimator(self.pool), self.policy(tools)

    def prober(self) -> Prober | None:
        """For one request without tools, whose driver can generate a side branch."""
        if self.preset.doubts is None or self.risk is not None:  # a pool doesn't know what probes would lose
            return None
        return Prober(self.preset.doubts, self.policy().tau)


def check_risk(risk: float | None) -> None:
    if risk is not None and not 0.001 <= risk <= 0.5:
        raise SurefootError(f"risk must be from 0.001 to 0.5, not {risk}: 0.05 keeps 95% of the checks that matter.")


def check_choice(name: str) -> str:
    if name not in (OFF, "default", *PRESETS):
        raise SurefootError(f"There is no preset {name[:40]!r}: choose from {OFF}, default, {', '.join(PRESETS)}.")
    return name


def every_preset(
    preset: str | None = None,
    tau: float | None = None,
    pool: FilePath | None = None,
    detector: FilePath | None = None,
    risk: float | None = None,
) -> dict[str, Steering]:
    """For a server that uses `preset`, and whose requests may each name another.

    Of the others, one that takes no risk ignores `risk`, and one whose risk the pool can't bound never acts.
    """
    if check_choice(preset or "default") != OFF:
        Steering.of(preset or "default", tau, pool, detector, risk)
    steerings = {name: Steering._loaded(each, tau, pool, detector, risk).ready() for name, each in PRESETS.items()}
    return steerings | {"default": steerings[DEFAULT]}


class Controller(BaseController):
    """Watches one reply, and proposes where to steer it. See docs/python.md.

    risk: the share of the checks that would have found a mistake that may be lost. It sets the thresholds.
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
        risk: float | None = None,
        pool: Pool | FilePath | None = None,
        detector: FilePath | None = None,
        prompt: str = "",
        tools: bool = False,
        shadow: bool = False,
        strict: bool = False,
        can_cut: bool = True,
        defer: bool = False,
    ) -> None:
        steering = Steering.of(preset, tau, pool, detector, risk)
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


@lru_cache(maxsize=6)
def _load_pool(path: Path, stamp: object) -> Pool:
    return Pool.load(path)


@lru_cache(maxsize=4)
def _load_detector(path: Path, stamp: object) -> StackedDetector:
    return StackedDetector.load(path)
