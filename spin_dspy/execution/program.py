"""What a run needs of the program that plans it. `Spin` provides all of this."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, Self

import dspy

from spin_dspy.data.runs import StepRecord
from spin_dspy.modules.settings import Settings
from spin_dspy.plan.agents import Agent
from spin_dspy.plan.steps import Plan
from spin_dspy.selection import Verdict


class Program(Protocol):
    settings: Settings

    def __call__(self, *, query: str, draft: str | None, agents: list[Agent]) -> dspy.Prediction:
        """The whole `plan`, the `steps` to execute, and whether the call was `shadowed`."""

    def review(self, query: str, plan: Plan, outputs: Sequence[StepRecord]) -> Verdict: ...

    def should_go_on(self, query: str, plan: Plan, outputs: Sequence[StepRecord]) -> bool: ...

    def write_plan(self, query: str, agents: list[Agent]) -> Plan: ...

    def revise_plan(self, query: str, agents: list[Agent], plan: Plan, feedback: str) -> Plan: ...

    def with_settings(self, **changes: Any) -> Self: ...

    def model(self) -> AbstractContextManager[None]: ...
