"""Run one method on one sample, and make its record."""

import asyncio
from dataclasses import asdict, dataclass, replace
from zlib import crc32

from surefoot.control.controller import NO_RECHECK, BaseController
from surefoot.control.events import Decision, Event, Text, TrialAnswer
from surefoot.control.request import Messages, Request
from surefoot.engines.base import Sampling
from surefoot.evaluate.leg_cache import Branch, Branches
from surefoot.evaluate.methods import Method
from surefoot.grading.grader import Grader, answer_of
from surefoot.presets import Steering
from surefoot.records.runs import Mark, Problem, Rollout, Tokens
from surefoot.run.loop import Run
from surefoot.run.reply import Ledger
from surefoot.text.thinking import left_open

INSTRUCTION = "Put the final answer in \\boxed{}."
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

    def messages(self, problem: str) -> Messages:
        return messages_for(problem, self.instruction, self.system)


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


class _Layout:
    """Notes where text was injected, and what had been spent when the thought closed."""

    def __init__(self) -> None:
        self.ledger = Ledger()
        self.injected: list[tuple[int, int]] = []
        self.thinking: int | None = 0
        """None while the thought is open."""
        self._at = 0

    def hear(self, event: Event) -> None:
        if not isinstance(event, Text):
            return
        start, self._at = self._at, self._at + len(event.text)
        if event.injected:
            if self.injected and self.injected[-1][1] == start:
                start = self.injected.pop()[0]
            self.injected.append((start, self._at))
        if event.part == "thinking":
            self.thinking = None
        elif self.thinking is None:
            self.thinking = self.ledger.total


async def roll_out(setup: Setup, sample: Sample, method: Method, branches: Branches) -> Rollout:
    problem, layout = sample.problem, _Layout()
    seed = seed_for(setup.sampling.seed, problem, sample.number)
    sampling = replace(setup.sampling, seed=seed, banned=setup.banned if method.kind == "nowait" else ())
    rule = method.rule(sampling.max_tokens, lambda: layout.ledger.kept + layout.ledger.injected, setup.grader.same)
    estimator, own = sample.steering.preset.estimator(sample.steering.pool), method.steering(sample.steering)

    def controller(prompt: str) -> BaseController:
        request = Request.of(setup.messages(problem.problem), prompt=prompt)
        parts = sample.steering.detector, estimator, own.policy(request) if own else method.baseline(seed)
        return BaseController(*parts, opened=left_open(prompt), strict=True, defer=True, rule=rule, probes=True)

    branch = Branch(branches, "" if setup.fork else method.name)
    run = Run(branch, [], controller, sampling, listener=layout.hear)
    ledger = layout.ledger = run.reply.tokens
    reply = await run.finish()
    await branch.close()
    assert reply.finish != "interrupted"
    answer = reply.answer and answer_of(reply.text)  # a model may think again after its thought has closed
    grade = await asyncio.wrap_future(setup.grader.grade(answer, problem.answer, reply.finish == "stop"))
    outcomes = {id(outcome.decision): outcome.status for outcome in reply.outcomes}
    thinking = ledger.total if layout.thinking is None else layout.thinking
    return Rollout(
        benchmark=problem.benchmark,
        id=problem.id,
        sample=sample.number,
        method=method.name,
        verdict=grade.verdict,
        given=grade.given,
        finish=reply.finish,
        tokens=Tokens(**asdict(ledger), total=ledger.total, thinking=thinking),
        seconds=branch.ms / 1000,
        left_out=sample.left_out,
        retries=sample.retries,
        warnings=list(dict.fromkeys(reply.warnings)),
        marks=[_mark(decision, outcomes.get(id(decision))) for decision in reply.decisions],
        probes=list(rule.trials) if rule else [_probe(each.end, each.trial) for each in reply.decisions if each.trial],
        injected=layout.injected,
        text=reply.text,
    )


def _probe(at: int, trial: TrialAnswer) -> tuple[int, str, str]:
    return at, trial.answer, "no confidence" if trial.confidence is None else f"confidence {trial.confidence:.3f}"


def _mark(decision: Decision, outcome: str | None) -> Mark:
    recheck = None if decision.recheck == NO_RECHECK else decision.recheck
    p, vote = (None if value is None else round(value, 4) for value in (decision.p_unnecessary, decision.vote))
    nearest = [(each.id, str(each.label), round(each.score, 2), each.text) for each in decision.neighbours[:NEIGHBOURS]]
    return Mark(decision.start, decision.end, recheck, decision.action, outcome, decision.reason, p, vote, nearest)
