"""surefoot detector"""

import json
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click

from surefoot.cli import options
from surefoot.cli.terminal import notify, show
from surefoot.errors import SurefootError
from surefoot.evaluate.progress import Progress
from surefoot.presets import Steering
from surefoot.records.archive import require_replaceable
from surefoot.study import training
from surefoot.study.corpus import Trace, stream_corpora
from surefoot.study.recipes import LINEAR, RECIPES
from surefoot.study.scoring import Scored, count_all, scored
from surefoot.study.signs import SIGNS

_folders = click.argument(
    "folders", nargs=-1, required=True, type=click.Path(exists=True, file_okay=False, path_type=Path)
)


@click.group("detector")
def command() -> None:
    """Train and score detectors of rechecks. Any command takes one as --detector."""


@command.command()
@_folders
@click.option("--out", required=True, type=click.Path(path_type=Path), metavar="FILE", help="The detector to write.")
@click.option(
    "--recipe",
    "name",
    type=click.Choice([LINEAR, *RECIPES], case_sensitive=False),
    default=LINEAR,
    show_default=True,
    help="'roberta' is the paper's. 'roberta-context' reads the text before a sentence too, and learns from more.",
)
@click.option("--encoder", metavar="NAME|DIR", help="In place of FacebookAI/roberta-base.")
@click.option("--instances", type=click.IntRange(40), help="At the paper's ratios, over all splits. It has 4,245.")
@click.option("--epochs", type=click.IntRange(1, 100), help="[default: 3]")
@click.option("--learning-rate", type=click.FloatRange(0, 1, min_open=True), help="[default: 2e-5]")
@click.option("--seed", type=click.IntRange(0, 2**31), help="[default: 0]")
@click.option("--bare", is_flag=True, default=None, help="As in the paper, let it judge every sentence by itself.")
@options.as_json
def train(folders: tuple[Path, ...], out: Path, name: str, as_json: bool, **changes: Any) -> None:
    """Train a detector on the labelled traces in FOLDERS, and test it on a tenth of their problems.

    An encoder's training that is stopped goes on from its last checkpoint.
    """
    recipe, changes = RECIPES.get(name), {key: value for key, value in changes.items() if value is not None}
    if recipe:
        recipe = replace(recipe, **changes)
    elif changes:
        raise SurefootError(f"--{min(changes).replace('_', '-')} is for an encoder: give --recipe roberta.")
    training.require_libraries(recipe)
    require_replaceable(out, "detector")
    traces = list(Progress("traces read").over(_traces(folders)))
    checkpoint = out.with_name(f"{out.name}.checkpoint")
    trained = training.train(traces, recipe, checkpoint)
    trained.detector.save(out)
    checkpoint.unlink(missing_ok=True)
    notify(f"Wrote {out}.")
    natural = scored(count_all(trained.detector, Progress("test traces").over(trained.test, len(trained.test))))
    if as_json:
        splits = {name: {"accuracy": right / n, "n": n} for name, (right, n) in trained.paper_like.items()}
        click.echo(json.dumps(asdict(natural) | {"paper_like": splits, "instances": trained.instances}))
        return
    for split, (right, n) in trained.paper_like.items():
        show(f"Accuracy on the {split} split, built like the paper's: {right / n:.1%} of {n:,}")
    _print(natural, "held-out problems")


@command.command()
@_folders
@options.detector
@options.config
@options.as_json
def score(folders: tuple[Path, ...], detector: str | None, as_json: bool) -> None:
    """Score a detector on every sentence of the labelled traces in FOLDERS, which it should not have learned from."""
    loaded = Steering.of(detector=detector).detector
    traces = (trace for trace in _traces(folders) if trace.wholly_read)
    natural = scored(count_all(loaded, Progress("traces").over(traces)))
    if as_json:
        click.echo(json.dumps(asdict(natural)))
    else:
        _print(natural, "problems")


def _traces(folders: tuple[Path, ...]) -> Iterator[Trace]:
    warned = False
    for trace in stream_corpora(folders):
        if trace.labeller.endswith(SIGNS) and not warned:
            warned = True
            notify("Warning: with no judge, the onsets are a detector's own, so the scores show only likeness to it.")
        yield trace


def _print(natural: Scored, what: str) -> None:
    show(f"On all {natural.sentences:,} sentences of {natural.problems:,} {what}, with {natural.onsets:,} onsets:")
    for name in ("f1", "precision", "recall", "accuracy", "fires_on_rethinks"):
        show(f"  {name.replace('_', ' ').capitalize():<18} {getattr(natural, name).spell(1, 3)}")
