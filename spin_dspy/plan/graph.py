"""Questions about a plan's steps as a graph of dependencies."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

import networkx as nx

from spin_dspy.plan.references import argument_steps, mentioned_steps, rewrite_references
from spin_dspy.plan.steps import Step

AnyStep = TypeVar("AnyStep", bound=Step)


def prerequisites(steps: Sequence[Step]) -> dict[int, set[int]]:
    """For each step, the earlier steps that it depends on or refers to in its text or arguments."""
    found: dict[int, set[int]] = {}
    for step in steps:
        named = mentioned_steps(f"{step.task}\n{step.expected_output}")
        named += [*step.depends_on, *argument_steps(step.args, step.depends_on)]
        found[step.number] = {n for n in named if isinstance(n, int) and n in found}
    return found


def ancestors(steps: Sequence[Step], numbers: Iterable[int]) -> set[int]:
    """The steps that any of `numbers` needs, directly or not."""
    return _reached(_needs(steps), numbers)


def descendants(steps: Sequence[Step], numbers: Iterable[int]) -> set[int]:
    """The steps that need any of `numbers`, directly or not."""
    return _reached(_needs(steps).reverse(), numbers)


def _needs(steps: Sequence[Step]) -> "nx.DiGraph[int]":
    needs: dict[int, Iterable[int]] = {step.number: step.depends_on for step in steps}
    return nx.DiGraph(needs)


def _reached(graph: "nx.DiGraph[int]", starts: Iterable[int]) -> set[int]:
    return {number for _, number in nx.edge_bfs(graph, list(starts))}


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
            "args": rewrite_references(step.args, numbers, step.depends_on),
        }
    )


def first_repeat(steps: Sequence[Step]) -> int | None:
    """The number of the first step that repeats an earlier one."""
    return next(iter(repeats(steps)), None)


def wording(task: str) -> str:
    """A task without the differences that do not matter: case, spacing and a full stop."""
    return " ".join(task.casefold().split()).rstrip(". ")


def repeats(steps: Sequence[Step], same_output: bool = False) -> dict[int, int]:
    """Map each repeat to the step that it repeats.

    A repeat gives the same task, tool and arguments to the same agent, with no new input. The
    same words applied to another step's output are new work. With `same_output`, so is a step
    that is expected to give something else.
    """
    found: dict[int, int] = {}
    by_inputs: dict[tuple[object, ...], int] = {}
    latest: dict[tuple[object, ...], tuple[int, frozenset[int]]] = {}
    for step in steps:
        arguments = json.dumps(
            rewrite_references(step.args or {}, found, step.depends_on), sort_keys=True, default=str
        )
        words = f"{wording(step.task)}\n{wording(step.expected_output) if same_output else ''}"
        work = (rewrite_references(words, found), step.agent, step.tool, arguments)
        inputs = frozenset(found.get(number, number) for number in step.depends_on)
        if (work, inputs) in by_inputs:
            found[step.number] = by_inputs[work, inputs]
        elif work in latest and inputs - {latest[work][0]} <= latest[work][1]:
            found[step.number] = latest[work][0]
        else:
            by_inputs[work, inputs] = step.number
            latest[work] = (step.number, inputs)
    return found
