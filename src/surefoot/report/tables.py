"""The tables of a run, as text, Markdown and CSV."""

import csv
import io
import re
from collections.abc import Callable, Iterable
from dataclasses import fields
from typing import Any, NamedTuple

from surefoot.records.runs import BASE
from surefoot.report.intervals import Interval
from surefoot.report.scores import LOOP, NEAR, Score
from surefoot.report.statistics import MethodStats, Paired, Share
from surefoot.report.summary import Summary

ALL = "all"


class ReportTable(NamedTuple):
    title: str
    caption: str
    header: list[str]
    rows: list[list[str]]
    labels: int
    """How many of the first columns hold names."""


def _change(value: float | None, interval: Interval, unit: str) -> str:
    if value is None:
        return "–"

    def signed(share: float) -> str:
        return f"{share * 100:+.1f}".replace("-0.0", "+0.0").replace("-", "−")

    return signed(value) + unit + (f" ({signed(interval[0])} to {signed(interval[1])})" if interval else "")


def _paired(cell: Callable[[Paired], str]) -> Callable[[MethodStats], str]:
    return lambda each: cell(each.against_base) if each.against_base else ""


_CHANGES: dict[str, Callable[[Paired], str]] = {
    "Change, points": lambda pair: _change(pair.accuracy_change, pair.accuracy_interval, ""),
    "Gained/lost": lambda pair: f"{pair.gained}/{pair.lost}" if pair.graded else "–",
    "Change": lambda pair: _change(pair.tokens_change, pair.tokens_interval, "%"),
}
_TABLES: list[tuple[str, str, dict[str, Callable[[MethodStats], str]]]] = [
    (
        "Accuracy and tokens",
        "Tokens are a rollout's mean, with injected, probe and discarded ones counted. Changes are against base on the "
        "same samples, with 95% intervals over problems. Pass@1 leaves out rollouts with no reference.",
        {
            "n": lambda each: f"{each.n:,}",
            "Pass@1": lambda each: Share(each.accuracy, None).spell(),
            **{name: _paired(_CHANGES[name]) for name in ("Change, points", "Gained/lost")},
            "Tokens": lambda each: f"{each.tokens:,.0f}",
            "Change": _paired(_CHANGES["Change"]),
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


def by_benchmark(summary: Summary) -> dict[str, dict[str, MethodStats]]:
    """Named so that none can be taken for the total."""
    groups = {}
    for name, methods in summary.benchmarks.items():
        label = name
        while label.strip().lower() == ALL or (label != name and label in summary.benchmarks):
            label += " (benchmark)"
        groups[label] = methods
    return groups


def _groups(summary: Summary) -> dict[str, dict[str, MethodStats]]:
    return by_benchmark(summary) | ({ALL: summary.methods} if len(summary.benchmarks) > 1 else {})


def _table(
    title: str,
    caption: str,
    columns: dict[str, Callable[[MethodStats], str]],
    groups: dict[str, dict[str, MethodStats]],
    kind: str = "",
) -> ReportTable:
    labels = 2 if len(groups) > 1 else 1
    rows = [
        [group, name][-labels:] + [cell(each) for cell in columns.values()]
        for group, methods in groups.items()
        for name, each in methods.items()
    ]
    return ReportTable(title, caption, [*[kind, "Method"][-labels:], *columns], rows, labels)


def tables(summary: Summary) -> list[ReportTable]:
    """The first has each benchmark, as the paper's Table 1 does. The last two are over all of them."""
    first, *rest = _TABLES
    made = [_table(*first, _groups(summary), "Benchmark")]
    if len(summary.tasks) > 1:
        made.append(_table("By task", "The same figures, for each kind of task.", first[2], summary.tasks, "Task"))
    if any(each.compared for each in summary.methods.values()):
        made.append(_agreement(summary))
    if summary.pairs:
        header = ["Method", "Against", "n", "Change, points", "Gained/lost", "Change in tokens"]
        rows = [
            [*names, f"{pair.n:,}", *(cell(pair) for cell in _CHANGES.values())]
            for names, pair in summary.pairs.items()
        ]
        caption = "Each method against another, on the samples that both have, with 95% intervals over problems."
        made.append(ReportTable("Method against method", caption, header, rows, 2))
    return made + [_table(*each, {ALL: summary.methods}) for each in rest]


def _agreement(summary: Summary) -> ReportTable:
    caption = (
        f"Where there is no reference, how often the answer is the same as base's. The row for {BASE} is how often two "
        "independent base runs agree."
    )
    if summary.manifest.settings["fork"]:
        caption += " A method shares base's text until it steers, so it agrees more easily than a second run does."
    columns: dict[str, Callable[[MethodStats], str]] = {
        "Compared": lambda each: f"{each.compared:,}",
        "Same answer": lambda each: Share(each.agreement, each.agreement_interval).spell(),
    }
    tasks = {task: methods for task, methods in summary.tasks.items() if any(e.compared for e in methods.values())}
    return _table("Agreement with base", caption, columns, tasks, "Task")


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
    return markdown_of(summary.title, tables(summary), summary.notes, summary.verdicts)


def markdown_of(title: str, made: list[ReportTable], notes: list[str], verdicts: dict[str, str] | None = None) -> str:
    def plain(text: str) -> str:
        printable = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in " ".join(text.split()))
        return re.sub(r"[\\|<>\[\]*_&]", r"\\\g<0>", printable)

    lines = [plain(title)]
    if verdicts:
        lines += ["", "### Verdict", "", *(f"- **{plain(name)}**: {plain(said)}" for name, said in verdicts.items())]
    for table in made:
        rule = "|" + "".join("---|" if n < table.labels else "--:|" for n in range(len(table.header)))
        head, *rows = (f"| {' | '.join(map(plain, row))} |" for row in (table.header, *table.rows))
        lines += ["", f"### {table.title}", "", head, rule, *rows, "", table.caption]
    return "\n".join([*lines, "", *(f"- {plain(note)}" for note in notes)]) + "\n"


_PAIRED = ["pairs", "gained", "lost"]
_PAIRED += [f"{what}_{part}" for what in ("accuracy", "tokens") for part in ("change", "low", "high")]


def _paired_cells(pair: Paired | None) -> list[Any]:
    if not pair:
        return [None] * (len(_PAIRED) + 1)
    accuracy = pair.accuracy_change, *(pair.accuracy_interval or (None, None))
    tokens = pair.tokens_change, *(pair.tokens_interval or (None, None))
    return [pair.n, pair.gained, pair.lost, *accuracy, *tokens, pair.more_problems]


def as_csv(summary: Summary) -> str:
    """A task's rows have no benchmark, and the verdict is on the rows of the whole run."""
    names = [field.name for field in fields(MethodStats)]
    own, later = names[: names.index("against_base")], ["graded", "compared", "same", "agreement"]
    last = ["agreement_low", "agreement_high", "task", "verdict"]
    rows: list[list[Any]] = [["benchmark", "method", *own, *_PAIRED, "more_problems", *later, *last]]
    groups = [(name, "", methods) for name, methods in _groups(summary).items()]
    groups += [("", name, methods) for name, methods in summary.tasks.items() if len(summary.tasks) > 1]
    for benchmark, task, methods in groups:
        verdicts = summary.verdicts if methods is summary.methods else {}
        for name, each in methods.items():
            row = [benchmark, name, *(getattr(each, field) for field in own), *_paired_cells(each.against_base)]
            row += [*(getattr(each, field) for field in later), *(each.agreement_interval or (None, None))]
            rows.append([*row, task, verdicts.get(name)])
    return csv_of(rows)


def pairs_as_csv(summary: Summary) -> str:
    rows = ([*names, *_paired_cells(pair)] for names, pair in summary.pairs.items())
    return csv_of([["method", "against", *_PAIRED, "more_problems"], *rows])


def rollouts_as_csv(summary: Summary) -> str:
    names = [name for name in Score._fields if name not in ("offset", "copy_of")]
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
