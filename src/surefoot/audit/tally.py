"""The sums from which every figure of an audit comes. They add up over days, models and kinds."""

from msgspec import Struct
from msgspec.structs import astuple

from surefoot.audit.audits import Audit, needs_checks
from surefoot.audit.compare import Comparison

EXCESSES = {"down": -1.0, "half_down": -0.5, "half_up": 0.5, "up": 1.0}
"""The fields that count audits by their excess. The other audits that were checked have none."""


class Tally(Struct, frozen=True):
    answers: int = 0
    """Every reply, audited or not."""
    cut: int = 0
    tokens: int = 0
    overhead: int = 0
    """Tokens of probes in replies that were not cut."""
    dropped: int = 0
    """Audits that were drawn and not made. They are not among `audits`."""
    audit_tokens: int = 0
    audits: int = 0
    """The sum of the next five."""
    same: int = 0
    changed: int = 0
    rescued: int = 0
    unanswered: int = 0
    incomparable: int = 0
    unchecked: int = 0
    """Changed or rescued, with no further finish to tell that from noise."""
    down: int = 0
    half_down: int = 0
    half_up: int = 0
    up: int = 0
    saved: int = 0
    """Tokens, over all audits."""
    squares: float = 0.0
    cubes: float = 0.0
    """Of each audit's saving. They would overflow SQLite's integers."""

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    @classmethod
    def of_reply(cls, cut: bool, tokens: int, overhead: int = 0) -> "Tally":
        return cls(answers=1, cut=int(cut), tokens=tokens, overhead=0 if cut else overhead)

    @classmethod
    def of_audit(cls, audit: Audit) -> "Tally":
        first, saved = Comparison(audit.outcome, audit.how), audit.unsteered_tokens - audit.steered_tokens
        name = "incomparable" if first.loss is None else audit.how if audit.outcome == "not comparable" else first[0]
        counts = {name: 1} | {field: 1 for field, excess in EXCESSES.items() if audit.excess == excess}
        return cls(
            audits=1,
            audit_tokens=audit.spent,
            unchecked=int(needs_checks(first) and audit.excess is None),
            saved=saved,
            squares=float(saved) ** 2,
            cubes=float(saved) ** 3,
            **counts,
        )

    @property
    def compared(self) -> int:
        """Audits in which it is known whether an answer was lost."""
        return self.audits - self.incomparable

    @property
    def cut_share(self) -> float:
        """Where no replies were counted, all are taken to be cut, which can only overstate a loss."""
        return self.cut / self.answers if self.cut and self.answers else 1.0 if self.audits else 0.0


FIELDS: tuple[str, ...] = Tally.__struct_fields__
