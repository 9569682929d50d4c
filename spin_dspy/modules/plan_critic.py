"""The plan critic: which steps does the query ask for? One call judges a whole plan."""

import json
from collections.abc import Sequence
from typing import Any

import dspy

from spin_dspy.data.prefixes import NO_STEPS, clip
from spin_dspy.errors import ModelError
from spin_dspy.lm.capabilities import capabilities
from spin_dspy.modules.prompted import Demo, Prompted
from spin_dspy.plan.steps import NO_TOOL, Step
from spin_dspy.signatures.stopping import FindGoals


def list_steps(steps: Sequence[Step | dict[str, Any] | str] | str) -> str:
    if isinstance(steps, str):
        return steps
    return "\n".join(map(_line, numbered_steps(steps)))


def numbered_steps(steps: Sequence[Step | dict[str, Any] | str]) -> list[Step]:
    """The steps of an example, which may be dicts, as after saving, or bare tasks."""
    rows = ({"task": given} if isinstance(given, str) else dict(given) for given in steps)
    return [Step(**{"number": number, "agent": "", **row}) for number, row in enumerate(rows, 1)]


def _line(step: Step) -> str:
    notes = [f"agent: {step.agent}"] * (step.agent != "" and not step.task.startswith(step.agent))
    if step.tool and step.tool != NO_TOOL:
        notes.append(f"calls: {step.tool} {json.dumps(step.args or {}, default=str)}")
    notes += [f"needs: {', '.join(map(str, step.depends_on))}"] * bool(step.depends_on)
    notes += [f"gives: {step.expected_output}"] * bool(step.expected_output)
    return f"{step.number}. {_one_line(' | '.join([step.task, *notes]))}"


def _one_line(text: str) -> str:
    return clip(text, len(text))


class PlanCritic(Prompted):
    """Gives `goals`, the numbers of the steps that the query asks for, and a `rationale`.

    Given a prefix in place of `steps`, as in `to_examples`, it also says `can_answer_now`.
    """

    SHOWN = frozenset({"steps"})

    def __init__(self) -> None:
        super().__init__(FindGoals)

    def forward(
        self,
        query: str,
        steps: Sequence[Step] | str = "",
        predictions: str = "",
        scenario: str | None = None,
        **prefix: str,
    ) -> dspy.Prediction:
        so_far, to_come = prefix.get("steps_so_far", ""), prefix.get("steps_to_come", NO_STEPS)
        listed = list_steps(steps) or "\n".join([so_far] + [to_come] * (to_come != NO_STEPS))
        inputs = {"query": _one_line(query), "steps": listed, "predictions": predictions}
        # Clipping could hide the very request that a step is there for.
        if sum(map(len, inputs.values())) > (most := capabilities().context_characters):
            raise ModelError(f"the critic reads at most {most:,} characters of a query and plan")
        reply = self.predict(demos=self.demos_for(inputs, scenario), **inputs)
        answer = dspy.Prediction(goals=reply.goals, rationale=reply.rationale)
        if so_far:
            kept = int(so_far.split("\n")[-1].partition(".")[0])
            answer.can_answer_now = bool(reply.goals) and max(reply.goals) <= kept
            answer.probability = float(answer.can_answer_now)
        return answer

    def _saved(self, demo: Any) -> Demo:
        saved = super()._saved(demo)
        if isinstance(saved.get("steps"), Sequence):
            saved = {"predictions": "", **saved, "steps": list_steps(saved["steps"])}
        return saved
