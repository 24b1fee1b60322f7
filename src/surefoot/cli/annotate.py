"""surefoot annotate"""

from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

import click

from surefoot.cli.shared import options, stages
from surefoot.cli.shared.running import resumable
from surefoot.cli.shared.terminal import Complaints, notify, show
from surefoot.errors import SurefootError
from surefoot.jobs.progress import Progress
from surefoot.learn.labels.annotate import LabelCounts, unlabelled
from surefoot.learn.labels.llm_labeller import estimate
from surefoot.learn.sources.corpus import manifest_of, traces_file
from surefoot.learn.sources.store import CorpusStore, open_store


@click.command("annotate")
@click.argument("source", type=click.Path(exists=True, path_type=Path, allow_dash=True))
@click.option("--out", type=click.Path(path_type=Path), metavar="DIR", help="Label a copy here, and leave SOURCE be.")
@click.option("--limit", type=stages.COUNT, help="Only the first so many traces.")
@stages.judging
@click.option("--estimate", is_flag=True, help="Say what the judge would cost, and ask it nothing.")
@options.setting(
    "engine",
    "With no judge, probe the traces' model here: a URL for each replica, 'local' or 'transformers'.",
    metavar="URL",
    multiple=True,
)
@options.model
@stages.concurrency
@options.config
@options.as_json
@click.pass_context
def command(
    ctx: click.Context, /, source: Path, out: Path | None, limit: int | None, as_json: bool, **given: Any
) -> None:
    """Label the rechecks in traces: by a judge, by probing their model, or by their text alone.

    SOURCE is a folder from `collect`, or with --out whatever `collect --from` reads. A folder has one labeller. Stop it
    at any time: the same command goes on where it was, and pays for no answer twice.
    """
    judge, skip, rejected = stages.judge_settings(given), Complaints(), 0
    if given["estimate"] and not judge:
        raise SurefootError("--estimate is of a judge's cost, so it needs --judge.")
    if out is None and not (source.is_dir() and manifest_of(source)):
        raise SurefootError(f"{source} is not a folder from `surefoot collect`: give --out a folder for the labels.")
    with open_store(out or source) as store:
        if store.folder.resolve() != source.resolve():
            stages.take(store, source, skip, limit)
            limit = None
        traces_file(store.folder)
        if judge and given["estimate"]:
            show(estimate(unlabelled(store, limit), judge))
            ctx.exit(skip.finish())
        elif judge:
            rejected = resumable(stages.label_by_judge(store, judge, given, limit))
        else:
            rejected = resumable(_without_a_judge(store, given, limit))
        stages.print_label_counts(LabelCounts.of(store), as_json)
    if rejected:
        advice = " If they were too long for the judge, give a smaller --window." * bool(judge)
        notify(f"{rejected:,} traces failed, for the reasons above. The same command tries them again.{advice}")
    ctx.exit(skip.finish() or stages.status(rejected, store))


async def _without_a_judge(store: CorpusStore, given: stages.Given, limit: int | None) -> int:
    async with AsyncExitStack() as stack:
        engines = list(await stages.open_engines(stack, given)) if given["engine"] or given["model"] else []
        if not engines:
            notify("With neither --judge nor --engine, only the text's own signs are read.")
        labelling = stages.heuristic_labeller(stack, store, next(iter(engines), None), given, Progress("traces"), limit)
        return await stages.label_the_rest(labelling, engines, given, limit)
