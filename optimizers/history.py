"""Reading earlier compiles back from MLflow."""

import difflib
import re
from dataclasses import dataclass

from spin_dspy.errors import InputError
from spin_dspy.mlflow_store import EXPERIMENT, KIND_TAG, PROMPT_ARTIFACT, connect, store_errors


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
