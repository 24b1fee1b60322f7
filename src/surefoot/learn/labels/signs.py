"""What the text of a recheck shows of how it ended. English only."""

import re

from surefoot.learn.labels.episodes import REACH, Episode
from surefoot.text.sums import SUM

SIGNS = "text signs"
"""What ends the name of a labeller that goes by them."""
MISTAKE = ("retraction", "contradiction", "changed value")
"""The signs that a check found something. The others are `doubt` and `confirmation`."""

_WRONG = r"(?:wrong|incorrect|flawed|mistaken|not (?:right|correct))"
_WORDING = {
    "retraction": (
        rf"\b(?:that|this|it|i|something|(?:my|our|earlier|previous|initial)(?: \w+){{1,3}})(?:'s| is| was| must be) "
        rf"{_WRONG}|\bi (?:must have |have |just )?(?:made (?:a|an) (?:\w+ )?(?:mistake|error)|messed up|misread|forgot"
        r"|mis(?:calculat|count|interpret)ed)|\b(?:that|this|here)(?:'s| is| was) (?:my|the|a|an) (?:mistake|error)"
        r"|\boops\b|\bi see (?:the|my) (?:mistake|error)|\bwhy did i (?:think|get)"
    ),
    "contradiction": (
        r"\b(?:that|this|which) (?:can't|cannot) be(?: (?:right|correct|true))?[.,!]"
        r"|\b(?:that|this)(?:'s| is) (?:a problem|conflicting|inconsistent|impossible|not possible)"
        r"|\b(?:doesn't|does not|don't) (?:match|add up|make sense)|\bdiscrepancy\b|\bdifferent from (?:the |my )?"
        r"(?:previous|earlier|before|what)|\bcontradicts (?:my|our|the) (?:previous|earlier)"
    ),
    "changed value": (
        r"\b(?:should (?:actually )?be|actually,? (?:it's|it is|is))[^.\n]{1,30}\d,? (?:not|instead of) \W?\d"
    ),
    "doubt": r"\bwait,? no\b|\bconfus(?:ed|ing)\b|\bbut earlier\b",
    "confirmation": (
        r"\b(?:checks? out|same (?:result|answer|as before|thing)|consistent|confirm(?:s|ed)\b|matches|holds|adds up"
        r"|(?:that's|that is|is|are|seems?|looks?) (?:indeed |all )?(?:correct|right|good|fine|solid|okay)|yep\b|yes\b"
        r"|confident|makes sense)|[.!] correct\."
    ),
}
_PATTERNS = {name: re.compile(pattern) for name, pattern in _WORDING.items()}
_HEDGE = re.compile(
    r"\b(?:maybe|perhaps|if|whether|unless|might|may|could|did|sure|in case|don't think|no(?![,!])|any)\b[^.?!\n]*$"
)
_DENIAL = re.compile(r"(?:\bnot|n't|\bno longer|\bnever)(?: \w+)? $")
_QUESTION = re.compile(r"[^.!\n]*\?")


def signs(thinking: str, episode: Episode) -> list[str]:
    """In the order in which each is last seen."""
    start = episode.onsets[0][0]
    text = thinking[start : episode.end].lower().replace("’", "'")
    announced = episode.onsets[-1][1] - start  # "let me make sure that it is right" confirms nothing
    seen = {}
    for name, pattern in _PATTERNS.items():
        for found in pattern.finditer(text, announced if name == "confirmation" else 0):
            undoing = _HEDGE if name in MISTAKE else _DENIAL
            if not (
                undoing.search(text, max(found.start() - 80, 0), found.start())
                or _QUESTION.match(text, found.end() - 1)
            ):
                seen[name] = found.start()
    earlier = {found[1].replace(" ", ""): found[2] for found in SUM.finditer(thinking[max(start - REACH, 0) : start])}
    for found in SUM.finditer(text):
        if float(earlier.get(found[1].replace(" ", ""), found[2])) != float(found[2]):
            seen["changed value"] = found.start()
    return sorted(seen, key=seen.__getitem__)
