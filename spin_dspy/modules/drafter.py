"""From a query or a draft to a valid plan. The validator is this module's assertion."""

from collections.abc import Sequence

import dspy

from spin_dspy.errors import InputError, ModelError
from spin_dspy.modules.planner import DRAFT_CHARACTERS, Planner, Repair
from spin_dspy.plan.agents import Agent
from spin_dspy.plan.mend import mend
from spin_dspy.plan.problems import InvalidPlan, Problem
from spin_dspy.plan.steps import Plan
from spin_dspy.plan.text import dialect_of, render

PROBLEMS_SHOWN = 12


def list_problems(problems: Sequence[Problem]) -> str:
    return "\n".join(map(str, problems[:PROBLEMS_SHOWN]))


class Drafter(dspy.Module):
    """Both methods return a valid plan and the repairs that are left, or raise `InvalidPlan`."""

    def __init__(self) -> None:
        super().__init__()
        self.planner = Planner()
        self.repair = Repair()

    def forward(
        self, query: str, agents: Sequence[Agent], draft: str | None, repairs: int
    ) -> tuple[Plan, int]:
        if draft is None:
            return self._settle(query, agents, self.planner(query, agents).plan, repairs)
        if not isinstance(draft, str):
            raise InputError(f"the draft must be a plan's text, not a {type(draft).__name__}")
        plan, left = self._settle(query, agents, draft, repairs)
        if left < repairs:  # the model wrote it, in whichever dialect it liked
            plan = plan.model_copy(update={"dialect": dialect_of(draft)})
        return plan, left

    def revise(
        self, query: str, agents: Sequence[Agent], plan: Plan, feedback: str, repairs: int
    ) -> tuple[Plan, int]:
        text = self.repair(query, agents, render(plan), feedback).plan
        revised, left = self._settle(query, agents, text, repairs - 1)
        return plan.model_copy(update={"steps": revised.steps, "changes": revised.changes}), left

    def _settle(
        self, query: str, agents: Sequence[Agent], text: str, repairs: int
    ) -> tuple[Plan, int]:
        while True:
            try:
                return mend(text, agents), repairs
            except InvalidPlan as invalid:
                # A model that saw only the start of a draft would drop its later steps.
                if not repairs or len(text) > DRAFT_CHARACTERS:
                    raise
                try:
                    text = self.repair(query, agents, text, list_problems(invalid.problems)).plan
                except ModelError as error:
                    failure = Problem("REPAIR_FAILED", str(error))
                    raise InvalidPlan([failure, *invalid.problems]) from error
                repairs -= 1
