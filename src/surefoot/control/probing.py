"""Ask the model for its answer on a side branch, and read how sure it is."""

import math

from surefoot.control.events import Probe, Probed, TrialAnswer
from surefoot.control.exits import DEER_PROBE, PROBE_TOKENS
from surefoot.text.boxes import closing_brace, rest_of_box

ANSWER_PROBE = DEER_PROBE + "{"
_ROUNDING = 1e-4  # by which an engine's log-probability may be above 0


def answer_probe(keep: int) -> Probe:
    return Probe(keep, ANSWER_PROBE, PROBE_TOKENS, logprobs=True, enough=_closed, optional=True)


def has_logprobs(probed: Probed) -> bool:
    """Raw logits are none, and would make every answer look sure."""
    return bool(probed.logprobs) and all(each <= _ROUNDING for each in probed.logprobs)


def trial_answer(probed: Probed) -> TrialAnswer:
    """Its confidence is the mean probability of its tokens, and 0 if the box is empty or never closes."""
    answer = rest_of_box(probed.text)
    if not has_logprobs(probed):
        return TrialAnswer(answer, None)
    # The token that closes the box tells mostly of the spacing after it.
    chances = [math.exp(each) for each in probed.logprobs[:-1] or probed.logprobs]
    return TrialAnswer(answer, round(sum(chances) / len(chances), 9) if answer else 0.0)


def _closed(text: str) -> bool:
    return closing_brace(text, depth=1) is not None
