"""One `surefoot eval`: check the settings against the folder and the engines, then do whatever is missing."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from functools import lru_cache
from hashlib import file_digest
from pathlib import Path
from typing import Any

from surefoot.engines.base import Engine, Sampling
from surefoot.errors import EngineError, SurefootError
from surefoot.evaluate.benchmarks import BenchmarkSubset
from surefoot.evaluate.leg_cache import LegCache
from surefoot.evaluate.methods import Method, nowait_tokens
from surefoot.evaluate.rollout import INSTRUCTION, Sample, Setup, roll_out
from surefoot.evaluate.seen import seen_notes
from surefoot.evaluate.store import RunStore, open_store
from surefoot.experience.estimators import Vote
from surefoot.experience.holdout import Holdout
from surefoot.grading.grader import Grader
from surefoot.grading.own import OwnGrader
from surefoot.jobs import replicas
from surefoot.jobs.progress import Progress
from surefoot.jobs.schedule import Job, Permits, Schedule
from surefoot.presets import FIT, MAX_LOSS, POOL, FilePath, Steering
from surefoot.records.runs import BASE, Problem
from surefoot.run.tasks import together

CAP, EMBEDDED_CAP = 32768, 8192
EMBEDDED_SLOTS = 4
_GRADERS = 2


@dataclass(frozen=True, kw_only=True)
class EvalSettings:
    out: Path
    benchmarks: Sequence[BenchmarkSubset]
    methods: Sequence[Method]
    engines: Sequence[str] = ()
    model: str | None = None
    pool: str | None = None
    detector: str | None = None
    fit: Path | None = None
    """A policy file."""
    sampling: Sampling = Sampling(seed=0)  # noqa: RUF009 - it is frozen
    max_tokens: int | None = None
    """Without it, that of the run in `out`, or else as much as the engine allows."""
    instruction: str = INSTRUCTION
    system: str | None = None
    fork: bool = True
    concurrency: int | None = None
    run_code: bool = False
    grader: OwnGrader | None = None


async def evaluate(plan: EvalSettings, progress: Progress) -> int:
    """Returns how many rollouts failed."""
    steerings = {each.name: each.steering(plan.pool, plan.detector, plan.fit) for each in plan.methods}
    async with AsyncExitStack() as stack:
        grader = stack.enter_context(Grader(_GRADERS, run_code=plan.run_code, own=plan.grader))
        problems = [problem for each in plan.benchmarks for problem in each.problems]
        for problem in problems:
            grader.admit(problem)
        store = stack.enter_context(open_store(plan.out))
        cap = plan.max_tokens or (store.manifest.settings["max_tokens"] if store.manifest else None)
        longest = max(map(_size, problems))
        window, slots = (cap or EMBEDDED_CAP) + replicas.PROMPT_ROOM + longest // 2, plan.concurrency or EMBEDDED_SLOTS
        urls = await replicas.open_engines(stack, plan.engines, plan.model, window, slots, progress.say)
        engines = list(urls)
        setup = Setup(
            sampling=replace(plan.sampling, max_tokens=cap or cap_for(engines)),
            instruction=plan.instruction,
            system=plan.system,
            fork=plan.fork,
            grader=grader,
        )
        for method in plan.methods:
            if method.kind == "nowait":
                setup = replace(setup, banned=await nowait_tokens(engines[0]))
            elif method.needs_logprobs:
                await replicas.require_logprobs(engines[0], method.kind)
        if with_tools := next((problem for problem in problems if problem.tools), None):
            await replicas.require_tools(engines[0], setup.messages(with_tools), with_tools.tools)
        digests = digest_of(plan.pool or POOL), digest_of(plan.fit or FIT)
        methods = {method.name: method.describe(setup.sampling.max_tokens, *digests) for method in plan.methods}
        settings = await _settings(plan, setup, engines)
        store.admit(settings, methods, plan.benchmarks, _notes(plan))
        for chosen in plan.benchmarks:
            progress.say(chosen.describe())

        async def check(engine: Engine) -> None:
            await replicas.check(engine, urls[engine], plan.model, settings["template"])

        return await _Evaluation(plan, setup, store, steerings, progress).run(engines, check)


def _size(problem: Problem) -> int:
    """In bytes, roughly."""
    more = [each for each in (problem.messages, problem.tools, problem.schema) if each]
    return len(problem.problem.encode()) + sum(len(json.dumps(each)) for each in more)


def cap_for(engines: Sequence[Engine]) -> int:
    if engines[0].kind.startswith("embedded"):
        return EMBEDDED_CAP
    windows = [engine.window for engine in engines if engine.window]
    return min([CAP, *(max(window - replicas.PROMPT_ROOM, window // 2) for window in windows)])


async def _settings(plan: EvalSettings, setup: Setup, engines: Sequence[Engine]) -> dict[str, Any]:
    sampling = setup.sampling
    window = min((engine.window for engine in engines if engine.window), default=None)
    return {
        "model": engines[0].model,
        "engine": ", ".join(sorted({engine.kind.removeprefix("embedded ") for engine in engines})),
        "template": await replicas.template_digest(engines),
        **{name: getattr(sampling, name) for name in ("max_tokens", "temperature", "top_p", "top_k", "seed")},
        "window": window if window and window < sampling.max_tokens + replicas.PROMPT_ROOM else None,  # if it may bind
        "instruction": plan.instruction,
        "system": plan.system,
        "fork": plan.fork,
        "pool": plan.pool and digest_of(plan.pool),
        "detector": plan.detector and digest_of(plan.detector),
        **({"grader": f"{plan.grader.name} {plan.grader.digest}"} if plan.grader else {}),
    }


def digest_of(path: FilePath) -> str:
    with Path(path).expanduser().open("rb") as file:
        return file_digest(file, "sha256").hexdigest()[:16]


def _notes(plan: EvalSettings) -> list[str]:
    kinds, notes = {method.kind for method in plan.methods}, []
    if "paper" in kinds and not plan.pool:
        notes.append("`paper` used the shipped, model-labelled pool of several models. The paper's is the model's own.")
    if kinds & {"paper", "full-suppress"} and not plan.detector:
        notes.append("Rechecks were found by the shipped detector. The paper's is RoBERTa.")
    for method in plan.methods:
        given = method.parameters
        if given.get("max_loss", MAX_LOSS) != MAX_LOSS and "max_loss=" not in method.name:
            notes.append(f"`{method.name}` ran at a max_loss of {given['max_loss']:g}.")
        if plan.fit and method.fitted:
            notes.append(f"`{method.name}` went by the policy file {plan.fit.name}.")
        if "tau" in given and "tau=" not in method.name:
            usual = Method.parse(method.kind).parameters["tau"]
            own = f", not at its own {usual:g}" if usual else ""
            if given["tau"] != usual:
                notes.append(f"`{method.name}` ran at τ = {given['tau']:g}{own}.")
    if kinds & {"ftm", "ftm-selective"}:
        notes.append("`ftm` has surefoot's detector, and a question to the model, in place of its two trained models.")
    return notes + ([] if plan.detector else seen_notes(plan.benchmarks))


class _Evaluation:
    def __init__(
        self, plan: EvalSettings, setup: Setup, store: RunStore, steerings: dict[str, Steering], progress: Progress
    ) -> None:
        self._plan, self._setup, self._store, self._steerings, self._progress = plan, setup, store, steerings, progress
        self._holdouts = {pool: Holdout(pool) for pool in {each.pool for each in steerings.values()}}
        self._fitting = asyncio.Lock()

    async def run(self, engines: Sequence[Engine], check: Callable[[Engine], Awaitable[None]]) -> int:
        async def phase(methods: Sequence[Method]) -> int:
            self._methods = {method.name: method for method in methods}
            schedule = Schedule(self._jobs(methods), self._work, check, self._progress.say)
            await schedule.run(engines, lambda engine: replicas.streams_for(engine, self._plan.concurrency))
            return schedule.failed

        methods, progress = self._plan.methods, self._progress
        planned = len(methods) * sum(len(each.problems) * each.samples for each in self._plan.benchmarks)
        async with progress.showing(planned, planned - sum(len(job.methods) for job in self._jobs(methods))):
            failed = await phase([method for method in methods if not method.needs_rate])
            if later := [method for method in methods if method.needs_rate]:
                rates = {method.name: self._store.rate_for(method, "paper") for method in later}
                later = [replace(each, parameters=each.parameters | {"rate": rates[each.name]}) for each in later]
                failed += await phase(later)
        return failed

    def _samples(self, job: Job) -> dict[str, Sample]:
        """For each of its methods."""
        without = lru_cache(lambda pool, refit: self._holdouts[pool].without(job.problem.problem, refit))
        samples = {}
        for name in job.methods:
            steering = self._steerings[name]
            pool, left_out = without(steering.pool, steering.preset.estimator is not Vote)
            samples[name] = Sample(
                job.problem, job.sample, replace(steering, pool=pool).ready(), left_out, len(job.failed_on)
            )
        return samples

    def _jobs(self, methods: Sequence[Method]) -> Iterator[Job]:
        for chosen in self._plan.benchmarks:
            for sample in range(chosen.samples):
                for problem in chosen.problems:
                    key = chosen.name, problem.id, sample
                    if missing := [method.name for method in methods if (*key, method.name) not in self._store.done]:
                        yield Job(problem, sample, missing)

    async def _work(self, job: Job, engine: Engine, permits: Permits) -> None:
        problem, path = job.problem, self._store.folder.branches_file(job.problem, job.sample)
        based = (problem.benchmark, problem.id, job.sample, BASE) in self._store.done
        if self._plan.fork and based and not path.exists():
            raise SurefootError(f"{path} is gone, so nothing can fork from the base rollout of {problem.id}.")
        async with self._fitting:
            samples = await asyncio.to_thread(self._samples, job)
        faults: list[EngineError] = []

        async def one(method: Method) -> None:
            try:
                self._store.add(await roll_out(self._setup, samples[method.name], method, cache))
            except EngineError as error:
                faults.append(error)
            else:
                job.methods.remove(method.name)
                self._progress.done += 1

        async with engine.slot() as slot:
            prompt = await engine.render(self._setup.messages(problem), problem.tools)
            cache = LegCache(path, engine, slot, prompt, permits.stream, self._progress.count)
            try:
                async with together() as group:
                    for method in [self._methods[name] for name in job.methods]:
                        task = group.create_task(one(method))
                        if engine.slots is not None:  # they take turns on the slot that has their common start
                            await task
            finally:
                cache.save()
        if faults:
            raise faults[0]
        await asyncio.to_thread(cache.compact)
