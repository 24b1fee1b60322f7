"""surefoot detector"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click

from surefoot.cli.shared import options, outputs
from surefoot.cli.shared.terminal import notify, show
from surefoot.errors import SurefootError
from surefoot.jobs.progress import Progress
from surefoot.learn.labels.signs import SIGNS
from surefoot.learn.sources.corpus import LabelledTrace, stream_corpora
from surefoot.learn.train import training
from surefoot.learn.train.recipes import LINEAR, RECIPES
from surefoot.learn.train.scoring import UNSCORED, DetectorScores, count_all, scored
from surefoot.presets import Steering
from surefoot.records.outputs import claimed, require_free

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
@outputs.overwrite
def train(folders: tuple[Path, ...], out: Path, name: str, as_json: bool, overwrite: bool, **changes: Any) -> None:
    """Train a detector on the labelled traces in FOLDERS, and test it on a tenth of their problems.

    An encoder's training that is stopped goes on from its last checkpoint.
    """
    recipe, changes = RECIPES.get(name), {key: value for key, value in changes.items() if value is not None}
    if recipe:
        recipe = replace(recipe, **changes)
    elif changes:
        raise SurefootError(f"--{min(changes).replace('_', '-')} is for an encoder: give --recipe roberta.")
    training.require_libraries(recipe)
    checkpoint, read = out.parent / f"{out.name}.checkpoint", outputs.files_of(folders)
    with claimed(out, [*read, *(Path(recipe.encoder).expanduser().glob("*") if recipe else ())], overwrite):
        if recipe:
            from surefoot.learn.train.finetune import checkpoint_key

            checkpoint_key(checkpoint)  # so that someone else's file shows before any work is done
        traces = list(Progress("traces read").over(stream_corpora(folders)))
        trained = training.train(traces, recipe, checkpoint)
        require_free(out, overwrite)
        trained.detector.save(out)
        if recipe:
            checkpoint.unlink(missing_ok=True)
    notify(f"Wrote {out}.")
    test = list(_judged(trained.test))
    natural = scored(count_all(trained.detector, Progress("test traces").over(test, len(test)))) if test else UNSCORED
    if as_json:
        splits = {name: {"accuracy": right / n, "n": n} for name, (right, n) in trained.paper_like.items()}
        click.echo(json.dumps(asdict(natural) | {"paper_like": splits, "instances": trained.instances}))
        return
    for split, (right, n) in trained.paper_like.items():
        show(f"Accuracy on the {split} split, built like the paper's: {right / n:.1%} of {n:,}")
    if test:
        _print(natural, "held-out problems")


@command.command()
@_folders
@options.detector
@options.config
@options.as_json
def score(folders: tuple[Path, ...], detector: str | None, as_json: bool) -> None:
    """Score a detector on every sentence of the labelled traces in FOLDERS, which it should not have learned from."""
    loaded = Steering.of(detector=detector).detector
    traces = (trace for trace in _judged(stream_corpora(folders)) if trace.wholly_read)
    natural = scored(count_all(loaded, Progress("traces").over(traces)))
    if as_json:
        click.echo(json.dumps(asdict(natural)))
    else:
        _print(natural, "problems")


def _judged(traces: Iterable[LabelledTrace]) -> Iterator[LabelledTrace]:
    """With no judge, the onsets are a detector's own, so a score on them would show only likeness to it."""
    unjudged = 0
    for trace in traces:
        if trace.labeller.endswith(SIGNS):
            unjudged += 1
        else:
            yield trace
    if unjudged:
        notify(f"{unjudged:,} traces are not scored: they had no judge, so their onsets are a detector's own.")


def _print(natural: DetectorScores, what: str) -> None:
    show(f"On all {natural.sentences:,} sentences of {natural.problems:,} {what}, with {natural.onsets:,} onsets:")
    for name in ("f1", "precision", "recall", "accuracy", "fires_on_rethinks"):
        show(f"  {name.replace('_', ' ').capitalize():<18} {getattr(natural, name).spell(1, 3)}")
