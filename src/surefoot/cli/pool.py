"""surefoot pool"""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from surefoot.cli.shared import options, outputs
from surefoot.cli.shared.terminal import notify, show
from surefoot.control.protocols import CONTEXT
from surefoot.errors import SurefootError
from surefoot.experience.pool import WINDOW, K, Pool, experience_of
from surefoot.learn.train.health import PoolHealth, health, shortcomings
from surefoot.learn.train.pools import SHIPPED, MergedUnits, merge_units, pool_file
from surefoot.records.outputs import claimed, require_free
from surefoot.records.rows import read_stdin
from surefoot.text.terms import hashed, terms

_LONGEST_QUERY = 100_000  # characters


def _balance(_: click.Context, __: click.Parameter, given: str) -> float | None:
    if given.lower() == "natural":
        return None
    first, _colon, second = given.partition(":")
    if not all(part.strip().isdecimal() and 0 < int(part[:9]) < 10**6 for part in (first, second)):
        raise click.BadParameter("give 'natural', or unnecessary:necessary in whole numbers, such as 7:3.")
    return int(first) / (int(first) + int(second))


_shaping = options.together(
    click.option("--out", required=True, type=click.Path(path_type=Path), metavar="FILE", help="The pool to write."),
    click.option(
        "--balance",
        "unnecessary",
        default="natural",
        show_default=True,
        callback=_balance,
        metavar="U:N",
        help="Drop units until unnecessary and necessary ones stand so. The paper has 7:3.",
    ),
    click.option("--size", type=click.IntRange(K), help="At most so many units. The paper has 10,000."),
    click.option(
        "--text/--no-text",
        "keep_text",
        default=None,
        help="Keep the units' text, which explanations then show, and not only hashes of it. --no-text also removes "
        "that of a pool that is added to.",
    ),
    click.option("--add", is_flag=True, help="Keep the units that --out has already."),
    outputs.overwrite,
)


@click.group("pool")
def command() -> None:
    """Build, inspect, search and merge pools of past rechecks.

    Wherever a pool is read, 'shipped' names the one that comes with surefoot.
    """


@command.command()
@click.argument("folders", nargs=-1, required=True, type=click.Path(exists=True, file_okay=False, path_type=Path))
@_shaping
@click.option(
    "--window", type=click.IntRange(1, CONTEXT), help=f"Characters on each side of an onset.  [default: {WINDOW}]"
)
def build(folders: tuple[Path, ...], **given: Any) -> None:
    """Make a pool of the labelled rechecks in FOLDERS."""
    _make(list(folders), **given)


@command.command()
@click.argument("pools", nargs=-1, required=True)
@_shaping
def merge(pools: tuple[str, ...], **given: Any) -> None:
    """Make one pool of several. Where they hold the same recheck, the later one's label counts."""
    _make(list(map(pool_file, pools)), **given)


def _make(sources: list[Path], out: Path, add: bool, overwrite: bool, **shaping: Any) -> None:
    if add and overwrite:
        raise click.UsageError("--add keeps what --out has, and --overwrite drops it: give one of them.")
    with claimed(out, outputs.files_of(sources), add or overwrite):
        onto = out if add and out.is_file() and out.stat().st_size else None
        merged = merge_units(sources, onto, **shaping)
        notify(f"Fitting to {len(merged.table):,} units.")
        pool = merged.pool()
        experience_of(pool).fits.pack()  # the slow part, after which --out is looked at again
        require_free(out, overwrite or onto is not None)
        pool.save(out)
    print_counts(merged, out)
    if (size := shaping["size"]) and len(merged.table) < size:
        notify(f"Warning: there are too few rechecks for {size:,} units at this balance.")
    for warning in shortcomings(merged.table):
        notify(f"Warning: {warning}")


def print_counts(merged: MergedUnits, out: Path) -> None:
    table = merged.table
    show(
        f"{out} holds {len(table):,} units, {table.necessary.sum():,} of them necessary. Of {merged.read:,} read, "
        f"{merged.duplicates:,} were duplicates, {merged.relabelled:,} of those with another label."
    )


@command.command()
@click.argument("pool", default=SHIPPED)
@options.as_json
def info(pool: str, as_json: bool) -> None:
    """Say what a pool holds, and how well it predicts on problems that it has not seen."""
    found = health(Pool.load(pool_file(pool)))
    if as_json:
        click.echo(json.dumps(asdict(found)))
    else:
        print_health(found)


def print_health(found: PoolHealth) -> None:
    def listed(counts: dict[str, int]) -> str:
        names = [f"{name or 'unnamed'} ({count:,})" for name, count in counts.items()]
        return ", ".join(names[:5]) + f" and {len(names) - 5} more" * (len(names) > 5)

    lines = {
        "Units": f"{found.units:,} of {found.problems:,} problems, {found.necessary / found.units:.1%} necessary",
        "Window": f"{found.window} characters each side, {'with' if found.has_text else 'without'} their text",
        "Models": listed(found.models),
        "Labellers": listed(found.labellers),
        "AUC": ", ".join(f"{name} {share.spell(1, 2)}" for name, share in found.auc.items()),
        "Credit": found.credit,
    }
    for name, line in lines.items():
        if line:
            show(f"{name:<10} {line}")
    show("The AUC is within each model, cross-validated by problem, against the pool's own labels.", dim=True)
    for warning in found.warnings:
        show(f"Warning: {warning}", fg="yellow")


@command.command()
@click.argument("words", nargs=-1, required=True, metavar="[POOL] TEXT")
@click.option("--top", type=click.IntRange(1, K), default=5, show_default=True, help="How many units to show.")
@options.as_json
def search(words: tuple[str, ...], top: int, as_json: bool) -> None:
    """Find the past rechecks most like TEXT, and their vote. TEXT ends with an onset, and - is standard input."""
    if len(words) > 2:
        raise click.UsageError("Put the text in quotes.")
    if len(words) == 1 and os.path.isfile(words[0]):  # noqa: PTH113 - Path raises for a long text
        raise click.UsageError("Give a text to search that pool for.")
    source, text = (SHIPPED, *words)[-2:]
    text = read_stdin(_LONGEST_QUERY + 1) if text == "-" else text
    if not text.strip() or len(text) > _LONGEST_QUERY:
        raise SurefootError(f"The text must have from 1 to {_LONGEST_QUERY:,} characters.")
    vote, neighbours = experience_of(Pool.load(pool_file(source))).recall(hashed(terms(text)))
    if as_json:
        click.echo(json.dumps({"vote": vote, "neighbours": [asdict(each) for each in neighbours[:top]]}))
        return
    show("Too few units share a term for a vote." if vote is None else f"Vote: {vote:.0%} unnecessary", bold=True)
    for each in neighbours[:top]:
        show(f"{each.score:6.1f}  {each.label:<11}  {each.id}")
        if each.text:
            show(f"        {' '.join(each.text.split())}", dim=True)
