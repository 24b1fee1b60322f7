"""surefoot analyze"""

import json
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path

import click

from surefoot.cli.report import print_table
from surefoot.cli.shared import options, outputs
from surefoot.cli.shared.terminal import notify, show
from surefoot.errors import require_extra
from surefoot.jobs.progress import Progress
from surefoot.learn.analysis import figures
from surefoot.learn.analysis.analysis import Analysis, analyse
from surefoot.learn.sources.corpus import MANIFEST, manifest_of, stream_corpora
from surefoot.records import atomic
from surefoot.records.outputs import GeneratedFiles, claimed, marked, require_free
from surefoot.report.page import NEEDS
from surefoot.report.tables import markdown_of

PAGE = "analysis.html"
_MARK = "<title>surefoot analysis</title>"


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
@outputs.overwrite
def command(
    folders: tuple[Path, ...], page: Path | None, feature: str | None, form: str, as_json: bool, overwrite: bool
) -> None:
    """Measure how much of the thinking in labelled traces is reflection, and how much of that only confirms."""
    usual = folders[0] / PAGE if len(folders) == 1 and manifest_of(folders[0]) else None
    if page:
        require_extra("The page", "eval", *NEEDS)
    elif form == "text" and not as_json and all(map(find_spec, NEEDS)):
        page = usual
    if feature and not page:
        raise click.UsageError("--feature is for the page, so give --html.")
    own = None
    if page and usual and atomic.target_of(page) == atomic.target_of(usual):
        own = GeneratedFiles(usual.parent, {PAGE: marked(_MARK, usual.with_name(MANIFEST))}, overwrite)
    with claimed(page, outputs.files_of(folders), overwrite or own is not None) if page else nullcontext():
        if own:
            own.check()
        analysis = analyse(Progress("traces").over(stream_corpora(folders)))
        _print(analysis, form, as_json)
        if page:
            html = figures.as_html(analysis, feature).encode(errors="replace")
            if own:
                own.write({PAGE: html})
            else:
                require_free(page, overwrite)
                atomic.write(page, html)
            notify(f"Open {page} for the figures.")
        elif form == "text" and not as_json:
            notify("--html FILE writes a page with the figures.")


def _print(analysis: Analysis, form: str, as_json: bool) -> None:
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
