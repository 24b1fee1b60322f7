"""What pages share, and a way to build one with the core install alone. In a tree of elements, text stays text."""

import re
from base64 import b64encode
from collections.abc import Iterable, Sequence
from hashlib import sha256
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

ASSETS = Path(__file__).with_name("assets")
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def inert(text: str) -> str:
    """The page may be printed to a terminal."""
    return CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def digest(text: str) -> str:
    """Of an inline element, for the security policy."""
    return b64encode(sha256(text.encode()).digest()).decode()


def tag(element: str, /, *children: Element | str | None, **attributes: str) -> Element:
    """An attribute's name is written with `_` for `-`, and with one after it if Python has taken it."""
    made = Element(element, {name.rstrip("_").replace("_", "-"): value for name, value in attributes.items()})
    for child in children:
        if isinstance(child, Element):
            made.append(child)
        elif child and len(made):
            made[-1].tail = (made[-1].tail or "") + inert(child.replace("\r\n", "\n"))
        elif child:
            made.text = (made.text or "") + inert(child.replace("\r\n", "\n"))
    return made


def table(header: Sequence[str], rows: Iterable[Sequence[str]], words: Sequence[int] = (0,)) -> Element:
    """The columns that hold `words` are set to the left, and wrap."""

    def cells(name: str, row: Sequence[str], **more: str) -> Element:
        return tag("tr", *(tag(name, each, class_="words" * (n in words), **more) for n, each in enumerate(row)))

    head, body = tag("thead", cells("th", header, scope="col")), tag("tbody", *(cells("td", row) for row in rows))
    return tag("div", tag("table", head, body), class_="wide", tabindex="0")


def document(title: str, sheets: Sequence[str], *body: Element | None) -> str:
    """It runs no script and loads nothing. `sheets` are among the assets."""
    style = "".join((ASSETS / name).read_text("utf-8") for name in sheets)
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag(
            "meta",
            http_equiv="Content-Security-Policy",
            content=f"default-src 'none'; style-src 'sha256-{digest(style)}'",
        ),
        tag("title", title),
        tag("style", style),
    )
    return f"<!doctype html>\n{tostring(tag('html', head, tag('body', *body), lang='en'), 'unicode', method='html')}\n"
