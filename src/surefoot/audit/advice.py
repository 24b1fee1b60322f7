"""The setting that a finished set of audits supports, for one model and kind of task."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from msgspec import structs

from surefoot.audit.estimate import Range, estimate
from surefoot.audit.guard import tighter
from surefoot.audit.tally import EXCESSES, Tally
from surefoot.control.scope import Kind
from surefoot.presets import Steering

_MOST_UNSEEN = 0.2  # of the audits, that were not comparable
_MOST_NOISE = 0.5
_MOST_AUDITS = 20_000
_COUNTS = ("audits", "same", "changed", "rescued", "unanswered", "incomparable", "unchecked", *EXCESSES)


class Advice(NamedTuple):
    action: Literal["keep", "tighten", "off", "more", "judge"]
    why: str
    max_loss: float | None = None
    more: int | None = None
    """About how many more audits would settle it. None if it is too close to call."""


def recommend(tally: Tally, steering: Steering, kind: Kind) -> Advice:
    limit, found = steering.max_loss, estimate(tally)
    if not tally.audits:
        if tally.answers and not tally.cut:
            return Advice("keep", "No thought was cut, so no answer was changed.")
        return Advice("more", "Nothing has been audited.", more=_needed(tally + Tally(audits=1, same=1), limit, 1))
    loss, unseen = found.beyond_of_all, tally.incomparable / tally.audits
    # Pairs that are left out may be unlike the rest, so a loss has to show with them counted as none.
    if loss and loss.low * (1 - unseen) > limit:
        said = f"{_worded(loss)}, which passes the limit of {limit:.1%}."
        lower = tighter(steering, kind)
        while lower and loss.value * lower / limit > limit:  # if the loss falls in step with the setting
            lower = tighter(steering, kind, lower)
        return Advice("tighten", said, lower) if lower else Advice("off", said)
    if loss is None or unseen > _MOST_UNSEEN:
        return Advice("judge", f"{tally.incomparable:,} of {tally.audits:,} pairs could not be compared.")
    if loss.high > limit:
        return Advice("more", f"{_worded(loss)}, and the limit is {limit:.1%}.", more=_needed(tally, limit))
    if (found.noise or 0) > _MOST_NOISE:
        return Advice("judge", f"Unsteered replies differ {found.noise:.0%} of the time, which could hide a change.")
    return Advice("keep", f"{_worded(loss)}, which is within the limit of {limit:.1%}.")


def recommend_for_all(total: Tally, kinds: Mapping[Kind, Tally], steering: Steering) -> Advice:
    """One setting serves every kind, and the guard will hold each to the limit, so the one that fares worst decides."""
    advice = [recommend(total, steering, max(kinds, key=lambda kind: kinds[kind].cut, default="open"))]
    for kind, tally in kinds.items():
        own = recommend(tally, steering, kind)
        advice.append(own._replace(why=f"In tasks of the kind '{kind}': {own.why[0].lower()}{own.why[1:]}"))
    if (saved := estimate(total).saved) and saved.high < 0:
        advice.append(Advice("off", f"Steered, the replies took {-saved.value:.1%} more tokens."))
    losing = (each for each in advice if each.action in ("tighten", "off"))
    return min(losing, key=lambda each: each.max_loss or 0, default=advice[0])


def _worded(loss: Range) -> str:
    return f"Beyond noise, {loss.value:.1%} of all answers changed ({loss.low:.1%} to {loss.high:.1%})"


def _needed(tally: Tally, limit: float, made_up: int = 0) -> int | None:
    """Until the interval clears the limit on either side, if audits go on as they have."""
    factor = 1.0
    while (factor := factor * 1.15) * tally.audits <= max(_MOST_AUDITS, 4 * tally.audits):
        counts = {name: int(getattr(tally, name) * factor) for name in _COUNTS}
        loss = estimate(structs.replace(tally, **counts)).beyond_of_all
        if loss and not loss.low * tally.compared / tally.audits <= limit < loss.high:
            return max(counts["audits"] - tally.audits + made_up, 1)
    return None
