"""surefoot learn"""

import shlex
import tempfile
from collections import Counter
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import click

from surefoot.cli.pool import print_counts, print_health
from surefoot.cli.shared import grading, options, outputs, stages
from surefoot.cli.shared.running import resumable
from surefoot.cli.shared.terminal import Complaints, notify, show, show_columns
from surefoot.engines.base import Engine
from surefoot.engines.network import server_root, without_credentials
from surefoot.errors import SurefootError
from surefoot.evaluate.store import locked
from surefoot.experience.pool import Pool, experience_of
from surefoot.jobs.progress import Progress
from surefoot.learn.labels.annotate import LabelCounts
from surefoot.learn.labels.llm_labeller import check_judge
from surefoot.learn.policy.adapting import Finding, adapt, read_thoughts, scorable
from surefoot.learn.sources.collect import CollectSettings, collect
from surefoot.learn.sources.corpus import RawTrace, manifest_of, read_rollouts, traces_file
from surefoot.learn.sources.store import CorpusStore, open_store
from surefoot.learn.train.comparison import compare_pools
from surefoot.learn.train.health import health, shortcomings
from surefoot.learn.train.pools import SHIPPED, MergedUnits, merge_units, pool_file
from surefoot.presets import Steering
from surefoot.records.locks import locked_file
from surefoot.records.outputs import GeneratedFiles, require_apart
from surefoot.records.traces import read_traces
from surefoot.settle.fit import Fit

POOL, POLICY = "experience.pool", "surefoot.policy"
_PROBLEMS = 500
_LEGEND = (
    "These are estimates from recorded thoughts of held-out problems, with 95% intervals by problem.",
    "Saved is the share of the thinking's characters after an ending, less the cost of probes.",
    "Lost is the share of thoughts made wrong or ended before they settle.",
)


@click.command("learn")
@stages.out
@stages.sources("Fit on traces that have trial answers or `settled` labels. Without --problems, no model is run.")
@options.setting("max_loss", "The share of answers that may be lost, at which policies are compared. By default 0.02.")
@click.option("--limit", type=stages.COUNT, help="Problems of each set, by default 500, and traces of each --from.")
@stages.collecting
@grading.run_code
@stages.judging
@stages.concurrency
@click.option("--alone", is_flag=True, help="Write a pool of the model's own units only, however well it does.")
@outputs.overwrite
@options.config
@click.pass_context
def command(
    ctx: click.Context, /, out: Path, sources: tuple[Path, ...], alone: bool, overwrite: bool, **given: Any
) -> None:
    """Fit and calibrate a policy for a model and its traffic, and make a pool of its rechecks.

    It needs no judge. Each is the shipped one, unless the new one beats that on held-out problems. Stop it at any time:
    the same command goes on where it was.
    """
    live, skip, failed = bool(given["problems"] or not sources), Complaints(), 0
    judge = stages.judge_settings(given) if live else None
    plan = stages.collect_settings(given | {"limit": given["limit"] or _PROBLEMS}) if live else None
    if alone and not live:
        raise SurefootError("--alone is for a pool, which needs a live model's rollouts: give --problems.")
    shipped = Steering.of(detector=given["detector"], max_loss=given["max_loss"])
    files = [traces_file(each) if each.is_dir() else each for each in sources]
    if missing := [each for each in files if str(each) != "-" and not each.exists()]:
        raise SurefootError(f"Can't read {missing[0]}: there is no such file.")
    read = [each.path for each in (plan.problems if plan else ())]
    read += [Path(each).expanduser() for each in [given["detector"]] if each]
    made: dict[str, Callable[[Path], bool]] = {POLICY: lambda _: False}
    made |= {POOL: partial(_is_made_from, out)} if live else {}
    require_apart([out / name for name in made], [*read, *files])
    require_apart(outputs.files_of([out]) * live, read)
    derived = GeneratedFiles(out, made, overwrite)
    derived.check()
    limits, better_pool = dict.fromkeys(files, given["limit"]), False
    if plan:
        if judge:
            resumable(check_judge(judge))
        plan = replace(plan, probes=shipped, sparing=True, run_code=given["run_code"])
        with open_store(out) as store:
            failed = resumable(_collect(plan, store, given, probe=judge is None))
            if judge:
                failed += resumable(stages.label_by_judge(store, judge, given, None))
            if store.traces:
                own = traces_file(out)
                limits = {each: n for each, n in limits.items() if each.resolve() != own.resolve()} | {own: None}
            better_policy = _learn_policy(limits, shipped, derived, skip, live)
            better_pool = _learn_pool(store, derived, alone)
            failed = stages.status(failed, store)
    else:
        with locked(out, "command"):
            better_policy = _learn_policy(limits, shipped, derived, skip, live)
    _advise(out, given, better_policy, better_pool)
    ctx.exit(skip.finish() or failed)


def _learn_policy(
    limits: dict[Path, int | None], shipped: Steering, derived: GeneratedFiles, skip: Complaints, live: bool
) -> bool:
    """`limits` says how many traces to take of each file. Returns whether it beats the shipped one."""
    left_out = Counter[str]()
    traces = (trace for file, limit in limits.items() for trace in islice(read_traces(file, skip), limit))
    thoughts = list(read_thoughts(scorable(Progress("traces read").over(traces), left_out, skip), shipped))
    for why, count in left_out.items():
        show(f"{count:,} traces are left out of the policy: they {why}.")
    if not (thoughts or live):
        raise SurefootError("No trace tells what an ending would do: give them as --problems, with --engine.")
    fit, findings = adapt(thoughts, shipped)
    with locked_file(derived.folder / POLICY):
        derived.write({POLICY: _packed(fit)})
    for each in findings:
        _print_finding(each)
    for line in _LEGEND if findings else ():
        show(line)
    return any(each.rules for each in findings)


def _print_finding(finding: Finding) -> None:
    show(f"{finding.kind}: {finding.thoughts:,} thoughts on {finding.problems:,} problems", bold=True)
    rows = [["rules", "saved", "lost"]]
    for name, figures in (("shipped", finding.shipped), ("own", finding.own)):
        rows += [[name, figures.saved.spell(), figures.lost.spell()]] if figures else []
    show_columns(rows)
    if finding.rules:
        show(f"  Its own rules win, {'with' if finding.rules.probed else 'without'} probes: {finding.why}.")
    else:
        show(f"  It keeps the shipped rules: {finding.why}.")
    if finding.unprobed:
        show("  No thought has trial answers with a confidence, so the shipped rules could not probe here.")
    show("")


def _learn_pool(store: CorpusStore, derived: GeneratedFiles, alone: bool) -> bool:
    """Returns whether it beats the shipped one."""
    counts, file = LabelCounts.of(store), store.folder / POOL
    stages.print_label_counts(counts, as_json=False)
    own, wins = _choose(store.folder, counts, alone)
    with locked_file(file):
        derived.write({POOL: _packed(own[1]) if own else pool_file(SHIPPED).read_bytes()})
    if own:
        print_counts(own[0], file)
        print_health(health(own[1]))
    if not wins:
        copied = "" if own else f", of which {file} is a copy"
        show(f"Keep to the shipped pool{copied}. More problems, or a judge, may give a better one.")
    return wins


def _advise(out: Path, given: stages.Given, better_policy: bool, better_pool: bool) -> None:
    upstreams = " --upstream ".join(map(_address, options.split(given["engine"]))) or "URL"
    serve, pool = f"surefoot serve --upstream {upstreams}", f"--pool {shlex.quote(str(out / POOL))}"
    if not better_policy:
        show(f"Keep to the shipped policy, whose rules {out / POLICY} has too.", bold=True)
        if better_pool:
            show(f"Serve the pool with: {serve} {pool}", bold=True)
        return
    if better_pool:
        show(f"The policy was calibrated with the shipped pool, so keep {pool} for --preset paper.")
    loss = "" if given["max_loss"] is None else f" --max-loss {given['max_loss']:g}"
    show(f"Serve it with: {serve} --policy {shlex.quote(str(out / POLICY))}{loss}", bold=True)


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


def _packed(made: Pool | Fit) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        made.save(file := Path(folder) / "packed")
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
