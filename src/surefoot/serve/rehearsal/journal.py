"""The stored audit of a file: a line of settings, and then a line for each request as it is finished."""

from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from surefoot.audit.audits import Audit
from surefoot.audit.tally import Tally
from surefoot.errors import SurefootError
from surefoot.records import atomic, journal
from surefoot.records.outputs import require_free

FORMAT, VERSION = "surefoot.audit", 1
_LONGEST_HEADER = 1 << 20


class PairTexts(Struct, omit_defaults=True):
    question: str = ""
    steered: str = ""
    unsteered: list[str] = []
    """The first finish's answer, and those of any that checked it."""
    cut_after: str = ""
    skipped: str = ""
    """What the first finish went on to think."""


class Audited(Struct, omit_defaults=True):
    key: str
    kind: str = ""
    cut: bool = False
    reason: str | None = None
    """Why it was not cut."""
    tokens: int = 0
    probe_tokens: int = 0
    audit: Audit | None = None
    dropped: str | None = None
    texts: PairTexts | None = None
    """Only of a pair that was not the same."""
    error: str | None = None
    """Why there was no reply."""
    warning: str | None = None

    @property
    def failed(self) -> bool:
        """Then the next run tries it again."""
        unjudged = self.audit is not None and self.audit.how == "judge failed"
        return bool(self.error) or self.dropped not in (None, "cannot_resume") or unjudged

    def tally(self) -> Tally:
        if self.error:
            return Tally()
        reply = Tally.of_reply(self.cut, self.tokens, self.probe_tokens)
        return reply + (Tally.of_audit(self.audit) if self.audit else Tally(dropped=int(self.cut)))


class AuditJournal:
    def __init__(self, path: Path, settings: dict[str, Any], overwrite: bool = False) -> None:
        """One that was made with other `settings` is refused, or with `overwrite` begun again."""
        self._path = path
        self.entries: dict[str, Audited] = {}
        """The latest for each key."""
        stored = settings_in(path)
        if stored == settings:
            lines = journal.read(path, _Line, repair=True)
            self.entries = {each.request.key: each.request for _, each in lines if each.request}
            return
        if stored is not None and not overwrite:
            names = [name for name in stored | settings if stored.get(name) != settings.get(name)]
            told = "; ".join(f"{name} was {stored.get(name)}, and is {settings.get(name)}" for name in names)
            raise SurefootError(
                f"{path.parent} has an audit with other settings ({told}): "
                "give another --out, or --overwrite to start again."
            )
        require_free(path, overwrite)
        atomic.write(path, journal.lines([{"format": FORMAT, "version": VERSION, "settings": settings}]))

    def add(self, entry: Audited) -> None:
        journal.append(self._path, _Line(entry))
        self.entries[entry.key] = entry


class _Line(Struct):
    request: Audited | None = None


def settings_in(path: Path) -> dict[str, Any] | None:
    """None if there is no journal."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        try:
            header = msgspec.json.decode(file.readline(_LONGEST_HEADER).decode("utf-8-sig"), type=dict)
        except (ValueError, RecursionError):
            return None
    if header.get("format") != FORMAT:
        return None
    if header.get("version") != VERSION or not isinstance(header.get("settings"), dict):
        raise SurefootError(f"{path} has a format that this release lacks: upgrade surefoot, or give another --out.")
    return dict(header["settings"])
