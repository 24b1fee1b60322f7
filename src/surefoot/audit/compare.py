"""Whether two replies to one request give the same answer. A false "same" is the worst fault."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

from surefoot.audit.values import boxes_in, options_in, same_value, value_in
from surefoot.control.request import Request
from surefoot.control.scope import LONGEST_QUESTION, VALUES, need_of
from surefoot.grading import values, words
from surefoot.text.calls import ToolCall, calls_in, calls_of

Outcome = Literal["same", "changed", "not comparable"]
HOWS = {
    "text": "the text is identical",
    "value": "by the value",
    "choice": "by the option chosen",
    "calls": "by the tool calls",
    "json": "as JSON",
    "empty": "one reply is empty",
    "cut off": "only the steered reply ran out of tokens",
    "judge": "by the judge",
    "missing": "the judge found a part missing from one",
    "rescued": "only the unsteered reply ran out of tokens",
    "unanswered": "neither reply reached an answer",
    "unfinished": "both ran out of tokens, and one or both had begun to answer",
    "no judge": "only a judge could compare them",
    "judge failed": "the judge gave no verdict",
    "judge split": "the judge's verdict turned on their order",
    "too long": "they are too long to compare",
}
LONGEST = 50_000
"""Characters of a reply. Of a longer one, no rule reads the text."""
_MOST_CALLS, _MOST_MARKS, _MOST_LINES = 64, 128, 2_000
_MARK = re.compile(r"```|\\boxed|\\fbox|</?(?:arg_|parameter|function|answer)|answer\b|答案", re.IGNORECASE)
_PAIR = "<arg_key></arg_key><arg_value></arg_value>"
_RUN = re.compile(r"(?<![\s*_])[\s*_]{200}|(?<![\w.\-$])[\w.\-$]{300}")
_PROSE = 8  # words, or ten times as many characters
_FENCED = re.compile(r"```(?:json)?\n(.*)```", re.DOTALL)


@dataclass(frozen=True, slots=True)
class Answer:
    text: str = ""
    """What follows the thought."""
    calls: Sequence[Mapping[str, Any]] = ()
    finish: str | None = "stop"
    tokens: int = 0
    """Of the whole reply, with its thought."""

    @property
    def cut_off(self) -> bool:
        return self.finish == "length"

    @property
    def blank(self) -> bool:
        return not (self.calls or self.text.strip())


class Comparison(NamedTuple):
    outcome: Outcome
    how: str

    @property
    def loss(self) -> int | None:
        """Whether the first reply fails to give an answer that the second gave. None if that is not known."""
        if self.outcome == "not comparable":
            return 0 if self.how in ("rescued", "unanswered") else None
        return int(self.outcome == "changed")


class Judging(Protocol):
    async def compare(self, request: Request, a: Answer, b: Answer) -> Comparison: ...


async def compare(request: Request, a: Answer, b: Answer, judge: Judging | None = None) -> Comparison:
    """`b` is the reference: it matters which of them ran out of tokens."""
    if found := by_rule(request, a, b, judged=judge is not None):
        return found
    return await judge.compare(request, a, b) if judge else Comparison("not comparable", "no judge")


def by_rule(request: Request, a: Answer, b: Answer, judged: bool = False) -> Comparison | None:
    """None if it takes a judge."""
    if a.cut_off or b.cut_off:
        return _by_limit(a, b)
    if a.blank or b.blank:
        return Comparison("not comparable", "unanswered") if a.blank and b.blank else Comparison("changed", "empty")
    if a.text.strip() == b.text.strip() and not (a.calls or b.calls):
        return Comparison("same", "text")
    if not (_is_tame(a) and _is_tame(b)):
        return None
    try:
        if a.calls or b.calls or request.tools:
            first, second = _calls(a), _calls(b)
            if first or second:
                return _by_calls(first, second)
        if (found := _json(a.text, request)) and (other := _json(b.text, request)):
            return _by_json(found, other)
    except (ValueError, RecursionError):
        return None
    return _by_kind(request, a.text, b.text, judged)


def _verdict(same: bool, how: str) -> Comparison:
    return Comparison("same" if same else "changed", how)


def _is_tame(answer: Answer) -> bool:
    """Whether the readers, some of which search again from each mark, will be quick on it."""
    text = answer.text
    if len(text) > LONGEST or len(text.splitlines()) > _MOST_LINES or len(_MARK.findall(text)) > _MOST_MARKS:
        return False
    unpaired = "".join(re.findall("</?arg_(?:key|value)>", text)).replace(_PAIR, "")
    return not (unpaired or _RUN.search(text))


def _by_limit(a: Answer, b: Answer) -> Comparison:
    if not b.cut_off:
        return Comparison("not comparable", "unanswered") if b.blank else Comparison("changed", "cut off")
    if a.cut_off or a.blank:
        return Comparison("not comparable", "unanswered" if b.blank else "unfinished")
    if _is_tame(a) and _is_tame(b):  # the limit may have come after the answer
        given, wanted = (value_in(each.text, "") if boxes_in(each.text) else None for each in (a, b))
        if given and wanted and same_value(given, wanted) is False:
            return Comparison("changed", "value")
    return Comparison("not comparable", "rescued")


def _calls(answer: Answer) -> list[ToolCall]:
    """With those that the engine left as text. Raises ValueError for one that can't be read."""
    calls = calls_of([dict(each) for each in answer.calls[: _MOST_CALLS + 1]]) + calls_in(answer.text, answer.text)
    if len(calls) > _MOST_CALLS or any("arguments" not in each for each in calls):
        raise ValueError("too many calls, or one with no arguments")
    return [{"name": each["name"], "arguments": values.typed(each, ())} for each in calls]


def _by_calls(a: list[ToolCall], b: list[ToolCall]) -> Comparison | None:
    if _in_any_order(a, b):
        return Comparison("same", "calls")
    return None if _in_any_order(_without_prose(a), _without_prose(b)) else Comparison("changed", "calls")


def _in_any_order(a: list[ToolCall], b: list[ToolCall]) -> bool:
    left = list(b)
    for call in a:
        if (at := next((n for n, each in enumerate(left) if values.equal(call, each)), None)) is None:
            return False
        del left[at]
    return not left


def _json(text: str, request: Request) -> list[Any]:
    """The value in a list, if it is the whole reply. With no schema, a bare number or string is not taken for JSON."""
    fenced = _FENCED.fullmatch(text.strip())
    try:
        value = json.loads(fenced[1] if fenced else text)
    except ValueError:
        return []
    return [value] if request.schema is not None or isinstance(value, dict | list) else []


def _by_json(a: Any, b: Any) -> Comparison | None:
    if values.equal(a, b):
        return Comparison("same", "json")
    return None if values.equal(_without_prose(a), _without_prose(b)) else Comparison("changed", "json")


def _without_prose(value: Any) -> Any:
    """A message or a program is seldom written twice in the same words, so a difference in one takes a judge."""
    if isinstance(value, dict):
        return {key: _without_prose(each) for key, each in value.items()}
    if isinstance(value, list):
        return [*map(_without_prose, value)]
    return ... if isinstance(value, str) and (len(value) >= 10 * _PROSE or len(value.split()) >= _PROSE) else value


def _by_kind(request: Request, a: str, b: str, judged: bool) -> Comparison | None:
    need = need_of(request)
    if need.parts or not need.answerable:
        return None
    a, b = words.unwrapped(a), words.unwrapped(b)
    if need.kind == "choice":
        first, second = options_in(a), options_in(b)
        return _verdict(first == second, "choice") if first and second else None
    question = next((turn.text for turn in reversed(request.turns) if turn.role == "user"), "")[:LONGEST_QUESTION]
    if need.kind not in VALUES or not ((given := value_in(a, question)) and (wanted := value_in(b, question))):
        return None
    same = same_value(given, wanted)
    if same is None and not judged and given.declared and wanted.declared:
        same = (
            False  # To leave these out would hide every changed formula or name. The noise takes up those that are not.
        )
    return None if same is None else _verdict(same, "value")
