"""One audit: a steered reply against unsteered finishes from its first cut. docs/audit-method.md has the reasoning."""

from collections.abc import Awaitable, Callable

from msgspec import Struct

from surefoot.audit.compare import Answer, Comparison, Judging, Outcome, compare
from surefoot.control.request import Request

CHECKS = 2
"""Further finishes, where the steered reply and the first finish differ."""


class Audit(Struct, frozen=True):
    outcome: Outcome
    how: str
    excess: float | None
    """How much more often the steered reply misses a further finish's answer than the first finish does.

    From -1 to 1, and its mean is the change beyond noise. None if they could not be compared, or not checked.
    """
    steered_tokens: int = 0
    unsteered_tokens: int = 0
    spent: int = 0
    """Tokens that the audit generated."""


def needs_checks(first: Comparison) -> bool:
    """Two replies that agree would fare alike against any third, so the excess is 0 without one."""
    return first.outcome == "changed" or first.how == "rescued"


async def run_audit(
    request: Request,
    steered: Answer,
    finish: Callable[[], Awaitable[Answer | None]],
    shared: int,
    judge: Judging | None = None,
) -> tuple[Audit | None, list[Answer]]:
    """Also returns the unsteered answers. There is no audit if the first of them was dropped.

    finish: makes a new unsteered finish, or gives None. Its `tokens` include the `shared` ones before the cut.
    """
    if (unsteered := await finish()) is None:
        return None, []
    first, finishes, gaps = await compare(request, steered, unsteered, judge), [unsteered], []
    for _ in range(CHECKS * needs_checks(first)):
        if (further := await finish()) is not None:
            finishes.append(further)
            ours, its_own = [(await compare(request, each, further, judge)).loss for each in (steered, unsteered)]
            if ours is not None and its_own is not None:
                gaps.append(ours - its_own)
    excess = sum(gaps) / len(gaps) if gaps else None if needs_checks(first) or first.loss is None else 0.0
    spent = sum(max(each.tokens - shared, 0) for each in finishes)
    return Audit(*first, excess, steered.tokens, unsteered.tokens, spent), finishes
