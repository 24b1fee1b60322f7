"""One HTML page that needs no other file and no network."""

from pathlib import Path

import msgspec

from surefoot.errors import require_extra
from surefoot.records.runs import BASE
from surefoot.report import tables, traces
from surefoot.report.markup import ASSETS, CONTROL, digest, inert
from surefoot.report.summary import Summary

NEEDS = ("jinja2", "matplotlib")


def render(template: Path, **values: object) -> str:
    """Templates get the style sheet, and a filter that makes an inline element's hash for the security policy."""
    require_extra("The HTML report", "eval", "jinja2")
    import jinja2

    loader = jinja2.FileSystemLoader([template.parent, ASSETS])
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.finalize = lambda it: inert(it) if type(it) is str else it
    environment.filters["digest"] = digest
    return environment.get_template(template.name).render(style=(ASSETS / "page.css").read_text("utf-8"), **values)


def as_html(summary: Summary) -> str:
    require_extra("The HTML report", "eval", *NEEDS)
    from surefoot.report import plots

    shown, total = traces.samples(summary)
    methods = [name for name in summary.methods if name != BASE]
    data = msgspec.json.encode({"methods": methods, "samples": list(map(msgspec.Raw, shown))}).decode()
    data = CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", data)
    return render(
        ASSETS / "page.html",
        summary=summary,
        tables=tables.tables(summary),
        trade_off=plots.trade_off(summary),
        tau_sweep=plots.tau_sweep(summary),
        shown=len(shown),
        total=total,
        data=data.replace("<", "\\u003c"),  # so that no text can close the element that holds it
        script=(ASSETS / "viewer.js").read_text("utf-8"),
    )
