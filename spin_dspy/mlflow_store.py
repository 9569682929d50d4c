"""Where MLflow keeps its runs, and reading programs and compiles back from there."""

import difflib
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from spin_dspy.errors import InputError, without_login

EXPERIMENT = "spin-dspy"
PROGRAM_ARTIFACT = "spin.json"
PROMPT_ARTIFACT = "prompt.txt"
PROMPT_SCHEME = "prompts:/"
KIND_TAG = "spin.kind"  # compile or variant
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
        mlflow.MlflowClient()  # opens the store, so that its faults show here


def open_tracking(experiment: str = EXPERIMENT) -> None:
    """Point MLflow at MLFLOW_TRACKING_URI, or at mlflow.db in the working folder."""
    connect()
    import mlflow

    with store_errors():
        mlflow.set_experiment(experiment)


def load_instructions(uri: str) -> str:
    """The text of a prompt in the registry; of a chat prompt, its system message."""
    connect(must_exist=True)
    import mlflow

    with store_errors():
        template = mlflow.genai.load_prompt(uri).template
    if isinstance(template, str):
        return template
    system = [turn for turn in template if turn["role"] == "system"] or template
    return "\n\n".join(str(turn["content"]) for turn in system)


def download_program(uri: str, folder: Path) -> Path:
    """Fetch the program of `runs:/RUN_ID`, `models:/NAME@ALIAS` or `models:/NAME/VERSION`."""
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
            run_id = client.get_model_version(name, version).run_id or ""
        return Path(client.download_artifacts(run_id, PROGRAM_ARTIFACT, str(folder)))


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
            experiment = client.get_experiment_by_name(EXPERIMENT)
            finished = f"tags.`{KIND_TAG}` = 'compile' and attributes.status = 'FINISHED'"
            latest = experiment and client.search_runs(
                [experiment.experiment_id], finished, max_results=1
            )
            if not latest:
                raise InputError("no compile has finished in this MLflow store yet")
            parent = latest[0]
        children = client.search_runs(
            [parent.info.experiment_id],
            f"tags.`mlflow.parentRunId` = '{parent.info.run_id}'",
            order_by=["attributes.start_time"],
        )
    return logged(parent), [logged(child) for child in children]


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
            folder = mlflow.get_run(ids.get(name, name)).info.artifact_uri
            return mlflow.artifacts.load_text(f"{folder}/{PROMPT_ARTIFACT}").splitlines()

    return list(difflib.unified_diff(lines(first), lines(second), first, second, lineterm=""))
