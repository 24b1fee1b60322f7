"""What a preset would save and lose on labelled traces, by replaying them. Used by the other benchmarks."""

from collections import defaultdict

import numpy as np

from surefoot.control.request import Request
from surefoot.simulate.playback import Playback
from surefoot.text.formats import TAGS


def request_of(trace):
    return Request.of(prompt=trace.problem)


def read(trace, detector):
    """For several replays of one trace."""
    return Playback(trace.thinking, TAGS, request_of(trace), detector)


def acts(playback, estimator, policy, answerer=None):
    """The decisions to suppress or end."""
    decisions = playback.play(policy, estimator, answerer, None).decisions
    return [each for each in decisions if each.action in ("suppress", "end")]


def outcome(trace, decisions) -> dict:
    """A check is lost if it is suppressed, or is not over when the thought is ended."""
    end = next((each for each in decisions if each.action == "end"), None)
    necessary = [check for check in trace.rechecks if check.outcome == "necessary"]

    def is_lost(check):
        suppressed = any(start < each.end and each.start < stop for each in decisions for start, stop in check.onsets)
        return suppressed or bool(end and check.end > end.start)

    return {
        "problem": trace.problem_id,
        "dataset": trace.dataset if trace.selection == "random" else None,
        "necessary": len(necessary),
        "lost": sum(map(is_lost, necessary)),
        "characters": len(trace.thinking),
        "dropped": len(trace.thinking) - end.end if end else 0,
        "ended": end is not None,
        "early": bool(end and not trace.answered_by(end.end)),
    }


def summarise(outcomes: list[dict]) -> dict:
    """Losses are of all traces. The rest is of those that were chosen at random."""
    by_problem = defaultdict(lambda: np.zeros(2))
    for each in outcomes:
        by_problem[each["problem"]] += each["lost"], each["necessary"]
    lost, necessary = np.array([counts for counts in by_problem.values() if counts[1]]).T
    means = np.random.default_rng(0).choice(lost / necessary, (2000, len(lost))).mean(axis=1)

    def share(top, bottom, dataset=None):
        rows = [each for each in outcomes if each["dataset"] and dataset in (None, each["dataset"])]
        return sum(each[top] for each in rows) / max(sum(each[bottom] if bottom else 1 for each in rows), 1)

    return {
        "problems": len(lost),
        "lost_by_problem": {
            "value": (lost / necessary).mean(),
            "interval": np.quantile(means, [0.025, 0.975]).tolist(),
        },
        "lost_of_all": lost.sum() / necessary.sum(),
        "thinking_dropped": {
            name or "all": share("dropped", "characters", name) for name in (None, "gsm8k", "math500")
        },
        "traces_ended": share("ended", None),
        "ended_before_an_answer": share("early", None),
    }
