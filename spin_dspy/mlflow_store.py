"""Where MLflow keeps its runs, and reading programs and compiles back from there."""

import difflib
import logging
import os
import re
import signal
import socket
import sqlite3
import sys
import tempfile
import textwrap
import threading
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock

from spin_dspy.errors import InputError, without_login

EXPERIMENT = "spin-dspy"
PROGRAM_ARTIFACT = "spin.json"
PROMPT_ARTIFACT = "prompt.txt"
COMPARISON_ARTIFACT = "comparison.json"
COMPARISON_VERSION = 2
PAGE_ARTIFACT = "comparison.html"
PROMPT_SCHEME = "prompts:/"
KIND_TAG = "spin.kind"  # compile, variant or evaluation
HOST_TAG = "spin.host"
PROCESS_TAG = "spin.process"
# In a system message that DSPy has rendered, the instructions follow this.
OBJECTIVE = "In adhering to this structure, your objective is: "
DEFAULT_DATABASE = Path("mlflow.db")
LOCAL_UI = "http://127.0.0.1:5000"
# Without these, MLflow waits on look-ups where there is no network, and for minutes on a dead
# server, and prints among our output. The first takes effect only when MLflow is imported.
MLFLOW_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}


def tracking_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{DEFAULT_DATABASE.resolve()}"


def experiment_name(default: str = EXPERIMENT) -> str:
    return os.environ.get("MLFLOW_EXPERIMENT_NAME") or default


@contextmanager
def _mlflow_defaults() -> Iterator[None]:
    """Only for a while, since the process may be a host's, with its own use of MLflow."""
    added = {name: value for name, value in MLFLOW_DEFAULTS.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


@contextmanager
def store_errors() -> Iterator[None]:
    """Use MLflow with our defaults. Its errors become one that names the cause, and no password."""
    with _mlflow_defaults():
        from mlflow.exceptions import MlflowException
        from sqlalchemy.exc import SQLAlchemyError

        try:
            yield
        except (MlflowException, SQLAlchemyError, sqlite3.Error) as error:
            raise _store_error(str(error).partition("\n")[0]) from None
        except ModuleNotFoundError as error:  # a database's driver, or an artifact store's client
            cause = f"it needs the package {error.name}: install it"
            if error.name == "psycopg":
                cause += " with the postgres extra, pip install '.[postgres]' in the checkout"
            raise _store_error(cause) from None


def _store_error(cause: str) -> InputError:
    message = without_login(f"MLflow at {tracking_uri()}: {cause}")
    return InputError(re.sub(r"(?i)password=[^&\s]+", "password=[hidden]", message)[:600])


def connect(must_exist: bool = False) -> None:
    """Point MLflow at MLFLOW_TRACKING_URI, or at mlflow.db in the working folder."""
    chosen, uri = os.environ.get("MLFLOW_TRACKING_URI"), tracking_uri()
    if must_exist and not chosen and not DEFAULT_DATABASE.exists():
        raise InputError(
            f"there is no {DEFAULT_DATABASE} in this folder: run `spin-dspy compile` or "
            "`spin-dspy demo` here first, or set MLFLOW_TRACKING_URI"
        )
    with store_errors():
        import mlflow

        logging.getLogger("mlflow").setLevel(logging.ERROR)
        mlflow.set_tracking_uri(uri)
        if not chosen:
            # MLflow exports its choice, which would then pass for the user's in another folder.
            os.environ.pop("MLFLOW_TRACKING_URI", None)
        if uri.startswith("sqlite:///") and not re.search("[?]|:memory:", uri):
            _create_if_missing(Path(uri.removeprefix("sqlite:///")))
        mlflow.MlflowClient()  # opens the store, so that its faults show here


def _create_if_missing(path: Path) -> None:
    """MLflow's migrations cannot be run again once interrupted, so they run on a scratch file."""
    import mlflow

    def is_missing() -> bool:
        return not path.exists() or path.stat().st_size == 0

    if not is_missing():
        return
    try:
        with (
            FileLock(path.with_name(f".{path.name}.lock")),
            tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        ):
            if is_missing():  # another process may have been quicker
                scratch = Path(folder, "mlflow.db")
                mlflow.MlflowClient(f"sqlite:///{scratch}").search_experiments()
                with (
                    closing(sqlite3.connect(scratch)) as made,
                    closing(sqlite3.connect(path)) as new,
                ):
                    made.backup(new)  # in one transaction
    except OSError as error:
        raise _store_error(str(error)) from None


def open_tracking(experiment: str = EXPERIMENT) -> None:
    """Log to `experiment` from now on. For a command, as our defaults then stay in the process."""
    os.environ.update(MLFLOW_DEFAULTS | os.environ)
    connect()
    import mlflow

    with store_errors():
        mlflow.set_experiment(experiment_name(experiment))


@contextmanager
def started_run(name: str, kind: str, params: Mapping[str, Any]) -> Iterator[str]:
    """Yield a new run's id. A caller's own run and experiment are active again afterwards."""
    callers = os.environ.get("MLFLOW_EXPERIMENT_ID")  # which `mlflow.set_experiment` exports
    tags = {KIND_TAG: kind, HOST_TAG: socket.gethostname(), PROCESS_TAG: str(os.getpid())}
    connect()
    import mlflow

    with _unwinding_on_sigterm(), store_errors():
        try:
            experiment = mlflow.set_experiment(experiment_name())
            _end_abandoned_runs(experiment.experiment_id)
            nested = mlflow.active_run() is not None
            with mlflow.start_run(run_name=name, nested=nested, tags=tags) as run:
                try:
                    mlflow.log_params(dict(params))
                    yield run.info.run_id
                except (KeyboardInterrupt, SystemExit):
                    mlflow.end_run("KILLED")
                    raise
        finally:
            if callers:
                with suppress(mlflow.MlflowException):  # it may be another store's
                    mlflow.set_experiment(experiment_id=callers)


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """Let `kill` end the process through SystemExit, unless the host handles that signal."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _end_abandoned_runs(experiment_id: str) -> None:
    """A process that was killed outright could not end its run, so the next one here does."""
    import mlflow

    client = mlflow.MlflowClient()
    for run in client.search_runs([experiment_id], "attributes.status = 'RUNNING'"):
        tags = run.data.tags
        if parent := tags.get("mlflow.parentRunId"):
            tags = client.get_run(parent).data.tags | tags
        if tags.get(HOST_TAG) == socket.gethostname() and not psutil.pid_exists(
            int(tags[PROCESS_TAG])
        ):
            client.set_terminated(run.info.run_id, "KILLED")


def load_instructions(uri: str) -> str:
    """The text of a prompt in the registry; of a chat prompt, its system message.

    DSPy's description of the fields is left out, since it will write that again.
    """
    connect(must_exist=True)
    import mlflow

    with store_errors():
        template = mlflow.genai.load_prompt(uri, cache_ttl_seconds=0).template
    if isinstance(template, str):
        return template
    system = [turn for turn in template if turn["role"] == "system"] or template
    text = "\n\n".join(str(turn["content"]) for turn in system)
    _, rendered, instructions = text.partition(OBJECTIVE)
    return textwrap.dedent(instructions).strip() if rendered else text


def download_program(uri: str, folder: Path) -> Path:
    """Fetch the program of `runs:/RUN_ID`, `models:/NAME@ALIAS`, `/VERSION` or `/latest`."""
    connect(must_exist=True)
    import mlflow

    client = mlflow.MlflowClient()
    scheme, _, address = uri.partition(":/")
    with store_errors():
        if scheme == "runs":
            run_id = address.split("/")[0]
        elif "@" in address:
            run_id = client.get_model_version_by_alias(*address.split("@", 1)).run_id or ""
        else:
            name, _, version = address.partition("/")
            if version.lower() == "latest":
                version = _latest_version(name)
            run_id = client.get_model_version(name, version).run_id or ""
        return Path(client.download_artifacts(run_id, PROGRAM_ARTIFACT, str(folder)))


def _latest_version(name: str) -> str:
    import mlflow

    versions = mlflow.search_model_versions(filter_string=f"name = {name!r}")
    if not versions:
        raise InputError(f"MLflow has no version of the model {name!r}")
    return str(max(int(each.version) for each in versions))


@dataclass(frozen=True)
class TrackedRun:
    name: str
    run_id: str
    experiment_id: str
    chosen: bool
    params: dict[str, str]
    metrics: dict[str, float]


def read_compile(run_id: str | None = None) -> tuple[TrackedRun, list[TrackedRun]]:
    """Return a compile and its variants. With no id, the latest one that finished."""
    connect(must_exist=True)
    import mlflow

    client = mlflow.MlflowClient()

    def logged(run: mlflow.entities.Run) -> TrackedRun:
        info, data = run.info, run.data
        chosen = data.tags.get("chosen") == "true"
        return TrackedRun(
            info.run_name, info.run_id, info.experiment_id, chosen, data.params, data.metrics
        )

    with store_errors():
        if run_id:
            parent = client.get_run(run_id)
        else:
            experiment = client.get_experiment_by_name(experiment_name())
            finished = f"tags.`{KIND_TAG}` = 'compile' and attributes.status = 'FINISHED'"
            latest = None
            if experiment:
                latest = client.search_runs([experiment.experiment_id], finished, max_results=1)
            if not latest:
                raise InputError(f"no compile has finished in the experiment {experiment_name()!r}")
            parent = latest[0]
        children = client.search_runs(
            [parent.info.experiment_id],
            f"tags.`mlflow.parentRunId` = '{parent.info.run_id}'",
            order_by=["attributes.start_time"],
        )
    return logged(parent), [logged(child) for child in children]


def read_comparison(run: TrackedRun) -> dict[str, Any] | None:
    """None for a run that has none, such as an evaluation."""
    import mlflow

    with store_errors():
        listed = mlflow.MlflowClient().list_artifacts(run.run_id)
        if COMPARISON_ARTIFACT not in {artifact.path for artifact in listed}:
            return None
        folder = mlflow.get_run(run.run_id).info.artifact_uri
        comparison = mlflow.artifacts.load_dict(f"{folder}/{COMPARISON_ARTIFACT}")
    if comparison.get("version") == 1:
        return from_comparison_1(comparison)
    if comparison.get("version") != COMPARISON_VERSION:
        raise InputError(f"run {run.run_id} was logged by a newer spin-dspy: upgrade this one")
    return comparison


def from_comparison_1(comparison: dict[str, Any]) -> dict[str, Any]:
    """Version 1 had one table, and held no prompts or reasons. Only a prompt has a validation."""
    blank: dict[str, Any] = {"why": None, "url": None, "instructions": "", "demos": []}
    rows = [
        {**blank, **row, "kind": "prompt" if "validation_score" in row["other"] else "decider"}
        for row in comparison["rows"]
    ]
    return {**comparison, "version": COMPARISON_VERSION, "untuned": None, "rows": rows}


def prompt_url(uri: str) -> str:
    """Where MLflow's UI shows `prompts:/NAME/VERSION`: on the server, or under `compare --ui`."""
    name, _, version = uri.removeprefix(PROMPT_SCHEME).rpartition("/")
    return f"{server_address() or LOCAL_UI}/#/prompts/{name}?promptVersion={version}"


def server_address() -> str | None:
    """That of the tracking server, without its login. None for a store with no server."""
    store = tracking_uri()
    return without_login(store).rstrip("/") if store.startswith(("http://", "https://")) else None


def prompt_diff(variants: list[TrackedRun], first: str, second: str) -> list[str]:
    """Each name is that of one of the variants, or the run id of any compile's variant."""
    import mlflow

    ids = {variant.name: variant.run_id for variant in variants}

    def lines(name: str) -> list[str]:
        if name not in ids and not re.fullmatch("[0-9a-f]{32}", name):
            raise InputError(
                f"no variant is called {name!r}; there are: {', '.join(ids) or 'none'}"
            )
        with store_errors():
            run = mlflow.get_run(ids.get(name, name)).info
            listed = mlflow.MlflowClient().list_artifacts(run.run_id)
            if PROMPT_ARTIFACT not in {artifact.path for artifact in listed}:
                raise InputError(f"{name} has no prompt, since it called no model")
            folder = run.artifact_uri
            return mlflow.artifacts.load_text(f"{folder}/{PROMPT_ARTIFACT}").splitlines()

    return list(difflib.unified_diff(lines(first), lines(second), first, second, lineterm=""))
