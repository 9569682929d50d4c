"""Creating MLflow's database, and the names that we give to things in it."""

import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from threading import Barrier

import pytest

from spin_dspy import InputError, mlflow_database
from spin_dspy.mlflow_store import (
    connect,
    experiment_name,
    read_compile,
    registry_name,
    started_run,
)

pytestmark = pytest.mark.slow

DATABASE = Path("mlflow.db")


def execute(sql, path=DATABASE):
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        return database.execute(sql).fetchall()


@pytest.fixture
def store_sql(empty_mlflow_database, monkeypatch):
    """MLflow's migrations take seconds, so they run only in the first test."""
    with closing(sqlite3.connect(empty_mlflow_database)) as database:
        made = mlflow_database._tables(database), list(database.iterdump())[1:-1]
    monkeypatch.setattr(mlflow_database, "_empty_store", lambda: made)
    return made


def log_a_compile():
    with started_run("compile", "compile", {"risk": 0.02}) as run_id:
        pass
    assert read_compile()[0].run_id == run_id


def test_ctrl_c_during_mlflows_migrations_leaves_a_usable_database(monkeypatch):
    from alembic.runtime.migration import HeadMaintainer

    update, steps = HeadMaintainer.update_to_step, []

    def interrupted(self, step):
        """After a migration has changed the tables, and before that is written down."""
        steps.append(step)
        if len(steps) == 12:
            raise KeyboardInterrupt
        update(self, step)

    monkeypatch.setattr(HeadMaintainer, "update_to_step", interrupted)
    with pytest.raises(KeyboardInterrupt):
        connect()
    assert execute("SELECT name FROM sqlite_master") == []
    log_a_compile()


def test_ctrl_c_while_the_tables_are_copied(store_sql, monkeypatch):
    tables, statements = store_sql

    def half():
        yield from statements[: len(statements) // 2]
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(mlflow_database, "_empty_store", lambda: (tables, half()))
        connect()
    assert execute("SELECT name FROM sqlite_master") == []


def test_a_second_first_compile_keeps_what_the_first_has_written(store_sql, monkeypatch):
    both_found_it_blank = Barrier(2)

    def empty_store():
        both_found_it_blank.wait(10)
        return store_sql

    def start(name):
        mlflow_database.create_if_blank(DATABASE)
        execute(f"INSERT INTO registered_models (name) VALUES ('{name}')")

    monkeypatch.setattr(mlflow_database, "_empty_store", empty_store)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(start, "ab"))
    assert sorted(execute("SELECT name FROM registered_models")) == [("a",), ("b",)]


def test_a_database_that_was_left_half_made_is_made_again(store_sql, empty_mlflow_database):
    shutil.copy(empty_mlflow_database, DATABASE)
    for sql in ("DELETE FROM experiments", "DROP TABLE spans", "CREATE TABLE mine (x)"):
        execute(sql)
    execute("UPDATE alembic_version SET version_num = '451aebb31d03'")
    log_a_compile()
    assert execute("SELECT * FROM mine") == []


def test_a_file_with_anything_in_it_is_left_alone(store_sql):
    DATABASE.write_text("Someone's notes. " * 20)
    with pytest.raises(InputError, match=r"mlflow\.db: file is not a database"):
        connect()
    assert DATABASE.read_text().startswith("Someone's")
    execute("CREATE TABLE runs AS SELECT 1", other := Path("other.db"))
    mlflow_database.create_if_blank(other)
    assert execute("SELECT * FROM runs", other) == [(1,)]


def test_the_experiment_comes_from_the_environment(mlflow_store, monkeypatch):
    import mlflow

    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "pumps")
    log_a_compile()
    assert mlflow.get_experiment(read_compile()[0].experiment_id).name == "pumps"
    monkeypatch.delenv("MLFLOW_EXPERIMENT_NAME")
    with pytest.raises(InputError, match="no compile has finished in the experiment 'spin-dspy'"):
        read_compile()


def test_a_callers_own_run_and_experiment_stay_active(mlflow_store):
    import mlflow

    connect()
    theirs = mlflow.set_experiment("agent").experiment_id
    with mlflow.start_run() as run:
        log_a_compile()
        assert mlflow.active_run().info.run_id == run.info.run_id
    with mlflow.start_run() as run:
        assert run.info.experiment_id == theirs


def test_names_for_databricks(monkeypatch):
    """Only the names are made: nothing is sent anywhere."""
    import mlflow

    monkeypatch.setenv("MLFLOW_TRACKING_URI", "databricks://profile")
    assert experiment_name() == "/Shared/spin-dspy"
    monkeypatch.setattr(mlflow, "get_registry_uri", lambda: "databricks-uc")
    with pytest.raises(InputError, match="SPIN_DSPY_CATALOG"):
        registry_name("spin-dspy")
    monkeypatch.setenv("SPIN_DSPY_CATALOG", "main.agents")
    assert registry_name("spin-critic-v1.2") == "main.agents.spin_critic_v1_2"
