"""The SPIN paper's artifact: `trajectory/`, with `plan/` and `exp/` beside it, each by arm.

Our model-labelled outcomes for it are bundled, so that it needs no `--outcomes`.
"""

import os
import re
from collections import Counter, defaultdict
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from spin_dspy.data.log_summary import Logs
from spin_dspy.data.outcomes import plan_hash, read_rows, text_hash
from spin_dspy.data.readers import sources
from spin_dspy.data.readers.plan_files import read_plan_file
from spin_dspy.data.readers.records import (
    STATUSES,
    Id,
    Location,
    LoggedRun,
    Reader,
    Record,
    Text,
    Unreadable,
    check_size,
    content_hash,
    has,
    id_text,
    output_text,
)
from spin_dspy.data.runs import Label, Run, StepRecord
from spin_dspy.errors import InputError

BUNDLED = Path(__file__).with_name("artifact_labels.jsonl")
LABELLED_BY = "bundled (model-labelled)"
GRADED_ERROR = "Task Status: Error"  # a step's `error` where its review gives this for a grade

_STATUS = re.compile(rf"Task Status:\s*({'|'.join(STATUSES)}|error)?", re.IGNORECASE)
_IN_ARM = re.compile(r"/(?P<arm>\[[^/\]]+\](?P<model>Model_[^/]+))/(?:Q_[^/]+/)?(?P<file>[^/]+)$")
_TRAJECTORY = re.compile(r"(Q_.+)_trajectory\.json")
_TIMING = "_time_token.txt"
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


def _recognises(record: Record) -> bool:
    return has(record, "text", "trajectory") or str(record.get("text_file")).endswith(_TIMING)


def _read(record: Record, _: Location) -> list[LoggedRun]:
    if not has(record, "trajectory"):
        return []  # a timing file, which `join` reads with its trajectory
    logged = msgspec.convert(record, _Trajectory, strict=False)
    check_size(logged.text, len(logged.trajectory))
    steps = []
    effort: Counter[str] = Counter()
    for number, step in enumerate(logged.trajectory, 1):
        logs = step.logs if isinstance(step.logs, _Logs) else _Logs()
        status = _first_status(logs.reviews or [])
        spent = _effort(logs)
        steps.append(
            StepRecord(
                number=number,
                task=step.task_description.strip(),
                agent=(step.agent_name or "").strip(),
                depends_on=[number - 1] if number > 1 else [],  # until its plan says otherwise
                state="failed" if status == "error" else "done",
                output=output_text(step.response),
                error=GRADED_ERROR if status == "error" else None,
                grade=STATUSES.get(status),
                tokens=spent["tokens_sent"] + spent["tokens_received"] or None,
            )
        )
        effort.update(spent)
    run = Run(logged.text, steps, effort=dict(effort), inferred_dependencies=len(steps) > 1)
    content = content_hash(record)
    return [LoggedRun(run, content, scenario_id=id_text(logged.id))]


READER = Reader(_recognises, _read)


def join(runs: list[LoggedRun], logs: Logs, bundled_labels: bool) -> list[LoggedRun]:
    """Look beside `trajectory/` for each run's plan and timing, even if only it was given.

    Return the runs without those plans, which are no runs of their own.
    """
    executed_plans = set()
    for logged in runs:
        if bundled_labels:
            _add_bundled_label(logged)
        path = logged.origin.path
        place = _IN_ARM.search(path) if "]Model_" in path else None
        if place is None:
            continue
        logged.arm = path[: place.end("arm")]
        logged.run.already_cut |= place["arm"].upper().startswith("[SPIN")
        question = _TRAJECTORY.fullmatch(place["file"])
        if question is None:
            continue
        root, stem = _root(logged.arm), f"{place['arm']}/{place['model']}_{question[1]}"
        plan, timing = f"{root}/plan/{stem}_plan.txt", f"{root}/exp/{stem}{_TIMING}"
        if _add_plan(logged.run, plan):
            executed_plans.add(plan)
        if os.path.exists(timing):
            try:
                _add_timing(logged.run, timing)
            except (Unreadable, msgspec.ValidationError, OSError) as error:
                logs.skip(timing, error)
    return [logged for logged in runs if logged.origin.path not in executed_plans]


def scenario_files(runs: list[LoggedRun]) -> list[str]:
    """The artifact's files of expected behaviour, for the trajectories among these runs."""
    roots = {_root(logged.arm) for logged in runs if logged.arm and logged.run.executed}
    return list(filter(os.path.exists, (f"{root}/all_utterance.jsonl" for root in sorted(roots))))


def _root(arm: str) -> str:
    return os.path.dirname(os.path.dirname(arm))


def _add_plan(run: Run, path: str) -> bool:
    """Give the steps their dependencies and expected outputs, if this is the plan that ran."""
    try:
        plan = read_plan_file(sources.text_record(path), Location(path))[0].run
    except (Unreadable, InputError, OSError):
        return False
    if [step.task.split() for step in plan.steps] != [step.task.split() for step in run.steps]:
        return False
    run.steps = [
        step.model_copy(
            update={"depends_on": planned.depends_on, "expected_output": planned.expected_output}
        )
        for step, planned in zip(run.steps, plan.steps, strict=True)
    ]
    run.inferred_dependencies = False
    return True


def _add_timing(run: Run, path: str) -> None:
    """Add a file of `exp/`: the tokens spent on planning, and the elapsed time."""
    record = sources.decode(sources.text_record(path)["content"].encode())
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


def _add_bundled_label(found: LoggedRun) -> None:
    """A rerun has the same file name as the run that we labelled, so the hashes must match too."""
    run, file_name = found.run, found.origin.path.rpartition("/")[2]
    if run.label or "Q_" not in file_name:
        return
    if rows := _bundled().get((file_name, plan_hash(run))):
        outputs = outputs_hash(run)
        row = max(
            rows, key=lambda r: (found.origin.path.endswith(r["run"]), r["outputs_hash"] == outputs)
        )
        # The same plan run again covers the query at the same step, but may answer it elsewhere.
        judged = row["outputs_hash"] == outputs
        answered_at = row["answered_at"] if judged else None
        run.label = Label(row["covered_at"], answered_at, row["sure"], LABELLED_BY, judged)


@cache
def _bundled() -> dict[tuple[str, str], list[Record]]:
    rows = defaultdict(list)
    for _, row in read_rows(BUNDLED):
        rows[row["run"].rpartition("/")[2], row["plan_hash"]].append(row)
    return rows


def outputs_hash(run: Run) -> str:
    return text_hash(step.output or "" for step in run.steps)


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
