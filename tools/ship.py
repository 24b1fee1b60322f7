"""Make the default's detector and pool: python tools/ship.py CORPUS_FOLDER [OUTPUT_FOLDER].

A file that is shipped already is left as it is.
"""

from dataclasses import replace
from pathlib import Path

import click

from surefoot.errors import SurefootError
from surefoot.evaluate.seen import SEEN, save_seen
from surefoot.experience.pool import WINDOW, Experience, Pool
from surefoot.experience.table import Table
from surefoot.learn.sources.corpus import read_corpus, units_of
from surefoot.learn.train.detector import train_detector
from surefoot.presets import DATA, DETECTOR, POOL

CREDIT = (
    "Made from model-labelled reasoning traces published in tianyi-lab/MiP-Overthinking, cpldcpu/LRMTokenEconomy, "
    "HuangZhen02/longCOT-example, junsu0306/Quantized-Reasoning-Models, rucnyz/SkyThought, "
    "markyx316/LLM-Reasoning-Trace-Topology and interp-reasoning/thought-anchors.com. See surefoot's NOTICE file."
)
_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)


@click.command(help=__doc__)
@click.argument("corpus", type=_FOLDER)
@click.argument("output", type=_FOLDER, default=DATA)
@click.option("--more", type=click.Path(exists=True, path_type=Path), help="Labels of other traces, for the pool.")
def ship(corpus: Path, output: Path, more: Path | None) -> None:
    pool, detector = output / POOL.name, output / DETECTOR.name
    shipped = set(DATA.resolve().iterdir())
    try:
        traces = read_corpus(corpus)
        if pool.resolve() not in shipped:
            pooled = traces + (read_corpus(corpus, more) if more else [])
            click.echo(f"Building the pool from {len(pooled)} traces.", err=True)
            table = Table.of(units_of(pooled), WINDOW, keep_text=False)  # the text is public, so rare terms stay
            Pool(Experience(table, "The pool"), CREDIT).save(pool)
        if detector.resolve() not in shipped:
            click.echo("Training the detector.", err=True)
            replace(train_detector(traces), credit=CREDIT).save(detector)
            save_seen((trace.problem for trace in traces), output / SEEN.name)
    except SurefootError as error:
        raise click.ClickException(str(error)) from error


if __name__ == "__main__":
    ship()
