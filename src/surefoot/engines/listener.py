"""Handle a reply's data as the network delivers it. Waking a task for each chunk would cost as much as steering it."""

import asyncio
import re
from collections.abc import Callable

import aiohttp

Take = Callable[[bytes], bool]
"""Is given some of the body, and returns whether it wants more."""

# No tail of an event is hexadecimal, so what starts like this and has the length that it states is one HTTP chunk.
_CHUNK = re.compile(rb'([0-9A-Fa-f]{1,4})\r\n(?=data: \{|\{")').match


class Listener(asyncio.Protocol):
    """Stands between a connection that is used only once and aiohttp, which parses all but the usual case."""

    def __init__(self, transport: asyncio.Transport, content: aiohttp.StreamReader) -> None:
        inner = transport.get_protocol()
        assert isinstance(inner, asyncio.Protocol)
        self._inner, self._content = inner, content
        self._take: Take | None = None
        self._woken: asyncio.Future[None]
        self.heard = False
        """Whether anything has come since this was last cleared."""
        transport.set_protocol(self)

    def listen(self, take: Take) -> asyncio.Future[None]:
        """Done when `take` has had enough or has raised, or when the body has ended or failed."""
        self._take, self._woken = take, asyncio.get_running_loop().create_future()
        return self._woken

    def wake(self, error: Exception | None = None) -> None:
        if self._take and not self._woken.done():
            if error:
                self._woken.set_exception(error)
            else:
                self._woken.set_result(None)
        self._take = None

    def data_received(self, data: bytes) -> None:
        self.heard = True
        take, content = self._take, self._content
        if take is None or self._woken.done():
            self._inner.data_received(data)
            return
        try:
            if (head := _CHUNK(data)) and int(head[1], 16) == len(data) - head.end() - 2:
                wanted = take(data[head.end() : -2])  # aiohttp's parser stays between two chunks, as it would be
            else:
                self._inner.data_received(data)
                wanted = content.exception() is None
                while wanted and (data := content.read_nowait()):
                    wanted = take(data)
                wanted = wanted and not content.is_eof()
        except Exception as error:
            self.wake(error)
            return
        if not wanted:
            self.wake()

    def eof_received(self) -> bool | None:
        return self._inner.eof_received()

    def connection_lost(self, exc: Exception | None) -> None:
        self._inner.connection_lost(exc)
        self.wake()

    def pause_writing(self) -> None:
        self._inner.pause_writing()

    def resume_writing(self) -> None:
        self._inner.resume_writing()
