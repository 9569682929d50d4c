"""What a call to the program returns."""

import dspy

from spin_dspy.plan.draw import mermaid, svg
from spin_dspy.plan.graph import renumber
from spin_dspy.plan.steps import Plan, Step
from spin_dspy.plan.text import render
from spin_dspy.selection import Selection, Verdict


class Result(dspy.Prediction):
    """`steps` are to be executed and `skipped` are the rest. Both keep their numbers in `plan`."""

    plan: Plan
    steps: list[Step]
    skipped: list[Step]
    reasons: dict[int, str]  # why each skipped step is skipped
    verdicts: list[Verdict]
    text: str
    shadowed: bool

    @classmethod
    def of(cls, plan: Plan, selection: Selection, shadowed: bool) -> "Result":
        skipped = [] if shadowed else selection.skipped
        steps = [step for step in plan.steps if step.number not in skipped]
        return cls(
            plan=plan,
            steps=steps,
            skipped=[step for step in plan.steps if step.number in skipped],
            reasons={number: selection.reason(number) for number in skipped},
            verdicts=selection.verdicts,
            text=render(plan.model_copy(update={"steps": renumber(steps)})),
            shadowed=shadowed,
        )

    def mermaid(self) -> str:
        return mermaid(self.plan.steps, [step.number for step in self.skipped])

    def _repr_svg_(self) -> str:
        return svg(self.plan.steps, [step.number for step in self.skipped])
