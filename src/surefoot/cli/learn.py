"""surefoot learn"""

import shlex
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from surefoot.cli import options, stages
from surefoot.cli.pool import print_health, save
from surefoot.cli.running import resumable
from surefoot.cli.terminal import notify, show
from surefoot.engines.base import Engine
from surefoot.engines.http import server_root, without_credentials
from surefoot.evaluate.progress import Progress
from surefoot.presets import Steering
from surefoot.study.annotate import Tally
from surefoot.study.collect import Harvest
from surefoot.study.corpus import Rollout
from surefoot.study.health import health, shortcomings
from surefoot.study.judge import check_judge
from surefoot.study.pools import SHIPPED, Shape, gather
from surefoot.study.store import Store, open_store

POOL = "experience.pool"


@click.command("learn")
@stages.out
@click.option("--limit", type=stages.COUNT, default=500, show_default=True, help="Problems of each set.")
@stages.collecting
@stages.judging
@stages.concurrency
@click.option("--alone", is_flag=True, help="Never fill a pool that is too small with the shipped one's units.")
@options.config
@click.pass_context
def command(ctx: click.Context, /, out: Path, alone: bool, **given: Any) -> None:
    """Go from a model to a pool of its own rechecks: collect, annotate and pool build in one.

    With no --judge, the model is probed. Stop it at any time: the same command goes on where it was.
    """
    paid, plan = stages.terms(given), stages.harvest(given)
    Steering.of(detector=given["detector"])  # so that a bad file shows before any work is done
    if paid:
        resumable(check_judge(paid))
    with open_store(out) as store:
        failed = resumable(_collect(plan, store, given, probe=paid is None))
        if paid:
            failed += resumable(stages.judge(store, paid, given, None))
        tally = Tally.of(store)
        stages.print_tally(tally, as_json=False)
        outcomes = tally.outcomes
        own = gather([out], Shape()) if alone or outcomes["necessary"] or outcomes["unnecessary"] else None
        if own is None or (shortcomings(own.table) and not alone):
            notify("These rechecks are too few or too one-sided to stand alone, so the shipped pool's are added.")
            own = gather([SHIPPED, out], Shape())
        print_health(health(save(own, out / POOL)))
    upstreams = " --upstream ".join(map(_address, options.split(given["engine"]))) or "URL"
    show(f"Serve it with: surefoot serve --upstream {upstreams} --pool {shlex.quote(str(out / POOL))}", bold=True)
    ctx.exit(stages.status(failed, store))


def _address(engine: str) -> str:
    parts = server_root(engine)
    return without_credentials(parts) if parts else "URL"


async def _collect(plan: Harvest, store: Store, given: stages.Given, probe: bool) -> int:
    async with AsyncExitStack() as stack:
        engines, progress = await stages.open_engines(stack, given), Progress()
        if not probe:
            return await stages.roll_out(plan, store, engines, given, progress)
        labelling = stages.unjudged(stack, store, next(iter(engines)), given, progress)

        async def label(rollout: Rollout, engine: Engine, slot: int | None) -> None:
            store.add_labels(await labelling.label(rollout, engine, slot))

        failed = await stages.roll_out(plan, store, engines, given, progress, label)
        if store.traces.keys() - store.labelled:
            failed += await stages.label_the_rest(
                replace(labelling, progress=Progress("traces")), list(engines), given, None
            )
        return failed
