"""Opening MLflow's UI on a comparison of runs."""

import os
import signal
import socket
import subprocess
import sys
import time
import webbrowser
from contextlib import suppress

from spin_dspy.cli.output import note
from spin_dspy.errors import InputError
from spin_dspy.mlflow_store import (
    MLFLOW_DEFAULTS,
    PAGE_ARTIFACT,
    TrackedRun,
    server_address,
    tracking_uri,
)

HOST = "127.0.0.1"


def show_ui(run: TrackedRun, port: int) -> None:
    """A tracking server has its own UI. For a local store, serve one until Ctrl-C."""
    # MLflow's own charts cannot show an interval or mark a winner, so a compile logs a page.
    page = f"/#/experiments/{run.experiment_id}/runs/{run.run_id}/artifacts/{PAGE_ARTIFACT}"
    if address := server_address():
        _open(address + page)
        return
    if not 0 < port < 65536 or _listening(port):
        raise InputError(f"port {port} cannot be used; choose another with --port")
    note("Starting the MLflow UI. Ctrl-C stops it.")
    command = [sys.executable, "-m", "mlflow", "server", "--host", HOST, "--port", str(port)]
    # The store goes by the environment, where a password in it stays out of the process list.
    settings = {
        "MLFLOW_BACKEND_STORE_URI": tracking_uri(),
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    environment = MLFLOW_DEFAULTS | os.environ | settings
    with subprocess.Popen(
        [*command, "--workers", "1"], env=environment, stdout=subprocess.DEVNULL
    ) as server:
        try:
            while server.poll() is None and not _listening(port):
                time.sleep(0.5)
            if server.poll() is not None:
                raise InputError("the MLflow UI did not start; its message is above")
            _open(f"http://{HOST}:{port}{page}")
            with suppress(KeyboardInterrupt):
                server.wait()
        finally:
            server.send_signal(signal.SIGTERM)


def _listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def _open(url: str) -> None:
    note(url)
    webbrowser.open(url)
