"""Telling fields that have lost their task from a remark that only looks like a field."""

from bisect import bisect
from collections.abc import Sequence
from typing import NamedTuple

from spin_dspy.plan.problems import Problem
from spin_dspy.plan.written import FieldName, Version


class Stray(NamedTuple):
    """A field that no step took."""

    name: FieldName
    label: int | None
    line: int


def mark_strays(versions: Sequence[Version], strays: Sequence[Stray]) -> None:
    """Note on each copy of the plan where it would lose a step."""
    starts = [version.steps[0].task.line or 0 for version in versions]
    labels = [{step.label for step in version.steps} for version in versions]
    with_dependency = {stray.label for stray in strays if stray.name == "depends_on"} - {None}
    for name, label, line in strays:
        index = max(bisect(starts, line) - 1, 0)
        if name == "agent" and label in with_dependency and label not in labels[index]:
            message = f"step {label} has fields, but no line that starts with '#Task{label}: '"
            versions[index].stray = Problem("COUNTS_MISMATCH", message, line)
