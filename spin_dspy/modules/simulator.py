"""The simulator: what would this prefix return?"""

from collections.abc import Sequence

import dspy

from spin_dspy.data.prefixes import clip
from spin_dspy.memory.store import LoggedStep, Memory
from spin_dspy.modules.prompted import Prompted
from spin_dspy.plan.steps import Step
from spin_dspy.signatures.stopping import SimulateStep

SIMILAR_STEPS = 5
STAND_IN_CHARACTERS = 80


def recall(memory: Memory | None, step: Step, scenario: str | None = None) -> list[LoggedStep]:
    scenario = scenario or dspy.settings.get("spin_scenario")
    return memory.nearest(step.task, step.agent, SIMILAR_STEPS, scenario) if memory else []


def list_similar(similar: Sequence[LoggedStep]) -> str:
    lines = [
        f"- {clip(step.task, 200)} -> {step.outcome} ({step.status or 'not graded'})"
        for step in similar
    ]
    return "\n".join(lines) or "none"


def nearest_outcome(similar: Sequence[LoggedStep]) -> str:
    """What stands in for a prediction where a model would be too slow."""
    return clip(similar[0].outcome, STAND_IN_CHARACTERS) if similar else ""


class Simulator(Prompted):
    """Predicts the last step's outcome from similar logged steps, or from none."""

    NEIGHBOURS = 2
    LOCATED_BY = "steps_so_far"

    def __init__(self) -> None:
        super().__init__(SimulateStep)

    def forward(
        self, query: str, steps_so_far: str, similar_steps: str, scenario: str | None = None
    ) -> dspy.Prediction:
        inputs = {"similar_steps": similar_steps, "query": query, "steps_so_far": steps_so_far}
        return self.predict(demos=self.demos_for(inputs, scenario), **inputs)
