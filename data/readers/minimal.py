"""The minimal form: one JSON object a run, for logs from any agent."""

import re
from functools import lru_cache
from typing import Annotated, Any

import msgspec
from msgspec import UNSET, Struct, UnsetType

from spin_dspy.data.readers.collect import Reader
from spin_dspy.data.readers.found import (
    QUERY_KEYS,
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
    first_of,
    has,
    id_text,
    logged_step,
    output_text,
)
from spin_dspy.data.readers.keys import dependencies, references, renamed
from spin_dspy.data.readers.plan_files import planned_steps
from spin_dspy.data.runs import Label, Run, Status, StepRecord

FORMAT = "spin-run"
VERSION = 1

_STEP_LISTS = ("steps", "tasks", "subtasks", "plan")
# These belong in the steps.
_GRAPH_KEYS = ("dependencies", "depends_on", "edges", "links", "graph", "dag")
_LABEL_KEYS = {"covered_at", "answered_at", "needed", "goals", "unscored", "complete", "sure"}
_EMPTY_LABEL = (
    "an empty covered_at is read as a plan that never covers its query; "
    "if the row is unlabelled, set `labelled` to false"
)


class _Step(Struct):
    task: Annotated[Text, msgspec.Meta(min_length=1)]
    agent: str | None = None
    number: Any = None
    depends_on: Any = None
    expected_output: str | None = None
    tool: str | None = None
    args: Any = None
    output: Any = None
    error: Any = None
    grade: str | None = None
    seconds: float | None = None
    tokens: float | None = None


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
    context: Any = None
    inferred_dependencies: bool | None = None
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
    return (
        record.get("format") == FORMAT
        or has(record, "query", "steps")
        or has(record, "query", "draft")
    )


def _recognises_loosely(record: Record) -> bool:
    folded = _folded(record)
    return first_of(folded, QUERY_KEYS) is not None and first_of(folded, _STEP_LISTS) is not None


def _folded(record: Record) -> Record:
    return {_our_spelling(key): value for key, value in record.items()}


@lru_cache(maxsize=256)
def _our_spelling(key: str) -> str:
    """`Covered at`, `covered-at` and `coveredAt` are all `covered_at`."""
    return re.sub(r"[\s-]+|(?<=[a-z])(?=[A-Z])", "_", key.strip()).casefold()


def _as_ours(record: Record, warnings: list[str]) -> Record:
    """Spell the keys of the run and of its steps as ours are."""
    record = _folded(record)
    record["query"], listed = first_of(record, QUERY_KEYS), first_of(record, _STEP_LISTS)
    warnings += [
        f"`{key}` is not read: give each step its `depends_on`"
        for key in _GRAPH_KEYS
        if record.get(key)
    ]
    warnings += [
        f"`{key}` is not read: put its keys beside `query`"
        for key in ("label", "labels", "outcome")
        if isinstance(record.get(key), dict) and not _LABEL_KEYS.isdisjoint(record[key])
    ]
    if isinstance(listed, str):
        return record | {"steps": None, "draft": listed}
    if isinstance(listed, list):
        listed = [
            renamed(step, warnings) if isinstance(step, dict) else {"task": step} for step in listed
        ]
    return record | {"steps": listed}


def _read(record: Record, origin: Origin) -> list[FoundRun]:
    version = record.get("version")
    if record.get("format") == FORMAT and version not in (None, VERSION, str(VERSION)):
        raise Unreadable(
            f"{FORMAT} version {version}, but this release reads version {VERSION}: "
            "upgrade spin-dspy"
        )
    warnings: list[str] = []
    record = _as_ours(record, warnings)
    logged = msgspec.convert(record, _Run, strict=False)
    if logged.steps is None and logged.draft is not None:
        steps = planned_steps(logged.query, logged.draft, warnings)
    else:
        check_size(logged.query, len(logged.steps or ()))
        steps = _records(logged.steps or [], warnings)
    run = Run(
        logged.query,
        steps,
        source=logged.source or "",
        label=_label(logged, steps),
        already_cut=bool(logged.already_cut),
        synthetic=bool(logged.synthetic),
        answer=logged.answer,
        expected=logged.expected,
        context=output_text(logged.context),
        inferred_dependencies=bool(logged.inferred_dependencies),
    )
    if (
        origin.in_table
        and logged.covered_at is None
        and logged.labelled is None
        and not (logged.needed or logged.goals)
    ):
        warnings.append(_EMPTY_LABEL)
    # A copy may have been labelled, but a repeated trial may differ only in its time.
    unlabelled = {k: v for k, v in record.items() if v is not None and k not in _LABEL_KEYS}
    content, group = content_hash(unlabelled | {"labelled": None}), id_text(logged.scenario)
    return [FoundRun(run, content, id_text(logged.id), group=group, warnings=tuple(warnings))]


READER = Reader(_recognises, _read)
OTHER_KEYS = Reader(_recognises_loosely, _read)  # tried after the formats that use those keys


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
            step.model_dump(include=set(_Step.__struct_fields__) - {"number"}, exclude_none=True)
            for step in run.steps
        ],
        "answer": run.answer,
        "expected": run.expected,
        "context": run.context,
        "inferred_dependencies": run.inferred_dependencies or None,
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


def _records(steps: list[_Step], warnings: list[str]) -> list[StepRecord]:
    """Dependencies name the steps' own ids if they have such ids, and else count from 1."""
    named = [references(step.depends_on) for step in steps]
    positions = {id_text(step.number) or "": number for number, step in enumerate(steps, 1)}
    if "" in positions or not any(name in positions for names in named for name in names):
        counted = {str(number): number for number in range(1, len(steps) + 1)}
        if "" not in positions and any(name in counted for names in named for name in names):
            warnings.append("its dependencies name no step's id, so they are read as positions")
        positions = counted
    records = []
    for number, (step, names) in enumerate(zip(steps, named, strict=True), 1):
        if "0" in names and "0" not in positions:
            raise Unreadable(f"step {number} depends on step 0; count from 1")
        records.append(_record(number, step, dependencies(number, names, positions, warnings)))
    return records


def _record(number: int, step: _Step, depends_on: list[int]) -> StepRecord:
    return logged_step(
        step.output,
        step.error,
        ran=step.output is not None,
        number=number,
        task=step.task,
        agent=(step.agent or "").strip(),
        depends_on=depends_on,
        expected_output=step.expected_output or "",
        tool=step.tool,
        args=arguments(step.args),
        grade=_grade(number, step.grade) if step.grade else None,
        seconds=step.seconds,
        tokens=step.tokens,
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
