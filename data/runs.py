"""The records that log readers and the executor both yield."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from spin_dspy.plan.steps import Step

Status = Literal["accomplished", "partially accomplished", "not accomplished"]
State = Literal["planned", "running", "done", "failed", "skipped"]


class StepRecord(Step):
    """A step and what came of it. `grade` is a reviewer's view of the step, not of the query."""

    state: State = "planned"
    output: str | None = None
    error: str | None = None
    grade: Status | None = None
    seconds: float | None = None


@dataclass(frozen=True, slots=True)
class Outcome:
    """Where a run could have stopped. `None` means that no prefix does."""

    covered_at: int | None
    answered_at: int | None = None
    sure: bool = True
    labelled_by: str | None = None
    answer_judged: bool = True  # False: nobody read the outputs, so `answered_at` says nothing


@dataclass(slots=True)
class Run:
    """A query with its plan as logged and, if it was executed, each step's output.

    Steps are numbered by position, so a plan that was written twice has twice the steps.
    """

    query: str
    steps: list[StepRecord]
    name: str = ""  # what an outcomes file's `run` is matched against
    source: str = ""  # the folder, for figures by source; never an absolute path
    scenario: str = ""  # shared by the runs of one question; the unit of every split
    outcome: Outcome | None = None  # None until labelled
    already_cut: bool = False  # something shortened the plan, so it cannot calibrate a threshold
    synthetic: bool = False
    answer: str | None = None
    expected: str | None = None  # the scenario's expected behaviour: for judges only
    passed: bool | None = None  # a logged grade of the whole run
    effort: Mapping[str, float] = field(default_factory=dict)  # calls, tokens and seconds

    @property
    def covered_at(self) -> int | None:
        return self.outcome.covered_at if self.outcome else None

    @property
    def answered_at(self) -> int | None:
        return self.outcome.answered_at if self.outcome else None

    @property
    def answer_judged(self) -> bool:
        """Whether `answered_at` is a verdict on real outputs, even where it is `None`."""
        return self.outcome is not None and self.outcome.answer_judged and self.executed

    @property
    def executed(self) -> bool:
        return any(step.state in ("done", "failed") for step in self.steps)
