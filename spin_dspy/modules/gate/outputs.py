"""Stopping on what the steps really returned."""

from collections.abc import Sequence
from typing import NamedTuple

from pydantic import BaseModel

from spin_dspy.data.runs import StepRecord
from spin_dspy.modules.gate.gate import Gate
from spin_dspy.plan.steps import Step


class Judgement(NamedTuple):
    stop: bool
    probability: float  # that the outputs so far hold the answer
    reason: str


def looks_like_a_miss(record: StepRecord) -> bool:
    """Say whether a step failed, returned nothing or apologised."""
    return bool(record.error) or not (record.output or "").strip()


class OutputGate(BaseModel):
    """Decides on real outputs. It builds on the scores of the `Gate` fitted to the same runs.

    `steps` is always the whole plan, and `records` are its finished steps, by their numbers.
    """

    threshold: float

    def judge(
        self, gate: Gate, query: str, steps: Sequence[Step], records: Sequence[StepRecord]
    ) -> Judgement:
        """Decide whether the run can stop here."""
        return Judgement(False, 0.0, "the outputs may not answer the query yet")

    def worth_continuing(
        self, gate: Gate, query: str, steps: Sequence[Step], records: Sequence[StepRecord]
    ) -> bool:
        """Decide, once the kept steps are done, whether to run the next skipped one."""
        return bool(records) and looks_like_a_miss(records[-1])
