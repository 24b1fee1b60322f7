"""What `collect`, `annotate` and `learn` share: their options, and the stages as those set them up."""

import json
from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import click
import msgspec

from surefoot.cli.shared import grading, options
from surefoot.cli.shared.terminal import Complaints, notify, show
from surefoot.engines.base import Engine, Sampling
from surefoot.errors import SurefootError
from surefoot.evaluate import evaluation
from surefoot.evaluate.rollout import INSTRUCTION
from surefoot.grading.grader import Grader
from surefoot.jobs import replicas
from surefoot.jobs.judge import JudgeSettings, open_judge
from surefoot.jobs.progress import Progress
from surefoot.learn.labels import llm_labeller, prompts
from surefoot.learn.labels.annotate import LabelCounts, annotate, unlabelled
from surefoot.learn.labels.heuristic_labeller import HeuristicLabeller, labeller_for, require_same_model
from surefoot.learn.sources import imports
from surefoot.learn.sources.collect import DEEPSCALER, CollectSettings, ProblemSet
from surefoot.learn.sources.corpus import Labels, RawTrace
from surefoot.learn.sources.store import CorpusStore
from surefoot.presets import Steering

Given = dict[str, Any]
COUNT = click.IntRange(1)
NEARLY_DONE, _FEW = 3, 0.02
"""The exit status when no more than that share of the traces failed."""
_NOT_ADDED = {"known": "there already", "no thinking": "without thinking"}


def sources(help: str) -> Callable[[options.F], options.F]:
    kind = click.Path(path_type=Path, readable=False)
    return click.option("--from", "sources", multiple=True, type=kind, metavar="PATH", help=help)


def _fields(_: click.Context, __: click.Parameter, given: str) -> dict[str, Any]:
    try:
        fields = msgspec.json.decode(given, type=dict[str, Any])
    except ValueError:
        raise click.BadParameter('give a JSON object, such as {"reasoning_effort": "low"}.') from None
    if owned := fields.keys() & {"max_tokens", "max_completion_tokens", "n", "stream", "model", "messages"}:
        raise click.BadParameter(f"{min(owned)} is not for it to set.")
    return fields


out = click.option("--out", required=True, type=click.Path(path_type=Path), metavar="DIR", help="Where all is kept.")
concurrency = options.setting(
    "concurrency", "Requests at once: on each replica by default its slots or 64, and on a judge 8."
)
collecting = options.together(
    click.option(
        "--problems",
        multiple=True,
        metavar="NAME|FILE",
        help=f"{DEEPSCALER} (the default), an eval set, a JSONL, JSON, CSV or Parquet file, or a log of requests.",
    ),
    options.setting(
        "data", "A folder that holds the named sets. Without it, they come from Hugging Face.", metavar="DIR"
    ),
    grading.task,
    click.option("--samples", type=COUNT, default=1, show_default=True, help="Rollouts a problem."),
    options.replicas,
    click.option("--instruction", default=INSTRUCTION, show_default=True, help="What follows each problem."),
    click.option("--system", help="A system prompt."),
    options.setting(
        "max_tokens", "The cap on a rollout. By default 32,768 or what the window allows; embedded, 8,192."
    ),
    options.sampling,
    options.setting("seed", "From which each rollout's seed is made.", default=0),
)
judging = options.together(
    options.judge,
    click.option("--judge-extra", default="{}", callback=_fields, metavar="JSON", help="More fields for each request."),
    click.option("--per-minute", type=click.FloatRange(0.1), help="At most so many requests a minute."),
    click.option(
        "--reply-tokens",
        type=COUNT,
        default=JudgeSettings.reply_tokens,
        show_default=True,
        help="The cap on a reply, with the judge's own thinking.",
    ),
    click.option(
        "--window",
        type=click.IntRange(500),
        default=JudgeSettings.window,
        show_default=True,
        help="Characters of a thought that are searched for onsets at once.",
    ),
    click.option("--skip-steps", is_flag=True, help="Leave out the two tasks on steps, which a pool doesn't need."),
    options.detector,
)


def status(failed: int, store: CorpusStore) -> int:
    return 0 if not failed else NEARLY_DONE if failed <= _FEW * len(store.traces) else 1


def take(store: CorpusStore, source: Path, skip: Complaints, limit: int | None = None) -> None:
    counts = imports.take(store, Progress("traces").over(islice(imports.recorded(source, skip), limit)))
    if not (counts["added"] or counts["known"]):
        raise SurefootError(f"{source} holds no traces with thinking in them.")
    others = "".join(f", {counts[name]:,} {what}" for name, what in _NOT_ADDED.items() if counts[name])
    notify(f"From {source}: {counts['added']:,} traces added{others}.")


def collect_settings(given: Given) -> CollectSettings:
    options.check_concurrency(given["concurrency"])
    data = Path(given["data"]).expanduser() if given["data"] else None
    names = ("temperature", "top_p", "top_k", "seed", "max_tokens")
    return CollectSettings(
        sampling=Sampling(**{name: given[name] for name in names if given[name] is not None}),
        problems=[
            ProblemSet.of(each, data, given["limit"], notify, given["task"])
            for each in given["problems"] or [DEEPSCALER]
        ],
        **{name: given[name] for name in ("samples", "instruction", "system", "concurrency", "max_tokens")},
    )


async def open_engines(stack: AsyncExitStack, given: Given) -> dict[Engine, str]:
    window = (given.get("max_tokens") or evaluation.EMBEDDED_CAP) + 2 * replicas.PROMPT_ROOM
    slots = given["concurrency"] or evaluation.EMBEDDED_SLOTS
    return await replicas.open_engines(stack, options.split(given["engine"]), given["model"], window, slots, notify)


def judge_settings(given: Given) -> JudgeSettings | None:
    options.check_concurrency(given["concurrency"])
    costs = options.judge_costs(given)
    if not given["judge"]:
        if given["judge_model"] or given["price"]:
            raise SurefootError("Give --judge the URL of the judge's endpoint.")
        return None
    return JudgeSettings(
        url=given["judge"],
        model=given["judge_model"],
        extra=given["judge_extra"],
        by_step=not given["skip_steps"],
        concurrency=given["concurrency"] or JudgeSettings.concurrency,
        **costs,
        **{name: given[name] for name in ("reply_tokens", "per_minute", "window")},
    )


async def label_by_judge(store: CorpusStore, judge: JudgeSettings, given: Given, limit: int | None) -> int:
    """Returns how many traces the judge left without labels."""
    progress, detector = Progress("traces"), Steering.of(detector=given["detector"]).detector
    notify(llm_labeller.estimate(unlabelled(store, limit), judge))
    async with open_judge(judge, store, progress) as opened:
        settings = {"prompts": prompts.VERSION, "extra": judge.extra, "steps": judge.by_step}
        store.admit("annotate", {"labeller": llm_labeller.labeller_for(opened), **settings})
        label = partial(llm_labeller.label, opened, detector)
        rejected = await annotate(store, label, judge.concurrency, limit, progress)
        if any(judge.rates):
            notify(f"The judge has cost {opened.spent:,.4f} for this folder{judge.assumption}.")
    return rejected


def heuristic_labeller(
    stack: AsyncExitStack,
    store: CorpusStore,
    engine: Engine | None,
    given: Given,
    progress: Progress,
    limit: int | None = None,
) -> HeuristicLabeller:
    if engine and store.traces:
        require_same_model(unlabelled(store, limit), engine)
    steering = Steering.of(detector=given["detector"])
    same = stack.enter_context(Grader()).same if engine else str.__eq__
    own = given["detector"] and evaluation.digest_of(given["detector"])
    store.admit("annotate", {"labeller": labeller_for(engine), "detector": own})
    return HeuristicLabeller(steering.detector, store, progress, same, steering.pool)


async def label_the_rest(labelling: HeuristicLabeller, engines: list[Engine], given: Given, limit: int | None) -> int:
    """Returns how many traces the engine rejected."""
    free = [engine for engine in engines for _ in range(replicas.streams_for(engine, given["concurrency"]))]

    async def label(rollout: RawTrace) -> Labels:
        if not engines:
            return await labelling.label(rollout, None, None)
        engine = free.pop()
        try:
            async with engine.slot() as slot:
                return await labelling.label(rollout, engine, slot)
        finally:
            free.append(engine)

    return await annotate(labelling.store, label, len(free) or 1, limit, labelling.progress)


def print_label_counts(counts: LabelCounts, as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps(vars(counts)))
        return
    outcomes = ", ".join(f"{counts.outcomes[name]:,} {name}" for name in ("unnecessary", "necessary", "inconclusive"))
    show(f"{counts.traces:,} traces are labelled, by {' and by '.join(counts.labellers) or 'nobody'}: {outcomes}.")
    faults = dict(counts.faults)
    if (invented := faults.pop(llm_labeller.NOT_VERBATIM, 0)) or counts.hard_negatives:
        show(f"{invented:,} quotes were not found verbatim, and the filter turned down {counts.hard_negatives:,}.")
    if faults:
        show(f"Replies that could not be parsed: {', '.join(f'{n:,} for {task}' for task, n in faults.items())}.")
