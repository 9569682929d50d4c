"""Steps that repeat earlier ones."""

import json
from collections.abc import Sequence

from spin_dspy.plan.references import rewrite_references
from spin_dspy.plan.steps import Step


def wording(task: str) -> str:
    """A task without the differences that do not matter: case, spacing and a full stop."""
    return " ".join(task.casefold().split()).rstrip(". ")


def repeats(steps: Sequence[Step]) -> dict[int, int]:
    """Map each repeat to the step that it repeats.

    A repeat gives the same task, tool and arguments to the same agent, with no new input. The
    same words applied to another step's output are new work.
    """
    found: dict[int, int] = {}
    by_inputs: dict[tuple[object, ...], int] = {}
    latest: dict[tuple[object, ...], tuple[int, frozenset[int]]] = {}
    for step in steps:
        arguments = json.dumps(
            rewrite_references(step.args or {}, found), sort_keys=True, default=str
        )
        work = (wording(rewrite_references(step.task, found)), step.agent, step.tool, arguments)
        inputs = frozenset(found.get(number, number) for number in step.depends_on)
        if (work, inputs) in by_inputs:
            found[step.number] = by_inputs[work, inputs]
        elif work in latest and inputs - {latest[work][0]} <= latest[work][1]:
            found[step.number] = latest[work][0]
        else:
            by_inputs[work, inputs] = step.number
            latest[work] = (step.number, inputs)
    return found
