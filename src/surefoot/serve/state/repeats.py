"""Which requests a worker has lately counted for a guard, so that one that is sent many times weighs as one."""

from collections import OrderedDict
from time import monotonic

from surefoot.serve.observe.request_record import RequestRecord
from surefoot.text.turns import UNREADABLE

SECONDS = 600.0
"""After which a request counts again."""
_MOST = 50_000


class Repeats:
    """It goes by the request alone, before any audit of it, so the guard's bound holds among those that count."""

    def __init__(self) -> None:
        self._counted = OrderedDict[int, float]()

    def is_repeat(self, record: RequestRecord) -> bool:
        """If it is none, it is noted. Requests with parts that aren't text can't be told apart, so each counts."""
        turns, now = record.request.turns, monotonic()
        if not turns or any(UNREADABLE in turn.text for turn in turns):
            return False
        while self._counted and (len(self._counted) > _MOST or next(iter(self._counted.values())) <= now - SECONDS):
            self._counted.popitem(last=False)
        if (key := hash((record.model, record.kind, record.epoch, turns))) in self._counted:
            return True
        self._counted[key] = now
        return False
