"""An analysis as tables, and as a page with the paper's Figures 2, 3 and 8."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from surefoot.errors import SurefootError
from surefoot.learn.analysis.analysis import KINDS, Analysis, GroupStats
from surefoot.report.page import render
from surefoot.report.tables import ReportTable, csv_of

VERSION = 1
_TEMPLATE = Path(__file__).with_name("analysis.html")
_INTERVALS = "Intervals are 95%, from resampling problems."


def _groups(analysis: Analysis) -> list[GroupStats]:
    """Leaving out those that repeat another."""
    many_models, many_sets = len(analysis.models) > 1, len(analysis.datasets) > 1
    both = analysis.pairs if many_models and many_sets else []
    return [analysis.overall, *analysis.datasets * many_sets, *analysis.models * many_models, *both]


def tables(analysis: Analysis) -> list[ReportTable]:
    def table(title: str, caption: str, counts: list[str], columns: dict[str, str]) -> ReportTable:
        rows = [
            [each.model, each.dataset]
            + [f"{getattr(each, name):,}" for name in counts]
            + [each.shares[name].spell(digits=0) for name in columns]
            for each in _groups(analysis)
        ]
        header = ["Model", "Data set", *map(str.capitalize, counts), *columns.values()]
        return ReportTable(title, f"{caption} {_INTERVALS}", header, rows, 2)

    return [
        table(
            "Reflection and rechecks",
            "Reflective steps are a trace's mean share, and a step ends at a blank line. Inconclusive rechecks are "
            "left out. Tokens are those of the thinking, estimated from its text.",
            ["traces", "rechecks"],
            {
                "reflective": "Reflective steps",
                "only_confirm": "Only confirm",
                "confirmatory_tokens": "Tokens in those",
            },
        ),
        table(
            "Kinds of reflection", "Shares of reflective steps.", ["reflections"], {k: k.capitalize() for k in KINDS}
        ),
    ]


def as_json(analysis: Analysis) -> dict[str, Any]:
    def spelled(group: GroupStats) -> dict[str, Any]:
        fields = group._asdict()
        return fields | {name: asdict(share) for name, share in fields.pop("shares").items()}

    lists = {name: list(map(spelled, getattr(analysis, name))) for name in ("datasets", "models", "pairs")}
    return {"version": VERSION, "overall": spelled(analysis.overall), **lists, "notes": analysis.notes}


def as_csv(analysis: Analysis) -> str:
    names = [f"{name}{end}" for name in analysis.overall.shares for end in ("", "_low", "_high")]
    rows = [
        [
            *each[:-1],
            *(end for share in each.shares.values() for end in (share.value, *(share.interval or (None, None)))),
        ]
        for each in _groups(analysis)
    ]
    return csv_of([[*GroupStats._fields[:-1], *names], *rows])


def as_html(analysis: Analysis, model: str | None = None) -> str:
    """Figure 3 is of `model`, or else of the one that has the most data sets."""
    stepped = [each for each in analysis.pairs if each.shares["reflective"].value is not None]
    by_model = {each.model: [pair for pair in stepped if pair.model == each.model] for each in stepped}
    if model is not None and model not in by_model:
        raise SurefootError(f"No steps of {model} are labelled: there are {', '.join(by_model) or 'none at all'}.")
    sizes = {name: (len(sets), sum(each.traces for each in sets)) for name, sets in by_model.items()}

    def plot(figure: str, name: str, shares: Sequence[str]) -> str:
        from surefoot.report.plots import bars

        rows = {f"{each.dataset}, n = {each.traces}": {s: each.shares[s] for s in shares} for each in by_model[name]}
        return bars(figure, name, rows)

    return render(
        _TEMPLATE,
        analysis=analysis,
        tables=tables(analysis),
        by_model=by_model,
        featured=model or max(sizes, key=sizes.__getitem__, default=None),
        kinds=KINDS,
        plot=plot,
    )
