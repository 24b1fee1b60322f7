"""Marks of trouble, and of calm, in and before an onset. Pools store them, so a change needs new names.

Few rechecks find anything, which leaves too few examples to learn each word from. Words of a kind share a mark.
"""

from itertools import pairwise

from surefoot.control.protocols import CONTEXT, Recheck
from surefoot.text import sums
from surefoot.text.terms import hashed, phrases, terms

_KINDS = {
    "pause": "wait",
    "objection": "but, however",
    "question": "?",
    "guess": "maybe, perhaps",
    "stall": "hmm, hold on",
    "clash": (
        "contradiction, contradicts, contradictory, can't be, cannot be, impossible, not possible, inconsistent, "
        "inconsistency, discrepancy, conflict, conflicting, doesn't match, doesn't make, doesn't seem, doesn't add, "
        "doesn't work, not match, not matching, not equal, a problem, different from, supposed to, off, strange, "
        "too low, too high, too large, too small, confusing, confused, not right, ≠"
    ),
    "fault": "wrong, incorrect, mistake, error, messed, miscalculated, miscalculation, miscounted, oops",
    "retraction": "no, actually",
    "memory": "earlier, previously, i thought",
    "agreement": (
        "checks out, same, consistent, confirms, confirmed, matches, holds, adds up, correct, yep, yes, makes sense, "
        "as before, works, good, indeed"
    ),
    "confidence": "confident, solid, i think, seems right, seems correct, straightforward, don't see",
    "answer": "answer, \\boxed",
    "detour": "alternatively, alternative, another way, another method, another approach",
    "rounding": "≈, \\approx, approximately",
    "conclusion": "so, therefore, thus, hence",
    "routine": "just to, make sure, be sure, be thorough, be safe, double",
    "wording": "problem says, problem states, question says, question asks, is asking",
    "negation": "not, isn't, doesn't, don't, can't",
    "equation": "=",
}
_SPANS = {"near": 20, "close": 60, "far": CONTEXT}  # in terms, back from the onset
_TAIL = 60  # characters
_SUMS = 400  # likewise

_KIND_OF = {words: kind for kind, listed in _KINDS.items() for words in listed.split(", ")}
_PAIR_STARTS = {words.split()[0] for words in _KIND_OF if " " in words}


def marks(recheck: Recheck) -> list[int]:
    """Hashed, each as often as it occurs. One is always there, which sets a unit apart from those stored with none."""
    before, onset = terms(recheck.before[-CONTEXT:]), terms(recheck.onset)
    found = ["marked", *(f"onset {kind}" for _, kind in _kinds(onset))]
    found += [
        f"{name} {kind}" for at, kind in _kinds(before) for name, span in _SPANS.items() if at >= len(before) - span
    ]
    found += ["slip" for each in sums.SUM.finditer(recheck.before[-_SUMS:]) if sums.is_wrong(*each.groups())] * 3
    if numbers := [term for term in before if term[0].isdigit()]:
        found += ["last value"] * numbers.count(numbers[-1]) + ["values"] * len(set(numbers))
    return hashed([f"#{mark}" for mark in found])


def tail(recheck: Recheck) -> list[int]:
    """The wording that leads up to the onset."""
    return phrases(recheck.before.rstrip()[-_TAIL:])


def _kinds(found: list[str]) -> list[tuple[int, str]]:
    words = [(at, _KIND_OF[term]) for at, term in enumerate(found) if term in _KIND_OF]
    pairs = ((at, " ".join(pair)) for at, pair in enumerate(pairwise(found)) if pair[0] in _PAIR_STARTS)
    return words + [(at, _KIND_OF[pair]) for at, pair in pairs if pair in _KIND_OF]
