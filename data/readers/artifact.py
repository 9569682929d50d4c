"""The SPIN paper's artifact: trajectories, and what `plan/` and `exp/` add to them."""

import re
from collections import Counter
from typing import Any

import msgspec
from msgspec import Struct

from spin_dspy.data.readers.found import (
    STATUSES,
    FoundRun,
    Id,
    Record,
    Text,
    check_size,
    content_hash,
    id_text,
    output_text,
)
from spin_dspy.data.runs import Run, StepRecord

GRADED_ERROR = "Task Status: Error"  # a step's `error` where its review gives this for a grade

_STATUS = re.compile(rf"Task Status:\s*({'|'.join(STATUSES)}|error)?", re.IGNORECASE)
_NOT_TOOLS = ("", "Finish", "Self-Ask")


class _Action(Struct):
    action: Any = None


class _ModelStats(Struct):
    api_calls: float | None = None
    tokens_sent: float | None = None
    tokens_received: float | None = None


class _Info(Struct):
    model_stats: _ModelStats | None = None


class _Logs(Struct):
    reviews: list[Any] | None = None
    actions: list[_Action] | None = msgspec.field(default=None, name="trajectroy_log")  # sic
    info: _Info | None = None


class _Step(Struct):
    task_description: Text
    agent_name: str | None = None
    response: Any = None
    logs: _Logs | str | list[Any] | None = None


class _Trajectory(Struct):
    text: Text
    trajectory: list[_Step]
    id: Id = None


class _Planning(Struct):
    elapsed_seconds: float | None = None
    total_input_tokens: float | None = None
    total_generated_tokens: float | None = None


def read_trajectory(record: Record) -> FoundRun:
    logged = msgspec.convert(record, _Trajectory, strict=False)
    check_size(logged.text, len(logged.trajectory))
    steps = []
    effort: Counter[str] = Counter()
    for number, step in enumerate(logged.trajectory, 1):
        logs = step.logs if isinstance(step.logs, _Logs) else _Logs()
        status = _first_status(logs.reviews or [])
        steps.append(
            StepRecord(
                number=number,
                task=step.task_description.strip(),
                agent=(step.agent_name or "").strip(),
                state="failed" if status == "error" else "done",
                output=output_text(step.response),
                error=GRADED_ERROR if status == "error" else None,
                grade=STATUSES.get(status),
            )
        )
        effort.update(_effort(logs))
    run = Run(logged.text, steps, effort=dict(effort))
    content = content_hash((logged.text, logged.trajectory))
    return FoundRun(run, content, scenario_id=id_text(logged.id))


def add_plan(run: Run, plan: Run) -> bool:
    """Give the steps their dependencies and expected outputs, if this is the plan that ran."""
    if [step.task.split() for step in plan.steps] != [step.task.split() for step in run.steps]:
        return False
    run.steps = [
        step.model_copy(
            update={"depends_on": planned.depends_on, "expected_output": planned.expected_output}
        )
        for step, planned in zip(run.steps, plan.steps, strict=True)
    ]
    return True


def add_planning_effort(run: Run, record: object) -> None:
    """Add a file of `exp/`: the tokens spent on planning, and the elapsed time."""
    planning = msgspec.convert(record, _Planning, strict=False)
    effort = dict(run.effort)
    for name, amount in (
        ("tokens_sent", planning.total_input_tokens),
        ("tokens_received", planning.total_generated_tokens),
        ("seconds", planning.elapsed_seconds),
    ):
        if amount is not None:
            effort[name] = effort.get(name, 0) + amount
    run.effort = effort


def _first_status(reviews: list[Any]) -> str:
    for review in reviews:
        if match := _STATUS.search(str(review)):
            return (match[1] or "").casefold()
    return ""


def _effort(logs: _Logs) -> dict[str, float]:
    stats = (logs.info and logs.info.model_stats) or _ModelStats()
    return {
        "tool_calls": sum(
            isinstance(entry.action, str) and entry.action.strip() not in _NOT_TOOLS
            for entry in logs.actions or []
        ),
        "api_calls": stats.api_calls or 0,
        "tokens_sent": stats.tokens_sent or 0,
        "tokens_received": stats.tokens_received or 0,
    }
