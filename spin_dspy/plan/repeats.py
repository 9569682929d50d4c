"""Steps that repeat earlier ones."""

import json
from collections.abc import Sequence

from spin_dspy.plan.steps import Step


def wording(task: str) -> str:
    """A task without the differences that do not matter: case, spacing and a full stop."""
    return " ".join(task.casefold().split()).rstrip(". ")


def repeats(steps: Sequence[Step]) -> dict[int, int]:
    """Map each step that gives an earlier step's task to the same agent, to that earlier step."""
    first: dict[tuple[str | None, ...], int] = {}
    found = {}
    for step in steps:
        arguments = json.dumps(step.args or {}, sort_keys=True, default=str)
        key = (wording(step.task), step.agent, step.tool, arguments)
        if (original := first.setdefault(key, step.number)) != step.number:
            found[step.number] = original
    return found
