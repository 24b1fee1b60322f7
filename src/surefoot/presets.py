"""Named settings, and the Controller that is wired from them."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from surefoot.control.controller import BaseController, Parts
from surefoot.control.policies import EndWhenSure, Suppress
from surefoot.control.policy import Policy
from surefoot.control.request import Messages, Request
from surefoot.detect.detector import StackedDetector
from surefoot.errors import SurefootError
from surefoot.experience.estimators import Regression, Vote
from surefoot.experience.fitting.calibration import Risks, problems_needed
from surefoot.experience.pool import Pool, experience_of
from surefoot.policy_loader import PolicyName, load_policy
from surefoot.text.formats import left_open

DATA = Path(__file__).parent / "data"
POOL, DETECTOR = DATA / "maths-2.pool", DATA / "maths-1.detector"

SIGNAL = "This result does not require further checking, let me proceed to the next step."
"""From Long et al., "Self-Verification Dilemma" (arXiv 2602.03485), section 4.2."""

TEXT_ONLY_RISK = 0.05
"""The most that any preset risks where it can't probe."""

FilePath = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class Preset:
    name: str
    tau: float = 0.8
    risk: float | None = None
    """If set, the pool's calibration gives the threshold."""
    signal: str | None = None
    """With one it is the paper's method: a vote, and a signal. Without, it is a regression, probes and an ending."""
    cooldown: int = 3
    most_probes: float = math.inf
    own: Callable[[], Policy] | None = None
    """Makes the user's own policy, which takes the preset's place and is given its estimates."""

    @property
    def calibrated(self) -> bool:
        return self.signal is None and self.own is None

    @property
    def estimator(self) -> type[Vote]:
        return Regression if self.signal is None else Vote

    @property
    def takes_risk(self) -> bool:
        return self.calibrated and self.risk is None


DEFAULT = "default"
PRESETS = {
    preset.name: preset
    for preset in (
        Preset(name=DEFAULT),
        Preset(name="careful", tau=0.0, risk=TEXT_ONLY_RISK),
        Preset(name="balanced", tau=0.0, risk=0.15),
        Preset(name="eager", tau=0.0, risk=0.3),
        Preset(name="paper", signal=SIGNAL),
    )
}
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
        preset: str = DEFAULT,
        tau: float | None = None,
        pool: Pool | FilePath | None = None,
        detector: FilePath | None = None,
        risk: float | None = None,
        policy: PolicyName | None = None,
    ) -> "Steering":
        chosen = PRESETS.get(preset)
        if chosen is None:
            raise SurefootError(f"There is no preset {preset!r}: choose from {', '.join(PRESETS)}.")
        if policy is not None:
            if tau is not None or risk is not None or chosen.risk:
                raise SurefootError(
                    "A policy of your own has its own thresholds: leave out tau, risk and their presets."
                )
            name, make = load_policy(policy)
            chosen = replace(chosen, name=name, own=make)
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
            pool = _load_pool(*stamped(POOL if pool is None else pool))
        loaded = _load_detector(*stamped(DETECTOR if detector is None else detector))
        risk = risk if preset.takes_risk else preset.risk
        return cls(preset, tau if tau is not None else 0.0 if risk else preset.tau, pool, loaded, risk)

    @property
    def risks(self) -> Risks:
        return experience_of(self.pool).fits.risks

    @property
    def threshold(self) -> float:
        """What an estimate must pass before anything is done."""
        return self.tau if self.risk is None else self.risks.least(self.risk, self.tau)

    def ready(self) -> "Steering":
        """Do now what the first recheck would otherwise wait for."""
        self.parts(Request())
        _ = experience_of(self.pool).index
        return self

    def policy(self) -> Policy:
        preset, tau = self.preset, self.threshold
        if preset.own:
            return preset.own()
        if preset.signal is not None:
            return Suppress(tau, preset.signal, preset.cooldown)
        return EndWhenSure(
            tau=tau,
            tau_alone=self.risks.least(TEXT_ONLY_RISK, tau),
            needs_answer=self.risk is not None,
            probes_left=preset.most_probes,
        )

    def parts(self, request: Request) -> Parts:
        return Parts(self.detector, self.preset.estimator(self.pool), self.policy(), request)

    def within(self, other: "Steering") -> bool:
        """Whether it steers no more than `other` does, with the same files.

        The paper's signals can't be set against endings. They pass only beside a default that was given no risk.
        Nothing can be set against an operator's own policy.
        """
        if other.preset.own:
            return self.preset.own is not None
        if not (self.preset.calibrated and other.preset.calibrated):
            return not self.preset.calibrated and other.risk is None
        return self.threshold >= other.threshold and (self.risk is not None or other.risk is None)


def granted(own: Steering | None, wished: Steering | None) -> Steering | None:
    """A client can only ask for less steering than the operator's. None is no steering."""
    return wished if own is not None and (wished is None or wished.within(own)) else own


def overrides_of(own: Mapping[str, Any]) -> dict[str, Any]:
    """A model's own settings, which also undo the general ones that would not go with them."""
    undone = {"risk": None, "policy": None} if "preset" in own else {}
    return undone | ({"preset": DEFAULT, "tau": None, "risk": None} if "policy" in own else {}) | dict(own)


def check_risk(risk: float | None) -> None:
    if risk is not None and not 0.001 <= risk <= 0.5:
        raise SurefootError(f"risk must be from 0.001 to 0.5, not {risk}: 0.05 keeps 95% of the checks that matter.")


def check_choice(name: str) -> str:
    if name not in (OFF, *PRESETS):
        raise SurefootError(f"There is no preset {name[:40]!r}: choose from {OFF}, {', '.join(PRESETS)}.")
    return name


def every_preset(
    preset: str | None = None,
    tau: float | None = None,
    pool: FilePath | None = None,
    detector: FilePath | None = None,
    risk: float | None = None,
    policy: PolicyName | None = None,
) -> dict[str, Steering]:
    """For a server that uses `preset`, and whose requests may each name another.

    Of the others, one that takes no risk ignores `risk`, and one whose risk the pool can't bound never acts.
    """
    preset = check_choice(preset or DEFAULT)
    own = {} if preset == OFF else {preset: Steering.of(preset, tau, pool, detector, risk, policy).ready()}
    return {name: Steering._loaded(each, tau, pool, detector, risk).ready() for name, each in PRESETS.items()} | own


class Controller(BaseController):
    """Watches one reply, and proposes where to steer it. See docs/python.md.

    risk: the share of the checks that would have found a mistake that may be lost. It sets the threshold.
    policy: a Policy of your own, in the preset's place.
    prompt: the rendered prompt, which tells whether the template has already opened the thinking.
    messages: the request's, or one question. Without them, the request is read from the prompt.
    tools, schema, effort: what else it asks for. With tools or high effort its thinking is never ended.
    shadow: decide, but propose nothing and hold nothing back.
    strict: raise if detection or retrieval fails, where otherwise the reply goes on unsteered.
    can_cut: False for a driver that can't take back text, such as a logits processor.
    defer: hand slow work to the driver as a Question.
    """

    def __init__(
        self,
        preset: str = DEFAULT,
        *,
        tau: float | None = None,
        risk: float | None = None,
        pool: Pool | FilePath | None = None,
        detector: FilePath | None = None,
        policy: PolicyName | None = None,
        prompt: str = "",
        messages: str | Messages | None = None,
        tools: object = False,
        schema: Mapping[str, Any] | None = None,
        effort: str | None = None,
        shadow: bool = False,
        strict: bool = False,
        can_cut: bool = True,
        defer: bool = False,
    ) -> None:
        steering = Steering.of(preset, tau, pool, detector, risk, policy)
        self.preset = steering.preset.name
        super().__init__(
            steering.parts(Request.of(messages, prompt=prompt, tools=tools, schema=schema, effort=effort)),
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
