"""The tables of a run, as text, Markdown and CSV."""

import csv
import io
import re
from collections.abc import Callable, Iterable
from dataclasses import fields
from typing import Any, NamedTuple

from surefoot.report.scores import LOOP, NEAR, Score
from surefoot.report.statistics import Interval, MethodStats, Paired
from surefoot.report.summary import Summary

ALL = "all"


class ReportTable(NamedTuple):
    title: str
    caption: str
    header: list[str]
    rows: list[list[str]]
    labels: int
    """How many of the first columns hold names."""


def _change(value: float, interval: Interval, unit: str) -> str:
    def signed(share: float) -> str:
        return f"{share * 100:+.1f}".replace("-0.0", "+0.0").replace("-", "−")

    return signed(value) + unit + (f" ({signed(interval[0])} to {signed(interval[1])})" if interval else "")


def _paired(cell: Callable[[Paired], str]) -> Callable[[MethodStats], str]:
    return lambda each: cell(each.against_base) if each.against_base else ""


_TABLES: list[tuple[str, str, dict[str, Callable[[MethodStats], str]]]] = [
    (
        "Accuracy and tokens",
        "Tokens are a rollout's mean, with injected, probe and discarded ones counted. Changes are against base on the "
        "same samples, with 95% intervals from a bootstrap over problems.",
        {
            "n": lambda each: f"{each.n:,}",
            "Pass@1": lambda each: f"{each.accuracy:.1%}",
            "Change, points": _paired(lambda pair: _change(pair.accuracy_change, pair.accuracy_interval, "")),
            "Gained/lost": _paired(lambda pair: f"{pair.gained}/{pair.lost}"),
            "Tokens": lambda each: f"{each.tokens:,.0f}",
            "Change": _paired(lambda pair: _change(pair.tokens_change, pair.tokens_interval, "%")),
            "Hit cap": lambda each: f"{each.capped:.0%}",
        },
    ),
    (
        "Where the tokens went",
        "Means of a rollout. Re-read tokens missed the engine's cache (? if it doesn't say). Seconds are wall time at "
        "the engine, under whatever load it had.",
        {
            "Thinking": lambda each: f"{each.thinking_tokens:,.0f}",
            "Injected": lambda each: f"{each.injected_tokens:,.0f}",
            "Probe": lambda each: f"{each.probe_tokens:,.0f}",
            "Discarded": lambda each: f"{each.discarded_tokens:,.1f}",
            "Re-read": lambda each: "?" if each.reread_tokens is None else f"{each.reread_tokens:,.0f}",
            "Seconds": lambda each: f"{each.seconds:,.1f}",
            "No answer": lambda each: f"{each.no_answer:,}",
        },
    ),
    (
        "Rechecks",
        f"A recheck follows a signal, or another recheck, if it starts within {NEAR} steps. A loop is a chain of "
        f"{LOOP} or more.",
        {
            "Rechecks a rollout": lambda each: f"{each.rechecks:.1f}",
            "Interventions": lambda each: f"{each.interventions:.1f}",
            "Signals followed by a recheck": lambda each: "" if each.relapsed is None else f"{each.relapsed:.0%}",
            "Rollouts with a loop": lambda each: f"{each.looped:.0%}",
        },
    ),
]


def _groups(summary: Summary) -> list[tuple[str, dict[str, MethodStats]]]:
    return [*summary.benchmarks.items(), *([(ALL, summary.methods)] if len(summary.benchmarks) > 1 else [])]


def tables(summary: Summary) -> list[ReportTable]:
    """The first has each benchmark, as the paper's Table 1 does. The others are over all of them."""
    made: list[ReportTable] = []
    for title, caption, columns in _TABLES:
        labels = 2 if not made and len(summary.benchmarks) > 1 else 1
        rows = [
            [benchmark, name][-labels:] + [cell(each) for cell in columns.values()]
            for benchmark, methods in (_groups(summary) if labels == 2 else [(ALL, summary.methods)])
            for name, each in methods.items()
        ]
        made.append(ReportTable(title, caption, [*["Benchmark", "Method"][-labels:], *columns], rows, labels))
    return made


def as_text(table: ReportTable) -> list[str]:
    rows = [table.header, *([" ".join(cell.split()) for cell in row] for row in table.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.ljust(width) if number < table.labels else cell.rjust(width)
            for number, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]


def as_markdown(summary: Summary) -> str:
    return markdown_of(summary.title, tables(summary), summary.notes)


def markdown_of(title: str, made: list[ReportTable], notes: list[str]) -> str:
    def plain(text: str) -> str:
        printable = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in " ".join(text.split()))
        return re.sub(r"[\\|<>\[\]*_&]", r"\\\g<0>", printable)

    lines = [plain(title)]
    for table in made:
        rule = "|" + "".join("---|" if n < table.labels else "--:|" for n in range(len(table.header)))
        head, *rows = (f"| {' | '.join(map(plain, row))} |" for row in (table.header, *table.rows))
        lines += ["", f"### {table.title}", "", head, rule, *rows, "", table.caption]
    return "\n".join([*lines, "", *(f"- {plain(note)}" for note in notes)]) + "\n"


def as_csv(summary: Summary) -> str:
    own = [field.name for field in fields(MethodStats) if field.name != "against_base"]
    changes = [f"{what}_{part}" for what in ("accuracy", "tokens") for part in ("change", "low", "high")]
    rows: list[list[Any]] = [["benchmark", "method", *own, "pairs", "gained", "lost", *changes]]
    for benchmark, methods in _groups(summary):
        for name, each in methods.items():
            paired: list[Any] = [None] * 9
            if pair := each.against_base:
                paired = [pair.n, pair.gained, pair.lost]
                paired += [pair.accuracy_change, *(pair.accuracy_interval or (None, None))]
                paired += [pair.tokens_change, *(pair.tokens_interval or (None, None))]
            rows.append([benchmark, name, *(getattr(each, field) for field in own), *paired])
    return csv_of(rows)


def rollouts_as_csv(summary: Summary) -> str:
    names = [name for name in Score._fields if name != "offset"]
    return csv_of([names, *([getattr(each, name) for name in names] for each in summary.scores)])


def csv_of(rows: Iterable[Iterable[Any]]) -> str:
    def cell(value: Any) -> Any:
        if isinstance(value, str):  # a spreadsheet would run what starts like a formula
            printable = "".join(each if each.isprintable() else " " for each in value)
            return "'" + printable if printable.lstrip().startswith(tuple("=+-@")) else printable
        return round(value, 5) if isinstance(value, float) else int(value) if isinstance(value, bool) else value

    file = io.StringIO()
    csv.writer(file, lineterminator="\n").writerows(map(cell, row) for row in rows)
    return file.getvalue()
