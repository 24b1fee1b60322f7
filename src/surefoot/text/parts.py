"""Find the parts of a request, and follow a thought as it takes each of them up."""

import re

from surefoot.text import asks
from surefoot.text.phrasebook import CODE

_ITEM = re.compile(r"(?<!\S)(?:\(?(\d|[a-h]|i{1,3}|iv)\)|(\d|[a-h])\.(?= )|Q(\d)[.:)])", re.IGNORECASE)
_SERIES = ("123456789", "abcdefgh", ("i", "ii", "iii", "iv"))
_LETTERED = re.compile(r"(?m)(?:^[ \t\u3000]*\(?([A-Ja-j])(?:[).:]|\u3000)|(?<=\s)\(?([A-J])[).:] )([^\n]{0,80})")
_PICKING = re.compile(r"\b(?:which|choose|select|option|pick)", re.IGNORECASE)
_NEXT = "then|also|next|finally|lastly|afterwards?|after that|second(?:ly)?|third(?:ly)?|additionally|in addition|plus"
_MAKING = (
    "write|draft|compose|find|compute|calculate|determine|work out|solve|convert|prove|explain|translate|summari[sz]e"
    "|list|describe|plot|suggest|recommend|compare|tell me|show me|give me"
)
_JOINT = re.compile(
    rf"(?:[,;]? and|[,;]) (?=(?:{_NEXT}|{_MAKING}|what|how|why|which|whether)\b)|(?<=[?？])(?=\S)", re.IGNORECASE
)
_NEW_ASK = re.compile(rf"\W*(?:(?:and|now|please|can you|could you),? )*(?:{_NEXT}|{_MAKING})\b", re.IGNORECASE)
_IN_TURN = re.compile(rf"\W*(?:and )?(?:{_NEXT})\b", re.IGNORECASE)
_PROGRAM = re.compile(r"(?i)\b(?:write|implement|create|complete)\b.{0,40}\b(?:function|program|script|class|query)\b")
_TERM = re.compile(r"\b(?:part|question|q) ?[1-9a-h]\b|[a-z]{3,}|\d+(?:\.\d+)?|\([a-h]\)")
_STEM = 5
_COMMON = """
    the and are was were what how why which who when many much for with that this its then also next
    finally after write draft compute calculate determine find work out solve give tell show please can could you does
    did has have will would from into they their them not answer our your all any one two let now but need use should
    there number value each total short
"""
_PLAIN = frozenset(word[:_STEM] for word in _COMMON.split())
_ORDINALS = ("first", "secon", "third", "fourt", "fifth", "sixth", "seven", "eight")
MOST_PARTS = len(_ORDINALS)
_OPENING = 300
"""Characters in which a thought is taken to be restating its request, if its first paragraph is shorter."""
_LEAST_WORK = 150
"""Characters that a part takes, at least. Names of parts that come closer together are a plan, and no work."""

Wording = frozenset[str]


def has_options(request: str) -> bool:
    """Whether its lettered items are answers to choose from, and not things to do."""
    found = [(mark[1] or mark[2], mark[3]) for mark in _LETTERED.finditer(request)]
    letters = "".join(letter for letter, _ in found)
    listed = "AB" in letters and ("ABC" in letters or _PICKING.search(request))
    listed = listed or "abcd" in letters or ("abc" in letters and _PICKING.search(request))
    return bool(listed) and sum(asks.is_asking(text.strip()) for _, text in found) < 2


def without_options(request: str) -> str:
    return _LETTERED.sub("", request)


def parts_of(request: str, in_turn: bool = False) -> list[Wording]:
    """For each thing that is asked, the terms that only it has. A request for one thing has no parts.

    With `in_turn`, only what is said to come next is a part: a request for a call often puts one thing in two ways.
    """
    request = re.sub(r"(?s)```.*?(?:```|$)|\"\"\".*?\"\"\"", " ", request)
    items = _items(request)
    if len(items) > 2 and (sum(map(_has_an_ask, items[1:])) > 1 or asks.leads_a_list(items[0])):
        found = items[1:]
    else:
        clauses = [clause for each in asks.sentences_of(request) for clause in _JOINT.split(each)]
        first = next((at for at, each in enumerate(clauses) if asks.is_asking(each)), len(clauses))
        anew = _IN_TURN.match if in_turn else _asks_anew
        found = clauses[first : first + 1] + [each for each in clauses[first + 1 :] if anew(each)]
    if len(found) < 2 or (_PROGRAM.search(found[0]) and not asks.work_in(found[-1]) - {CODE}):  # the rest specifies it
        return []
    terms = [_terms(each) for each in found[: MOST_PARTS - 1] + found[MOST_PARTS - 1 :][-1:]]
    return [each.difference(*terms[:at], *terms[at + 1 :]) | _names(at) for at, each in enumerate(terms)]


def _items(request: str) -> list[str]:
    """What comes before its longest list, and then each item. A mark counts only in its turn."""
    longest: list[re.Match[str]] = []
    for series in _SERIES:
        marks: list[re.Match[str]] = []
        for mark in _ITEM.finditer(request):
            if len(marks) < len(series) and mark[mark.lastindex or 0].lower() == series[len(marks)]:
                marks.append(mark)
        longest = max(longest, marks, key=len)
    starts, ends = [0, *(mark.end() for mark in longest)], [*(mark.start() for mark in longest), len(request)]
    return [request[start:end] for start, end in zip(starts, ends, strict=True)]


def _has_an_ask(item: str) -> bool:
    return any(map(_asks_anew, asks.sentences_of(item)))


def _asks_anew(clause: str) -> bool:
    return clause.rstrip(")\"'” ").endswith(("?", "？")) or bool(_NEW_ASK.match(clause) or asks.WISH.search(clause))


def _names(at: int) -> Wording:
    """What a thought may call a part, in whatever language it was asked."""
    letter = "abcdefgh"[at]
    names = (f"{word}{mark}" for word in ("part", "question", "q") for mark in (at + 1, letter))
    return frozenset((_ORDINALS[at], f"({letter})", *names))


def _terms(text: str) -> Wording:
    found = _TERM.findall(text.lower())
    return frozenset(each[:_STEM] if each.isalpha() else each.replace(" ", "") for each in found) - _PLAIN


class Agenda:
    """The parts that a thought has yet to take up. It takes them in order, and says so by using their terms."""

    def __init__(self, parts: list[Wording]) -> None:
        self._parts, self._at = parts, 0
        self._since = 0

    @property
    def left(self) -> int:
        return max(len(self._parts) - 1 - self._at, 0)

    def takes_up(self, sentence: str, start: int, step: int) -> bool:
        """Whether this sentence begins the work on the next part."""
        if not self.left or not step:
            return False
        terms = _terms(sentence)
        shared = [len(terms & part) for part in self._parts]
        wanted = shared[self._at + 1]
        if not wanted or wanted <= max(shared[: self._at + 1]):
            return False
        if start < max(_OPENING, self._since + _LEAST_WORK):
            return False
        self._at, self._since = self._at + 1, start
        return True
