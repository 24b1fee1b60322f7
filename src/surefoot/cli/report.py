"""surefoot report"""

import json
import textwrap
from importlib.util import find_spec
from pathlib import Path

import click

from surefoot.cli.terminal import notify, show
from surefoot.records import atomic
from surefoot.report import tables
from surefoot.report.page import as_html
from surefoot.report.summary import Summary

_FILES = {
    "markdown": ("report.md", tables.as_markdown),
    "csv": ("report.csv", tables.as_csv),
    "rollouts": ("rollouts.csv", tables.rollouts_as_csv),
    "html": ("report.html", as_html),
}


@click.command("report")
@click.argument("folder", type=click.Path(path_type=Path))
@click.option(
    "--format",
    "form",
    type=click.Choice(["text", *_FILES], case_sensitive=False),
    help="Print this form, and write no files. 'rollouts' is a CSV with a row for each rollout.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(folder: Path, form: str | None, as_json: bool) -> None:
    """Show the results of an evaluation, finished or not.

    It also writes report.html, with the plots and the trace viewer, and the tables as Markdown and CSV into FOLDER.
    """
    summary = Summary.of(folder)
    if as_json:
        click.echo(json.dumps(summary.as_json()))
    elif form == "html":
        click.echo(as_html(summary).encode())
    elif form in _FILES:
        show(_FILES[form][1](summary), end="")
    else:
        print_summary(summary)
        if form is None:
            write_files(summary)


def print_summary(summary: Summary) -> None:
    show(summary.title)
    for table in tables.tables(summary):
        print_table(table)
    show("")
    for note in summary.notes:
        show(note)


def print_table(table: tables.Table) -> None:
    header, *rows = tables.as_text(table)
    show(f"\n{header}", bold=True)
    for row in rows:
        show(row)
    show(textwrap.fill(table.caption, 110), dim=True)


def write_files(summary: Summary) -> None:
    page = find_spec("jinja2") is not None
    for name, make in _FILES.values():
        if page or make is not as_html:
            atomic.write(summary.folder.path / name, make(summary).encode())
    if page:
        notify(f"Open {summary.folder.path / 'report.html'} for the plots and the traces.")
    else:
        notify("The page with the plots and the traces needs the 'eval' extra.")
