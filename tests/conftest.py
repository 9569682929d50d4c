import os
from pathlib import Path

import pytest
from hypothesis import settings

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["MLFLOW_MODEL_CATALOG_URI"] = ""
os.environ["MLFLOW_ENABLE_ASYNC_TRACE_LOGGING"] = "false"
os.environ.pop("MLFLOW_TRACKING_URI", None)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """The folder of real logs beside the checkout. They are other people's, so not in here."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "assetopsbench").is_dir():
        pytest.skip("the real logs are not in ../shared")
    return folder


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    """Commands write to the working folder, so each test gets its own."""
    monkeypatch.chdir(tmp_path)
