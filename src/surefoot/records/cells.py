"""The values in a table's cells: blank ones, and lists or objects that a CSV file holds as text."""

import ast
import json
import math
from typing import Any

_MISSING = ("", "NaN", "nan", "#N/A", "<NA>", "null", "NULL")


def is_blank(value: Any) -> bool:
    """Whether it is nothing, or what a data frame or a spreadsheet writes for nothing."""
    if isinstance(value, str):
        return value.strip() in _MISSING
    return value is None or (isinstance(value, float) and math.isnan(value))


def decoded(value: Any) -> Any:
    """The list or object that some text spells in JSON or Python, or else the value as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            try:
                return json.loads(json.dumps(parse(value.strip())))
            except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                pass
    return value


def as_text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict) else str(value).strip()
