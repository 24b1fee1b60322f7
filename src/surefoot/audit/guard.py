"""Hold one model and kind of task to its max_loss, by a test that may be looked at after every audit.

It bets that the next audit shows more than the limit allows. While the limit holds no bet gains on average, so by
Ville's inequality the chance that the stake is ever multiplied by 1 / RISK is at most RISK.
"""

from dataclasses import replace

import msgspec
from msgspec import Struct, structs

from surefoot.audit.audits import Audit
from surefoot.audit.compare import Comparison
from surefoot.control.scope import Kind
from surefoot.errors import SurefootError
from surefoot.presets import Steering

VERSION = 1
RISK = 0.05
BETS = ((0.1, 0.1), (0.4, 0.8), (0.8, 0.1))
"""The part of its wealth that each bettor could lose on one audit, and its share of the stake."""
HELD_BACK = 0.1
"""Of the stake. It is paid out a little at each audit, for harm that begins when the rest has been lost."""
_PAYOUT = 500  # audits: by three times as many, half of it is paid
_MOST_HALVINGS = 2
_LEAST = 0.001  # that a max_loss may be


def tighter(steering: Steering, kind: Kind, present: float | None = None) -> float | None:
    """The next max_loss below `present`, or below the operator's own. None if there is only off."""
    rules = steering.fit.rules.get(kind)
    if not (steering.preset.calibrated and rules):
        return None
    least = min(float(rule.bound.losses.min(initial=1)) for rule in rules if rule)
    half = min(present or 1, steering.max_loss) / 2
    return half if half >= max(least, _LEAST, steering.max_loss / 2**_MOST_HALVINGS) else None


class Guard(Struct, frozen=True):
    version: int = VERSION
    epoch: int = 0
    """Counts the changes of setting."""
    off: bool = False
    max_loss: float | None = None
    """What it has tightened to."""
    audits: int = 0
    """That counted, in this epoch."""
    wealth: tuple[float, float, float] = (1 - HELD_BACK,) * 3
    """What each bettor has made of a stake of 1."""

    @property
    def evidence(self) -> float:
        """It takes a step at 1."""
        return RISK * sum(share * each for (_, share), each in zip(BETS, self.wealth, strict=True))

    def applied(self, steering: Steering) -> Steering | None:
        if self.off:
            return None
        lower = self.max_loss is not None and self.max_loss < steering.max_loss
        return replace(steering, max_loss=self.max_loss) if self.max_loss and lower else steering

    def observe(self, audit: Audit, epoch: int, cut_share: float, steering: Steering, kind: Kind) -> "Guard":
        """`epoch` is that in which the reply was steered. The limit is always the operator's own, `steering`'s."""
        if self.off or epoch != self.epoch or Comparison(audit.outcome, audit.how).loss is None:
            return self
        if not cut_share > steering.max_loss:  # the limit would hold if every cut changed its answer
            return self
        allowed = steering.max_loss / min(cut_share, 1)
        gain = ((audit.excess or 0) - allowed) / (1 + allowed)
        paid = HELD_BACK * ((1 + self.audits / _PAYOUT) ** -0.5 - (1 + (self.audits + 1) / _PAYOUT) ** -0.5)
        wealth = tuple((each + paid) * (1 + bet * gain) for (bet, _), each in zip(BETS, self.wealth, strict=True))
        after = structs.replace(self, audits=self.audits + 1, wealth=wealth)
        if after.evidence < 1:
            return after
        lower = tighter(steering, kind, self.max_loss)
        return Guard(epoch=self.epoch + 1, off=lower is None, max_loss=lower)

    def undone(self) -> "Guard":
        return Guard(epoch=self.epoch + 1)

    def describe(self) -> str:
        return "steering is off" if self.off else f"max_loss is {self.max_loss:g}" if self.max_loss else "as set"

    def dumps(self) -> str:
        return msgspec.json.encode(self).decode()

    @classmethod
    def loads(cls, text: str | bytes) -> "Guard":
        try:
            if (version := msgspec.json.decode(text, type=dict).get("version")) != VERSION:
                raise SurefootError(f"A guard's state has version {version!r:.20}, and this release reads {VERSION}.")
            guard = msgspec.json.decode(text, type=cls)
        except msgspec.MsgspecError as error:
            raise SurefootError(f"A guard's state can't be read: {error}.") from error
        if min(guard.epoch, guard.audits, *guard.wealth) < 0 or (guard.max_loss is not None and guard.max_loss <= 0):
            raise SurefootError("A guard's state can't be read: a number in it is out of range.")
        return guard
