"""Unsteered rollouts of a live model."""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import chain, filterfalse, islice
from pathlib import Path

from surefoot.control.request import Messages
from surefoot.engines.base import Engine, Sampling
from surefoot.errors import SurefootError
from surefoot.evaluate import benchmarks
from surefoot.evaluate.evaluation import cap_for
from surefoot.evaluate.rollout import INSTRUCTION, chat_for, seed_for
from surefoot.grading.grader import Grader
from surefoot.jobs import replicas
from surefoot.jobs.progress import Progress
from surefoot.jobs.schedule import Job, Permits, Schedule
from surefoot.learn.sources.corpus import RawTrace
from surefoot.learn.sources.logs import is_log, logged_problems
from surefoot.learn.sources.probing import CORRECT, TrialRecorder, TrialReply, graded
from surefoot.learn.sources.store import CorpusStore, problem_id_of
from surefoot.presets import Steering
from surefoot.records.problems import read_problems
from surefoot.records.replies import digest
from surefoot.records.runs import BASE, Problem
from surefoot.run.capabilities import why_no_thought
from surefoot.run.reply import Reply, Run, does_not_think

DEEPSCALER = "deepscaler"
_MOST_THOUGHTLESS = 8
_UNBOXED = {"tools", "json", "code"}

OnCollected = Callable[[RawTrace, Engine, int | None], Awaitable[None]]
"""Work on a rollout while the engine's slot still has it cached."""


@dataclass(frozen=True)
class ProblemSet:
    name: str
    path: Path
    limit: int | None
    shuffled: bool
    task: str | None
    examples: Mapping[str, Problem]
    """One of each task that it has."""
    logged: bool = False
    """Whether it is a log of requests, which are asked as they were."""

    @classmethod
    def of(
        cls, given: str, data: Path | None, limit: int | None, notify: Callable[[str], None], task: str | None = None
    ) -> "ProblemSet":
        name, path = benchmarks.locate(given, data, notify, benchmarks.NAMED | benchmarks.TRAINING)
        if is_log(path):
            skipped = Counter[str]()
            examples = {each.task: each for each in logged_problems(path, name, skipped)}
            for why, count in skipped.items():
                notify(f"{count:,} of the requests in {path} can't be asked again: {why}.")
            if not examples:
                raise SurefootError(f"{path} holds no request that can be asked again.")
            return cls(name, path, limit, False, None, examples, logged=True)
        # All are read, so that a bad line shows before any work is done.
        examples = {each.task: each for each in read_problems(path, name, need_answer=False, task=task)}
        return cls(name, path, limit, name in benchmarks.TRAINING, task, examples)

    def __iter__(self) -> Iterator[Problem]:
        if self.logged:
            return islice(_once(logged_problems(self.path, self.name, Counter())), self.limit)
        problems = read_problems(self.path, self.name, need_answer=False, task=self.task)
        if self.shuffled:  # it is ordered by source, so its first problems are no sample of it
            problems = iter(sorted(problems, key=lambda each: digest(each.problem)))
        return islice(_once(problems), self.limit)


def _once(problems: Iterable[Problem]) -> Iterator[Problem]:
    seen: set[str] = set()
    for problem in problems:
        if (name := _name(problem, 0)) not in seen:
            seen.add(name)
            yield problem


@dataclass(frozen=True, kw_only=True)
class CollectSettings:
    problems: Sequence[ProblemSet]
    samples: int = 1
    sampling: Sampling
    max_tokens: int | None = None
    """Without it, as much as the engines allow."""
    instruction: str = INSTRUCTION
    system: str | None = None
    concurrency: int | None = None
    run_code: bool = False
    probes: Steering | None = None
    """If trial answers are to be recorded, what finds the places for them."""
    sparing: bool = False
    """Whether to record only those that can be graded."""

    @property
    def examples(self) -> dict[str, Problem]:
        return {task: problem for each in self.problems for task, problem in each.examples.items()}

    def chat(self, problem: Problem) -> Messages:
        logged = any(each.logged and each.name == problem.benchmark for each in self.problems)
        return chat_for(problem, "" if logged and self.instruction == INSTRUCTION else self.instruction, self.system)


async def collect(
    plan: CollectSettings,
    store: CorpusStore,
    engines: dict[Engine, str],
    progress: Progress,
    on_collected: OnCollected | None = None,
) -> int:
    """Add the rollouts and trial answers that the store lacks. Returns how many failed, as one with no thinking has."""
    # Grading needs an extra, which plain rollouts of boxed answers do without.
    with Grader(run_code=plan.run_code) if plan.probes or _UNBOXED & plan.examples.keys() else nullcontext() as grader:
        return await _collect(plan, store, engines, progress, on_collected, grader)


async def _collect(
    plan: CollectSettings,
    store: CorpusStore,
    engines: dict[Engine, str],
    progress: Progress,
    on_collected: OnCollected | None,
    grader: Grader | None,
) -> int:
    first, template = next(iter(engines)), await replicas.template_digest(list(engines))
    settings = {name: getattr(plan.sampling, name) for name in ("temperature", "top_p", "top_k", "seed")}
    settings |= {"run_code": plan.run_code}
    if store.manifest.collect:  # earlier releases ran none
        store.manifest.collect = {"run_code": False} | store.manifest.collect
    if example := plan.examples.get("tools"):
        await replicas.require_tools(first, plan.chat(example), example.tools)
    if grader and not all(map(grader.may_grade, plan.examples.values())):
        progress.say("Code is not graded, unless you give --run-code.")
    store.admit("collect", {"model": first.model, **settings, "instruction": plan.instruction, "system": plan.system})
    plan = replace(plan, sampling=replace(plan.sampling, max_tokens=plan.max_tokens or cap_for(list(engines))))
    thoughtless = in_a_row = 0
    unprobed = store.unprobed() if plan.probes else {}

    def jobs() -> Iterator[Job]:
        return (Job(each, sample, [BASE]) for sample in range(plan.samples) for each in _once(chain(*plan.problems)))

    def is_stored(job: Job) -> bool:
        return _name(job.problem, job.sample) in store.traces

    def is_done(job: Job) -> bool:
        return is_stored(job) and _name(job.problem, job.sample) not in unprobed

    async def grade(rollout: RawTrace, problem: Problem, reply: TrialReply, engine: Engine, slot: int | None) -> None:
        if grader:
            verdict, given = await graded(grader, problem, *reply)
            rollout.task, rollout.correct = problem.task, CORRECT.get(verdict)
            if plan.probes:
                recorder = TrialRecorder(plan.probes, grader, progress, plan.sparing, store if on_collected else None)
                await recorder.record(rollout, problem, given, engine, slot)

    async def work(job: Job, engine: Engine, permits: Permits) -> None:
        nonlocal thoughtless, in_a_row
        if (offset := unprobed.get(_name(job.problem, job.sample))) is not None:
            rollout = store.trace_at(offset)
            said = TrialReply(rollout.response or "", rollout.finish == "stop", rollout.response or "")
            async with engine.slot() as slot, permits.stream():
                await grade(rollout, job.problem, said, engine, slot)
            store.add_trials(rollout)
        if is_stored(job):  # or else it was `on_collected` that failed
            progress.done += 1
            return
        async with engine.slot() as slot, permits.stream():
            rollout, reply = await _roll_out(plan, job, engine, slot, progress)
            if not rollout.thinking.strip():
                thoughtless, in_a_row = thoughtless + 1, in_a_row + 1
                hopeless, why = in_a_row >= _MOST_THOUGHTLESS + retried, does_not_think(engine.model)
                if not store.traces:
                    why = await why_no_thought(engine, plan.chat(job.problem))
                if hopeless or why != does_not_think(engine.model):
                    raise SurefootError(why)
                progress.say(f"{engine.model} answered {job.problem.id} without thinking, so that is not kept.")
                return
            in_a_row = 0
            said = TrialReply(reply.answer, reply.finish == "stop", reply.text)
            await grade(rollout, job.problem, said, engine, slot)
            store.add_trace(rollout)
            if on_collected:
                await on_collected(rollout, engine, slot)
        progress.done += 1

    async def check(engine: Engine) -> None:
        await replicas.check(engine, engines[engine], engine.model, template)

    stored = bytes(map(is_stored, jobs()))
    # Gaps before the last stored rollout are tried first, so those that never think would end every later run.
    retried = stored.rstrip(b"\0").count(0)
    schedule = Schedule(filterfalse(is_done, jobs()), work, check, progress.say)
    async with progress.showing(len(stored), sum(map(is_done, jobs())) if unprobed else sum(stored)):
        await schedule.run(list(engines), lambda engine: replicas.streams_for(engine, plan.concurrency))
    store.merge_trials()
    if thoughtless and not store.traces:
        raise SurefootError(does_not_think(first.model))
    if failed := schedule.failed + thoughtless:
        progress.say(f"{failed:,} rollouts failed, for the reasons above. The same command tries them again.")
    return failed


def _name(problem: Problem, sample: int) -> str:
    """By its text, since ids that are line numbers shift when the file is edited."""
    name = problem_id_of(problem.problem)
    # One question may come with other tools, or after other turns.
    if problem.task in _UNBOXED or (problem.task != "math" and len(problem.messages) > 1):
        name += f"-{digest(problem.task, problem.messages, problem.tools, problem.schema)[:8]}"
    return f"{problem.benchmark}-{name}-{sample}"


async def _roll_out(
    plan: CollectSettings, job: Job, engine: Engine, slot: int | None, progress: Progress
) -> tuple[RawTrace, Reply]:
    problem = job.problem
    messages = plan.chat(problem)
    counted = 0

    def count(_: object) -> None:
        nonlocal counted
        progress.count(run.generation.tokens - counted)
        counted = run.generation.tokens

    sampling = replace(plan.sampling, seed=seed_for(plan.sampling.seed, problem, job.sample))
    run = Run(engine, sampling, on_event=count, strict=True)
    reply = await run.finish(await engine.render(messages, problem.tools), None, slot)
    response = reply.answer
    if problem.tools and (format := run.generation.transcript.controller.thought.format).channels:
        response = reply.text.partition(format.closers[0])[2]  # a call's name is in its header
    rollout = RawTrace(
        id=_name(problem, job.sample),
        problem_id=problem_id_of(problem.problem),
        model=engine.model,
        dataset=problem.benchmark,
        problem=problem.problem,
        answer=problem.answer or None,
        messages=[dict(message) for message in messages],
        task=problem.task,
        tools=list(problem.tools) or None,
        schema=problem.schema,
        thinking=run.joined("thinking"),
        response=response,
        finish=reply.finish,
        tokens=run.generation.thinking,
    )
    return rollout, reply
