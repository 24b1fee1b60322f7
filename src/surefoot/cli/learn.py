"""surefoot learn"""

import shlex
import tempfile
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click

from surefoot.cli.pool import print_counts, print_health
from surefoot.cli.shared import options, outputs, stages
from surefoot.cli.shared.running import resumable
from surefoot.cli.shared.terminal import notify, show
from surefoot.engines.base import Engine
from surefoot.engines.network import server_root, without_credentials
from surefoot.errors import SurefootError
from surefoot.experience.pool import Pool, experience_of
from surefoot.jobs.progress import Progress
from surefoot.learn.labels.annotate import LabelCounts
from surefoot.learn.labels.llm_client import check_judge
from surefoot.learn.sources.collect import CollectSettings, collect
from surefoot.learn.sources.corpus import RawTrace, manifest_of, read_rollouts
from surefoot.learn.sources.store import CorpusStore, open_store
from surefoot.learn.train.comparison import compare_pools
from surefoot.learn.train.health import health, shortcomings
from surefoot.learn.train.pools import SHIPPED, MergedUnits, merge_units, pool_file
from surefoot.presets import Steering
from surefoot.records.locks import locked_file
from surefoot.records.outputs import GeneratedFiles, require_apart

POOL = "experience.pool"


@click.command("learn")
@stages.out
@click.option("--limit", type=stages.COUNT, default=500, show_default=True, help="Problems of each set.")
@stages.collecting
@stages.judging
@stages.concurrency
@click.option("--alone", is_flag=True, help="Write a pool of the model's own units only, however well it does.")
@outputs.overwrite
@options.config
@click.pass_context
def command(ctx: click.Context, /, out: Path, alone: bool, overwrite: bool, **given: Any) -> None:
    """Go from a model to a pool of its own rechecks: collect, annotate and pool build in one.

    With no --judge, the model is probed. The pool is the shipped one unless the new one beats that on held-out
    problems. Stop it at any time: the same command goes on where it was.
    """
    judge, plan = stages.judge_settings(given), stages.collect_settings(given)
    Steering.of(detector=given["detector"])  # so that a bad file shows before any work is done
    read = [*(each.path for each in plan.problems), *(Path(each).expanduser() for each in [given["detector"]] if each)]
    require_apart([out / POOL, *outputs.files_of([out])], read)
    derived = GeneratedFiles(out, {POOL: partial(_is_made_from, out)}, overwrite)
    derived.check()
    if judge:
        resumable(check_judge(judge))
    with open_store(out) as store:
        failed = resumable(_collect(plan, store, given, probe=judge is None))
        if judge:
            failed += resumable(stages.label_by_judge(store, judge, given, None))
        counts = LabelCounts.of(store)
        stages.print_label_counts(counts, as_json=False)
        own, wins = _choose(out, counts, alone)
        with locked_file(out / POOL):
            derived.write({POOL: _packed(own[1]) if own else pool_file(SHIPPED).read_bytes()})
    if own:
        print_counts(own[0], out / POOL)
        print_health(health(own[1]))
    if wins:
        upstreams = " --upstream ".join(map(_address, options.split(given["engine"]))) or "URL"
        show(f"Serve it with: surefoot serve --upstream {upstreams} --pool {shlex.quote(str(out / POOL))}", bold=True)
    else:
        copied = "" if own else f", of which {out / POOL} is a copy"
        show(f"Keep to the shipped pool{copied}. More problems, or a judge, may give a better one.", bold=True)
    ctx.exit(stages.status(failed, store))


def _choose(out: Path, counts: LabelCounts, alone: bool) -> tuple[tuple[MergedUnits, Pool] | None, bool]:
    """The pool to write, if not the shipped one, and whether it beats that."""
    if not (alone or counts.outcomes["necessary"] or counts.outcomes["unnecessary"]):
        show("No recheck has a conclusive label, so there is nothing to learn from.")
        return None, False
    shipped = Pool.load(pool_file(SHIPPED))
    for joined in (False,) if alone else (False, True):
        merged = merge_units([SHIPPED, out] if joined else [out])
        if alone or joined or not shortcomings(merged.table):
            name = "A pool of these rechecks" + " and the shipped ones" * joined
            notify(f"{name} has {len(merged.table):,} units, and is being tested.")
            wins, why = compare_pools(pool := merged.pool(), shipped)
            show(f"{name} {'beats' if wins else 'is not shown to beat'} the shipped pool: {why}.")
            if wins or alone:
                return (merged, pool), wins
    return None, False


def _packed(pool: Pool) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        pool.save(file := Path(folder) / POOL)
        return file.read_bytes()


def _is_made_from(folder: Path, file: Path) -> bool:
    """Whether it is a pool that holds nothing but units of the folder's traces and of the shipped pool."""
    with suppress(SurefootError):
        if manifest_of(folder):
            own, shipped = (set(experience_of(Pool.load(each)).table.ids) for each in (file, pool_file(SHIPPED)))
            return {name.rpartition(":")[0] for name in own - shipped} <= {each.id for each in read_rollouts(folder)}
    return False


def _address(engine: str) -> str:
    parts = server_root(engine)
    return without_credentials(parts) if parts else "URL"


async def _collect(plan: CollectSettings, store: CorpusStore, given: stages.Given, probe: bool) -> int:
    async with AsyncExitStack() as stack:
        engines, progress = await stages.open_engines(stack, given), Progress()
        if not probe:
            return await collect(plan, store, engines, progress)
        labelling = stages.heuristic_labeller(stack, store, next(iter(engines)), given, progress)

        async def label(rollout: RawTrace, engine: Engine, slot: int | None) -> None:
            store.add_labels(await labelling.label(rollout, engine, slot))

        failed = await collect(plan, store, engines, progress, label)
        if store.traces.keys() - store.labelled:
            failed += await stages.label_the_rest(
                replace(labelling, progress=Progress("traces")), list(engines), given, None
            )
        return failed
