"""surefoot collect"""

from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from surefoot.cli.shared import grading, options, stages
from surefoot.cli.shared.outputs import files_of
from surefoot.cli.shared.running import resumable
from surefoot.cli.shared.terminal import Complaints, show
from surefoot.errors import SurefootError
from surefoot.jobs.progress import Progress
from surefoot.learn.sources.collect import CollectSettings, collect
from surefoot.learn.sources.store import CorpusStore, open_store
from surefoot.presets import Steering
from surefoot.records.outputs import require_apart


@click.command("collect")
@stages.out
@stages.sources("Import, and run no model: traces as `replay` reads them, a proxy's record, or an eval's folder.")
@click.option("--limit", type=stages.COUNT, help="Only so many problems, or traces, of each source.")
@click.option(
    "--probes", is_flag=True, help="Record graded trial answers along each thought, for `replay` and `learn`."
)
@grading.run_code
@stages.collecting
@stages.concurrency
@options.detector
@options.config
@click.pass_context
def command(ctx: click.Context, /, out: Path, sources: tuple[Path, ...], **given: Any) -> None:
    """Gather a model's unsteered thinking, for `annotate` to label.

    Stop it at any time: the same command goes on where it was. More problems and traces can be added to a folder.
    """
    skip, failed = Complaints(), 0
    plan = stages.collect_settings(given) if given["problems"] or not sources else None
    if given["probes"] and not plan:
        raise SurefootError("--probes needs a live model's own rollouts: give --problems, in place of --from.")
    require_apart(files_of([out]), [*sources, *(each.path for each in (plan.problems if plan else ()))])
    with open_store(out) as store:
        for source in sources:
            stages.take(store, source, skip, given["limit"])
        if plan:
            failed = resumable(_collect(plan, store, given))
        show(f"{out} holds {len(store.traces):,} traces.")
    ctx.exit(skip.finish() or stages.status(failed, store))


async def _collect(plan: CollectSettings, store: CorpusStore, given: stages.Given) -> int:
    steering = Steering.of(detector=given["detector"]) if given["probes"] else None
    plan = replace(plan, probes=steering, run_code=given["run_code"])
    async with AsyncExitStack() as stack:
        return await collect(plan, store, await stages.open_engines(stack, given), Progress())
