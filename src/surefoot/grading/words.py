"""Find the letter or the few words that an answer settles on."""

import re
import unicodedata
from collections.abc import Sequence
from string import ascii_uppercase

from surefoot.text.boxes import last_box

_STYLE = re.compile(r"\\(?:text(?:bf|it|rm)?|math(?:rm|bf|it)|mbox|operatorname)\s*\{([^{}]*)\}")
_LEAD = re.compile(
    r"(?i)(?:\b(?:answer|(?:correct|right|best) (?:option|choice))|答案)[*_ ]*"
    r"(?:(?:is|would be|must be)\b[*_ ]*:?|[:：是]|\n)"
)
_LETTER = re.compile(
    r"(?i:(?:option|choice|letter)\s+)?[(\[]?([A-Z]|[a-z](?=[).]?\Z|\)))(?![\w'’/=^+-])[)\]]?(.*)", re.S
)
_ANOTHER = re.compile(r"\s*(?:,|or|and|/|&)?\s*\(?[A-Z]\b(?! [a-z])")
_NEGATED = re.compile(r"\s+(?:is not|isn't|is wrong|is incorrect)")
_VERDICT = re.compile(r"\b(?:[Oo]ption|[Cc]hoice) \(?([A-Z])\)? is (?:the )?(?:correct|right|best)")
_CLOSING = re.compile(r"\b(?:[Ii]t is|[Ii]t's|choose|pick|go with) (?:option |choice )?\(?([A-Z])\)?\.?\Z")
_YES_OR_NO = re.compile(r"(?i)(?:yes|no|true|false)(?=[,.!] )")
_TAG = r"[<\[◁][|/\w:▁]{0,12}(?:think|thought|reason|scratchpad)[|\w▁]{0,12}[>\]▷]"
_FOREIGN, _ANY_TAG = re.compile(rf"\s*(?!.\|?(?:/|end)){_TAG}", re.IGNORECASE), re.compile(_TAG, re.IGNORECASE)
_WRAPPED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL | re.IGNORECASE)


def unwrapped(answer: str) -> str:
    """Without a thought in the tags of a family that surefoot doesn't know, and out of any answer tags."""
    if opening := _FOREIGN.match(answer):
        closing = _ANY_TAG.search(answer, opening.end())
        answer = answer[closing.end() :] if closing else answer * ("[" in opening[0])  # which may be a heading
    wrapped = [each for each in _WRAPPED.findall(answer) if each.strip()]
    return str(wrapped[-1]) if wrapped else answer


def plain(text: str) -> str:
    """Without Markdown's and LaTeX's dress."""
    return re.sub(r"\*\*|__|[`$]|\\[()\[\]]", "", _STYLE.sub(r"\1", text)).replace("\\ ", " ").strip(" \t\r\n*")


def normal(text: str) -> str:
    """Case, spacing, a leading article and closing punctuation don't count. Signs do: C is not C++."""
    text = " ".join(unicodedata.normalize("NFKC", plain(text)).casefold().replace("’", "'").split())
    return re.sub(r"^(?:the|an?) (?=\w\w)", "", text.strip("\"'“” ").rstrip(".!。\"'”"))


def is_value(text: str) -> bool:
    """Whether it is a number or a formula, which can be written in many ways."""
    return bool(re.search(r"\d", text)) and not re.search(r"[^\W\d_]{2}", re.sub(r"\\[A-Za-z]+", "", text))


def stated(answer: str, complete: bool = True) -> list[str]:
    """What is given as the answer, the last first: in the last box, and on the line after each "Answer:"."""
    found = [(answer.rfind(box), plain(box))] if (box := last_box(answer)) else []
    for lead in _LEAD.finditer(answer) if complete and box != "" else ():
        line = answer[lead.end() : lead.end() + 1000].lstrip("*_: \t\r\n").partition("\n")[0]
        if last_box(line) is None and plain(line):
            found.append((lead.end(), plain(line)))
    return [text for _, text in sorted(found, reverse=True)]


def words_in(answer: str, complete: bool = True) -> str:
    """The box, or else the last stated answer, or else all of it."""
    if (box := last_box(answer)) is not None:
        return plain(box)
    text = next(iter(stated(answer, complete)), plain(answer) * complete)
    return lead[0] if (lead := _YES_OR_NO.match(text)) and not text[lead.end() + 2].isdigit() else text


def letter_in(answer: str, options: Sequence[str] = (), complete: bool = True) -> str:
    """Empty if none is chosen, or several are. A letter that merely occurs, as in "A careful look", is no choice."""
    letters, texts = ascii_uppercase[: len(options) or 10], [normal(each) for each in options]
    lines = [plain(line) for line in answer.splitlines() if plain(line)] * complete
    listing = sum(bool(re.match(r"\(?[A-Z][.):]", line)) for line in lines) > 1
    whole = plain(answer) * complete
    said = [(text, True) for text in stated(answer, complete) + _VERDICT.findall(whole)[-1:] + _CLOSING.findall(whole)]
    for text, declared in said + [(line, False) for line in (lines[-1:] + lines[:1]) * (not listing)]:
        mark = _LETTER.match(text)
        if mark and mark[1].upper() in letters and not mark[2].strip(". "):
            return mark[1].upper()
        if texts.count(normal(text)) == 1:
            return letters[texts.index(normal(text))]
        if mark and mark[1].upper() in letters:
            if _ANOTHER.match(mark[2]) or _NEGATED.match(mark[2]):
                return ""
            worded = mark[1] in "AI" and re.match(r" (?!because|since|as\b|is\b)[a-z]", mark[2])
            closed = text[mark.end(1)] in ".):"
            if closed or (declared and not worded and re.match(r",|\s+[\w(\-–—]", mark[2])):
                return mark[1].upper()
    return ""
