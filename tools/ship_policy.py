"""Make the default's policy: python tools/ship_policy.py THOUGHTS_FOLDER OUTPUT_FILE.

The folder holds probed.jsonl.gz, labelled.jsonl.gz and unlabelled.jsonl.gz. docs/results.md says what they are.
"""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import click

from surefoot.learn.policy.examples import examples_in
from surefoot.learn.policy.training import Trained, train
from surefoot.presets import Steering
from surefoot.records.traces import Trace, read_traces

FILES = ("labelled", "unlabelled", "probed")
MORE_LABELS = Path(__file__).parent.parent / "benchmarks" / "data" / "settled-labels.jsonl"
CREDIT = (
    "Made from reasoning traces published in Antony-zdh/Governor, naoto-iwase/JMLE2026-Bench, okuvshynov/MMLU-Pro, "
    "wgantt/reasoning-models-lie, vgangal101/gorilla_bfcl, NVIDIA-NeMo/Gym, shisa-ai/shaberi, "
    "cpldcpu/MisguidedAttention, JesseRWeigel/thinking-traces, the-crypt-keeper/can-ai-code and "
    "Centrattic/cot-proxy-tasks. All but the first are model-labelled. See surefoot's NOTICE file."
)


def traces_in(folder: Path, name: str) -> Iterator[Trace]:
    labels = {row["id"]: row for row in map(json.loads, MORE_LABELS.read_text(encoding="utf-8").splitlines())}
    for trace in read_traces(folder / f"{name}.jsonl.gz"):
        yield trace._replace(fields=trace.fields | labels.get(trace.id, {}))


def save(trained: Trained, output: Path) -> None:
    replace(trained.fit(), credit=CREDIT).save(output)


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("output", type=click.Path(path_type=Path))
def ship(folder: Path, output: Path) -> None:
    save(train([each for name in FILES for each in examples_in(traces_in(folder, name), Steering.of())]), output)


if __name__ == "__main__":
    ship()
