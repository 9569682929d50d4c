"""The minimal form: one JSON object a run, for logs from any agent."""

from typing import Annotated, Any

import msgspec
from msgspec import UNSET, Struct, UnsetType

from spin_dspy.data.readers.collect import Reader
from spin_dspy.data.readers.found import (
    STATUSES,
    FoundRun,
    Id,
    Origin,
    Record,
    Text,
    Unreadable,
    arguments,
    check_size,
    content_hash,
    has,
    id_text,
    logged_step,
)
from spin_dspy.data.readers.plan_files import planned_steps
from spin_dspy.data.runs import Label, Run, Status, StepRecord

FORMAT = "spin-run"
VERSION = 1

_EMPTY_LABEL = (
    "an empty covered_at is read as a plan that never covers its query; "
    "if the row is unlabelled, set `labelled` to false"
)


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
    steps: list[_Step] | None = None
    draft: str | None = None  # the plan as text, in place of `steps`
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


def _recognises(record: Record) -> bool:
    is_ours = record.get("format") == FORMAT
    return is_ours or has(record, "query", "steps") or has(record, "query", "draft")


def _read(record: Record, origin: Origin) -> list[FoundRun]:
    version = record.get("version")
    if record.get("format") == FORMAT and version not in (None, VERSION, str(VERSION)):
        raise Unreadable(
            f"{FORMAT} version {version}, but this release reads version {VERSION}: "
            "upgrade spin-dspy"
        )
    logged = msgspec.convert(record, _Run, strict=False)
    if logged.steps is None and logged.draft is not None:
        steps = planned_steps(logged.query, logged.draft)
    else:
        check_size(logged.query, len(logged.steps or ()))
        steps = [_record(number, step) for number, step in enumerate(logged.steps or (), 1)]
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
    content = content_hash(
        (run_id, logged.source, logged.query, logged.steps or logged.draft, logged.answer)
    )
    found = FoundRun(run, content, run_id, group=id_text(logged.scenario))
    if origin.in_table and logged.covered_at is None and logged.labelled is None:
        found.warnings = (_EMPTY_LABEL,)
    return [found]


READER = Reader(_recognises, _read)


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
    return logged_step(
        step.output,
        step.error,
        ran=step.output is not None,
        number=number,
        task=step.task,
        agent=step.agent or "",
        depends_on=step.depends_on or [],
        expected_output=step.expected_output or "",
        tool=step.tool,
        args=arguments(step.args),
        grade=_grade(number, step.grade) if step.grade else None,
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
