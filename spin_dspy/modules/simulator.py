"""The simulator: what would this prefix return?"""

from collections.abc import Sequence
from dataclasses import dataclass

import dspy

from spin_dspy.clipping import clip
from spin_dspy.data.context import with_context
from spin_dspy.data.prefixes import prefix_fields
from spin_dspy.memory.store import LoggedStep, Memory
from spin_dspy.modules.prompted import Prompted
from spin_dspy.modules.settings import Settings
from spin_dspy.plan.steps import Step
from spin_dspy.selection import Question
from spin_dspy.signatures.stopping import SimulateStep

SIMILAR_STEPS = 5
STAND_IN_CHARACTERS = 80


def recall(memory: Memory | None, step: Step, scenario: str | None = None) -> list[LoggedStep]:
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


@dataclass(frozen=True)
class Simulation:
    """The simulator with its memory. Called, it predicts what the last of `kept` steps returns."""

    simulator: dspy.Module
    memory: Memory | None
    settings: Settings

    def __call__(self, question: Question, kept: int) -> str:
        if not self.settings.simulate:
            return ""
        memory = self.memory if self.settings.use_memory else None
        similar = recall(memory, question.steps[kept - 1], question.scenario)
        if self.settings.stand_in and self.settings.use_memory:
            return nearest_outcome(similar)
        fields = prefix_fields(with_context(question.query, question.context), question.steps, kept)
        # A user's own simulator need not take a scenario.
        hidden = {"scenario": question.scenario} if isinstance(self.simulator, Simulator) else {}
        predicted = self.simulator(
            query=fields["query"],
            steps_so_far=fields["steps_so_far"],
            similar_steps=list_similar(similar),
            **hidden,
        )
        return f"{predicted.outcome} (step {predicted.status})"
