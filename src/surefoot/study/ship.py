"""Make the shipped detector and pool: python -m surefoot.study.ship CORPUS_FOLDER [OUTPUT_FOLDER]."""

from pathlib import Path

import click

from surefoot.errors import SurefootError
from surefoot.experience.pool import Pool
from surefoot.presets import DATA, DEFAULT, PRESETS
from surefoot.study.corpus import read_corpus, units_of
from surefoot.study.detector import train_detector

CREDIT = (
    "Made from model-labelled reasoning traces published in tianyi-lab/MiP-Overthinking, cpldcpu/LRMTokenEconomy, "
    "HuangZhen02/longCOT-example, junsu0306/Quantized-Reasoning-Models, rucnyz/SkyThought, "
    "markyx316/LLM-Reasoning-Trace-Topology and interp-reasoning/thought-anchors.com. See surefoot's NOTICE file."
)


@click.command(help=__doc__)
@click.argument("corpus", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("output", type=click.Path(exists=True, file_okay=False, path_type=Path), default=DATA)
def ship(corpus: Path, output: Path) -> None:
    try:
        traces = read_corpus(corpus)
        click.echo(f"Building the pool from {len(traces)} traces.", err=True)
        Pool.build(units_of(traces), keep_text=False, credit=CREDIT).save(output / PRESETS[DEFAULT].pool)
        click.echo("Training the detector.", err=True)
        detector = train_detector(traces)
        detector.credit = CREDIT
        detector.save(output / PRESETS[DEFAULT].detector)
    except SurefootError as error:
        raise click.ClickException(str(error)) from error


if __name__ == "__main__":
    ship()
