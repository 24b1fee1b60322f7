"""surefoot eval"""

import gc
import json
from pathlib import Path
from typing import Any

import click

from surefoot.cli.report import REPORTS, print_summary, reports_in, write_files
from surefoot.cli.shared import grading, options, outputs
from surefoot.cli.shared.running import resumable
from surefoot.cli.shared.terminal import notify
from surefoot.engines.base import Sampling
from surefoot.errors import SurefootError, require_extra
from surefoot.evaluate import benchmarks, methods
from surefoot.evaluate.evaluation import EvalSettings, evaluate
from surefoot.evaluate.rollout import INSTRUCTION
from surefoot.jobs.progress import Progress
from surefoot.presets import OFF, check_choice, overrides_of, policy_file
from surefoot.records.outputs import require_apart
from surefoot.records.runs import BASE, Folder
from surefoot.report.summary import Summary

_COUNT = click.IntRange(1)
_SETS = ", ".join(benchmarks.NAMED)


@click.command("eval")
@click.option(
    "--benchmark",
    "sets",
    multiple=True,
    required=True,
    metavar="NAME|FILE",
    help=f"{_SETS}, table1 (the first five), or a JSONL, JSON, CSV or Parquet file. Several may be given.",
)
@click.option(
    "--method",
    "named",
    multiple=True,
    metavar="NAME,...",
    help="A preset, base, always-end, full-suppress, ftm, ftm-selective, deer, deer-qwen3, deer-late, dynasor, "
    "skip-sure, nowait, budget or random. Parameters follow colons: paper:tau=0.9. module:Name is a policy of your "
    "own. Without it, the preset. base is always run.",
)
@click.option(
    "--experiment", multiple=True, metavar="tau|signals", help="The methods of the paper's Figure 5, or 6 and 7."
)
@click.option("--out", required=True, type=click.Path(path_type=Path), metavar="DIR", help="Where the run is kept.")
@outputs.overwrite
@options.setting("data", "A folder that holds the named sets. Without it, they come from Hugging Face.", metavar="DIR")
@click.option("--limit", type=_COUNT, help="Only the first so many problems of each benchmark.")
@click.option("--samples", type=_COUNT, help="Rollouts a problem. By default 16 for AIME, 4 for AMC, else 1.")
@options.replicas
@options.setting("concurrency", "Streams at once on each replica. By default its slots, or 64.")
@click.option("--fork/--no-fork", default=True, help="Let methods share the base rollout until they first intervene.")
@grading.options
@click.option("--instruction", default=INSTRUCTION, help="What follows each problem. By default its task's own.")
@click.option("--system", help="A system prompt.")
@options.common
@options.setting("max_tokens", "The cap on a rollout. By default 32,768 or what the window allows; embedded, 8,192.")
@options.sampling
@options.setting("seed", "From which each rollout's seed is made.", default=0)
@click.pass_context
def command(ctx: click.Context, /, out: Path, as_json: bool, overwrite: bool, **given: Any) -> None:
    """Compare methods on a live model: accuracy and tokens, with paired intervals.

    Stop it at any time: the same command goes on where it was. Methods, benchmarks and samples can be added to a run.
    """
    require_extra("Evaluating", "eval", "math_verify", "jinja2")
    options.check_concurrency(given["concurrency"])
    given |= _as_served(ctx, given["model"])
    named, experiments = options.split(given["named"]), options.split(given["experiment"])
    preset = check_choice(given["preset"]).replace(OFF, BASE)
    fit = policy_file(given["policy"])
    named += filter(None, [None if fit else given["policy"]])
    if not (named or experiments) or ctx.get_parameter_source("preset") is click.core.ParameterSource.COMMANDLINE:
        named.append(preset)
    cap = {} if given["max_tokens"] is None else {"max_tokens": given["max_tokens"]}
    data = Path(given["data"]).expanduser() if given["data"] else None
    read = [*given["sets"], *options.split(given["sets"]), given["pool"], given["detector"], fit]
    run = Folder(out)
    written = [run.manifest_file, run.rollouts_file, run.problems_file, *(out / name for name in REPORTS)]
    require_apart(written, (Path(each).expanduser() for each in read if each))
    reports = reports_in(out, overwrite)
    plan = EvalSettings(
        out=out,
        sampling=Sampling(**cap, **{name: given[name] for name in ("temperature", "top_p", "top_k", "seed")}),
        methods=methods.choose(named, experiments, given["tau"], given["max_loss"], fit),
        benchmarks=benchmarks.load(
            given["sets"], data, given["limit"], given["samples"], notify, given["task"], bool(given["grader"])
        ),
        fit=fit,
        run_code=given["run_code"],
        grader=given["grader"],
        engines=options.split(given["engine"]),
        **{
            name: given[name]
            for name in ("model", "pool", "detector", "max_tokens", "instruction", "system", "fork", "concurrency")
        },
    )
    gc.set_threshold(50_000)  # every token makes objects, and looking them over for cycles is slow
    failed = resumable(evaluate(plan, Progress()))
    summary = Summary.of(out)
    if as_json:
        click.echo(json.dumps(summary.as_json()))
    else:
        print_summary(summary)
    write_files(summary, reports)
    if failed:
        raise SurefootError(
            f"{failed} rollout{'s' * (failed != 1)} failed, for the reasons above. The same command tries again."
        )


def _as_served(ctx: click.Context, model: str | None) -> dict[str, Any]:
    """The model's own table in a named settings file, so that what is measured is what `serve` would do."""
    tables = {} if ctx.meta.get(options.UNNAMED) else ctx.meta.get(options.MODELS, {})
    if tables and model is None:
        raise SurefootError("The settings file has tables under [models]: give --model, so that the right one is used.")
    own = overrides_of(tables.get(model, {}), ctx.params)
    typed = click.core.ParameterSource.COMMANDLINE
    return {name: value for name, value in own.items() if ctx.get_parameter_source(name) is not typed}
