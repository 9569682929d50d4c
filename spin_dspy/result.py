"""What a call to the program returns."""

import warnings
from collections.abc import Collection, Sequence

import dspy

from spin_dspy.modules.stop_rule import Verdict
from spin_dspy.plan.agents import Agent
from spin_dspy.plan.draw import mermaid, svg
from spin_dspy.plan.graph import ancestors, renumber
from spin_dspy.plan.steps import Plan, Step
from spin_dspy.plan.text import render


def steps_to_keep(steps: Sequence[Step], kept: int, never_skip: Collection[str]) -> set[int]:
    """The first `kept` steps, and those of `never_skip` agents with what they depend on."""
    names = {name.strip().casefold() for name in never_skip}
    protected = {step.number for step in steps if step.agent.casefold() in names}
    return {*range(1, kept + 1), *protected, *ancestors(steps, protected)}


def warn_of_unknown(never_skip: Collection[str], agents: Sequence[Agent]) -> None:
    known = {agent.name.casefold() for agent in agents}
    for name in never_skip:
        if name.strip().casefold() not in known:
            warnings.warn(f"never_skip names {name!r}, which is none of the agents", stacklevel=2)


class Result(dspy.Prediction):
    """`steps` are to be executed and `skipped` are the rest. Both keep their numbers in `plan`."""

    plan: Plan
    steps: list[Step]
    skipped: list[Step]
    verdicts: list[Verdict]
    text: str
    shadowed: bool

    @classmethod
    def of(
        cls, plan: Plan, keep: Collection[int], verdicts: list[Verdict], shadowed: bool
    ) -> "Result":
        steps = [step for step in plan.steps if step.number in keep]
        return cls(
            plan=plan,
            steps=steps,
            skipped=[step for step in plan.steps if step.number not in keep],
            verdicts=verdicts,
            text=render(plan.model_copy(update={"steps": renumber(steps)})),
            shadowed=shadowed,
        )

    def mermaid(self) -> str:
        return mermaid(self.plan.steps, [step.number for step in self.skipped])

    def _repr_svg_(self) -> str:
        return svg(self.plan.steps, [step.number for step in self.skipped])
