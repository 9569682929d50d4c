"""A run as an MLflow trace, with one span for each step."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mlflow

from spin_dspy.execution.records import LiveRecord, LiveRun, cut_to

MAX_OUTPUT = 10_000


class Trace:
    def __init__(self, root: Any) -> None:
        self._root = root
        self._open: dict[int, Any] = {}

    def add_step(self, record: LiveRecord) -> None:
        if record.number not in self._open:
            self._open[record.number] = mlflow.start_span_no_context(
                f"step {record.number}",
                span_type="TOOL",
                parent_span=self._root,
                inputs={"task": record.task, "agent": record.agent},
            )
        if record.state != "running":
            self._open.pop(record.number).end(
                outputs={"output": cut_to(record.text, MAX_OUTPUT), "error": record.error},
                attributes={"state": record.state, "tool": record.tool, "args": record.args},
                status="ERROR" if record.state == "failed" else "OK",
            )

    def end(self, run: LiveRun, cites: list[int]) -> None:
        self._root.set_outputs({"id": run.id, "answer": run.answer, "cites": cites})


@contextmanager
def traced(query: str) -> Iterator[Trace]:
    """Trace to MLflow's active experiment."""
    with mlflow.start_span("spin.run", span_type="AGENT") as root:
        root.set_inputs({"query": query})
        yield Trace(root)
