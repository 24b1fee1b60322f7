"""Read an English request for what it asks: one value, or more. The words that it goes by are in `phrasebook`."""

import re
from itertools import dropwhile

from surefoot.text import phrasebook as book

FORMULA = "§"
"""Stands for a formula, so that its letters and punctuation are not read as prose."""
_DISPLAYED = re.compile(
    r"\[asy\](?:(?!\[asy\]).)*?\[/asy\]|\$\$.+?\$\$|\\\[.{1,600}?\\\]|\\\(.{1,600}?\\\)"
    r"|\\begin\{([a-z*]+)\}.+?\\end\{\1\}",
    re.S,
)
_INLINE = re.compile(r"(?<!\\)\$((?:\\.|[^$\\]){1,600})\$")
_PROSE = re.compile(r"(?<![\\\w{])[A-Za-z]{2,} [A-Za-z]{2,} |^[\d,.]+ ?[A-Za-z]{2,}|^[\d,.]+[.?!,;] +[A-Za-z]|\?.")
_BOX = re.compile(r"\$?\\{1,2}boxed\s*(?:\{[^{}]{0,30}\})?\$?")
_SENTENCE_END = re.compile(
    r"(?<=[?？!;])\s+|(?<=\?)(?=\w)|(?<=[.?]\))\s+|\s*\n\s*"
    r"|(?<!\b[DM][rs]\.)(?<!\bMrs\.)(?:(?<=[.:])\s+(?=[^a-z\s])|(?<=\w{3}\.)\s+|(?<=\d\.)\s+|(?<=§)\s+(?=[A-Z][a-z]))"
)
_CLAUSE_END = re.compile(r",? (?:and|then|so|but) |, |: ")
_LAST_MARK = re.compile(r"([.,?]?)(?:\s|\\[,;!\\]|\$|\\[\])]|\\end\{\S+\}|[_^]\{\})*$")
_PARTS = re.compile(
    r"(?:^|\s)\(?(?:1|a|i)[).:]\s.{0,600}?\s\(?(?:2|b|ii)[).:]\s|\b(?:part|question|problem|q) ?\(?[2b]\b", re.S
)
_OTHER_SCRIPT = re.compile(r"[\u0400-\u1dff\u2e80-\ud7ff¿¡]")
_UNKNOWN = re.compile(r"(?:the )?(?:real |complex )?(?:values? of |number |for )?([a-z])\b(?! ?[-+*/^(_.'])", re.I)
WISH = re.compile(r"\b(?:I|we)(?: also| still| will|'ll| would|'d)+ (?:need|want|like)\b|\b(?:can|could) you\b", re.I)
SEVERAL_VALUES, SEVERAL_SOLUTIONS = "asks for several values", "may have several solutions"
_NO_VALUE = "is not plainly a question for one value"


def more_than_a_value(request: str) -> str | None:
    """What keeps one value from settling the request, as words that follow "the request". None if nothing does."""
    if "```" in request or _OTHER_SCRIPT.search(request):
        return "has code or another language, so there is no telling what it needs"
    prose, formulas = _without_formulas(request)
    sentences = _sentences(prose)
    text = " ".join(sentences).lower()
    if work := _work(text):
        return f"asks for {work}"
    asking = [at for at, each in enumerate(sentences) if is_asking(each)]
    if len(asking) == 2 and book.RESTATING.search(sentences[asking[0] + 1].lower()) and asking[1] <= asking[0] + 2:
        if more := _more_in(sentences[: asking[0] + 1], asking[0], prose, formulas):
            return more
        sentences[asking[1]] = re.sub(r"^(?:Write|Express)\b", "With", sentences[asking[1]])
        del asking[0]
    if len(asking) > 1 or _PARTS.search(text):
        return "has several parts"
    if len(sentences) == 1 and book.SUM.fullmatch(text):
        return None
    return _more_in(sentences, asking[0], prose, formulas) if asking else _NO_VALUE


def sentences_of(request: str) -> list[str]:
    """Without its formulas, and without those that say only how to set out the answer."""
    return _sentences(_without_formulas(request)[0])


def _sentences(prose: str) -> list[str]:
    sentences = (" ".join(each.split()).strip(" *_#>-") for each in _SENTENCE_END.split(prose))
    return [each for each in sentences if re.search(r"[\w§]", each) and not book.FORM.fullmatch(each.lower())]


def work_in(request: str) -> set[str]:
    """What it asks for beyond a value, by the names in `phrasebook.WORK`."""
    text = " ".join(sentences_of(request)).lower()
    return {kind for kind, pattern in book.WORK.items() if pattern.search(text)}


def is_foreign_sum(request: str) -> bool:
    """Whether it ends on its only question, which asks how many or how much in a language that the rules can't read."""
    text = " ".join(sentences_of(request)).lower()
    single = len(book.HOW_MANY.findall(text)) == len(re.findall("[?？]", text)) == 1
    return single and text.endswith(("?", "？")) and bool(re.search(r"\d", text))


def leads_a_list(text: str) -> bool:
    """Whether it breaks off in an order, as "Find:" does, so that each item which follows is asked for."""
    last = "".join(sentences_of(text)[-1:])
    return not last.endswith((".", "?")) and bool(book.ASKING.match(last.lower()) and len(last.split()) < 8)


def _more_in(sentences: list[str], at: int, prose: str, formulas: list[str]) -> str | None:
    """`at` is the sentence that asks."""
    ask = book.VALUE_ASK.fullmatch(sentences[at].lower())
    if ask is None or book.NO_VALUE.search(ask["wanted"]):
        return _NO_VALUE
    before = sentences[at][: len(ask["lead"] or "")]
    after = " ".join(dropwhile(book.AFTERWORD.fullmatch, map(str.lower, sentences[at + 1 :])))
    clauses = _CLAUSE_END.split(sentences[at][len(before) :])[1:]
    if is_asking(before) or any(map(book.ORDER.match, clauses)) or (after and not book.NOTE.fullmatch(after)):
        return "has more in it than one question"
    if not all(map(_is_given, [*sentences[:at], before])) or any(_is_remark(each.lower()) for each in clauses):
        return "has more in it than a question and its facts"
    if _wants_several(ask["wanted"]) or not all(map(_is_condition, ask["wanted"].split(", ")[1:])):
        return SEVERAL_VALUES
    return SEVERAL_SOLUTIONS if _may_have_several_solutions(ask, prose, formulas) else None


def asks_for_nothing(instructions: str) -> bool:
    """Whether a system prompt says only who the model is, and how to set out an answer."""
    text = book.TEMPLATES_OWN.sub("", _BOX.sub("a box", instructions).lower())
    lines = (line.strip("# ") for line in text.splitlines())
    sentences = (each for line in lines for each in re.split(r"(?<=[.!]) +", line))
    return all(map(_is_inert, sentences))


def _is_inert(sentence: str) -> bool:
    identity = book.IDENTITY.fullmatch(sentence) and not (book.ROLE_WITH_A_TASK.search(sentence) or _work(sentence))
    return bool(not sentence or identity or book.FORM.fullmatch(sentence))


def has_more_to_do(thinking: str) -> bool:
    """Whether the model itself has read more into the request than a value."""
    return bool(book.MORE_TO_DO.search(thinking.lower()))


def _work(text: str) -> str | None:
    return next((kind for kind, pattern in book.WORK.items() if pattern.search(text)), None)


def _is_given(sentence: str) -> bool:
    """Whether what comes before the question only sets out its facts."""
    if FORMULA not in sentence and any(book.ORDER.match(clause) for clause in re.split("[,:] ", sentence)[1:]):
        return False
    heading, colon, _ = sentence.partition(": ")
    if colon and FORMULA not in heading and re.search(r"\b(?:this|it|for my|for our)\b", heading):  # what it is for
        return False
    return not any(map(_is_remark, _CLAUSE_END.split(sentence.lower())))


def _is_condition(part: str) -> bool:
    """Whether what follows a comma in the question qualifies it, and adds nothing to it."""
    listed = len(part.split()) == 1 or re.match(r"[a-z]\b", part)
    return not book.ADDITION.match(part) and bool(listed or book.CONDITION.match(part) or book.QUANTITY.search(part))


def _is_remark(clause: str) -> bool:
    return bool(book.PERSONAL.search(clause)) and not book.QUANTITY.search(clause)


def _without_formulas(request: str) -> tuple[str, list[str]]:
    """A formula that is one letter stays, as that letter, unless it would pass for the word I.

    Two prices are not the ends of a formula.
    """
    formulas: list[str] = []

    def hidden(formula: str) -> str:
        formulas.append(formula)
        last = _LAST_MARK.search(formula, max(len(formula) - 40, 0))
        assert last
        bare = formula[: last.start()]
        return (bare if len(bare) == 1 and bare.isalpha() and bare not in "iI" else FORMULA) + last[1]

    lines = (" ".join(line.split()) for line in request.replace("’", "'").splitlines())
    text = _BOX.sub("a box", "\n".join(filter(None, lines)))
    text = re.sub(r"\s*\0", " ", _DISPLAYED.sub(lambda found: f"\0{hidden(found[0])} ", text))
    parts, at = [], 0
    while found := _INLINE.search(text, at):
        priced = _PROSE.search(re.sub(r"\\[a-z]+\{[^{}]*\}", "", found[1]))
        parts.append(text[at : found.start()] + ("$" if priced else hidden(found[1])))
        at = found.start() + 1 if priced else found.end()
    return re.sub(r"(?<![.?!:\s])\s*\n\s*(?=[a-z§])", " ", "".join(parts) + text[at:]), formulas


def is_asking(sentence: str) -> bool:
    """Whether it is a question, an order or a wish, and no plain statement."""
    sentence = sentence.lstrip("( ")
    ordering = book.ORDER.match(sentence[:1].lower() + sentence[1:])  # "Set A" names a set
    return bool("?" in sentence or "？" in sentence or book.ASKING.search(sentence.lower()) or ordering)


def _wants_several(wanted: str) -> bool:
    main = book.CLAUSE.split(wanted, maxsplit=1)[0]
    head = book.END_OF_HEAD.split(main, maxsplit=1)[0]
    if book.SECOND_ASK.search(wanted) or book.EACH_OF.search(main):
        return True
    joint = book.JOINT.search(main)
    if joint and not book.JOINING.search(main[: joint.start()]) and not book.TOGETHER.search(main):
        return True
    return not book.COUNT.match(wanted) and bool(book.PLURAL.search(head))


def _may_have_several_solutions(ask: re.Match[str], prose: str, formulas: list[str]) -> bool:
    """Asked for x itself, where it stands in a power, an absolute value or a periodic function."""
    wanted = re.sub(r"^(?:what is|what'?s|what|which|find|compute|calculate|determine|solve) ", "", ask["wanted"])
    unknown, solving = _UNKNOWN.match(wanted), ask["wanted"].startswith("solve")
    if not (unknown or solving) or book.WHICH_ONE.search(prose.lower()):
        return False
    if ask["wanted"].startswith("which"):
        return True
    x = unknown[1] if unknown else "[a-z]"
    text = re.sub(r"\\(?!sin|cos|tan|le|ge)[a-z]+|\\left|[a-z]{4,}", " ", " ".join([prose, *formulas]).lower())
    curved = (
        rf"{x}[^=()]{{0,12}}\) ?(?:\^|\*\*|\(|[²³⁴])|{x} ?(?:\^|\*\*|[²³⁴]|\(|\* ?{x})|\|[^|]{{0,20}}{x}|sin|cos|tan"
    )
    several = solving and (text.count("=") > 1 or re.search(r"[<>≤≥]|\\[lg]e", text))
    return bool(several or re.search(curved, text) or re.search(rf"{x} (?:squared|cubed)", prose))
