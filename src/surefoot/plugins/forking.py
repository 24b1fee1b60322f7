"""Copy what one reply's steering has in mind, so that the copy can read tokens that may never be.

`copy.deepcopy` would copy the detector and the pool too, and visit each of a long thought's thousands of counts.
"""

from collections import deque
from collections.abc import Iterable
from copy import copy
from functools import cache
from types import MethodType
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")


def fork(root: T, shared: Iterable[object]) -> T:
    """Containers, arrays and surefoot's own objects are copied. Tuples, frozen classes and `shared` are not."""
    made: dict[int, Any] = {id(each): each for each in shared}

    def twin(value: Any) -> Any:
        kind: type = type(value)
        if not _changes(kind):
            return value
        if id(value) in made:
            return made[id(value)]
        if kind is MethodType:
            return MethodType(value.__func__, twin(value.__self__))
        new = made[id(value)] = copy(value)
        if isinstance(value, dict | list | deque):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            if any(map(_changes, set(map(type, value.values() if isinstance(value, dict) else value)))):
                for key, item in items:
                    new[key] = twin(item)
        elif not isinstance(value, set | np.ndarray):
            for name in (*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())):
                if (own := twin(field := getattr(value, name, None))) is not field:
                    setattr(new, name, own)
        return new

    return twin(root)  # type: ignore[no-any-return]


@cache
def _changes(kind: type) -> bool:
    if issubclass(kind, dict | list | deque | set | np.ndarray | MethodType):
        return True
    frozen = issubclass(kind, tuple) or getattr(getattr(kind, "__dataclass_params__", None), "frozen", False)
    return kind.__module__.startswith("surefoot.") and not frozen
