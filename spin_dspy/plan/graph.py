"""Questions about a plan's steps as a graph of dependencies."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from spin_dspy.plan.references import rewrite_references
from spin_dspy.plan.repeats import repeats
from spin_dspy.plan.steps import Step

AnyStep = TypeVar("AnyStep", bound=Step)


def ancestors(steps: Sequence[Step], numbers: Iterable[int]) -> set[int]:
    """The steps that any of `numbers` needs, directly or not."""
    return _reachable({step.number: step.depends_on for step in steps}, numbers)


def descendants(steps: Sequence[Step], numbers: Iterable[int]) -> set[int]:
    """The steps that need any of `numbers`, directly or not."""
    needed_by = defaultdict(list)
    for step in steps:
        for dependency in step.depends_on:
            needed_by[dependency].append(step.number)
    return _reachable(needed_by, numbers)


def _reachable(edges: Mapping[int, Sequence[int]], starts: Iterable[int]) -> set[int]:
    # One walk from all the starts; networkx would walk once from each.
    found: set[int] = set()
    waiting = list(starts)
    while waiting:
        new = set(edges.get(waiting.pop(), ())) - found
        found |= new
        waiting.extend(new)
    return found


def renumber(steps: Sequence[AnyStep]) -> list[AnyStep]:
    """Number 1..N a subset that holds its own dependencies, and update what refers to them."""
    numbers = {step.number: position for position, step in enumerate(steps, 1)}
    return [with_numbers(step, numbers) for step in steps]


def with_numbers(step: AnyStep, numbers: Mapping[int, int]) -> AnyStep:
    """The step with each old number replaced by its new one, in its text and arguments too."""
    return step.model_copy(
        update={
            "number": numbers.get(step.number, step.number),
            "depends_on": list(dict.fromkeys(numbers[number] for number in step.depends_on)),
            "task": rewrite_references(step.task, numbers),
            "expected_output": rewrite_references(step.expected_output, numbers),
            "args": rewrite_references(step.args, numbers),
        }
    )


def first_repeat(steps: Sequence[Step]) -> int | None:
    """The number of the first step that repeats an earlier one."""
    return next(iter(repeats(steps)), None)
