"""The minimal form: one JSON object a run, for logs from any agent."""

from typing import Annotated, Any

import msgspec
from msgspec import UNSET, Struct, UnsetType

from spin_dspy.data.readers.found import (
    STATUSES,
    FoundRun,
    Id,
    Record,
    Text,
    Unreadable,
    arguments,
    check_size,
    checked_step,
    content_hash,
    id_text,
    output_text,
)
from spin_dspy.data.runs import Label, Run, State, Status, StepRecord
from spin_dspy.data.tool_errors import hidden_error

FORMAT = "spin-run"
VERSION = 1


class _Step(Struct):
    task: Annotated[Text, msgspec.Meta(min_length=1)]
    agent: str | None = None
    depends_on: list[int] | None = None
    expected_output: str | None = None
    tool: str | None = None
    args: Record | str | None = None
    output: Any = None
    error: str | None = None
    grade: str | None = None


class _Run(Struct):
    query: Text
    steps: list[_Step]
    id: Id = None
    scenario: Id = None
    source: str | None = None
    synthetic: bool | None = None
    already_cut: bool | None = None
    answer: str | None = None
    expected: str | None = None
    covered_at: int | UnsetType | None = UNSET
    answered_at: int | UnsetType | None = UNSET
    needed: frozenset[int] | None = None
    goals: frozenset[int] | None = None
    unscored: frozenset[int] | None = None
    complete: bool | None = None
    sure: bool | None = None
    labelled: bool | None = None  # a table cannot leave out `covered_at` in some rows only


def read_minimal(record: Record) -> FoundRun:
    version = record.get("version")
    if record.get("format") == FORMAT and version not in (None, VERSION, str(VERSION)):
        raise Unreadable(
            f"{FORMAT} version {version}, but this release reads version {VERSION}: "
            "upgrade spin-dspy"
        )
    logged = msgspec.convert(record, _Run, strict=False)
    check_size(logged.query, len(logged.steps))
    steps = [_record(number, step) for number, step in enumerate(logged.steps, 1)]
    run = Run(
        logged.query,
        steps,
        source=logged.source or "",
        label=_label(logged, steps),
        already_cut=bool(logged.already_cut),
        synthetic=bool(logged.synthetic),
        answer=logged.answer,
        expected=logged.expected,
    )
    run_id = id_text(logged.id)
    content = content_hash((run_id, logged.source, logged.query, logged.steps, logged.answer))
    return FoundRun(run, content, run_id, group=id_text(logged.scenario))


def as_minimal(run: Run) -> Record:
    """Give a run in the minimal form, ready for `json.dumps`."""
    row: Record = {
        "format": FORMAT,
        "version": VERSION,
        "id": run.name,
        "query": run.query,
        "scenario": run.scenario,
        "source": run.source,
        "synthetic": run.synthetic,
        "already_cut": run.already_cut,
        "steps": [
            step.model_dump(include=set(_Step.__struct_fields__), exclude_none=True)
            for step in run.steps
        ],
        "answer": run.answer,
        "expected": run.expected,
        "labelled": run.label is not None,
    }
    row = {key: value for key, value in row.items() if value not in (None, "")}
    if run.label:
        row["covered_at"] = run.covered_at
        for name in ("needed", "goals", "unscored"):
            if numbers := getattr(run.label, name):
                row[name] = sorted(numbers)
        if run.label.needed:
            row["complete"] = run.label.complete
    if run.label and run.label.answer_judged:
        row["answered_at"] = run.answered_at
    return row


def _record(number: int, step: _Step) -> StepRecord:
    if step.depends_on and min(step.depends_on) < 1:
        raise Unreadable(f"step {number} depends on step {min(step.depends_on)}; count from 1")
    output = output_text(step.output)
    error = step.error or hidden_error(output)
    state: State = "failed" if error else "planned" if output is None else "done"
    return checked_step(
        {
            "number": number,
            "task": step.task,
            "agent": step.agent or "",
            "depends_on": step.depends_on or [],
            "expected_output": step.expected_output or "",
            "tool": step.tool,
            "args": arguments(step.args),
            "state": state,
            "output": output,
            "error": error,
            "grade": _grade(number, step.grade) if step.grade else None,
            "seconds": None,
        }
    )


def _grade(number: int, logged: str) -> Status:
    grade = STATUSES.get(logged) or STATUSES.get(logged.strip().casefold().replace("_", " "))
    if grade is None:
        raise Unreadable(f"step {number} has the grade {logged!r}; use {', '.join(STATUSES)}")
    return grade


def _label(logged: _Run, steps: list[StepRecord]) -> Label | None:
    no_prefix = logged.covered_at is UNSET or (
        logged.covered_at is None and logged.labelled is False
    )
    if no_prefix and not (logged.needed or logged.goals or logged.complete is False):
        return None
    label = Label(
        logged.covered_at or None,
        logged.answered_at or None,
        sure=logged.sure is not False,
        answer_judged=logged.answered_at is not UNSET or all(s.output is None for s in steps),
        needed=logged.needed or None,
        goals=logged.goals or None,
        unscored=logged.unscored or frozenset(),
        complete=logged.complete is not False,
    )
    for name in ("covered_at", "answered_at", "needed", "goals", "unscored"):
        value = getattr(logged, name)
        for step in [value] if isinstance(value, int) else value or ():
            if not 1 <= step <= len(steps):
                verb = "is" if isinstance(value, int) else "holds"
                raise Unreadable(f"{name} {verb} {step}, but the plan has steps 1 to {len(steps)}")
    return label.for_plan(steps)
