"""The report of an audit, as one page."""

from collections.abc import Iterator, Sequence
from xml.etree.ElementTree import Element

from surefoot.report.markup import document, table, tag
from surefoot.serve.rehearsal import words
from surefoot.serve.rehearsal.summary import Found

MOST_SHOWN = 200
"""Of each list."""
_CHECKS = {
    1.0: "Further unsteered finishes agreed with the unsteered answer, so the cut probably changed it.",
    0.5: "One of two further finishes agreed with the unsteered answer.",
    0.0: "Further finishes sided with neither answer, so this looks like noise.",
    -0.5: "One of two further finishes agreed with the steered answer.",
    -1.0: "Further unsteered finishes agreed with the steered answer, so the first was the odd one.",
    None: "It could not be checked against noise.",
}


def as_page(summary: Found) -> str:
    total, advice = summary["total"], summary["recommended"]
    lead = (
        _figure("Tokens saved", total["saved"], words.saving(total), "saved"),
        _figure("Answers changed beyond noise", total["beyond_of_all"], words.change(total), "beyond"),
    )
    reasons = [
        [each["reason"], f"{each['count']:,}", each["meaning"], each["advice"]] for each in summary["not_steered"]
    ]
    lost = [[each["at"], f"Its audit was dropped. {each['meaning']}"] for each in summary["dropped"]]
    lost += [[each["at"], each["error"]] for each in summary["failed"]]
    settings = "\n".join(f"{name}: {each}" for name, each in summary["settings"].items() if each not in (None, []))
    return document(
        f"{summary['settings']['model']}: surefoot audit",
        ("page.css", "audit.css"),
        tag("h1", "surefoot audit"),
        tag("p", f"{words.title(summary)} from {summary['file']}"),
        tag("div", *lead, class_="lead"),
        tag("ul", *(tag("li", *_coded(each)) for each in (*words.gaps(summary), *summary["notes"])), id="notes"),
        tag("h2", "Recommended setting"),
        tag("p", tag("strong", *_coded(advice["step"])), f" {advice['why']}"),
        tag("pre", advice["command"], id="command"),
        tag("h2", "By kind of task"),
        table(words.TASK_HEADS, words.task_rows(summary)),
        _caption(
            "Each reply that was cut is paired with an unsteered finish from its first cut. Other: the pair could not "
            "be compared, a reply ran out of tokens, or the audit was dropped. Shares are of all the kind's replies, "
            "with 95% intervals. An audit has no reference, so it can't tell which of two answers is right."
        ),
        _section("changed", "Changed answers", summary["changed"], "No answer was seen to change."),
        _section("incomparable", "Pairs that were not comparable", summary["not_comparable"], "There were none."),
        tag("h2", "Why requests weren't steered"),
        _table(("Reason", "Requests", "Meaning", "What to do"), reasons, (0, 2, 3), "Every reply was cut."),
        tag("h2", "Dropped audits and failed requests"),
        _table(("Request", "What happened"), lost, (0, 1), "There were none."),
        tag("h2", "Settings"),
        tag("pre", settings, class_="caption"),
    )


def _caption(text: str) -> Element:
    return tag("p", text, class_="caption")


def _coded(text: str) -> Iterator[Element | str]:
    return (tag("code", each) if number % 2 else each for number, each in enumerate(text.split("`")))


def _figure(name: str, found: Found | None, said: str, id: str) -> Element:
    return tag("section", tag("h2", name), tag("p", words.share(found), class_="figure", id=id), tag("p", said))


def _rest(count: int) -> Element | None:
    return _caption(f"These are {MOST_SHOWN} of {count:,}. --json lists all.") if count > MOST_SHOWN else None


def _table(header: Sequence[str], rows: list[list[str]], worded: Sequence[int], empty: str) -> Element:
    plain = ([cell.replace("`", "") for cell in row] for row in rows[:MOST_SHOWN])
    return tag("div", table(header, plain, worded), _rest(len(rows))) if rows else tag("p", empty)


def _section(id: str, name: str, pairs: list[Found], empty: str) -> Element:
    shown = map(_pair, pairs[:MOST_SHOWN]) if pairs else [tag("p", empty)]
    return tag("section", tag("h2", name), _rest(len(pairs)), *shown, id=id)


def _pair(pair: Found) -> Element:
    first, *further = pair["unsteered"]
    changed, how = pair["outcome"] == "changed", pair["meaning"]
    said = f"Compared {how}." if how.startswith(("by ", "as ")) else f"{how[0].upper()}{how[1:]}."
    sides = (
        _side(f"Steered, {pair['steered_tokens']:,} tokens", pair["steered"]),
        _side(f"Unsteered, {pair['unsteered_tokens']:,} tokens", first),
    )
    cut = _side("Cut after", pair["cut_after"]), _side("Left alone, it went on", pair["skipped"])
    checks = [_side(f"Finish {number}", each) for number, each in enumerate(further, 2)]
    return tag(
        "article",
        tag("h3", f"{pair['at'].capitalize()}, {pair['kind']}"),
        tag("p", f"{said} {_CHECKS.get(pair['excess'], '') * changed}", class_="caption"),
        tag("div", pair["question"], class_="text asked", tabindex="0", dir="auto"),
        tag("div", *sides, class_="sides"),
        _folded("Further unsteered finishes", checks) if checks else None,
        _folded("Where the thought was cut", cut),
        class_="pair",
    )


def _side(name: str, text: str) -> Element:
    return tag(
        "div", tag("h4", name), tag("div", text or tag("em", "Nothing"), class_="text", tabindex="0", dir="auto")
    )


def _folded(name: str, sides: Sequence[Element]) -> Element:
    return tag("details", tag("summary", name), tag("div", *sides, class_="sides"))
