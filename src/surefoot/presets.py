"""Named settings, and the Controller that is wired from them."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from surefoot.control.controller import BaseController, Parts
from surefoot.control.policies import Suppress
from surefoot.control.policy import Policy
from surefoot.control.request import Messages, Request
from surefoot.control.scope import Kind
from surefoot.detect.detector import StackedDetector
from surefoot.errors import SurefootError
from surefoot.experience.estimators import Regression, Vote
from surefoot.experience.pool import Pool, experience_of
from surefoot.policy_loader import PolicyName, load_policy, names_a_policy
from surefoot.settle.doubts import Doubt
from surefoot.settle.ending import EndWhenSettled
from surefoot.settle.fit import SUFFIX, Fit
from surefoot.text.formats import formats_after, left_open

DATA = Path(__file__).parent / "data"
POOL, DETECTOR, FIT = DATA / "maths-2.pool", DATA / "maths-1.detector", DATA / "general-1.policy"

SIGNAL = "This result does not require further checking, let me proceed to the next step."
"""From Long et al., "Self-Verification Dilemma" (arXiv 2602.03485), section 4.2."""

MAX_LOSS = 0.02

FilePath = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class Preset:
    name: str
    tau: float | None = None
    max_loss: float | None = None
    signal: str | None = None
    """With one it is the paper's method: a vote, and a signal. Without, it is a fitted policy and an ending."""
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
    def takes_max_loss(self) -> bool:
        return self.calibrated and self.max_loss is None


DEFAULT = "default"
PRESETS = {
    preset.name: preset
    for preset in (
        Preset(name=DEFAULT),
        Preset(name="careful", max_loss=0.01),
        Preset(name="balanced", max_loss=MAX_LOSS),
        Preset(name="eager", max_loss=0.04),
        Preset(name="paper", tau=0.8, signal=SIGNAL),
    )
}
OFF = "off"
"""What a server or a request names in place of a preset, to go unsteered."""


@dataclass(frozen=True)
class Steering:
    """Settings that have been checked, with their files loaded."""

    preset: Preset
    tau: float | None
    pool: Pool
    detector: StackedDetector
    max_loss: float
    fit: Fit
    doubts: Mapping[Kind, Doubt] = field(default_factory=dict, compare=False)

    @classmethod
    def of(
        cls,
        preset: str = DEFAULT,
        tau: float | None = None,
        pool: Pool | FilePath | None = None,
        detector: FilePath | None = None,
        max_loss: float | None = None,
        policy: PolicyName | None = None,
    ) -> "Steering":
        chosen, file = PRESETS.get(preset), policy_file(policy)
        if chosen is None:
            raise SurefootError(f"There is no preset {preset!r}: choose from {', '.join(PRESETS)}.")
        if file and not chosen.calibrated:
            raise SurefootError(f"The preset {preset} has no use for a policy file: leave out one of them.")
        if not (policy is None or file or isinstance(policy, os.PathLike)):
            if tau is not None or max_loss is not None or chosen.max_loss:
                raise SurefootError(
                    "A policy of your own has its own thresholds: leave out tau, max_loss and their presets."
                )
            name, make = load_policy(policy)
            chosen = replace(chosen, name=name, own=make)
        if max_loss is not None and not chosen.takes_max_loss:
            why = f"has a max_loss of {chosen.max_loss:g}" if chosen.max_loss else "takes no max_loss"
            raise SurefootError(f"The preset {preset} {why}: to choose your own, use default.")
        return cls._loaded(chosen, tau, pool, detector, max_loss, file).checked()

    @classmethod
    def _loaded(
        cls,
        preset: Preset,
        tau: float | None,
        pool: Pool | FilePath | None,
        detector: FilePath | None,
        max_loss: float | None,
        file: Path | None,
    ) -> "Steering":
        if tau is not None and not 0 <= tau <= 1:
            raise SurefootError(f"tau must be from 0 to 1, not {tau}.")
        check_max_loss(max_loss)
        if not isinstance(pool, Pool):
            pool = _load_pool(*stamped(POOL if pool is None else pool))
        fit = _load_fit(*stamped(file or FIT))
        loaded = (detector is None and fit.detector) or _load_detector(
            *stamped(DETECTOR if detector is None else detector)
        )
        return cls(
            preset, preset.tau if tau is None else tau, pool, loaded, preset.max_loss or max_loss or MAX_LOSS, fit
        )

    def checked(self) -> "Steering":
        """Refuses a max_loss under which nothing but loops would ever be ended."""
        if self.preset.calibrated and self.max_loss < (least := self.fit.least_loss):
            raise SurefootError(
                f"The policy was calibrated on too few problems to bound a loss of {self.max_loss:g}: "
                f"the least is {math.ceil(least * 1e4) / 1e4:g}."
            )
        return self

    def ready(self) -> "Steering":
        """Do now what the first recheck would otherwise wait for."""
        self.parts(Request())
        _ = experience_of(self.pool).index
        return self

    def policy(self) -> Policy:
        preset = self.preset
        if preset.own:
            return preset.own()
        if preset.signal is not None:
            return Suppress(self.tau or 0.0, preset.signal, preset.cooldown)
        return EndWhenSettled(self.fit, self.max_loss, self.tau, preset.most_probes, self.doubts)

    def parts(self, request: Request) -> Parts:
        return Parts(self.detector, self.preset.estimator(self.pool), self.policy(), request)

    def within(self, other: "Steering") -> bool:
        """Whether it steers no more than `other` does, with the same files.

        The paper's signals can't be set against endings. They pass only beside a max_loss that was not lowered.
        Nothing can be set against an operator's own policy.
        """
        if other.preset.own:
            return self.preset.own is not None
        if not (self.preset.calibrated and other.preset.calibrated):
            return not self.preset.calibrated and (not other.preset.calibrated or other.max_loss >= MAX_LOSS)
        return self.max_loss <= other.max_loss


def policy_file(policy: PolicyName | None) -> Path | None:
    """The file, if it is one that is named, and no Policy."""
    if isinstance(policy, os.PathLike):
        return Path(policy)
    return Path(policy) if isinstance(policy, str) and policy.endswith(SUFFIX) and not names_a_policy(policy) else None


def granted(own: Steering | None, wished: Steering | None) -> Steering | None:
    """A client can only ask for less steering than the operator's. None is no steering."""
    return wished if own is not None and (wished is None or wished.within(own)) else own


def overrides_of(own: Mapping[str, Any], general: Mapping[str, Any]) -> dict[str, Any]:
    """A model's own settings, which also undo the general ones that would not go with them."""
    undone: dict[str, Any] = {}
    if "preset" in own:
        fitted = policy_file(general.get("policy")) and own["preset"] != "paper"
        undone = {"max_loss": None} | ({} if fitted else {"policy": None})
    if "policy" in own and not policy_file(own["policy"]):
        undone |= {"preset": DEFAULT, "tau": None, "max_loss": None}
    return undone | dict(own)


def check_max_loss(max_loss: float | None) -> None:
    if max_loss is not None and not 0.001 <= max_loss <= 0.25:
        raise SurefootError(f"max_loss must be from 0.001 to 0.25, not {max_loss}: 0.02 is two answers in a hundred.")


def check_choice(name: str) -> str:
    if name not in (OFF, *PRESETS):
        raise SurefootError(f"There is no preset {name[:40]!r}: choose from {OFF}, {', '.join(PRESETS)}.")
    return name


def every_preset(
    preset: str | None = None,
    tau: float | None = None,
    pool: FilePath | None = None,
    detector: FilePath | None = None,
    max_loss: float | None = None,
    policy: PolicyName | None = None,
) -> dict[str, Steering]:
    """For a server that uses `preset`, and whose requests may each name another.

    Of the others, one that takes no max_loss ignores it, and one whose own the policy can't bound ends only loops.
    """
    preset = check_choice(preset or DEFAULT)
    own = {} if preset == OFF else {preset: Steering.of(preset, tau, pool, detector, max_loss, policy).ready()}
    files = {name: policy_file(policy) if each.calibrated else None for name, each in PRESETS.items()}
    given = tau, pool, detector, max_loss
    return {name: Steering._loaded(each, *given, files[name]).ready() for name, each in PRESETS.items()} | own


class Controller(BaseController):
    """Watches one reply, and proposes where to steer it. See docs/python.md.

    max_loss: the share of all answers that may go from right to wrong. It sets the thresholds.
    policy: a policy file from `surefoot learn`, or a Policy of your own in the preset's place.
    prompt: the rendered prompt, which tells whether the template has already opened the thinking.
    messages: the request's, or one question. Without them, the request is read from the prompt.
    tools, schema, effort: what else it asks for. With high effort only a loop is ended.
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
        max_loss: float | None = None,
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
        steering = Steering.of(preset, tau, pool, detector, max_loss, policy)
        self.preset = steering.preset.name
        super().__init__(
            steering.parts(Request.of(messages, prompt=prompt, tools=tools, schema=schema, effort=effort)),
            opened=left_open(prompt),
            shadow=shadow,
            strict=strict,
            can_cut=can_cut,
            defer=defer,
        )
        self.expect(formats_after(prompt))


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


@lru_cache(maxsize=6)
def _load_fit(path: Path, stamp: object) -> Fit:
    return Fit.load(path)


@lru_cache(maxsize=4)
def _load_detector(path: Path, stamp: object) -> StackedDetector:
    return StackedDetector.load(path)
