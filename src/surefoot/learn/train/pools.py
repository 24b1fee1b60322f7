"""Make a pool from corpora and other pools."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from surefoot.errors import SurefootError
from surefoot.experience import combine
from surefoot.experience.pool import WINDOW, Experience, Pool, credit_of, experience_of, limited, require_room
from surefoot.experience.privacy import without_text
from surefoot.experience.table import Table
from surefoot.jobs.progress import Progress
from surefoot.learn.sources.corpus import stream_corpus, units_of
from surefoot.presets import POOL

SHIPPED = "shipped"


@dataclass(frozen=True)
class MergedUnits:
    table: Table
    credit: str
    read: int
    duplicates: int
    relabelled: int

    def pool(self) -> Pool:
        return Pool(Experience(self.table, "The pool"), self.credit)


def pool_file(given: str | Path) -> Path:
    path = Path(given).expanduser()
    return POOL if str(given) == SHIPPED and not path.exists() else path


def merge_units(
    sources: Iterable[str | Path],
    onto: Path | None = None,
    unnecessary: float | None = None,
    size: int | None = None,
    keep_text: bool | None = None,
    window: int | None = None,
) -> MergedUnits:
    """Each source is a corpus or a pool. Where they hold the same recheck, the later one's label counts.

    `onto` is a pool that they are added to, and `unnecessary` the share of units that are to be so. By default the
    balance stays, only `onto` keeps its text, and the window is that of the pools that are taken in.
    """
    paths = [*filter(None, [onto]), *map(pool_file, sources)]
    pools = {path: Pool.load(path) for path in paths if not path.is_dir()}
    window = window or next((experience_of(pool).table.window for pool in pools.values()), WINDOW)
    tables = []
    for path in paths:
        if path in pools:
            table = experience_of(pools[path]).table
            kept = keep_text or (keep_text is None and path == onto)
            tables.append(table if kept else replace(table, texts=None))
        else:
            units = Progress(f"units from {path.name}").over(limited(units_of(stream_corpus(path))))
            tables.append(Table.of(units, window, bool(keep_text)))
        require_room(sum(map(len, tables)))
    if not any(tables):
        raise SurefootError("There is no recheck with a conclusive label to make a pool of.")
    read = sum(map(len, tables))
    table, relabelled = combine.distinct(combine.joined([table for table in tables if table]))
    duplicates = read - len(table)
    if (unnecessary or size) and table.necessary.any() and not table.necessary.all():
        table = combine.thinned(table, unnecessary, size)
    credits = dict.fromkeys(line for pool in pools.values() for line in credit_of(pool).splitlines())
    whole = table.texts and all(map(any, table.texts))
    table = combine.trimmed(table) if whole else replace(without_text(table), texts=table.texts)
    return MergedUnits(table, "\n".join(credits), read, duplicates, relabelled)
