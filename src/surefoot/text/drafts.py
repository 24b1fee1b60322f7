"""Tell when a thought is writing out a draft of its reply, which must not be broken off."""

import re

from surefoot.text.sentences import Sentence

_ANNOUNCING = re.compile(
    r"(?i)\b(?:draft\w*|writ(?:e|ing)|rewrite|compose|craft|version|something like|like this|would (?:be|look)|code"
    r"|response|reply|e-?mail|message|translation|query)\b[^.?!]{0,60}:[*_]*$"
)
_LEADING_IN = re.compile(
    r"(?i)\b(?:(?:let me|let's|i'll|time to) (?:\w+ )?(?:draft|write|rewrite|compose|craft)|here goes"
    r"|another (?:go|try)|something (?:like th|along)|putting (?:it|this) (?:all )?together"
    r"|(?:start|begin)(?:n?ing)? with the (?:first|open))"
)
_BEGINNING = re.compile(
    r"[*_\"“\s]*+(?:Subject:|(?:Dear|Hi|Hello|Hey|Good (?:morning|afternoon|evening)),? [\w .]{1,30}[,!]|Draft \d"
    r"|(?:def|class|function|fn|func) \w+ ?[(:]|import \w+$|from [\w.]+ import |SELECT |WITH \w+ AS|#include|#!/"
    r"|(?:const|let|var) \w+ = .*;$|(?:public|private|static) .*\{$)"
)
_OWN_VOICE = re.compile(
    r"[*_\s\d.-]*+(?:Wait|Hmm+|Okay|OK|Ok|Alright|Actually|Let me(?! know)|Let's|Check(?:ing)?|Double|Yes|Good(?=[.,])"
    r"|Looks|Maybe"
    r"|But,? (?:wait|let|I|we|the user)|(?:Now|So),? (?:wait|let|I|we|the|that|this|check|test|in|for|if|to)"
    r"|That(?:'s| is| should| seems| looks| works| covers| sounds)|This (?:should|seems|looks|works|covers|way|code)"
    r"|I (?:think|should|need)|We (?:need|should|can)|Test(?:ing)?|Review(?:ing)?|Critique|Count(?:ing)?|Refin\w+"
    r"|Alternatively|Does th\w+)\b(?!.{0,200}\byour?\b)"
)
_LINE = re.compile(r"(?:[-*•>#]|--|//|\d{1,2}[.)]) (?!\s*\*\*)|>$")
"""An item, a quoted line or a comment. One in bold heads a step of the thought itself."""
_QUOTES = re.compile('["“”「」]')
LONGEST = 4_000
"""Characters after which a draft is taken to have ended unseen."""


class Drafts:
    """A draft is announced, or begins as a letter or as code does. It lasts until a paragraph in the model's own voice.

    After a looser lead-in, or a quotation that is left open, a paragraph in any other voice is one too. A quotation
    lasts to its closing mark, and a list to a paragraph that is no item.
    """

    def __init__(self) -> None:
        self._since: int | None = None
        self._fresh = self._quoting = self._listing = False
        self._last = ""

    def inside(self, sentence: Sentence, lists: bool) -> bool:
        """Whether one is still open after this sentence. With `lists`, any list may be a draft."""
        text = sentence.text
        if sentence.code:  # a fence says for itself where it ends
            self._since, self._last, self._listing = None, "", False
            return True
        led_in = sentence.first and (self._quoting or (len(self._last) < 80 and _LEADING_IN.search(self._last)))
        spoken = sentence.first and (led_in or self._since is not None) and _OWN_VOICE.match(text)
        if self._since is not None and not self._fresh:
            self._since = None if spoken or sentence.start - self._since > LONGEST else self._since
        announced = text.endswith((":", "*")) and _ANNOUNCING.search(text[-100:])
        if announced or (self._since is None and ((led_in and not spoken) or _BEGINNING.match(text))):
            self._since = sentence.start
        self._fresh, self._last = bool(announced), text
        self._quoting = (self._quoting and not sentence.first) != len(_QUOTES.findall(text)) % 2
        self._listing = lists and ((self._listing and not sentence.first) or bool(_LINE.match(text)))
        return self._since is not None or self._quoting or self._listing
