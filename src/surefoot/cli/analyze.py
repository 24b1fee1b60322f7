"""surefoot analyze"""

import json
from importlib.util import find_spec
from pathlib import Path

import click

from surefoot.cli import options
from surefoot.cli.report import print_table
from surefoot.cli.terminal import notify, show
from surefoot.evaluate.progress import Progress
from surefoot.records import atomic
from surefoot.report.tables import markdown_of
from surefoot.study import figures
from surefoot.study.analysis import analyse
from surefoot.study.corpus import manifest_of, stream_corpora

PAGE = "analysis.html"


@click.command("analyze")
@click.argument("folders", nargs=-1, required=True, type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option(
    "--html",
    "page",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help=f"Write the figures here. For one folder of surefoot's own, by default {PAGE} in it.",
)
@click.option("--feature", metavar="MODEL", help="The model of Figure 3. By default that with the most data sets.")
@click.option("--format", "form", type=click.Choice(["text", "markdown", "csv"], case_sensitive=False), default="text")
@options.as_json
def command(folders: tuple[Path, ...], page: Path | None, feature: str | None, form: str, as_json: bool) -> None:
    """Measure how much of the thinking in labelled traces is reflection, and how much of that only confirms."""
    analysis = analyse(Progress("traces").over(stream_corpora(folders)))
    if as_json:
        click.echo(json.dumps(figures.as_json(analysis)))
    elif form == "csv":
        show(figures.as_csv(analysis), end="")
    elif form == "markdown":
        show(markdown_of(f"{analysis.overall.traces:,} traces.", figures.tables(analysis), analysis.notes), end="")
    else:
        for table in figures.tables(analysis):
            print_table(table)
        show("\n" + "\n".join(analysis.notes))
        if not page and len(folders) == 1 and manifest_of(folders[0]) and find_spec("jinja2"):
            page = folders[0] / PAGE
        elif not page:
            notify("--html FILE writes a page with the figures.")
    if feature and not page:
        raise click.UsageError("--feature is for the page, so give --html.")
    if page:
        atomic.write(page, figures.as_html(analysis, feature).encode(errors="replace"))
        notify(f"Open {page} for the figures.")
