"""What a call to the program returns."""

from typing import Any

import dspy
from pydantic_core import to_jsonable_python

from spin_dspy.plan.drafts import Draft
from spin_dspy.plan.draw import mermaid, svg
from spin_dspy.plan.steps import Plan, Step
from spin_dspy.plan.text import render_kept
from spin_dspy.selection import Selection, Verdict

JSON_VERSION = 1


class Result(dspy.Prediction):
    """`steps` are to be executed and `skipped` are the rest. Both keep their numbers in `plan`."""

    plan: Plan
    steps: list[Step]
    skipped: list[Step]
    reasons: dict[int, str]  # why each skipped step is skipped
    verdicts: list[Verdict]
    kept: Any  # the steps to execute, in the draft's own form
    text: str
    shadowed: bool
    failure: str | None  # why `fail_open` gave the draft back

    @classmethod
    def of(cls, plan: Plan, selection: Selection, shadowed: bool, draft: Draft) -> "Result":
        skipped = [] if shadowed else selection.skipped
        steps = [step for step in plan.steps if step.number not in skipped]
        kept = draft.kept(plan, steps)
        return cls(
            plan=plan,
            steps=steps,
            skipped=[step for step in plan.steps if step.number in skipped],
            reasons={number: selection.reason(number) for number in skipped},
            verdicts=selection.verdicts,
            kept=kept,
            text=kept if isinstance(kept, str) else render_kept(plan, steps),
            shadowed=shadowed,
            failure=None,
        )

    @classmethod
    def failed(cls, plan: Plan, reason: str, shadowed: bool) -> "Result":
        """Nothing is skipped. The caller adds `kept` and `text`."""
        return cls(
            plan=plan,
            steps=list(plan.steps),
            skipped=[],
            reasons={},
            verdicts=[Verdict(len(plan.steps), False, "failure", reason)],
            shadowed=shadowed,
            failure=reason,
        )

    def as_json(self) -> dict[str, Any]:
        """Every field as plain dicts, lists, text and numbers, ready for `json.dumps`."""
        fields = to_jsonable_python(dict(self.items()), fallback=str, inf_nan_mode="null")
        return {"version": JSON_VERSION, **fields}

    def mermaid(self) -> str:
        return mermaid(self.plan.steps, [step.number for step in self.skipped])

    def _repr_svg_(self) -> str:
        return svg(self.plan.steps, [step.number for step in self.skipped])
