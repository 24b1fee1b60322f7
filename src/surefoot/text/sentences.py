"""Cut streaming thinking into sentences, without breaking decimals, formulas, list items or code."""

import re
from typing import NamedTuple

MAX_SENTENCE = 2000
"""Characters after which a sentence is cut wherever it stands, and any formula in it given up."""

_MARK = re.compile(r"[.?!\n$`~\\。？！]")
_MAY_END = re.compile(r"[.?!\n。？！]").search
_STOPS = ".?!"
_CLOSERS = "\"')]*_”’"
_CONTINUES = "=+/<>,;:^×÷·≈≠≤≥)]"
_ABBREVIATION = re.compile(r"(?:\b(?:Mr|Mrs|Ms|Dr|Prof|St|vs|cf|Eq|eq|Fig|fig|approx|resp|viz)|\b[ie]\.[eg])$")
_LIST_MARKER = re.compile(r"[\s*#>_-]*(?:(?:Step|Case) )?(?:\d{1,3}|[A-Za-z]|[ivx]{2,4})")
# What a stop can follow and be known at once to end a sentence: not a number, a module, a call or the e of "e.g.".
_NO_LAST_WORD = "math|numpy|sympy|self|itertools|random|np|pd|df|os|re|sys|plt|[aeipuAU]"
_LAST_WORD = re.compile(rf"(?:[ -](?!(?:{_NO_LAST_WORD})$)[A-Za-z'’]+|(?:the|my|our|this|that) math|[^(]\)|[$\]%”])$")
_MATHS = {"\\(": "\\)", "\\[": "\\]", "\\begin{": "\\end{"}
_ONE_LINE = ("$", "`")


class Sentence(NamedTuple):
    text: str
    start: int
    end: int
    step: int
    """Blank lines before it."""
    first: bool
    """Whether it opens its step."""
    code: bool
    """Whether it is a line of a fenced code block."""
    whole: bool
    """False if it ends inside a formula, was cut for length or broke off: nothing may be written after it."""


class _Wait(Exception):
    """The meaning of a mark depends on characters that have not come yet."""


class Sentences:
    """Push text in, and pull sentences out. The result does not depend on how the text was chunked.

    A newline ends a sentence at once. A full stop needs the first character of what follows, unless `eager` is set:
    then any that can't be part of a number or a name counts at once, for drivers that can't take a token back.
    """

    def __init__(self, eager: bool = False) -> None:
        self._eager = eager
        self._step = 0
        self._begun = False
        self._fence = ""
        self.restart(0)

    def restart(self, offset: int) -> None:
        """Drop unread text, and go on at `offset` of the output."""
        self._text = ""
        self._offset = offset  # of self._text in the output
        self._at = 0  # where the current sentence starts in self._text
        self._scan = 0
        self._closer = ""  # of the open formula
        self._depth = 0
        self._newlines = 0 if self._begun else 2  # since the last visible character
        self._closed = False
        self._quiet = True  # nothing in the unscanned text can end a sentence

    def push(self, text: str) -> None:
        if self._at:
            self._text = self._text[self._at :]
            self._offset += self._at
            self._scan -= self._at
            self._at = 0
        self._text += text
        self._quiet = False

    def push_plain(self, text: str) -> bool:
        """A shortcut for the usual piece: take it if no sentence can end in it, before it, or be cut for length.

        It is not scanned until the next `pull`, and only its trailing whitespace can lie beyond a sentence's end.
        """
        if not self._quiet or _MAY_END(text) or len(self._text) - self._at + len(text) >= MAX_SENTENCE:
            return False
        self._text += text
        return True

    def close(self) -> None:
        """No more text follows, so the rest is a sentence."""
        self._closed = True

    @property
    def start(self) -> int:
        """Where the unfinished sentence starts."""
        return self._offset + self._at

    @property
    def unread(self) -> str:
        """The text after the last sentence."""
        return self._text[self._at :]

    @property
    def settled(self) -> int:
        """No sentence still to come ends before this offset."""
        end = self._scan
        while end > self._at and self._text[end - 1].isspace():
            end -= 1
        if self._scan < len(self._text) and self._text[self._scan] in _STOPS:
            end = self._scan + 1
        return self._offset + end

    def pull(self) -> Sentence | None:
        """The next finished sentence, if there is one."""
        text = self._text
        while self._at < len(text):
            limit = self._at + MAX_SENTENCE
            mark = _MARK.search(text, self._scan, limit)
            if mark:
                self._scan = mark.start()
                try:
                    end = self._read_mark(mark[0], self._scan)
                except _Wait:
                    break
                if end is None:
                    continue
                sentence = self._cut(end, whole=not self._closer)
            elif len(text) >= limit:
                sentence = self._cut(max(limit, self._scan), whole=False)
            elif self._closed:
                sentence = self._cut(len(text), whole=not self._closer and text.rstrip(_CLOSERS + " ")[-1:] in _STOPS)
            else:
                self._scan = len(text)
                break
            if sentence:
                return sentence
        self._quiet = not _MAY_END(text, self._scan)
        return None

    def _peek(self, at: int) -> str:
        if at < len(self._text):
            return self._text[at]
        if self._closed:
            return "\n"
        raise _Wait

    def _reads(self, at: int, word: str) -> bool:
        return all(self._peek(at + i) == character for i, character in enumerate(word))

    def _skip(self, at: int, characters: str) -> int:
        most = at + 16
        while at < most and self._peek(at) in characters:
            at += 1
        return at

    def _read_mark(self, mark: str, at: int) -> int | None:
        """Move the scan past one mark. Returns the sentence's end if the mark ends it."""
        after, end = at + 1, None
        if mark == "\n":
            line = self._text[self._at : at]
            blank_line = line.rstrip(" \t\r").endswith("\n")
            if not self._closer or self._closer in _ONE_LINE or (blank_line and self._closer == "\\)"):
                end = after
        elif mark in "`~" and self._closer in ("", "`"):
            after = self._read_code_mark(mark, at)
        elif self._fence or self._closer == "`":
            pass
        elif mark == "\\":
            after = self._read_backslash(at)
        elif mark == "$":
            after = self._read_dollar(at)
        elif self._closer or mark in "`~":
            pass
        elif mark in _STOPS:
            after, end = self._read_stop(at)
        else:
            end = after
        self._scan = after
        return end

    def _read_code_mark(self, mark: str, at: int) -> int:
        after = self._skip(at, mark)
        run = self._text[at:after]
        before = self._text[self._at : at].strip()
        if self._fence:
            if run.startswith(self._fence) and (not before or self._peek(after) in "\r\n"):
                self._fence, self._closer = "", "`"  # the rest of this line is no place to write
        elif len(run) >= 3 and (mark == "`" or not before):
            self._fence, self._closer = run, ""
        elif mark == "`":
            self._closer = "" if self._closer else "`"
        return after

    def _read_backslash(self, at: int) -> int:
        if self._closer.startswith("\\") and self._reads(at, self._closer):
            self._depth -= 1
            if not self._depth:
                self._closer = ""
        else:
            for opener, closer in _MATHS.items():
                if self._closer in ("", closer) and self._reads(at, opener):
                    self._depth = self._depth + 1 if self._closer == "\\end{" else 1
                    self._closer = closer
        return at + 1 if self._peek(at + 1) == "\n" else at + 2  # \$ and \\ are no marks

    def _read_dollar(self, at: int) -> int:
        if self._closer == "$":
            self._closer = ""
            return at + 1
        following = self._peek(at + 1)
        if following == "$":
            if self._closer in ("", "$$"):
                self._closer = "" if self._closer else "$$"
            return at + 2
        # "$5" is a price. If it is maths after all, what closes it has no space before it, so opens nothing.
        before = self._text[at - 1] if at > self._at else " "
        if not self._closer and (before.isspace() or before in "(*") and self._opens_maths(at + 1):
            self._closer = "$"
        return at + 1

    def _opens_maths(self, at: int) -> bool:
        if self._peek(at) == " ":  # "$ x = 1 $"
            return self._peek(at + 1) == "\\" or (self._peek(at + 1).isalpha() and not self._peek(at + 2).isalpha())
        return self._peek(at).isalpha() or self._peek(at) in "\\({[|-"

    def _read_stop(self, at: int) -> tuple[int, int | None]:
        if at + 1 < len(self._text) and self._text[at + 1].isdigit() and not self._eager:
            return at + 1, None
        tail = self._text[max(self._at, at - 8) : at]
        if self._text[at] == "." and (_ABBREVIATION.search(tail) or _LIST_MARKER.fullmatch(self._text, self._at, at)):
            return at + 1, None
        factorial = self._text[at] == "!" and not tail[-2:].isalpha()
        if (
            self._eager
            and not factorial
            and (self._text[at] == "?" or _LAST_WORD.search(self._text[max(self._at, at - 30) : at]))
        ):
            return at + 1, at + 1
        end = self._skip(self._skip(at, _STOPS), _CLOSERS)
        following = self._skip(end, " \t\u00a0\u202f")
        character = self._peek(following)
        if following == end or character.islower() or character in _CONTINUES:
            return end, None
        factorial = self._text[end - 1] == "!" and not tail[-2:].isalpha()
        if factorial and not (character.isupper() and self._peek(following + 1).islower()):
            return end, None
        return (end, None) if character in "\r\n" else (end, end)

    def _cut(self, end: int, whole: bool) -> Sentence | None:
        raw = self._text[self._at : end]
        text = raw.strip()
        sentence = None
        if text:
            start = self._offset + self._at + raw.index(text[0])
            code = bool(self._fence) or text.startswith(("```", "~~~"))
            sentence = Sentence(
                text, start, start + len(text), self._step, self._newlines > 1, code, whole and not code
            )
            self._newlines = 0
            self._begun = True
        if raw.endswith("\n"):
            self._newlines += 1
            self._step += self._newlines == 2
        self._at = self._scan = end
        self._closer = ""
        return sentence


def split(thinking: str) -> list[Sentence]:
    """The sentences of a whole thought."""
    sentences = Sentences()
    sentences.push(thinking)
    sentences.close()
    return list(iter(sentences.pull, None))
