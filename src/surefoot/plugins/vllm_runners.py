"""Keep each request's driver with it, as vLLM's two model runners move requests about. This never imports vLLM."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

from surefoot.plugins.token_driver import TokenDriver

MakeDriver = Callable[[Any, Sequence[int]], TokenDriver | None]
"""From a request's sampling parameters and its prompt. None if it is not to be steered."""

_MOST_PARKED = 1024


class _Row(NamedTuple):
    driver: TokenDriver
    params: Any
    output: list[int]
    """vLLM's own list, which grows."""


class Rows:
    """Runner V1, which tells of every change to its batch."""

    def __init__(self, make: MakeDriver) -> None:
        self._make = make
        self._rows: dict[int, _Row] = {}
        # A request leaves the batch whenever it sits out a step, and nothing tells that from its end.
        self._parked: OrderedDict[tuple[int, int], tuple[TokenDriver, Any]] = OrderedDict()

    def update(self, change: Any) -> None:
        for index in change.removed:
            self._park(index)
        for index, *_ in change.added:
            self._park(index)
        for index, params, prompt, output in change.added:
            driver, _ = self._parked.pop((id(params), id(output)), (None, None))
            if not (driver and output and driver.continues(output)):
                driver = self._make(params, prompt or ())
            if driver:
                self._rows[index] = _Row(driver, params, output)
        for source, target, how in change.moved:
            if how.name != "SWAP":
                self._park(target)
            moved = {target: self._rows.pop(source, None), source: self._rows.pop(target, None)}
            self._rows |= {index: row for index, row in moved.items() if row}

    def _park(self, index: int) -> None:
        if row := self._rows.pop(index, None):
            self._parked[id(row.params), id(row.output)] = row.driver, row.params
            if len(self._parked) > _MOST_PARKED:
                self._parked.popitem(last=False)

    def forced(self) -> dict[int, int]:
        return {index: token for index, row in self._rows.items() if (token := row.driver.next(row.output)) is not None}


@dataclass(slots=True)
class _Slot:
    params: Any
    driver: TokenDriver | None = None
    output: list[int] = field(default_factory=list)
    drafted: list[int] = field(default_factory=list)
    """In the last step."""


class Slots:
    """Runner V2, which gives each request a slot, and never tells when one is freed."""

    def __init__(self, make: MakeDriver, states: Any) -> None:
        self._make, self._states = make, states
        self._slots: dict[int, _Slot] = {}

    def add(self, slot: int, params: Any | None) -> None:
        self._slots.pop(slot, None)
        if params is not None:
            self._slots[slot] = _Slot(params)

    def forced(self, step: Any) -> dict[int, int]:
        """A request has a row for its newest token, and then one for each draft."""
        unseen, forced = self._slots.keys() & step.idx_mapping_np.tolist(), dict[int, int]()
        if not unseen:
            return forced
        fed, places = step.input_ids.tolist(), step.pos.tolist()  # the one wait for the device
        slots = step.expanded_idx_mapping.tolist()
        for slot, group in groupby(range(len(slots)), slots.__getitem__):
            first, *others = group
            length = places[first] + 1
            if slot not in unseen or length < self._states.prefill_len.np[slot]:  # or what is sampled is thrown away
                continue
            unseen.remove(slot)
            own = self._caught_up(slot, length, fed[first])
            own.drafted = [fed[row] for row in others]
            for depth in range(len(others) + 1):
                if own.driver and (token := own.driver.next(own.output, own.drafted[:depth])) is not None:
                    forced[first + depth] = token
            if own.driver is None or own.driver.idle:
                del self._slots[slot]
        return forced

    def _caught_up(self, slot: int, length: int, newest: int) -> _Slot:
        own, start = self._slots[slot], int(self._states.prompt_len.np[slot])
        if own.driver and 0 <= (accepted := length - start - len(own.output) - 1) <= len(own.drafted):
            own.output += [*own.drafted[:accepted], newest]
        else:
            tokens = self._states.all_token_ids.gpu[slot, :length].tolist()
            own.driver, own.output = self._make(own.params, tokens[:start]), tokens[start:]
        return own
