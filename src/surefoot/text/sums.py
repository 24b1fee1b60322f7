"""Plain arithmetic that a thought writes out, such as 4 * 6 - 5 = 19."""

import math
import re

_NUMBER = r"\d+(?:\.\d+)?"
SUM = re.compile(
    rf"(?:^|[\n:]|[a-z,.] )\s*({_NUMBER}(?: ?[-+*×] ?{_NUMBER})+) ?= ?(-?{_NUMBER})(?=\.?\s*\n|[.,] |\.?$)"
)
"""The working, and the result that is given for it."""


def is_wrong(working: str, result: str) -> bool:
    """A result with decimals may have been rounded."""
    summands = working.replace(" ", "").replace("×", "*").replace("-", "+-").split("+")
    value = sum(math.prod(map(float, summand.split("*"))) for summand in summands)
    return not math.isclose(value, float(result), rel_tol=0.01 if "." in result else 1e-12, abs_tol=0.5)
