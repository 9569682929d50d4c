"""Creating MLflow's SQLite database in one transaction.

MLflow runs dozens of migrations in place. One that is interrupted can never be run again.
"""

import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from spin_dspy.errors import InputError

LOCK_SECONDS = 60
SEEDED = ("alembic_version", "workspaces")  # the tables that migrations themselves fill


def create_if_blank(path: Path) -> None:
    """Give a new database its tables, or one that was left half made and so holds nothing."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(path, LOCK_SECONDS, isolation_level=None)) as database:
            if not _is_blank(database):
                return
            tables, statements = _empty_store()
            database.execute("BEGIN EXCLUSIVE")
            if _is_blank(database):  # another process may have been quicker
                for name in _tables(database):
                    if name in tables or name.startswith("_alembic_tmp"):
                        database.execute(f"DROP TABLE {_quoted(name)}")
                for statement in statements:
                    database.execute(statement)
            database.execute("COMMIT")
    except (sqlite3.Error, OSError) as error:
        raise InputError(f"MLflow at {path}: {error}") from error


def _empty_store() -> tuple[list[str], list[str]]:
    """The tables of a store that MLflow has just made, and the SQL that makes them."""
    import mlflow

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder, "mlflow.db")
        mlflow.MlflowClient(f"sqlite:///{path}").search_experiments()
        with closing(sqlite3.connect(path)) as database:
            return _tables(database), list(database.iterdump())[1:-1]  # less BEGIN and COMMIT


def _is_blank(database: sqlite3.Connection) -> bool:
    return not any(
        database.execute(f"SELECT 1 FROM {_quoted(name)} LIMIT 1").fetchall()
        for name in _tables(database)
        if name not in SEEDED
    )


def _tables(database: sqlite3.Connection) -> list[str]:
    query = "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite%'"
    return [name for (name,) in database.execute(query)]


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
