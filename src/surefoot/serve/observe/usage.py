"""Count the tokens of a reply that is passed back untouched, without parsing it."""

import re

from surefoot.control.ledger import Ledger
from surefoot.serve.observe.request_record import RequestRecord

_TAIL = 32 << 10
_MADE = (b"completion_tokens", b"output_tokens", b"eval_count", b"tokens_predicted", b"predicted_n")
_READ = (b"prompt_tokens", b"input_tokens", b"prompt_eval_count", b"tokens_evaluated", b"prompt_n")
_NUMBER = re.compile(rb'"\w+"\s*:\s*(\d{1,9})\b')
_EVENTS = {"text/event-stream": b"data:", "application/x-ndjson": b"\n"}
GENERATING = re.compile(r"/(?:completions?|generate|infill|chat|responses|messages)/?$")


class Usage:
    """Engines tell it at the end. A stream that doesn't is taken to have a token in each event."""

    def __init__(self, content_type: str) -> None:
        self._event, self._events, self._tail = _EVENTS.get(content_type), 0, bytearray()

    def feed(self, data: bytes) -> None:
        self._tail += data
        if len(self._tail) > 2 * _TAIL:
            if self._event:  # those that start in what is let go
                self._events += self._tail.count(self._event, 0, len(self._tail) - _TAIL + len(self._event) - 1)
            del self._tail[:-_TAIL]

    def note(self, record: RequestRecord) -> None:
        made = self._last(_MADE)
        record.generated = record.method == "POST" and bool(made or GENERATING.search(record.path))
        if record.generated and made is not None:
            record.tokens = Ledger(self._last(_READ) or 0, made)
        elif record.generated and self._event and (events := self._events + self._tail.count(self._event)):
            record.tokens = Ledger(0, events, estimated=True)

    def _last(self, names: tuple[bytes, ...]) -> int | None:
        """A model's own text can't match, since its quotation marks are escaped."""
        for name in names:
            if (at := self._tail.rfind(b'"%b"' % name)) >= 0 and (found := _NUMBER.match(self._tail, at)):
                return int(found[1])
        return None
