"""The state's SQLite file: where it is, what is in it, and which files are refused."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from surefoot.audit.tally import FIELDS
from surefoot.errors import SurefootError

VERSION = 1
APPLICATION = int.from_bytes(b"SURE")
NONE = "none"
"""What --state is given to keep nothing past the proxy's end."""
PATIENCE = 5.0
"""Seconds for which a start, or a change by the operator, waits for another's lock."""
_SMALLEST = 512  # bytes; SQLite would take a shorter file for an empty one, and write over it

_TABLES = (
    f"""tallies (span INTEGER, at INTEGER, model TEXT, kind TEXT, {", ".join(f"{name} NUMERIC" for name in FIELDS)},
        PRIMARY KEY (span, at, model, kind)) WITHOUT ROWID""",
    """counts (span INTEGER, at INTEGER, model TEXT, topic TEXT, name TEXT, value NUMERIC,
        PRIMARY KEY (span, at, model, topic, name)) WITHOUT ROWID""",
    """savings (span INTEGER, at INTEGER, mode TEXT, model TEXT, preset TEXT, party TEXT, name TEXT, value NUMERIC,
        PRIMARY KEY (span, at, mode, model, preset, party, name)) WITHOUT ROWID""",
    """guards (model TEXT, kind TEXT, guard TEXT, max_loss REAL, answers REAL, cut REAL, steps INTEGER,
        PRIMARY KEY (model, kind))""",
    "controls (scope TEXT, name TEXT, control TEXT, PRIMARY KEY (scope, name))",
    """changes (id INTEGER PRIMARY KEY AUTOINCREMENT, time REAL, who TEXT, scope TEXT, name TEXT, kind TEXT,
        old TEXT, new TEXT, why TEXT)""",
    "models (name TEXT PRIMARY KEY, listed TEXT, seen REAL)",
    "clients (id TEXT PRIMARY KEY, replies INTEGER, seen REAL)",
    "texts (id INTEGER PRIMARY KEY, topic TEXT, time REAL, expires REAL, entry TEXT)",
)


def default_file(port: int) -> Path:
    """One for each port, so that two proxies on a machine don't share their guards. May raise RuntimeError."""
    if home := os.environ.get("SUREFOOT_HOME"):
        return Path(home).expanduser() / "state" / f"proxy-{port}.db"
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "surefoot" / f"proxy-{port}.db"


def shared_file(folder: str) -> str:
    """For several workers that have been given none, in the folder that ends with them."""
    return str(Path(folder) / "state.sqlite")


def connect(file: str | Path | None) -> sqlite3.Connection:
    """Makes the file if need be. With none, the state is in memory."""
    with ExitStack() as undo:
        try:
            path = _made(Path(file).expanduser().absolute()) if file else ":memory:"
            db = sqlite3.connect(path, PATIENCE, isolation_level=None, check_same_thread=False)
            undo.callback(db.close)
            new = _is_new(db, path)
            for pragma in ("journal_mode = WAL", "synchronous = NORMAL", "secure_delete = ON", "temp_store = MEMORY"):
                db.execute(f"PRAGMA {pragma}")
            if new:
                _create(db, path)
        except (OSError, RuntimeError, ValueError, sqlite3.Error) as error:
            if getattr(error, "sqlite_errorname", "") == "SQLITE_NOTADB":
                raise _foreign(file) from error
            why = str(getattr(error, "strerror", None) or error).rstrip(".")
            raise SurefootError(f"Can't keep the state in {file}: {why}. Give --state a file, or {NONE}.") from error
        undo.pop_all()
    return db


@contextmanager
def worded_faults(file: object) -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, OSError, SurefootError) as error:
        raise SurefootError(f"Can't use the state in {file}: {str(error).rstrip('.')}.") from error


@contextmanager
def transaction(db: sqlite3.Connection, writes: bool = True) -> Iterator[None]:
    db.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
    with db:
        yield


def _made(path: Path) -> Path:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with suppress(FileExistsError):
        os.close(os.open(os.path.realpath(path), os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
    if not path.is_file() or 0 < path.stat().st_size < _SMALLEST:
        raise _foreign(path)
    if not os.access(path, os.W_OK):
        raise OSError("it is read-only")
    return path


def _is_new(db: sqlite3.Connection, path: object) -> bool:
    marks = "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    application, version, tables = db.execute(marks).fetchone()
    if not (application or version or tables):
        return True
    if application != APPLICATION:
        raise _foreign(path)
    if version != VERSION:
        raise SurefootError(
            f"{path} is a state of version {version}, and this release reads {VERSION}: "
            "upgrade surefoot, or give --state another file."
        )
    return False


def _create(db: sqlite3.Connection, path: object) -> None:
    with transaction(db):
        if _is_new(db, path):  # another proxy may have been quicker
            for table in _TABLES:
                db.execute(f"CREATE TABLE {table}")
            db.execute(f"PRAGMA application_id = {APPLICATION}")
            db.execute(f"PRAGMA user_version = {VERSION}")


def _foreign(path: object) -> SurefootError:
    return SurefootError(f"{path} is there already and is no state of surefoot's: give --state another file.")
