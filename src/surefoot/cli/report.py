"""surefoot report"""

import json
import textwrap
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import click

from surefoot.cli.shared import outputs
from surefoot.cli.shared.terminal import notify, show
from surefoot.errors import SurefootError
from surefoot.records.outputs import GeneratedFiles, marked
from surefoot.records.runs import Folder
from surefoot.report import tables
from surefoot.report.page import NEEDS, as_html
from surefoot.report.statistics import MARGIN
from surefoot.report.summary import Summary


class _Form(NamedTuple):
    file: str
    make: Callable[[Summary], str]
    mark: str
    """What tells the file of an earlier release."""


_FORMS = {
    "markdown": _Form("report.md", tables.as_markdown, "\n### Accuracy and tokens\n\n| "),
    "csv": _Form("report.csv", tables.as_csv, "benchmark,method,n,accuracy,tokens,problems,right,"),
    "rollouts": _Form("rollouts.csv", tables.rollouts_as_csv, "benchmark,id,sample,method,verdict,tokens,"),
    "html": _Form("report.html", as_html, ": surefoot evaluation</title>"),
}
REPORTS = [form.file for form in _FORMS.values()]


@click.command("report")
@click.argument("folder", type=click.Path(path_type=Path))
@click.option(
    "--format",
    "form",
    type=click.Choice(["text", *_FORMS, "pairs"], case_sensitive=False),
    help="Print this form, and write no files. 'rollouts' is a CSV with a row for each rollout, and 'pairs' one for "
    "each pair of methods.",
)
@click.option("--against", metavar="METHOD", help="Also set every other method against this one.")
@click.option(
    "--margin", default=100 * MARGIN, show_default=True, metavar="POINTS", help="The loss of accuracy to rule out."
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@outputs.overwrite
def command(folder: Path, form: str | None, against: str | None, margin: float, as_json: bool, overwrite: bool) -> None:
    """Show the results of an evaluation, finished or not.

    It also writes report.html, with the plots and the trace viewer, and the tables as Markdown and CSV into FOLDER.
    """
    if not 0.01 <= margin <= 50:
        raise SurefootError(f"--margin must be from 0.01 to 50 points, not {margin:g}.")
    Folder(folder).manifest()  # so that a wrong folder is called that
    reports = None if as_json or form else reports_in(folder, overwrite)
    summary = Summary.of(folder, against, margin / 100)
    if as_json:
        click.echo(json.dumps(summary.as_json()))
    elif form == "html":
        click.echo(as_html(summary).encode())
    elif form == "pairs":
        show(tables.pairs_as_csv(summary), end="")
    elif form in _FORMS:
        show(_FORMS[form].make(summary), end="")
    else:
        print_summary(summary)
        if reports:
            write_files(summary, reports)


def print_summary(summary: Summary) -> None:
    show(summary.title)
    for name, said in summary.verdicts.items():
        show("\n" + textwrap.fill(f"- {name}: {said}", 110, subsequent_indent="  ", break_on_hyphens=False))
    for table in tables.tables(summary):
        print_table(table)
    show("")
    for note in summary.notes:
        show(note)


def print_table(table: tables.ReportTable) -> None:
    header, *rows = tables.as_text(table)
    show(f"\n{header}", bold=True)
    for row in rows:
        show(row)
    show(textwrap.fill(table.caption, 110), dim=True)


def reports_in(folder: Path, overwrite: bool) -> GeneratedFiles:
    """Refused if one of them would replace a file of the user's."""
    forms = [form for form in _FORMS.values() if form.make is not as_html or all(map(find_spec, NEEDS))]
    reports = GeneratedFiles(
        folder, {form.file: marked(form.mark, Folder(folder).manifest_file) for form in forms}, overwrite
    )
    reports.check()
    return reports


def write_files(summary: Summary, reports: GeneratedFiles) -> None:
    reports.write({form.file: form.make(summary).encode() for form in _FORMS.values() if form.file in reports.files})
    if _FORMS["html"].file in reports.files:
        notify(f"Open {summary.folder.path / 'report.html'} for the plots and the traces.")
    else:
        notify("The page with the plots and the traces needs the 'eval' extra.")
