"""The shadow log: whole plans, each with the cut that would have been made, or was.

A row is a run in the minimal form, with the decision beside it. Rows with no `shadow_version` are
of version 1, which has only `would_keep`, `would_skip` and `applied`.
"""

import json
import logging
import os
import uuid
from dataclasses import replace
from pathlib import Path

import msgspec
from filelock import FileLock

from spin_dspy.data.readers import minimal
from spin_dspy.data.readers.records import (
    Id,
    Location,
    LoggedRun,
    Reader,
    Record,
    Unreadable,
    has,
    id_text,
)
from spin_dspy.data.runs import Decision, Run

VERSION = 2
LOCK_SECONDS = 2.0

logger = logging.getLogger(__name__)


class _Row(msgspec.Struct):
    would_skip: list[int]
    applied: bool = False
    shadow_version: int = 1
    decider: str = ""
    reasons: dict[int, str] = {}
    why_whole: str | None = None
    held_by: int | None = None
    cost: dict[str, float] = {}
    effort: dict[str, float] = {}
    run_id: Id = None
    run_folder: str | None = None


def log_shadow(path: Path, run: Run, **ids: str | None) -> None:
    """Append a run that has a `decision`. `ids` say which of a runner's own runs it is."""
    decision = run.decision
    assert decision
    named = replace(run, name=f"shadow-{uuid.uuid4().hex[:12]}", source="shadow")
    kept = [step.number for step in run.steps if step.number not in decision.skipped]
    row = minimal.as_minimal(named) | {
        "shadow_version": VERSION,
        **ids,
        "would_keep": max(kept, default=0),
        "would_skip": list(decision.skipped),
        "applied": decision.applied,
        "decider": decision.decider,
        "reasons": decision.skipped,
        "why_whole": decision.why_whole,
        "held_by": decision.held_by,
        "cost": decision.cost,
        "effort": run.effort,
    }
    try:
        _append(path, json.dumps(row))
    except (OSError, ValueError) as error:
        # A full disk must not take down the plans that shadow mode is there to protect.
        cause = getattr(error, "strerror", None) or error
        logger.warning("%s: the shadow log cannot be written: %s", path, cause)


def _append(path: Path, line: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path.with_name(f".{path.name}.lock"), timeout=LOCK_SECONDS)
    with lock, path.open("a+b") as file:
        if file.tell():
            file.seek(-1, os.SEEK_END)
            if file.read() != b"\n":  # a full disk tore the last row, which must not spoil this one
                line = f"\n{line}"
        file.write(f"{line}\n".encode())


def _read(record: Record, origin: Location) -> list[LoggedRun]:
    # A table gives old and new rows the same columns, so null is absent.
    filled = {key: value for key, value in record.items() if value is not None}
    row = msgspec.convert(filled, _Row, strict=False)
    if row.shadow_version > VERSION:
        raise Unreadable(f"shadow log version {row.shadow_version} needs a newer spin-dspy")
    (logged,) = minimal.READER.read(record, origin)
    run = logged.run
    if not all(1 <= number <= len(run.steps) for number in row.would_skip):
        raise Unreadable(f"would_skip names a step outside 1 to {len(run.steps)}")
    skipped = {number: row.reasons.get(number, "") for number in row.would_skip}
    run.decision = Decision(skipped, row.applied, row.decider, row.why_whole, row.held_by, row.cost)
    run.effort = row.effort
    if run_id := id_text(row.run_id):
        logged.adds_to = run_id, row.run_folder
    return [logged]


READER = Reader(lambda record: has(record, "query", "steps", "would_skip"), _read)
