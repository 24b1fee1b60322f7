"""An audit's figures in words, for the terminal and the page alike."""

from surefoot.serve.rehearsal.summary import Found

TASK_HEADS = ("Task", "Replies", "Cut", "Same", "Changed", "Other", "Tokens saved", "Changed beyond noise")


def share(found: Found | None) -> str:
    return _percent(found["value"]) if found else "-"


def _percent(value: float) -> str:
    return f"{value:.1%}".replace("-0.0%", "0.0%")


def with_interval(found: Found | None) -> str:
    return share(found) + (f" ({_ends(found)})" if found and found["low"] is not None else "")


def _ends(found: Found) -> str:
    return f"{_percent(found['low'])} to {_percent(found['high'])}"


def title(summary: Found) -> str:
    settings, counts = summary["settings"], summary["requests"]
    done = f"{counts['done']:,}" + f" of the {counts['in_file']:,}" * (counts["done"] < counts["in_file"])
    return f"{settings['model']} on {settings['engine']}, preset {settings['preset']}: {done} requests"


def saving(total: Found) -> str:
    """What follows the figure."""
    cut = f"{total['cut']:,} of {total['replies']:,} replies were cut."
    if not (saved := total["saved"]):
        return f"Not measured. {cut}"
    cut += " Probes and endings cost more than the cuts saved." * (saved["value"] < 0)
    if saved["low"] is None:
        return f"Of all tokens, with probes counted. {cut}" + " There are too few audits for an interval." * bool(
            total["cut"]
        )
    return f"Of all tokens, with probes counted (95% interval: {_ends(saved)}). {cut}"


def change(total: Found) -> str:
    if not total["cut"]:
        return "No reply was cut."
    if not (found := total["beyond_of_all"]):
        return "Not measured: no pair could be compared."
    return (
        f"Of all answers (95% interval: {_ends(found)}). {total['changed']:,} of {total['compared']:,} pairs differed, "
        f"and noise accounts for {_percent(total['noise'])} of the pairs."
    )


def gaps(summary: Found) -> list[str]:
    """What the figures leave out."""
    total = summary["total"]
    worst = f" If they all changed, the interval ends at {_percent(total['worst_of_all'] or 0)}."
    counts = {
        f"of the pairs could not be compared.{worst}": total["incomparable"],
        "of the changes could not be checked against noise, which widens the interval.": total["unchecked"],
        "of the thoughts ran out of tokens only when left alone, which counts as no loss.": total["rescued"],
        "of the pairs had no answer on either side, which counts as no loss.": total["unanswered"],
        "of the audits could not be made, which can bias the sample.": total["dropped"],
        "of the requests failed, which the figures leave out.": len(summary["failed"]),
    }
    return [f"{count:,} {what}" for what, count in counts.items() if count]


def task_rows(summary: Found) -> list[list[str]]:
    return [
        [
            each["kind"] or "forwarded",
            *(f"{each[name]:,}" for name in ("replies", "cut", "same", "changed")),
            f"{each['cut'] - each['same'] - each['changed']:,}",
            *(with_interval(each[name]) for name in ("saved", "beyond_of_all")),
        ]
        for each in summary["tasks"]
    ]
