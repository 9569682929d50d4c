"""A real `mlflow models serve` on loopback."""

import http.client
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

HOST = "127.0.0.1"
START_SECONDS = 300


@contextmanager
def served(uri):
    """Yields `post(body)`, which returns the status and the reply. `post.server` is the process."""
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w+") as log:
        # MLflow starts whichever uvicorn is on the PATH, which has to be this Python's.
        uvicorn = Path(folder, "uvicorn")
        uvicorn.write_text(f'#!/bin/sh\nexec "{sys.executable}" -m uvicorn "$@"\n')
        uvicorn.chmod(0o755)
        command = [sys.executable, "-m", "mlflow", "models", "serve", "-m", uri]
        server = psutil.Popen(
            [*command, "--env-manager", "local", "--host", HOST, "--port", str(port)],
            env=os.environ | {"PATH": folder + os.pathsep + os.environ["PATH"]},
            stdout=log,
            stderr=subprocess.STDOUT,
        )

        def post(body):
            connection = http.client.HTTPConnection(HOST, port, timeout=START_SECONDS)
            headers = {"Content-Type": "application/json"}
            connection.request("POST", "/invocations", json.dumps(body), headers)
            with connection.getresponse() as reply:
                return reply.status, json.load(reply)

        try:
            deadline = time.monotonic() + START_SECONDS
            while not _listening(port):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"the server did not start:\n{Path(log.name).read_text()}")
                time.sleep(0.25)
            post.server = server
            yield post
        finally:
            with suppress(psutil.NoSuchProcess):
                for process in [*server.children(recursive=True), server]:
                    process.kill()
            server.wait()


def _listening(port):
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0
