"""Predictable parts for a Controller, and small helpers that the tests share."""

import random
import re
from dataclasses import dataclass, replace

from surefoot import Decision, Steer, Text, Unit
from surefoot.control.controller import BaseController, Parts
from surefoot.control.protocols import Estimate, Reading
from surefoot.control.request import Request
from surefoot.presets import FIT, Steering
from surefoot.settle.fit import Fit

# For the shipped detector and pool: a solution, its answer, and a recheck of the safest kind.
QUESTION = "How many pencils does Nora have left?"
SOLUTION = (
    "Okay, let's see. Nora buys 4 boxes with 6 pencils in each box, and then she gives 5 pencils away. "
    "I need to find how many pencils she has left.\n\n"
    "First, 4 boxes times 6 pencils is 4 * 6 = 24 pencils. Then she gives away 5, so 24 - 5 = 19. "
    "So the answer is 19.\n\n"
)
UNSTATED = SOLUTION.partition("First")[0] + "First, 4 * 6 = 24. Then she gives away 5, so 24 - 5 = 19. "
"""The tracker can't tell whether this has reached the answer."""
RECHECK = "Let me just double-check that to make sure I didn't miss anything."
THOUGHT = f"{SOLUTION}{RECHECK} Four times 6 is 24, and 24 minus 5 is 19. Yes, that's right.\n"
OUTPUT = f"<think>\n{THOUGHT}</think>\n\nShe has 19 pencils left."
RESTATED = SOLUTION + 5 * (
    " Four times 6 is 24, and 24 minus 5 is 19. So the answer is 19. I am confident in that. The final answer is 19. "
)
"""It settles with no recheck."""


@dataclass
class Keyword:
    """Fires on "check", and takes a sentence with "answer is" for a candidate."""

    slow: bool = False

    def reader(self):
        return self

    def read(self, sentence):
        onset = "check" in sentence.text.lower()
        return Reading(float(onset), onset, sentence if "answer is" in sentence.text else None)


@dataclass
class Sure:
    """Calls a recheck unnecessary, unless its onset says "wrong"."""

    p: float = 0.99
    slow: bool = False

    def estimate(self, recheck):
        return Estimate(0.1 if "wrong" in recheck.onset else self.p)


def controller(preset="paper", *, detector=None, estimator=None, policy=None, tools=False, **options):
    return BaseController(parts_of(preset, detector, estimator, policy, tools), **options)


def parts_of(preset="paper", detector=None, estimator=None, policy=None, tools=False):
    policy = policy or Steering.of(preset).policy()
    return Parts(detector or Keyword(), estimator or Sure(), policy, Request.of(QUESTION, tools=tools))


def policy_without(kind, path, **changes):
    """Saves the shipped policy, less its rules for one kind of request."""
    shipped = Fit.load(FIT)
    replace(shipped, rules={name: each for name, each in shipped.rules.items() if name != kind}, **changes).save(path)
    return path


def feed_all(controller, pieces):
    """Feed everything, which declines every proposal."""
    return [event for piece in pieces for event in controller.feed(piece)] + controller.close()


def until_steer(controller, pieces):
    events = []
    for piece in pieces:
        events += controller.feed(piece)
        if events and isinstance(events[-1], Steer):
            return events
    raise AssertionError("nothing was proposed")


def text_of(events, part=None):
    return "".join(event.text for event in events if isinstance(event, Text) and part in (None, event.part))


def only(kind, events):
    return [event for event in events if isinstance(event, kind)]


def actions(events):
    return [decision.action for decision in only(Decision, events)]


def tokens(text):
    """A toy tokenizer: markers, and words or single characters with the space before them."""
    return re.findall(r"</?think>|<\|\w+\|?>|<\w+\|>|\[/?[A-Z_]+\]| ?[A-Za-z]+| ?\S|\s", text)


def units(unnecessary, necessary, seed=0):
    """Made-up rechecks, in which doubtful wording and geometry go with being necessary more often than not."""
    rng = random.Random(seed)
    calm = ["Let me double-check the sum.", "Just to be sure, let me verify.", "Let me confirm the total again."]
    doubtful = ["Wait, that can't be right.", "Hold on, this contradicts the bound.", "Did I miss a case?"]
    sums = ["apples", "cost", "total", "dollars", "each", "hours", "plus", "times", "boxes", "pencils"]
    shapes = ["triangle", "circle", "radius", "angle", "tangent", "chord", "area", "vertex", "slope", "line"]
    made = []
    for number in range(unnecessary + necessary):
        found = number >= unnecessary
        share = 0.62 if found else 0.38
        words = [rng.choice(shapes if rng.random() < share else sums) for _ in range(12)]
        made.append(
            Unit(
                id=f"u{seed}-{number}",
                necessary=found,
                onset=rng.choice(doubtful if rng.random() < share else calm),
                before=f"So the {' '.join(words)} is {rng.randrange(50)} + {rng.randrange(50)} = x. ",
                after=f" It gives {rng.randrange(99)}.",
                problem=f"Problem {seed} number {number // 2}",
                position=rng.randrange(3000),
            )
        )
    return made
