"""A bench in MLflow: a parent run, and a child for each arm."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from spin_dspy.analysis.mcp_bench import TaskResult, summarise
from spin_dspy.mlflow_store import open_tracking, store_errors

EXPERIMENT = "spin-dspy-bench"
VERSION = 1


@contextmanager
def tracked_bench(settings: Mapping[str, object]) -> Iterator[str]:
    """Gives the parent run's id."""
    open_tracking(EXPERIMENT)
    import mlflow

    with store_errors(), mlflow.start_run(run_name="bench") as parent:
        mlflow.log_params(dict(settings))
        yield parent.info.run_id


def log_arm(arm: str, results: Sequence[TaskResult]) -> None:
    import mlflow

    tasks = [
        {**vars(result), "calls": [call.model_dump(mode="json") for call in result.calls]}
        for result in results
    ]
    with mlflow.start_run(run_name=arm, nested=True):
        mlflow.log_param("arm", arm)
        mlflow.log_metrics({k: v for k, v in summarise(results).items() if v is not None})
        mlflow.log_dict({"version": VERSION, "tasks": tasks}, "tasks.json")
