import os
import shutil
import uuid
from pathlib import Path

import pytest
from hypothesis import settings

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["MLFLOW_MODEL_CATALOG_URI"] = ""
os.environ["MLFLOW_ENABLE_ASYNC_TRACE_LOGGING"] = "false"
os.environ.pop("MLFLOW_TRACKING_URI", None)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

SLOW_FIXTURES = {"shared", "server_url"}  # real logs, and Postgres


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    """Commands write to the working folder, so each test gets its own."""
    monkeypatch.chdir(tmp_path)
    yield
    os.environ.pop("MLFLOW_TRACKING_URI", None)  # MLflow exports the store that it was last given


@pytest.fixture(scope="session")
def shared():
    """The folder of real logs beside the checkout. They are other people's, so not in here."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "assetopsbench").is_dir():
        pytest.skip("the real logs are not in ../shared")
    return folder


@pytest.fixture(scope="session")
def empty_mlflow_database(tmp_path_factory):
    import mlflow

    path = tmp_path_factory.mktemp("mlflow") / "mlflow.db"
    mlflow.MlflowClient(f"sqlite:///{path}").search_experiments()
    return path


@pytest.fixture
def mlflow_store(empty_mlflow_database, tmp_path):
    """An empty mlflow.db in the working folder. Copying one is far quicker than creating it."""
    return shutil.copy(empty_mlflow_database, tmp_path / "mlflow.db")


@pytest.fixture(scope="session")
def server_url():
    url = os.environ.get("SPIN_TEST_POSTGRES_URL")
    if not url:
        pytest.skip("SPIN_TEST_POSTGRES_URL is not set; `.ci/postgres start DIR` prints one")
    return url


@pytest.fixture
def database_url(server_url):
    """A new, empty Postgres database, dropped afterwards."""
    import psycopg

    name = f"spin_test_{uuid.uuid4().hex}"
    with psycopg.connect(server_url, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
        yield f"{server_url.rpartition('/')[0]}/{name}"
        connection.execute(f"DROP DATABASE {name} WITH (FORCE)")
