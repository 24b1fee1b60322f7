"""What a request needs of a thought before it may be ended.

A model is rightly sure of its first result while a second question or a proof is still to come. So a probe is asked
only where one answer settles the request, and rules hold the thought open for whatever else they can read in it.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice, takewhile
from typing import Any, Literal

from surefoot.control.probes import ANSWER_PROBE, LETTER_PROBE, Probe, reply_probe
from surefoot.control.request import Request, is_modest
from surefoot.text import asks, parts
from surefoot.text.formats import Format
from surefoot.text.parts import Wording, asked_in, parts_of
from surefoot.text.phrasebook import CHECK, CODE, EFFORT, PROOF, WRITING
from surefoot.text.turns import UNREADABLE, Turn, turns_in

Kind = Literal["maths", "short", "choice", "call", "code", "open"]
KINDS: tuple[Kind, ...] = ("maths", "short", "choice", "call", "code", "open")
VALUES = KINDS[:2]
"""Questions for one value, with formulas and without."""
LONGEST_QUESTION = 6_000
"""Characters. Of a longer one, the start and the end are read."""
LOOSE, CHECKED = 1_200, 2_500
"""The least characters of a thought that may owe more than an answer, and of one that is to check its work."""
_SCALARS = ("number", "integer")
_HIGH_EFFORT = re.compile(
    r"reasoning(?:[ _]effort)?\s*[:=]\s*(?:x?high|max)|ultrathink|\bthink (?:\w+ )?(?:hard(?:er)?|deeply)\b"
    r"|reasoning strength: 256|thinking effort level: 0\.99",  # as the templates of Muse and Inkling put it
    re.IGNORECASE,
)
_FORMULA = re.compile(r"\$[^$\\^=_]*[\\^=_][^$]*\$|\\[(\[]|\$[a-zA-Z]\$")
_CODE = re.compile(r"```|^[^\S\n]*(?:def|class|function) \w+ ?[(:]", re.MULTILINE)
_LATEX = re.compile(r"\$[^$\s]{0,200}[^$\s]\$|\$[^$\s][^$]{0,200}[^$\s]\$|\\frac|\[asy\]")
_CHECKING = re.compile(
    r"(?i)\b(?:(?:prove|show|verify) that|proof (?:of|that)|are you sure|double-check"
    r"|find all \w+(?: \w+)? (?:such|with|for))\b"
)
"""With tools, where a bare "check" or "confirm" is as a rule the name of a call."""
_CAUTION = 2.0
_MANY_FIGURES = 6  # which an open request may want worked through one by one
_MOST_FIELDS = 100
_MOST_TURNS = 8  # of the earlier ones, which are read for standing orders


@dataclass(frozen=True, slots=True)
class Need:
    kind: Kind = "open"
    barred: str = ""
    """Why only a loop may be ended."""
    answerable: bool = False
    """Whether a trial answer speaks for the whole request."""
    least: int = LOOSE
    """Characters of thinking."""
    parts: list[Wording] = field(default_factory=list)
    traits: tuple[float, ...] = (0.0,) * 3
    """What the estimate reads of the request, besides its kind."""

    @property
    def caution(self) -> float:
        """Added to the logit of losing the answer, where the estimate has seen few such requests and rules may miss."""
        return _CAUTION * bool(self.parts or self.least == CHECKED)

    def probe(self, format: Format) -> Probe:
        if self.kind == "call":
            return reply_probe(format)
        return Probe(LETTER_PROBE if self.kind == "choice" else ANSWER_PROBE, max_tokens=24, closers=format.closers)


def why_barred(request: Request) -> str:
    if not is_modest(request.effort):
        return "the request asks for high effort"
    if not any(turn.text.strip() for turn in request.turns):
        return "the request is not known, so there is no telling what it still needs"
    return ""


def need_of(request: Request) -> Need:
    return request.read_once(_need_of)


def _need_of(request: Request) -> Need:
    if barred := why_barred(request):
        return Need(barred=barred)
    turns = request.turns
    if request.tools and len(turns) == 1:  # a transcript, of which the tools' own text is no question
        turns = tuple(turns_in(_shortened(turns[0].text)))
    trailing = [*takewhile(lambda turn: turn.role in ("system", "developer"), reversed(turns))]
    turns = (*reversed(trailing), *turns[: len(turns) - len(trailing)])  # orders may follow the question
    last = [turn.text for turn in takewhile(lambda turn: turn.role == "user", reversed(turns))]
    whole = "\n".join(reversed(last))
    question, earlier = (
        _shortened(whole),
        [turn for turn in turns[: len(turns) - len(last)] if turn.role != "assistant"],
    )
    orders = [_shortened(turn.text) for turn in earlier[:1] + earlier[1:][-_MOST_TURNS:]]
    work = asks.work_in(question)
    latest = next((_shortened(turn.text) for turn in reversed(turns) if turn.role == "user"), "")
    if EFFORT in work or any(map(_HIGH_EFFORT.search, (latest, *orders))):
        return Need(barred="the request asks for high effort")
    traits = _traits(question, work)
    if request.tools:
        steps = parts_of(parts.calls_in(question))
        least = CHECKED * bool(_CHECKING.search(question))
        return Need("call", answerable=True, least=least, parts=steps, traits=traits)
    plain = question is whole and UNREADABLE not in question and _holds_one_value(request.schema)
    ordered = len(earlier) > len(orders) or not all(map(_leaves_no_order, earlier))
    if ordered and any(asks.work_in(each) for each in orders):
        plain = False
    standing = [order for each in orders for order in parts.standing_orders(each)] if ordered else []
    extras = [*_fields(request.schema), *standing, *parts.converse_of(question if PROOF in work else "")]
    if parts.has_options(question):
        besides = bool(work or asked_in(parts.without_options(question)))
        owed = parts_of([question.partition("\n")[0], *parts.after_options(question), *extras])
        return Need("choice", "", plain and not besides, LOOSE * (besides or ordered), owed, traits)
    more = asks.more_than_a_value(question)
    value: Kind = "maths" if _FORMULA.search(question) or _LATEX.search(question) else "short"
    if plain and not more:
        return Need(value, answerable=True, least=LOOSE * ordered, parts=parts_of([question, *extras]), traits=traits)
    asked = asked_in(question)
    checked = (
        work & {CHECK, PROOF} or more in (asks.SEVERAL_VALUES, asks.SEVERAL_SOLUTIONS) or _objects(turns, question)
    )
    least = CHECKED if checked else LOOSE
    if plain and not (asked or work) and (_FORMULA.search(question) or asks.is_foreign_sum(question)):
        return Need(value, answerable=True, least=least, parts=parts_of([question, *extras]), traits=traits)
    kind: Kind = "code" if CODE in work or _CODE.search(question) else "open"
    asked = asked or parts.run_together(question)
    if not asked and kind == "open":
        asked = parts.lines_to_check(question, CHECK in work)
    if kind == "open" and len(set(re.findall(r"\d[\d,.]*", question))) >= _MANY_FIGURES:
        least = CHECKED
    return Need(kind, least=least, parts=parts_of([*(asked or [question]), *extras]), traits=traits)


def _objects(turns: tuple[Turn, ...], remark: str) -> bool:
    """Whether it meets a reply that has a figure in it with a remark, which asks for nothing and so may doubt it."""
    replied = len(turns) > 2 and turns[-2].role == "assistant" and re.search(r"\d", _shortened(turns[-2].text))
    return bool(replied and remark) and not any(map(asks.is_asking, asks.sentences_of(remark)))


def _fields(schema: Mapping[str, Any] | None) -> list[str]:
    """Those after the first, which is taken to hold the answer."""
    fields = schema and schema.get("properties")
    return parts.fields_of(islice(fields, 1, _MOST_FIELDS)) if isinstance(fields, Mapping) else []


def _shortened(text: str) -> str:
    half = LONGEST_QUESTION // 2
    return text if len(text) <= LONGEST_QUESTION else f"{text[:half]}\n{text[-half:]}"


def _traits(question: str, work: set[str]) -> tuple[float, ...]:
    tail = question[-500:]
    wide = 1 - len(tail.encode("ascii", "ignore")) / max(len(tail), 1)
    return math.log1p(min(len(question), 2000)), wide, float(WRITING in work)


def _leaves_no_order(turn: Turn) -> bool:
    if len(turn.text) > LONGEST_QUESTION:
        return False
    return asks.asks_for_nothing(turn.text) or (turn.role == "user" and not asks.more_than_a_value(turn.text))


def _holds_one_value(schema: Mapping[str, Any] | None) -> bool:
    if schema is None:
        return True
    fields = schema.get("properties")
    if isinstance(fields, Mapping) and len(fields) == 1:
        (schema,) = fields.values()
    return isinstance(schema, Mapping) and schema.get("type") in _SCALARS
