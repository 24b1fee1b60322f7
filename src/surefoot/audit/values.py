"""Read the one value that a reply gives, and set two side by side. What is in doubt is left unread."""

import re
from fractions import Fraction
from typing import NamedTuple

from surefoot.grading import words
from surefoot.text.boxes import last_box

_LONGEST = 300  # characters of a value
_BOX = re.compile(r"(?=\\(?:boxed|fbox))")
_DRESS = re.compile(r"\\(?:left|right|displaystyle)(?![a-z])|(?<!\\)\\[,;:! ]|\\(?=[%$])|(?<!\d)\s+|\s+(?!\d)")
_TEXT = re.compile(r"\\(?:text(?:bf|rm)?|math(?:rm|bf)|mbox)\s*\{([^{}]*)\}")
_NUMBER = r"(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d+)?"
_QUANTITY = re.compile(rf"(-?)(?:({_NUMBER})(?:/([1-9]\d*))?|\\frac\{{(-?\d+)\}}\{{([1-9]\d*)\}})(\D*)", re.ASCII)
_RESULT = re.compile(rf"(?:\bis|\bare|\bequals|=) (-?{_NUMBER}(?:%| [a-z/]+)?)$")
_CHOSEN = re.compile(
    r"(?i)(?:【[回解]答】|(?:(?:final |the )?answers?|[回解]答|正解|答案) ?[:：])"
    r" ?([a-j](?:(?: ?[,、，] ?| and )[a-j])*)[.。]?"
)
_FEW_WORDS = 3
_HEDGE = re.compile(
    r"(?i)n['’]t\b|\b(?:not|no|never|cannot|or|if|unless|but|than|least|most|over|under|minus|negative|half)\b"
    r"|[\\^√π<>≤≥±²³]"
)
_COUNTING = re.compile(r"(?i)\bhow (?:many|much|long|old|far|fast)\b|\b(?:calculate|compute)\b|\bwhat(?: is|'s) \d")
_SCALE = re.compile(r"(?i)(?:hundred|thousand|[mb]illion|trillion)\b")
_UNITS = (
    *("mm|millimet(?:er|re)", "cm|centimet(?:er|re)", "km|kilomet(?:er|re)", "m|met(?:er|re)", "inch|inche"),
    *("ft|foot|feet", "yard", "mile", "mg|milligram", "kg|kilogram", "g|gram", "ml|millilit(?:er|re)", "lit(?:er|re)"),
    *("sec|second", "min|minute", "hour", "day", "week", "month", "year", "cent", "dollar", "degree", "radian"),
)
_UNIT = re.compile(rf"(?i)(?:{'|'.join(f'({each})' for each in _UNITS)})s?\b")


class Value(NamedTuple):
    texts: tuple[str, ...]
    declared: bool
    """Whether it is the answer alone, and no sentence that holds it."""
    scale: tuple[bool, str] = (False, "")
    """Whether a minus stands before its box, and any word such as "million" after it."""
    unit: int | None = None
    """Which of the common ones follows its box."""


def boxes_in(reply: str) -> tuple[str, ...]:
    """Each that differs, in the order of its last use."""
    found = (_bare(box) for piece in reversed(_BOX.split(reply)) if (box := last_box(piece)))
    return tuple(reversed(dict.fromkeys(found)))


def value_in(reply: str, question: str) -> Value | None:
    if (box := last_box(reply)) is not None:
        return Value(boxes_in(reply), True, *_beside(reply, box)) if box else None
    lines = [line for line in reply.splitlines() if line.strip()]
    last = words.plain(lines[-1]) if lines else ""
    if len(last) > _LONGEST or re.search(r"\w\*\*\d", reply):  # a power, which would be taken for bold
        return None
    given = words.stated("\n".join(lines[-2:]))[:1]
    labelled = bool(given) and last.endswith(given[0])
    if not (said := (given[0] if labelled else last if len(lines) == 1 else "").rstrip(".。")):
        return None
    result = _RESULT.search(said) if _COUNTING.search(question) and not _HEDGE.search(said) else None
    if result and set(re.findall(r"\d+", said[: result.start()])) <= set(re.findall(r"\d+", question)):
        said = result[1]  # the sentence's only new number
    return Value((_bare(said),), declared=len(said.split()) <= _FEW_WORDS and len(said) <= 10 * _FEW_WORDS)


def _beside(reply: str, box: str) -> tuple[tuple[bool, str], int | None]:
    """The scale and the unit of the last box, where they were written outside it."""
    at = max(reply.rfind("\\boxed"), reply.rfind("\\fbox"))
    after = reply[at:].partition("{")[2].partition(box)[2][:_LONGEST].partition("\n")[0]
    after = words.plain(_TEXT.sub(r"\1", after)).lstrip("} \\,;~")
    scale, unit = _SCALE.match(after), _UNIT.match(after)
    return (reply[:at].endswith(("-", "−")), scale[0].lower() if scale else ""), unit.lastindex if unit else None


def options_in(reply: str) -> frozenset[str]:
    """The letters that it chooses. Empty if that is not plain."""
    if len(boxes := boxes_in(reply)) > 1:
        return frozenset()
    lines = [words.plain(line) for line in reply.strip().splitlines()[-2:]]
    if lines and (found := _CHOSEN.fullmatch(lines[-1])) and not (boxes or _CHOSEN.fullmatch("".join(lines[:-1]))):
        return frozenset(re.findall(r"\b[A-J]\b", found[1].upper()))
    return frozenset(words.letter_in(reply))


def _bare(text: str) -> str:
    text = re.sub(r"\\[dt]frac", r"\\frac", _TEXT.sub(r"\1", text.replace("{,}", ",").replace("−", "-")))
    return _DRESS.sub("", re.sub(r"\\frac(\d)(\d)", r"\\frac{\1}{\2}", text))


def _quantity(text: str) -> tuple[Fraction, str] | None:
    """A number, and whatever follows it."""
    if len(text) > _LONGEST or not (found := _QUANTITY.fullmatch(text)):
        return None
    sign, whole, divisor, above, below, unit = found.groups()
    number = Fraction((whole or above).replace(",", "")) / int(divisor or below or 1)
    return -number if sign else number, unit


def same_value(a: Value, b: Value) -> bool | None:
    """None if they are written differently, and may yet mean the same."""
    if a.scale != b.scale or (a.unit and b.unit and a.unit != b.unit):
        return None
    if a.texts == b.texts:
        return True
    if len(a.texts) > 1 or len(b.texts) > 1:
        return None
    (first,), (second,) = a.texts, b.texts
    x, y = _quantity(first), _quantity(second)
    if x and y and (x[1] == y[1] or {x[1], y[1]} <= {"", "°", "^\\circ", "^{\\circ}"}):
        return x[0] == y[0]
    if first.isalpha() and first[1:] == second[1:] and len(first) > 1 and first.lower() == second.lower():
        return True  # only a word's first letter: CO is not Co
    return False if {first.lower(), second.lower()} in ({"yes", "no"}, {"true", "false"}) else None
