"""Upstreams in a file, which may change while the proxy runs."""

from collections.abc import Callable
from pathlib import Path

from surefoot.errors import SurefootError
from surefoot.records.rows import lines_of, open_text

MOST_UPSTREAMS = 1024


def read_upstreams(file: str, checked: Callable[[str], str]) -> tuple[str, ...]:
    """One URL on each line, with # for comments. An empty file is refused, since it may be half written."""
    urls = []
    with open_text(Path(file).expanduser(), file) as text:
        lines = list(lines_of(text, file))
    for number, line in enumerate(lines, 1):
        if url := line.partition("#")[0].strip():
            try:
                urls.append(checked(url))
            except SurefootError as error:
                raise SurefootError(f"{file}, line {number}: {error}") from error
    if not 0 < len(urls) <= MOST_UPSTREAMS:
        raise SurefootError(f"{file} must have 1 to {MOST_UPSTREAMS:,} URLs of upstreams, and has {len(urls):,}.")
    return tuple(urls)
