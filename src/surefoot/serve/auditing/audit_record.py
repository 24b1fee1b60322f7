"""What became of one audit."""

from dataclasses import dataclass, field

from surefoot.audit.audits import Audit
from surefoot.audit.compare import Answer
from surefoot.presets import Steering
from surefoot.serve.observe.request_record import RequestRecord

DROPS = {
    "busy": "The engine had no room to spare in time.",
    "backlog": "Too many audits were waiting.",
    "cannot_resume": "The engine can't go on from an open thought for such a request.",
    "error": "The engine failed.",
    "shutdown": "The proxy stopped.",
}


@dataclass(slots=True)
class AuditRecord:
    record: RequestRecord
    """Of the steered reply. Its first choice that was cut is the one audited."""
    choice: int
    steering: Steering
    """With which it was steered."""
    steered: Answer
    audit: Audit | None = None
    """None if it was dropped."""
    dropped: str | None = None
    """A key of DROPS."""
    spent: int = 0
    """Tokens generated for it, whatever became of it."""
    unsteered: list[Answer] = field(default_factory=list)
    thought: str = ""
    """The whole of the first unsteered finish's, with what came before the cut."""
    skipped: str = ""
    """The part of that which came after the cut, or all of it if the reply had to be made afresh."""
    fault: str = ""
    """What the engine or the judge did wrong, if either failed."""
