"""Find what a model has put in \\boxed{}."""

import re

_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_BARE = re.compile(r"[^\s$]+")


def closing_brace(text: str, start: int = 0, depth: int = 0) -> int | None:
    """Where the group closes that opens from `start` on, or is `depth` deep there. Escaped braces don't count."""
    for mark in _BRACE.finditer(text, start):
        depth += (mark[0] == "{") - (mark[0] == "}")
        if mark[0] == "}" and depth <= 0:
            return mark.start()
    return None


def rest_of_box(text: str) -> str:
    """What `text` puts into a box that was opened just before it. Nothing, if it never closes it."""
    return text[: closing_brace(text, depth=1) or 0].strip()


def last_box(text: str) -> str | None:
    """The content of the last box that has any. One that never closes is no answer, and voids those before it."""
    for box in reversed(list(_BOX.finditer(text))):
        if text.startswith("{", box.end()):
            end = closing_brace(text, box.end())
            if end is None:
                return ""
            if content := text[box.end() + 1 : end].strip():
                return content
        elif (bare := _BARE.match(text, box.end())) and bare[0][0].isdigit():
            return bare[0].rstrip(".")
    return None
