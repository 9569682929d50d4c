"""One example for each prefix of each labelled plan."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from spin_dspy.data.runs import Run
from spin_dspy.plan.steps import Step

if TYPE_CHECKING:
    import datasets
    import dspy

STEPS_SHOWN = 12  # on each side of the cut
TASK_CHARACTERS = 400
QUERY_CHARACTERS = 4000
NO_STEPS = "none"
INPUTS = ("query", "steps_so_far", "outcome", "steps_to_come", "scenario")


def clip(text: str, length: int) -> str:
    """One line of at most `length` characters."""
    # Lone surrogates, which JSON logs can hold, cannot be sent to a model.
    line = " ".join(text[: 10 * length].encode(errors="replace").decode().split())
    return line if len(line) <= length else line[: length - 1] + "…"


def _listed(steps: Sequence[Step]) -> str:
    return "\n".join(f"{step.number}. {clip(step.task, TASK_CHARACTERS)}" for step in steps)


def prefix_fields(query: str, steps: Sequence[Step], kept: int) -> dict[str, str]:
    """The text that the simulator and the critic see for the first `kept` steps."""
    return {
        "query": clip(query, QUERY_CHARACTERS),
        "steps_so_far": _listed(steps[max(kept - STEPS_SHOWN, 0) : kept]),
        "steps_to_come": _listed(steps[kept : kept + STEPS_SHOWN]) or NO_STEPS,
    }


def prefix_row(run: Run, kept: int) -> dict[str, Any]:
    """`outcome` is the last step's logged output, and empty for a plan that was never run."""
    last = run.steps[kept - 1]
    return {
        **prefix_fields(run.query, run.steps, kept),
        "outcome": clip(last.error or last.output or "", TASK_CHARACTERS),
        "can_answer_now": run.covered_at is not None and kept >= run.covered_at,
        "scenario": run.scenario,
        "run": run.name,
        "kept": kept,
        "steps": len(run.steps),
    }


def _rows(runs: Iterable[Run]) -> Iterator[dict[str, Any]]:
    for run in runs:
        if run.label:
            yield from (prefix_row(run, kept) for kept in range(1, len(run.steps) + 1))


def to_dataset(runs: Iterable[Run]) -> "datasets.Dataset":
    import datasets

    return datasets.Dataset.from_list(list(_rows(runs)))


def as_example(row: dict[str, Any]) -> "dspy.Example":
    import dspy

    return dspy.Example(**row).with_inputs(*INPUTS)


def to_examples(runs: Iterable[Run]) -> "list[dspy.Example]":
    return [as_example(row) for row in _rows(runs)]
