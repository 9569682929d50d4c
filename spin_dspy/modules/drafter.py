"""From a query or a draft to a valid plan. The validator is this module's assertion."""

from collections.abc import Sequence

import dspy

from spin_dspy.errors import InputError, ModelError
from spin_dspy.lm.capabilities import capabilities
from spin_dspy.modules.planner import Planner, Repair
from spin_dspy.plan.agents import Agent
from spin_dspy.plan.mend import mend
from spin_dspy.plan.problems import InvalidPlan, Problem
from spin_dspy.plan.steps import Change, Plan
from spin_dspy.plan.text import dialect_of, read_steps, render

PROBLEMS_SHOWN = 12
DRAFT_CHARACTERS = 12_000
REWRITTEN = Change("REWRITTEN", "a model rewrote the draft, so the steps may differ")
TOO_LONG = Problem("REPAIR_FAILED", f"repair reads at most {DRAFT_CHARACTERS:,} characters")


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
            changes = [REWRITTEN, *plan.changes]
            plan = plan.model_copy(update={"dialect": dialect_of(draft), "changes": changes})
        return plan, left

    def revise(
        self, query: str, agents: Sequence[Agent], plan: Plan, feedback: str, repairs: int
    ) -> tuple[Plan, int]:
        if len(draft := render(plan)) > DRAFT_CHARACTERS:
            raise InvalidPlan([TOO_LONG])
        text = self.repair(query, agents, draft, feedback).plan
        revised, left = self._settle(query, agents, text, repairs - 1)
        changes = [REWRITTEN, *revised.changes]
        return plan.model_copy(update={"steps": revised.steps, "changes": changes}), left

    def _settle(
        self, query: str, agents: Sequence[Agent], text: str, repairs: int
    ) -> tuple[Plan, int]:
        while True:
            try:
                return mend(text, agents), repairs
            except InvalidPlan as invalid:
                if not repairs:
                    raise
                if obstacle := _obstacle_to_repair(text):
                    raise InvalidPlan([*invalid.problems, obstacle]) from None
                try:
                    text = self.repair(query, agents, text, list_problems(invalid.problems)).plan
                except ModelError as error:
                    failure = Problem("REPAIR_FAILED", str(error))
                    raise InvalidPlan([failure, *invalid.problems]) from error
                repairs -= 1


def _obstacle_to_repair(draft: str) -> Problem | None:
    """A rewrite that could not hold the whole draft would lose steps without a word."""
    if len(draft) > DRAFT_CHARACTERS:
        return TOO_LONG
    if most := capabilities().max_plan_steps:
        steps = read_steps(draft)
        if len({step.task for step in steps}) > most or any(s.tool for s in steps):
            limit = f"at most {most} steps, with no tools"
            return Problem("REPAIR_FAILED", f"the embedded model repairs {limit}; use another")
    return None
