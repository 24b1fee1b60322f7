"""What a trace says of its own rightness. It is for scoring an ending, and no policy is shown it."""

import re
from bisect import bisect_right
from collections import Counter
from typing import Any, NamedTuple

from surefoot.errors import SurefootError
from surefoot.records.problems import TASKS
from surefoot.records.traces import DEER, Trace

_WHOLE_NUMBER = re.compile(r"-?\d+(\.0)?")
_DIGIT = re.compile(r"\d")
_FEW = 10
_TRUTH = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


class Grades(NamedTuple):
    right: bool
    """Whether the whole thought led to a right answer."""
    places: list[int]
    right_at: list[bool]
    either_side: bool
    """Whether the next place counts too. An answer is often found just before the probe that shows it."""

    def right_if_ended(self, at: int | None) -> bool:
        if at is None:
            return self.right
        passed = bisect_right(self.places, at)
        return any(self.right_at[max(passed - 1, 0) : passed + self.either_side])


def grades_of(trace: Trace) -> Grades | None:
    """None if it can't tell what an ending would do."""
    fields = trace.fields
    if not trace.probes:
        return _of_labels(trace) if "settled" in fields else None
    reference = next((fields[name] for name in ("answer", "target") if fields.get(name) is not None), "")
    given = sorted(fields["probes"], key=lambda probe: probe["at"])
    if fields.get("task") in TASKS and (fields["task"] != "math" or reference == ""):
        return _as_graded(trace, [probe for probe in given if probe.get("correct") is not None], reference != "")
    # Trial answers to other questions are too often right in substance and wrong in form.
    if not _WHOLE_NUMBER.fullmatch(str(reference)):
        return None
    if fields.get("correct") is None or all(probe.get("correct") is None for probe in given):
        return None
    right = _truth(fields["correct"], trace.where)
    trials = [(probe, "".join(str(probe.get("answer")).split())) for probe in given]
    trials = [(probe, form) for probe, form in trials if _DIGIT.search(form)]
    # In a right thought, the form that its last trial answers agree on is right, whatever a grader made of it.
    last = Counter(form for _, form in trials[-max(3, len(trials) // 10) :])
    agreed = {form for form, count in last.items() if right and count >= max(2, last.total() / 2)}
    final = trials[-1][0] if trials else {}
    if len(trials) < _FEW and final.get("kind", DEER) == DEER and _truth(final.get("correct") or False, trace.where):
        agreed.clear()  # among so few, they may be the mistake that a greedy last one puts right
    right_at = [form in agreed or _truth(probe.get("correct") or False, trace.where) for probe, form in trials]
    return Grades(right, [probe["at"] for probe, _ in trials], right_at, either_side=True)


def _as_graded(trace: Trace, trials: list[dict[str, Any]], has_reference: bool) -> Grades | None:
    """With no reference, the final answer stands for one."""
    if not trials or ((final := trace.fields.get("correct")) is None and has_reference):
        return None
    right, right_at = final is None or _truth(final, trace.where), [_truth(t["correct"], trace.where) for t in trials]
    return Grades(right, [trial["at"] for trial in trials], right_at, either_side=False)


def _of_labels(trace: Trace) -> Grades:
    match trace.fields["settled"] or trace.fields.get("loop"):
        case None:
            return Grades(True, [], [], either_side=False)
        case [int(start), int()]:
            return Grades(True, [start], [True], either_side=False)
    raise SurefootError(f"{trace.where}: 'settled' and 'loop' must each be [start, end], or null.")


def _truth(given: Any, where: str) -> bool:
    if (truth := _TRUTH.get(str(given).strip().lower())) is None:
        raise SurefootError(f"{where}: 'correct' must be true or false, not {str(given)[:40]!r}.")
    return truth
