"""Tell when a thought is writing out a draft of its reply, which must not be broken off."""

import re

from surefoot.text.sentences import Sentence

_ANNOUNCING = re.compile(
    r"(?i)\b(?:draft\w*|writ(?:e|ing)|rewrite|compose|craft|version|something like|like this|would (?:be|look)|code"
    r"|response|reply|e-?mail|message|translation|query)\b[^.?!]{0,60}:[*_]*$"
)
_BEGINNING = re.compile(
    r"[*_\"“\s]*(?:Subject:|(?:Dear|Hi|Hello) [\w .]{1,30},|Draft \d|(?:def|class|function) \w+ ?[(:]|import \w+$"
    r"|from [\w.]+ import |SELECT |#include)"
)
_OWN_VOICE = re.compile(
    r"[*_\s\d.-]*(?:Wait|Hmm|Okay|OK|Ok|Alright|Actually|Let me|Let's|Check|Double|But |Now[, ]|Yes|Good|Looks|Maybe"
    r"|That(?:'s| is| should| seems| looks| works| covers| sounds)|This (?:should|seems|looks|works|covers|way|code)"
    r"|I (?:think|should|need)|We (?:need|should|can)|So[, ]|Test|Review|Critique|Count|Refin|Alternatively|Does th)"
)
_QUOTES = re.compile('["“”「」]')
LONGEST = 4_000
"""Characters after which a draft is taken to have ended unseen."""


class Drafts:
    """A draft is announced, or begins as a letter or as code does. It lasts until a paragraph in the model's own voice.

    A quotation counts as one too, to its closing mark or the end of its paragraph.
    """

    def __init__(self) -> None:
        self._since: int | None = None
        self._fresh = self._quoting = False

    def inside(self, sentence: Sentence) -> bool:
        """Whether one is still open after this sentence."""
        text = sentence.text
        if sentence.code:  # a fence says for itself where it ends
            self._since = None
            return True
        if self._since is not None and not self._fresh:
            spoken = sentence.first and _OWN_VOICE.match(text)
            self._since = None if spoken or sentence.start - self._since > LONGEST else self._since
        announced = text.endswith((":", "*")) and _ANNOUNCING.search(text[-100:])
        if announced or (self._since is None and _BEGINNING.match(text)):
            self._since = sentence.start
        self._fresh = bool(announced)
        self._quoting = (self._quoting and not sentence.first) != len(_QUOTES.findall(text)) % 2
        return self._since is not None or self._quoting
