"""What each rollout comes to, without its text."""

import re
from itertools import groupby, pairwise
from typing import NamedTuple

from surefoot.records.runs import Rollout

NEAR = 3
"""A recheck that starts within so many steps of another follows on it. The paper's cooldown is as long."""
LOOP = 3
"""So many rechecks, each following on the last, are a loop."""
_BLANK_LINE = re.compile(r"\n\s*\n")


class Score(NamedTuple):
    benchmark: str
    id: str
    sample: int
    method: str
    offset: int
    """Of its record in the file."""
    verdict: str
    tokens: int
    thinking_tokens: int
    injected_tokens: int
    discarded_tokens: int
    probe_tokens: int
    reread_tokens: int | None
    seconds: float
    capped: bool
    rechecks: int
    interventions: int
    signals: int
    relapses: int
    """Signals on which another recheck followed."""
    looped: bool
    left_out: int
    retried: bool
    warned: bool
    estimated: bool
    task: str
    same_as_base: bool | None
    copy_of: tuple[str, str] | None = None
    """The benchmark and id under which the same problem was first listed, if those are not its own."""

    @property
    def problem(self) -> tuple[str, str]:
        return self.copy_of or (self.benchmark, self.id)

    @property
    def graded(self) -> bool:
        return self.verdict != "no_reference"

    @property
    def right(self) -> bool:
        return self.verdict == "correct"

    @property
    def key(self) -> tuple[str, str, int]:
        return self.benchmark, self.id, self.sample


def score(rollout: Rollout, offset: int, copy_of: tuple[str, str] | None = None) -> Score:
    onsets = [mark for mark in rollout.marks if mark.recheck is not None]
    rechecks = [list(marks) for _, marks in groupby(onsets, lambda mark: mark.recheck)]
    follows = [
        len(_BLANK_LINE.findall(rollout.text, earlier[-1].end, later[0].start)) < NEAR
        for earlier, later in pairwise(rechecks)
    ]
    signalled = [marks[-1].action == "suppress" and marks[-1].outcome == "applied" for marks in rechecks]
    tokens = rollout.tokens
    return Score(
        *(rollout.benchmark, rollout.id, rollout.sample, rollout.method, offset, rollout.verdict),
        *(tokens.total, tokens.thinking, tokens.injected, tokens.discarded, tokens.probe, tokens.reread),
        seconds=rollout.seconds,
        capped=rollout.finish == "length",
        rechecks=len(rechecks),
        interventions=sum(mark.outcome == "applied" for mark in rollout.marks),
        signals=sum(signalled),
        relapses=sum(signal and follow for signal, follow in zip(signalled, follows, strict=False)),
        looped=any(close and len(list(run)) >= LOOP - 1 for close, run in groupby(follows)),
        left_out=rollout.left_out,
        retried=rollout.retries > 0,
        warned=bool(rollout.warnings),
        estimated=tokens.estimated,
        task=rollout.task,
        same_as_base=rollout.same_as_base,
        copy_of=copy_of,
    )
