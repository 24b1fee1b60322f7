"""What the commands that write files share."""

from collections.abc import Iterable
from pathlib import Path

import click

from surefoot.learn.sources.store import FILES

overwrite = click.option("--overwrite", is_flag=True, help="Replace a file that is in the way, unless it is an input.")


def files_of(sources: Iterable[Path]) -> list[Path]:
    """Those that are read from each source, which is a file or a corpus."""
    return [file for each in sources for file in ([each / name for name in FILES] if each.is_dir() else [each])]
