"""Where MLflow keeps its runs, and reading programs and compiles back from there."""

import difflib
import logging
import os
import re
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from spin_dspy.errors import InputError, without_login
from spin_dspy.mlflow_database import create_if_blank

EXPERIMENT = "spin-dspy"
PROGRAM_ARTIFACT = "spin.json"
PROMPT_ARTIFACT = "prompt.txt"
COMPARISON_ARTIFACT = "comparison.json"
COMPARISON_VERSION = 1
PAGE_ARTIFACT = "comparison.html"
PROMPT_SCHEME = "prompts:/"
KIND_TAG = "spin.kind"  # compile, variant or evaluation
CATALOG_VARIABLE = "SPIN_DSPY_CATALOG"
# In a system message that DSPy has rendered, the instructions follow this.
OBJECTIVE = "In adhering to this structure, your objective is: "
DEFAULT_DATABASE = Path("mlflow.db")

# Without these, MLflow waits on look-ups where there is no network, and for minutes on a dead
# server. They take effect only if set before it is imported.
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("MLFLOW_MODEL_CATALOG_URI", "")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")


def tracking_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{DEFAULT_DATABASE.resolve()}"


@contextmanager
def store_errors() -> Iterator[None]:
    """Turn MLflow's and its database's errors into one that names the cause, less any password."""
    from mlflow.exceptions import MlflowException
    from sqlalchemy.exc import SQLAlchemyError

    try:
        yield
    except (MlflowException, SQLAlchemyError) as error:
        message = f"MLflow at {tracking_uri()}: {str(error).splitlines()[0][:400]}"
        raise InputError(without_login(message)) from None
    except ModuleNotFoundError as error:  # a database's driver, or an artifact store's client
        message = f"MLflow at {tracking_uri()} needs the package {error.name}: install it"
        if error.name == "psycopg":
            message += " with the postgres extra, pip install '.[postgres]' in the checkout"
        raise InputError(without_login(message)) from None


def connect(must_exist: bool = False) -> None:
    if must_exist and not (os.environ.get("MLFLOW_TRACKING_URI") or DEFAULT_DATABASE.exists()):
        raise InputError(
            f"there is no {DEFAULT_DATABASE} in this folder: run `spin-dspy compile` or "
            "`spin-dspy demo` here first, or set MLFLOW_TRACKING_URI"
        )
    import mlflow

    logging.getLogger("mlflow").setLevel(logging.ERROR)
    uri = tracking_uri()
    chosen = os.environ.get("MLFLOW_TRACKING_URI")
    mlflow.set_tracking_uri(uri)
    if not chosen:
        # MLflow exports its choice, which would then pass for the user's in another folder.
        os.environ.pop("MLFLOW_TRACKING_URI", None)
    with store_errors():
        if uri.startswith("sqlite:///") and not re.search("[?]|:memory:", uri):
            create_if_blank(Path(uri.removeprefix("sqlite:///")))
        mlflow.MlflowClient()  # opens the store, so that its faults show here


def open_tracking(experiment: str = EXPERIMENT) -> None:
    """Point MLflow at MLFLOW_TRACKING_URI, or at mlflow.db in the working folder."""
    connect()
    import mlflow

    with store_errors():
        mlflow.set_experiment(experiment_name(experiment))


def experiment_name(default: str = EXPERIMENT) -> str:
    """Databricks takes only an absolute path."""
    folder = "/Shared/" * tracking_uri().startswith("databricks")
    return os.environ.get("MLFLOW_EXPERIMENT_NAME") or folder + default


def registry_name(name: str) -> str:
    """Unity Catalog wants a catalog and a schema before a name, and no punctuation in it."""
    import mlflow

    if not mlflow.get_registry_uri().startswith("databricks-uc"):
        return name
    if not re.fullmatch(r"[^.]+\.[^.]+", schema := os.environ.get(CATALOG_VARIABLE, "")):
        raise InputError(f"to register in Unity Catalog, set {CATALOG_VARIABLE} to CATALOG.SCHEMA")
    return f"{schema}.{re.sub('[.-]', '_', name)}"


@contextmanager
def started_run(name: str, kind: str, params: Mapping[str, Any]) -> Iterator[str]:
    """Yield a new run's id. A caller's own run and experiment are active again afterwards."""
    callers = os.environ.get("MLFLOW_EXPERIMENT_ID")  # which `mlflow.set_experiment` exports
    open_tracking()
    import mlflow

    nested = mlflow.active_run() is not None
    try:
        with (
            store_errors(),
            mlflow.start_run(run_name=name, nested=nested, tags={KIND_TAG: kind}) as run,
        ):
            mlflow.log_params(dict(params))
            yield run.info.run_id
    finally:
        if callers:
            with suppress(mlflow.MlflowException):  # it may be another store's
                mlflow.set_experiment(experiment_id=callers)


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

    # The one filter that every registry takes. Unity Catalog has no stages, and cannot sort.
    versions = mlflow.search_model_versions(filter_string=f"name = {name!r}")
    if not versions:
        raise InputError(f"MLflow has no version of the model {name!r}")
    return str(max(int(each.version) for each in versions))


@dataclass(frozen=True)
class LoggedRun:
    name: str
    run_id: str
    experiment_id: str
    chosen: bool
    params: dict[str, str]
    metrics: dict[str, float]


def read_compile(run_id: str | None = None) -> tuple[LoggedRun, list[LoggedRun]]:
    """Return a compile and its variants. With no id, the latest one that finished."""
    connect(must_exist=True)
    import mlflow

    client = mlflow.MlflowClient()

    def logged(run: mlflow.entities.Run) -> LoggedRun:
        info, data = run.info, run.data
        chosen = data.tags.get("chosen") == "true"
        return LoggedRun(
            info.run_name, info.run_id, info.experiment_id, chosen, data.params, data.metrics
        )

    with store_errors():
        if run_id:
            parent = client.get_run(run_id)
        else:
            experiment = client.get_experiment_by_name(experiment_name())
            finished = f"tags.`{KIND_TAG}` = 'compile' and attributes.status = 'FINISHED'"
            latest = experiment and client.search_runs(
                [experiment.experiment_id], finished, max_results=1
            )
            if not latest:
                raise InputError(f"no compile has finished in the experiment {experiment_name()!r}")
            parent = latest[0]
        children = client.search_runs(
            [parent.info.experiment_id],
            f"tags.`mlflow.parentRunId` = '{parent.info.run_id}'",
            order_by=["attributes.start_time"],
        )
    return logged(parent), [logged(child) for child in children]


def read_comparison(run: LoggedRun) -> dict[str, Any] | None:
    """None for a run that has none, such as a compile by version 1."""
    import mlflow

    with store_errors():
        listed = mlflow.MlflowClient().list_artifacts(run.run_id)
        if COMPARISON_ARTIFACT not in {artifact.path for artifact in listed}:
            return None
        folder = mlflow.get_run(run.run_id).info.artifact_uri
        comparison = mlflow.artifacts.load_dict(f"{folder}/{COMPARISON_ARTIFACT}")
    if comparison.get("version") != COMPARISON_VERSION:
        raise InputError(f"run {run.run_id} was logged by a newer spin-dspy: upgrade this one")
    return comparison


def prompt_diff(variants: list[LoggedRun], first: str, second: str) -> list[str]:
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
