"""Printing. Text from a model, a server or a file stays text: it can't move the cursor or recolour the screen."""

import os
import re
import sys
from contextlib import suppress
from typing import Any

import click

from surefoot.errors import masked

_COMPLAINTS = 20
_CONTROL = re.compile(r"\r(?!\n)|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class Cursor:
    """What has been printed, so that a passing line on standard error never lands in other text or stays in it."""

    def __init__(self) -> None:
        self.writes = 0
        self.line_open = False
        self._held = 0

    def hold(self, line: str) -> None:
        """Show `line` until anything else is printed. Only for a terminal, at the start of a line."""
        if line or self._held:
            with suppress(OSError):  # a line that wraps can't be taken back
                line = line[: (os.get_terminal_size(sys.stderr.fileno()).columns or 80) - 1]
            click.echo(f"\r{' ' * self._held}\r{line}", nl=False, err=True)
            self._held = len(line)

    def break_line(self) -> None:
        """On the terminal alone: standard output gets nothing."""
        if self.line_open:
            click.echo(err=True)
            self.line_open = False


cursor = Cursor()


def show(text: str, *, end: str = "\n", err: bool = False, **style: Any) -> None:
    plain = _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)
    cursor.hold("")
    if plain + end:
        cursor.writes, cursor.line_open = cursor.writes + 1, not (plain + end).endswith("\n")
    click.echo(
        (click.style(plain, **style) if style and not os.environ.get("NO_COLOR") else plain) + end, nl=False, err=err
    )


def notify(message: str) -> None:
    show(message, err=True)


def complain(message: str) -> None:
    show(f"surefoot: {' '.join(masked(message).splitlines())}", err=True, fg="red")


class Complaints:
    """Reports the broken lines of a file that is read on regardless."""

    def __init__(self) -> None:
        self.count = 0

    def __call__(self, error: Exception) -> None:
        self.count += 1
        if self.count <= _COMPLAINTS:
            complain(str(error))

    def finish(self) -> int:
        """Returns the exit status."""
        if self.count > _COMPLAINTS:
            notify(f"{self.count - _COMPLAINTS} more broken lines were skipped.")
        return 1 if self.count else 0


def show_columns(rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        show("  " + "   ".join(map(str.ljust, row, widths)).rstrip())
