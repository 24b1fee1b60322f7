"""surefoot agree"""

import json
from dataclasses import asdict
from pathlib import Path

import click

from surefoot.cli.report import print_table
from surefoot.cli.shared import options, outputs
from surefoot.cli.shared.terminal import notify, show
from surefoot.errors import SurefootError
from surefoot.learn.labels.agreement import UNITS, Agreement, blind_sheet, labels_in, read_labels, unit_of
from surefoot.learn.sources.corpus import stream_corpus
from surefoot.records import atomic
from surefoot.records.outputs import claimed, require_free
from surefoot.report.tables import ReportTable

_SOURCE = click.Path(path_type=Path, readable=False)


@click.command("agree")
@click.argument("first", type=_SOURCE, metavar="A")
@click.argument("second", type=_SOURCE, required=False, metavar="[B]")
@click.option(
    "--unit",
    type=click.Choice(list(UNITS), case_sensitive=False),
    help="For folders: a recheck's outcome (the default), whether a sentence is an onset, whether a step is "
    "reflective, or its kind.",
)
@click.option("--export", type=click.Path(path_type=Path), metavar="CSV", help="Write a blind sample of the folder A.")
@click.option("--size", type=click.IntRange(1, 100_000), default=100, show_default=True, help="Of the sample.")
@click.option("--seed", type=int, default=0, show_default=True, help="Of the sample.")
@options.as_json
@outputs.overwrite
def command(
    first: Path,
    second: Path | None,
    unit: str | None,
    export: Path | None,
    size: int,
    seed: int,
    as_json: bool,
    overwrite: bool,
) -> None:
    """Compare two sets of labels: agreement, Cohen's κ and the confusion matrix.

    A and B are each a JSON Lines or CSV file with `id` and `label`, or a folder of labelled traces. To check a labeller
    against a person, --export a sample, fill in its `label` column in a spreadsheet, and compare that with the folder.
    """
    if bool(export) == bool(second):
        raise click.UsageError("Give either two sets of labels, or one folder and --export.")
    if export:
        with claimed(export, outputs.files_of([first]), overwrite):
            sheet, rows = blind_sheet(first, unit or "outcome", size, seed)
            require_free(export, overwrite)
            atomic.write(export, sheet)
        show(
            f"Wrote {rows:,} rows. Fill in the column 'label', save it as CSV, and run: surefoot agree {export} {first}"
        )
        return
    assert second
    labels = {}
    for path in (path for path in (first, second) if not path.is_dir()):
        labels[path], blank = read_labels(path, allowed=first.is_dir() or second.is_dir())
        unit = unit or unit_of(labels[path])
        if blank:
            notify(f"{path}: {blank:,} rows have no label, and are left out.")
    for path in {first, second} - labels.keys():
        labels[path] = labels_in(stream_corpus(path), unit or "outcome")
    found = Agreement.of(labels[first], labels[second])
    # A folder's labels have one spelling, and two labels in all may be plain disagreement.
    free = not (first.is_dir() or second.is_dir()) and len(found.first) > 2
    if free and not any(found.first[name] and found.second[name] for name in found.first):
        raise SurefootError(f"{first} and {second} have no label in common: spell them alike.")
    if as_json:
        click.echo(json.dumps(asdict(found)))
    else:
        _print(found, first, second)


def _print(found: Agreement, first: Path, second: Path) -> None:
    def counted(count: int) -> str:
        return f"{count:,} ({count / found.n:.1%})"

    kappa = "undefined, with only one label" if found.kappa is None else f"{found.kappa:.2f}"
    show(f"n = {found.n:,}, agreement {found.agreement:.1%}, κ {kappa}", bold=True)
    rows = [[a, *(f"{n:,}" for n in row.values()), counted(found.first[a])] for a, row in found.confusion.items()]
    rows.append(["All of B", *map(counted, found.second.values()), ""])
    caption = f"Rows are A, {first}, and columns are B, {second}."
    if found.only_first or found.only_second:
        caption += f" Left out are {found.only_first:,} that only A has, and {found.only_second:,} that only B has."
    print_table(ReportTable("", caption, ["", *found.confusion, "All of A"], rows, 1))
