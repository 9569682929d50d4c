"""The minimal form: one JSON object a run, for logs from any agent."""

import re
from functools import lru_cache
from typing import Any

import msgspec
from msgspec import Struct

from spin_dspy.data.context import as_context
from spin_dspy.data.outcomes import LABEL_COLUMNS, label_in
from spin_dspy.data.readers.logged_steps import run_of_rows, run_of_text
from spin_dspy.data.readers.records import (
    QUERY_KEYS,
    Id,
    Location,
    LoggedRun,
    Reader,
    Record,
    Text,
    Unreadable,
    content_hash,
    first_of,
    has,
    id_text,
)
from spin_dspy.data.runs import Label, Run, StepRecord

FORMAT = "spin-run"
VERSION = 1

_PLAN_KEYS = ("steps", "tasks", "subtasks", "plan", "draft")
_STEP_FIELDS = set(StepRecord.model_fields) - {"number", "state"}
# These belong in the steps.
_GRAPH_KEYS = ("dependencies", "depends_on", "edges", "links", "graph", "dag")
_LABEL_KEYS = {"covered_at", "answered_at", "needed", "goals", "unscored", "complete", "sure"}
_EMPTY_LABEL = (
    "an empty covered_at is read as a plan that never covers its query; "
    "if the row is unlabelled, set `labelled` to false"
)


class _Run(Struct):
    query: Text
    steps: list[Any] | str
    id: Id = None
    scenario: Id = None
    source: str | None = None
    synthetic: bool | None = None
    already_cut: bool | None = None
    answer: str | None = None
    context: Any = None
    inferred_dependencies: bool | None = None
    tool_loop: bool | None = None
    expected: str | None = None
    labelled: bool | None = None  # a table cannot leave out `covered_at` in some rows only


def _recognises(record: Record) -> bool:
    has_plan = has(record, "steps") or has(record, "draft")
    return record.get("format") == FORMAT or (has(record, "query") and has_plan)


def _recognises_loosely(record: Record) -> bool:
    folded = _folded(record)
    return first_of(folded, QUERY_KEYS) is not None and first_of(folded, _PLAN_KEYS) is not None


def _folded(record: Record) -> Record:
    return {_our_spelling(key): value for key, value in record.items()}


@lru_cache(maxsize=256)
def _our_spelling(key: str) -> str:
    """`Covered at`, `covered-at` and `coveredAt` are all `covered_at`."""
    return re.sub(r"[\s-]+|(?<=[a-z])(?=[A-Z])", "_", key.strip()).casefold()


def _as_ours(record: Record, warnings: list[str]) -> Record:
    """Spell the run's keys as ours are."""
    record = _folded(record)
    record["query"], record["steps"] = first_of(record, QUERY_KEYS), first_of(record, _PLAN_KEYS)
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
    return record


def _read(record: Record, origin: Location) -> list[LoggedRun]:
    version = record.get("version")
    if record.get("format") == FORMAT and version not in (None, VERSION, str(VERSION)):
        raise Unreadable(
            f"{FORMAT} version {version}, but this release reads version {VERSION}: "
            "upgrade spin-dspy"
        )
    warnings: list[str] = []
    record = _as_ours(record, warnings)
    logged = msgspec.convert(record, _Run, strict=False)
    if isinstance(logged.steps, str):
        run = run_of_text(logged.query, logged.steps, warnings)
    else:
        run = run_of_rows(logged.query, logged.steps, warnings)
    run.source = logged.source or ""
    run.label = _label(record, logged.labelled, run.steps)
    run.already_cut, run.synthetic = bool(logged.already_cut), bool(logged.synthetic)
    run.answer, run.expected = logged.answer, logged.expected
    run.context = as_context(logged.context) or None
    run.inferred_dependencies |= bool(logged.inferred_dependencies)
    run.tool_loop = bool(logged.tool_loop)
    is_empty = "covered_at" in record and not any(map(record.get, LABEL_COLUMNS))
    if origin.in_table and is_empty and logged.labelled is None:
        warnings.append(_EMPTY_LABEL)
    # A copy may have been labelled, but a repeated trial may differ only in its time.
    unlabelled = {k: v for k, v in record.items() if v is not None and k not in _LABEL_KEYS}
    content, group = content_hash(unlabelled | {"labelled": None}), id_text(logged.scenario)
    return [LoggedRun(run, content, id_text(logged.id), group=group, warnings=warnings)]


READER = Reader(_recognises, _read)
OTHER_KEYS = Reader(_recognises_loosely, _read)  # tried after the formats that use those keys


def as_minimal(run: Run) -> Record:
    """Give a run in the minimal form, ready for `json.dumps`.

    Args:
        run: Its label, context and outputs are kept. Its effort and logged grade are not.

    >>> as_minimal(Run("Is pump 7 hot?", [StepRecord(number=1, task="Read it", agent="")]))["query"]
    'Is pump 7 hot?'
    """
    row: Record = {
        "format": FORMAT,
        "version": VERSION,
        "id": run.name,
        "query": run.query,
        "scenario": run.scenario,
        "source": run.source,
        "synthetic": run.synthetic,
        "already_cut": run.already_cut,
        "steps": [step.model_dump(include=_STEP_FIELDS, exclude_none=True) for step in run.steps],
        "answer": run.answer,
        "expected": run.expected,
        "context": run.context,
        "inferred_dependencies": run.inferred_dependencies or None,
        "tool_loop": run.tool_loop or None,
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


def _label(record: Record, labelled: bool | None, steps: list[StepRecord]) -> Label | None:
    """Read the label's keys as a row of an outcomes file."""
    # pandas writes NaN for a missing value.
    row = {key: record[key] for key in record.keys() & _LABEL_KEYS if str(record[key]) != "nan"}
    has_answers = "answered_at" in row or all(step.output is None for step in steps)
    label = label_in(row, has_answers) if row else None
    if label is None or (labelled is False and not label.last_step):
        return None
    if label.last_step > len(steps):
        raise Unreadable(f"its label names step {label.last_step}; it has steps 1 to {len(steps)}")
    return label.for_plan(steps)
