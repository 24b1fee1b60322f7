"""Labels with no judge: from the model's own answer before and after each recheck, and from what the text shows."""

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from surefoot.control.protocols import CONTEXT
from surefoot.detect.detector import StackedDetector
from surefoot.engines.base import Engine
from surefoot.engines.names import same_model
from surefoot.errors import SurefootError
from surefoot.experience.pool import Pool, experience_of
from surefoot.jobs.progress import Progress
from surefoot.learn.labels.episodes import around, breaks_off, detect, episodes
from surefoot.learn.labels.probes import ProbedAnswer, trials
from surefoot.learn.labels.signs import MISTAKE, SIGNS, signs
from surefoot.learn.sources.corpus import LabelledRecheck, Labels, Outcome, RawTrace
from surefoot.learn.sources.store import CorpusStore
from surefoot.text.terms import hashed, terms

SURE = 0.95
"""A trial answer with a less likely token than this is a guess, and guesses change for no reason. DEER's value."""


def labeller_for(engine: Engine | None) -> str:
    return f"probes of {engine.model} and {SIGNS}" if engine else SIGNS


def outcome_of(seen: list[str], changed: bool | None, cut_off: bool) -> Outcome:
    """`changed` is None unless the model was sure of its answer both before and after."""
    confirmed, mistaken = seen[-1:] == ["confirmation"], any(sign in MISTAKE for sign in seen)
    if changed or (mistaken and not confirmed):
        return "necessary"
    unsettled = mistaken or (not confirmed and "doubt" in seen and changed is None)
    return "inconclusive" if unsettled or (cut_off and not confirmed) else "unnecessary"


def is_familiar(before: str, pool: Pool) -> bool:
    """Whether the thought before a recheck is like those in `pool`."""
    experience = experience_of(pool)
    return not experience.fits.familiarity.doubt(experience.table, hashed(terms(before[-CONTEXT:])))


def require_same_model(rollouts: Iterable[RawTrace], engine: Engine) -> None:
    """Another model's answers say nothing of what a recheck changed. A trace that names no model is taken on trust."""
    others = sorted(name for name in {each.model for each in rollouts} if name and not same_model(name, engine.model))
    if others:
        raise SurefootError(
            f"There are traces of {', '.join(others[:3])} to label, and the engine serves {engine.model}: probe the "
            "model that wrote them, or label them with no engine."
        )


@dataclass(frozen=True)
class HeuristicLabeller:
    detector: StackedDetector
    store: CorpusStore
    progress: Progress
    same: Callable[[str, str], bool]
    """Whether two answers are mathematically equal. It may be slow."""
    shipped: Pool
    """Text like this pool's is all that the signs are known to read."""

    async def label(self, rollout: RawTrace, engine: Engine | None, slot: int | None) -> Labels:
        thinking = rollout.thinking
        sentences, onsets, first_answer = await asyncio.to_thread(detect, thinking, self.detector)
        found = episodes(sentences, onsets)
        starts = [around(thinking, each)[0] for each in found]
        tried: dict[int, ProbedAnswer] = {}
        engine = engine if rollout.messages or rollout.problem else None
        if engine and found:
            places = {*starts, *(each.end for each in found)}
            tried = await trials(rollout, places, engine, slot, self.store, self.progress)
        checks = []
        for episode, start in zip(found, starts, strict=True):
            evidence: dict[str, Any] = {"signs": signs(thinking, episode)}
            before, after, changed = tried.get(start), tried.get(episode.end), None
            if before and after:
                evidence |= {"before": before, "after": after}
                stated = first_answer is not None and first_answer[1] <= start
                if all(stated if each.confidence is None else each.confidence >= SURE for each in (before, after)):
                    alike = before.answer == after.answer
                    changed = not (alike or await asyncio.to_thread(self.same, before.answer, after.answer))
                    evidence["changed"] = changed
            cut_off = breaks_off(episode, sentences, rollout.finish)
            outcome = outcome_of(evidence["signs"], changed, cut_off)
            if not is_familiar(thinking[:start], self.shipped):
                # Here a fix may show no sign, and a box may not hold the answer. So the text and the model must agree.
                evidence["familiar"] = False
                if outcome == "unnecessary" and not (changed is False and evidence["signs"][-1:] == ["confirmation"]):
                    outcome = "inconclusive"
            checks.append(LabelledRecheck(episode.onsets, episode.end, outcome, evidence))
        return Labels(id=rollout.id, labeller=labeller_for(engine), rechecks=checks, first_answer=first_answer)
