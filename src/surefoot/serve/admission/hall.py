"""The desk of several workers. It runs in their supervisor, behind a socket in a folder that is theirs alone."""

import asyncio
import socket
import threading
from contextlib import suppress
from pathlib import Path

import msgspec

from surefoot.serve.admission.desk import Desk
from surefoot.serve.admission.messages import ToDesk, ToWorker

LONGEST_LINE = 16 << 20
_decode = msgspec.json.Decoder(ToDesk).decode


def address(folder: str) -> str:
    return str(Path(folder) / "desk")


def line(message: ToDesk | ToWorker) -> bytes:
    return msgspec.json.encode(message) + b"\n"


def open_hall(desk: Desk, folder: str) -> None:
    """It serves until the process ends."""
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(address(folder))
    listener.listen(512)

    async def attend(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        def worker(message: ToWorker) -> None:
            if not writer.is_closing():
                writer.write(line(message))

        desk.join(worker)
        try:
            with suppress(ConnectionError):
                while (data := await reader.readline()).endswith(b"\n"):
                    desk.handle(worker, _decode(data))
        finally:
            desk.part(worker)
            writer.close()

    async def serve() -> None:
        server = await asyncio.start_unix_server(attend, sock=listener, limit=LONGEST_LINE)
        await server.serve_forever()

    threading.Thread(target=asyncio.run, args=(serve(),), name="surefoot-desk", daemon=True).start()
