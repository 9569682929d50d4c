"""Labelled plans as DSPy examples: one for each prefix, or one for each plan."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from spin_dspy.clipping import clip
from spin_dspy.data.context import with_context
from spin_dspy.data.runs import Run
from spin_dspy.errors import InputError
from spin_dspy.plan.agents import ASSETOPSBENCH_AGENTS
from spin_dspy.plan.drafts import read_draft
from spin_dspy.plan.graph import ancestors
from spin_dspy.plan.problems import InvalidPlan
from spin_dspy.plan.steps import Plan, Step
from spin_dspy.plan.text import read_steps, render

if TYPE_CHECKING:
    import datasets
    import dspy

STEPS_SHOWN = 12  # on each side of the cut
TASK_CHARACTERS = 400
QUERY_CHARACTERS = 4000
NO_STEPS = "none"
INPUTS = ("query", "steps_so_far", "outcome", "steps_to_come", "scenario")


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
        **prefix_fields(with_context(run.query, run.context), run.steps, kept),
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


def as_planned(steps: Sequence[Step]) -> list[Step]:
    """Without what came of them, which no critic of plans may see."""
    return [Step(**{name: getattr(step, name) for name in Step.model_fields}) for step in steps]


def to_plan_examples(runs: Iterable[Run], inputs: str = "draft") -> "list[dspy.Example]":
    """One example for each plan that covers its query, labelled with `needed` and `goals`.

    With `inputs="draft"` they suit `Spin`, and with `"steps"` a plan critic.
    """
    import dspy

    examples = []
    for run in runs:
        if not (run.label and run.needed):
            continue
        steps = as_planned(run.planned or run.steps)
        needed = run.needed | run.unscored  # an undecided step is never taught as one to skip
        goals = (run.label.goals or run.needed - ancestors(steps, needed)) | run.unscored
        fields = {"steps": steps, "needed": sorted(needed), "goals": sorted(goals)}
        example = dspy.Example(query=run.query, **fields, scenario=run.scenario)
        if inputs == "steps":
            example.query = with_context(run.query, run.context)
            examples.append(example.with_inputs("query", "steps"))
            continue
        example.draft = render(Plan(steps=steps))
        example.agents = sorted({step.agent for step in steps})
        if run.context:
            example.context = run.context
        examples.append(example.with_inputs("query", "draft", "agents", "context"))
    return examples


def _steps_of(draft: Any) -> list[Step]:
    """Numbered as in the draft, which is how its label counts them."""
    if isinstance(draft, str) and (steps := read_steps(draft)):
        return steps
    try:
        return read_draft(draft, ASSETOPSBENCH_AGENTS, named=False).mend().steps
    except InvalidPlan as invalid:
        raise InputError(f"the draft {clip(str(draft), 80)!r} is no plan: {invalid}") from invalid


def whole_plans(logs: Any) -> Any:
    """Turn a dataset or list of either kind of example back into runs. Other logs pass through."""
    if not (isinstance(logs, list | tuple) or hasattr(logs, "features")) or not len(logs):
        return logs
    first = logs[0].keys() if hasattr(logs[0], "keys") else ()
    if "draft" in first and "steps" not in first:
        return [{**row, "steps": _steps_of(row["draft"]), "draft": None} for row in map(dict, logs)]
    if "steps_so_far" not in first:
        return logs
    runs: list[dict[str, Any]] = []
    for row in logs:
        if row["kept"] == 1:
            about = {"id": row["run"], "scenario": row["scenario"], "query": row["query"]}
            runs.append({**about, "steps": [], "covered_at": None})
        if not runs or row["kept"] != len(runs[-1]["steps"]) + 1:
            raise InputError("examples of prefixes must be whole runs, in the order that they came")
        task = row["steps_so_far"].split("\n")[-1].partition(". ")[2]
        runs[-1]["steps"].append({"task": task, "agent": ""})
        runs[-1]["covered_at"] = (
            runs[-1]["covered_at"] or (row["can_answer_now"] and row["kept"]) or None
        )
    return runs
