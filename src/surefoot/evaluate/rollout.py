"""Run one method on one sample, and make its record."""

import asyncio
from dataclasses import dataclass, replace
from itertools import groupby
from zlib import crc32

from surefoot.control.decider import NO_RECHECK
from surefoot.control.events import Decision, Text, TrialAnswer
from surefoot.control.request import Messages, Request
from surefoot.control.rivals import Prober
from surefoot.engines.base import Sampling
from surefoot.errors import TruncatedError
from surefoot.evaluate.leg_cache import CachedEngine, LegCache
from surefoot.evaluate.methods import Method
from surefoot.grading.grader import Grader
from surefoot.grading.tasks import INSTRUCTION as INSTRUCTION
from surefoot.grading.tasks import TASKS
from surefoot.presets import Steering
from surefoot.records.problems import followed_by
from surefoot.records.runs import BASE, Mark, Problem, Rollout, Tokens
from surefoot.run.reply import Run

NEIGHBOURS = 5
"""How many of a recheck's nearest are kept in its record."""


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What all rollouts of a run share."""

    sampling: Sampling
    instruction: str
    system: str | None
    fork: bool
    grader: Grader
    banned: tuple[int, ...] = ()
    """NoWait's tokens."""

    def messages(self, problem: Problem) -> Messages:
        return chat_for(problem, self.instruction, self.system)


def chat_for(problem: Problem, instruction: str, system: str | None) -> Messages:
    """The usual instruction stands for each task's own."""
    task = TASKS[problem.task]
    instruction = task.instruction if instruction == INSTRUCTION else instruction
    added = "\n\n".join(filter(None, [task.material(problem), instruction]))
    if not problem.messages:
        return messages_for(problem.problem, added, system)
    lead = system and problem.messages[0]["role"] != "system"
    return [{"role": "system", "content": system}] * bool(lead) + [*followed_by(problem.messages, added)]


def messages_for(problem: str, instruction: str, system: str | None) -> Messages:
    question = {"role": "user", "content": f"{problem}\n\n{instruction}".strip()}
    return [{"role": "system", "content": system}, question] if system else [question]


def seed_for(seed: int | None, problem: Problem, sample: int) -> int:
    return crc32(f"{seed} {problem.id} {sample}".encode()) >> 1


@dataclass(frozen=True)
class Sample:
    problem: Problem
    number: int
    steering: Steering
    """The method's files, with the problem's own units left out of the pool."""
    left_out: int
    retries: int


async def roll_out(setup: Setup, sample: Sample, method: Method, cache: LegCache) -> Rollout:
    rollout = await _generate(setup, sample, method, cache)
    if rollout.verdict == "no_reference":
        other = await _generate(setup, sample, Method.parse(BASE), cache, apart=method.name == BASE)
        base, compared = (rollout, other) if method.name == BASE else (other, rollout)
        if base.given:
            same = TASKS[sample.problem.task].same
            rollout.same_as_base = bool(compared.given) and (
                compared.given == base.given or await asyncio.to_thread(same, compared.given, base.given, setup.grader)
            )
    return rollout


async def _generate(setup: Setup, sample: Sample, method: Method, cache: LegCache, apart: bool = False) -> Rollout:
    """`apart` draws it with a seed and legs that no method has."""
    problem = sample.problem
    seed = seed_for(setup.sampling.seed, problem, -1 - sample.number if apart else sample.number)
    sampling = replace(setup.sampling, seed=seed, banned=setup.banned if method.kind == "nowait" else ())
    policy = method.policy(sample.steering, sampling.max_tokens, seed, setup.grader.same)
    parts = sample.steering.parts(
        Request.of(setup.messages(problem), prompt=cache.prompt, tools=problem.tools, schema=problem.schema)
    )
    engine = CachedEngine(cache, "another base" if apart else "" if setup.fork else method.name)
    run = Run(engine, sampling, strict=True)
    try:
        reply = await run.finish(cache.prompt, parts._replace(policy=policy))
    except TruncatedError:
        cache.forget(engine.last)
        raise
    await engine.close()
    assert reply.finish != "interrupted"
    grade = await asyncio.wrap_future(
        setup.grader.grade_problem(problem, reply.answer, reply.finish == "stop", reply.text)
    )
    outcomes, ledger = {id(outcome.decision): outcome.status for outcome in reply.outcomes}, reply.tokens
    thinking, trials = (
        run.generation.thinking + ledger.discarded + ledger.probe,
        run.generation.transcript.controller.thought.probes,
    )
    if isinstance(policy, Prober):
        probes = [(at, trial.text, found) for (at, trial), found in zip(trials, policy.findings, strict=True)]
    else:
        probes = [(at, trial.answer, _finding(trial)) for at, trial in trials]
    return Rollout(
        benchmark=problem.benchmark,
        id=problem.id,
        sample=sample.number,
        method=method.name,
        verdict=grade.verdict,
        given=grade.given,
        finish=reply.finish,
        tokens=Tokens(**ledger.as_fields(), total=ledger.total, thinking=thinking),
        seconds=engine.ms / 1000,
        left_out=sample.left_out,
        retries=sample.retries,
        warnings=list(dict.fromkeys(reply.warnings)),
        marks=[_mark(decision, outcomes.get(id(decision))) for decision in reply.decisions],
        probes=probes,
        injected=_injected(run.released),
        text=reply.text,
        task=problem.task,
    )


def _finding(trial: TrialAnswer) -> str:
    return "no confidence" if trial.confidence is None else f"confidence {trial.confidence:.3f}"


def _injected(released: list[Text]) -> list[tuple[int, int]]:
    spans, end = [], 0
    for injected, events in groupby(released, lambda event: event.injected):
        start, end = end, end + sum(len(event.text) for event in events)
        spans += [(start, end)] * injected
    return spans


def _mark(decision: Decision, outcome: str | None) -> Mark:
    recheck = None if decision.recheck == NO_RECHECK else decision.recheck
    p, vote = (None if value is None else round(value, 4) for value in (decision.p_unnecessary, decision.vote))
    nearest = [(each.id, str(each.label), round(each.score, 2), each.text) for each in decision.neighbours[:NEIGHBOURS]]
    start = decision.end if recheck is None else decision.start
    return Mark(start, decision.end, recheck, decision.action, outcome, decision.reason, p, vote, nearest)
